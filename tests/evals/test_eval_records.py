"""Statistics, comparisons, and what is refused."""

import json
import re
from dataclasses import replace

import pytest

from harness import ROOT
from minikit.evals.command import make_parser
from minikit.evals.results import (
    Results,
    Try,
    claimed,
    compare,
    picked_up,
    sign_test,
    wilson_interval,
)
from minikit.evals.tasks import load_tasks
from typedefs import SetupError

WORDS = {"p": "pass", "f": "fail", "e": "error"}


def run_of(model="m", **tasks):
    """Each task is given as a letter for each try."""
    tries = [
        Try(task, number, WORDS[letter])
        for task, letters in tasks.items()
        for number, letter in enumerate(letters, 1)
    ]
    most = max(map(len, tasks.values()))
    return Results({"model": model}, dict.fromkeys(tasks, "same"), most, tries)


def test_the_statistics_give_known_values():
    assert wilson_interval(0.5, 10) == pytest.approx([0.2366, 0.7634], abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)
    assert wilson_interval(1, 20)[1] == 1
    assert [sign_test(6, 0), sign_test(1, 9), sign_test(0, 0)] == [2 / 64, 22 / 1024, 1]


def test_tasks_weigh_the_same_and_repeats_do_not_narrow_the_interval():
    once, often = run_of(a="p", b="f").summary(), run_of(a="pppp", b="feee").summary()
    assert often["pass_rate"] == 0.5 and often["interval"] == once["interval"]


def test_two_runs_are_compared_on_the_tasks_that_they_share(evals, project):
    first = run_of("old", a="ff", b="pp", c="pf", d="ee", edited="pp")
    second = run_of("new", a="pf", b="pp", c="pp", d="pp", edited="ff")
    second.tasks["edited"] = "other"
    first.save(project / "one")
    second.save(project / "two")
    text = evals.run("--compare", "one", "two/results.json").stdout
    assert "model: 'old' -> 'new'" in text and "not scored in both: d, edited" in text
    assert "better on 2 tasks and worse on 0: that could be chance (sign test, p = 0.5)" in text
    assert compare(first, second)["pass_rate"] == pytest.approx([1 / 2, 5 / 6])
    with pytest.raises(SetupError, match="no task in common"):
        compare(first, run_of(z="p"))


def test_a_changed_task_or_a_damaged_record_is_not_picked_up(evals, project):
    def wanted():
        return Results({}, {t.name: t.fingerprint for t in load_tasks(project / "tasks", [])}, 1)

    evals.task("a")
    wanted().save(project)
    evals.task("a", **{"solution/out.txt": "better"})
    assert picked_up(project, wanted()) == wanted()
    with pytest.raises(SetupError, match="was run with effort None, not 'low'"):
        picked_up(project, replace(wanted(), settings={"effort": "low"}))
    evals.task("a", **{"files/new": ""})
    with pytest.raises(SetupError, match="The task a has changed"):
        picked_up(project, wanted())
    for change, words in (
        ({"tries": [{}]}, "damaged at tries.0.task"),
        ({"version": 2}, "version"),
    ):
        (project / "results.json").write_text(json.dumps(wanted().to_json() | change))
        with pytest.raises(SetupError, match=words):
            picked_up(project, wanted())


@pytest.mark.parametrize(
    ("files", "patterns", "words"),
    [
        ({}, [], "holds no tasks"),
        ({"check.sh": "true"}, [], "has no prompt"),
        ({"prompt.md": "p"}, [], "needs one check"),
        ({"prompt.md": "p", "check.sh": " "}, [], "is empty"),
        ({"prompt.md": "p", "check.py": "\nif"}, [], "check.py:2"),
        ({"prompt.md": "p", "check.sh": "true"}, ["a", "z*"], "No task in"),
    ],
)
def test_a_faulty_task_is_refused(project, files, patterns, words):
    (project / "a").mkdir()
    for name, text in files.items():
        (project / "a" / name).write_text(text)
    with pytest.raises(SetupError, match=words):
        load_tasks(project, patterns)


def test_bad_flags_are_refused(project):
    with pytest.raises(SetupError, match="takes a whole number above 0"):
        make_parser().parse_args(["tasks", "--tries", "0"])
    with pytest.raises(SetupError, match="is not a run"), claimed(project.parent):
        pass


def test_the_table_of_flags_matches_the_parser():
    table = (ROOT / "docs/evals.md").read_text().partition("## Flags")[2].partition("\n## ")[0]
    first_column = "".join(re.findall(r"^\| (.*?) \| ", table, re.MULTILINE))
    documented = set(re.findall(r"`(--?[\w-]+)", first_column))
    assert documented == set(make_parser()._option_string_actions)

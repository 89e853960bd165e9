"""Inputs that make careless code quadratic, and stopping a tool part way.

No test reads the clock. The inputs are so large that a quadratic tool would not finish.
"""

import difflib
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minikit.common import diffs
from minikit.tools import web
from minikit.tools.call import Call, Project, ToolError
from minikit.tools.files import edit, read
from minikit.tools.search import grep, listing

pytestmark = pytest.mark.slow


@dataclass
class StoppedCall(Call):
    """Its caller goes away after some checkpoints."""

    patience: int = 50

    def checkpoint(self):
        self.patience -= 1
        self.abandoned = self.patience < 0
        super().checkpoint()


@pytest.fixture
def stopped(project):
    return StoppedCall(Project(project, {"PATH": ""}), {})


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"], ids=repr)
def test_replace_all_in_one_long_line(local, ending):
    item = '{"name": "' + "é" * 100 + '"},'
    path = local.known("a.json", item * 200_000 + ending)
    change = {"old_string": "},", "new_string": "},\n", "replace_all": True}
    assert "in 200000 places" in local.ok("Edit", file_path="a.json", **change)
    is_right = path.read_bytes().decode() == (item + (ending or "\n")) * 200_000 + ending
    assert is_right


def test_an_edit_that_would_fill_the_memory_is_refused(local):
    path = local.known("a", "x" * 1_000_000)
    change = {"old_string": "x", "new_string": "y" * 100_000, "replace_all": True}
    assert "over the limit of 50 MB" in local.error("Edit", file_path="a", **change)
    assert path.stat().st_size == 1_000_000
    assert local.preview("Edit", file_path="a", **change) == []


@pytest.mark.parametrize(
    "edits",
    [
        [{"old_string": "a", "new_string": "b", "replace_all": True}],
        [{"old_string": "a", "new_string": "b"}],
        [{"old_string": "a\n" * 100 + "b", "new_string": "b"}],
        [{"old_string": "absent", "new_string": "b"}],
        [{"old_string": f"<{n}>", "new_string": f"<{n + 1}>"} for n in range(100)],
    ],
    ids=["replacing", "counting", "searching", "hinting", "many edits"],
)
def test_an_edit_stops_part_way_and_changes_nothing(stopped, project, edits):
    text = "a\n" * 1000 + "<0>"
    (project / "a").write_text(text)
    read.read(stopped, "a")
    with pytest.raises(ToolError, match="Stopped"):
        edit.multi_edit(stopped, file_path="a", edits=edits)
    assert (project / "a").read_text() == text


@pytest.mark.parametrize(
    "work",
    [
        lambda call: listing.glob(call, "*.txt"),
        lambda call: listing.ls(call),
        lambda call: grep.grep(call, "a", "0", output_mode="count"),
        lambda call: read.read(call, "missing"),
    ],
    ids=["Glob", "LS", "Grep", "Read"],
)
def test_reads_and_searches_stop_part_way(stopped, project, work):
    for number in range(100):
        (project / str(number)).write_text("a\n" * 100)
    with pytest.raises(ToolError, match="Stopped"):
        work(stopped)


@pytest.mark.parametrize("paragraphs", [20, 100], ids=["converting", "parsing"])
def test_a_page_stops_part_way(stopped, portal, site, paragraphs):
    with pytest.raises(ToolError, match="Stopped"):
        portal.call(web.web_fetch, stopped, site.page("/", "<p>a</p>" * paragraphs), "?")


def test_a_glob_with_many_wildcards(local):
    local.put("a" * 200)
    assert local.ok("Glob", pattern="*a" * 30 + "*[bc]").startswith("No files match")
    local.put("src/a/test_b.c.py")
    assert local.ok("Glob", pattern="**/a/**/test_*.*.py") == "src/a/test_b.c.py"


def test_an_ignore_file_with_a_long_run_of_spaces(local):
    local.put(".gitignore", "#" + " " * 2_000_000 + "x\nspace\\  \n")
    local.put("space ")
    assert "space" not in local.ok("LS")


def applied(diff, before):
    """The lines that a unified diff makes of `before`."""
    after, position = [], 0
    for line in diff:
        if line.startswith("@@"):
            start = max(int(line.split()[1][1:].split(",")[0]) - 1, 0)
            after += before[position:start]
            position = start
            continue
        if line[0] != "+":
            assert before[position] == line[1:]
            position += 1
        if line[0] != "-":
            after.append(line[1:])
    return after + before[position:]


LINES = st.lists(st.sampled_from("abcde"), max_size=30)


@given(LINES, LINES, st.integers(0, 60))
def test_a_diff_is_right_however_soon_its_search_ends(before, after, comparisons):
    smallest = list(difflib.unified_diff(before, after, n=2, lineterm=""))[2:]
    assert list(diffs.unified(before, after)) == smallest
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diffs, "MAX_COMPARISONS", comparisons)
        assert applied(diffs.unified(before, after), before) == after


def test_the_preview_of_replace_all_on_every_other_line(local, monkeypatch):
    monkeypatch.setattr(diffs, "MAX_CHARS", 10_000_000)
    before = [line for number in range(80_000) for line in (str(number), "},")]
    local.known("a", "\n".join(before) + "\n")
    change = {"file_path": "a", "old_string": "},", "new_string": "}", "replace_all": True}
    (diff,) = local.preview("Edit", **change)
    is_right = applied(diff.split("\n"), before) == [line.rstrip(",") for line in before]
    assert is_right

"""The file index, and questions with choices."""

import io
import os

import pytest
from emulator import Window

from harness import git
from minikit.fronts.files import FileIndex
from minikit.fronts.terminal.lines import Reader, ask
from minikit.fronts.wording import Display
from scripted import Call
from typedefs import Answer, Choice, Question


@pytest.mark.parametrize("has_git", [True, False])
def test_a_file_is_found_by_a_few_letters(project, has_git):
    for name in ("src/click/core.py", "score.py", "core/x.py", "node_modules/core.js"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    if has_git:
        git(project, "init", "-q")
        (project / ".gitignore").write_text("node_modules")
    index = FileIndex(project, os.environ)
    index.build()
    assert index.search("Core", 9) == ["core/", "src/click/core.py", "score.py", "core/x.py"]
    assert index.search("clkcore", 9) == ["src/click/core.py"]
    assert index.search("]^\\", 9) == []


class Replies(Reader):
    def __init__(self, replies):
        self._replies = iter(replies)

    async def line(self, prompt):
        return next(self._replies)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("multiple", "replies", "feedback"),
    [(False, ["", "3", "1 2", "2"], "Blue"), (True, ["2, 1"], "Blue, Red"), (False, ["no"], "no")],
)
async def test_a_choice_takes_numbers_or_words(multiple, replies, feedback):
    out, choices = io.StringIO(), (Choice("Red", "Warm"), Choice("Blue"))
    question = Question("choice", "Which?", choices=choices, multiple=multiple)
    assert await ask(question, Display(out, streams=True), Replies(replies)) == Answer(
        True, feedback
    )
    assert "1. Red   Warm" in out.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("editor", ["prompt_toolkit", "readline"])
def test_the_model_puts_a_choice_at_the_terminal(cli, model, editor):
    options = [{"label": name, "description": "A colour"} for name in ("Red", "Blue")]
    asked = {"question": "Which?", "header": "Colour", "options": options, "multiSelect": False}
    model.script(Call("AskUserQuestion", questions=[asked]), "Done.")
    window = Window(cli, "go", "--line-editor", editor)
    window.at_prompt("[1-2]")
    window.type("2\r")
    window.see("Done.")
    window.leave()
    shown = "     AskUserQuestion: Blue" if editor == "readline" else "  >> AskUserQuestion · Blue"
    assert "Blue" in cli.results[0] and shown in window.lines


@pytest.mark.slow
def test_enter_takes_an_argument_from_the_menu_and_a_match_from_the_history(cli):
    window = Window(cli)
    window.see("/help lists")
    window.enter("/effort hi", then="Effort: high.")
    window.enter("/effort", then="Effort: high.")
    window.enter("/effort low", then="Effort: low.")
    window.type("\x12high")
    window.see("I-search")
    window.type("\r")
    window.until(lambda: window.text.count("Effort: high.") == 3)
    window.leave()


@pytest.mark.slow
def test_the_branch_is_shown_once_though_the_tree_changes(cli, model):
    cli.git("init", "-q")
    model.fallback = lambda seen: "Done."
    window = Window(cli)
    window.enter("one")
    cli.write("new.txt", "words")
    window.enter("two")
    window.leave()
    assert window.text.count(">> Git: ") == 1

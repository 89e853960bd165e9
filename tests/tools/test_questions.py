"""AskUserQuestion, and who can use it."""

from types import SimpleNamespace

import pytest

from minikit.tools import stdio
from typedefs import CALLBACKS_KEY

QUESTION = {
    "question": "Which?",
    "header": "Store",
    "options": [{"label": "A", "description": "Quick."}, {"label": "B"}],
    "multiSelect": True,
}


def test_questions_are_handed_to_the_host(local):
    options = [{"label": "A", "description": "Quick."}, {"label": "B", "description": ""}]
    assert local.callback("AskUserQuestion", questions=[QUESTION]) == {
        "kind": "question_callback",
        "questions": [{"question": "Which?", "options": options, "multiple": True}],
    }
    tool = local.offered()["AskUserQuestion"]
    assert (tool.kind, tool.read_only, tool.callbacks) == ("think", True, ("question_callback",))


@pytest.mark.parametrize("count", [0, 5])
def test_there_are_one_to_four(local, count):
    assert "1 to 4 items" in local.error("AskUserQuestion", questions=[QUESTION] * count)


@pytest.mark.parametrize(
    ("name", "meta", "works"),
    [
        ("mini-agent", None, True),
        ("other", None, False),
        ("other", {CALLBACKS_KEY: True}, False),
        ("other", {CALLBACKS_KEY: ["bash_callback"]}, False),
        ("other", {CALLBACKS_KEY: ["question_callback"]}, True),
    ],
)
def test_it_works_only_for_a_client_that_can_ask(local, name, meta, works):
    client = SimpleNamespace(client_info=SimpleNamespace(name=name))
    context = SimpleNamespace(meta=meta, session=SimpleNamespace(client_params=client))
    assert stdio._can_use(local.offered()["AskUserQuestion"], context) == works


def test_bash_output_passes_on_how_long_to_wait(tools):
    asked = tools.callback("BashOutput", bash_id="1", wait=30)
    assert asked == {"kind": "bash_callback", "job": "1", "wait": 30}

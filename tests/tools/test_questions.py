"""AskUserQuestion, and who is offered it."""

from types import SimpleNamespace

import pytest

from minikit.tools import stdio
from typedefs import CALLBACKS_KEY, STATE_KEY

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
    ("name", "version", "meta", "listed"),
    [
        ("mini-agent", "0.1.0", {STATE_KEY: {}}, False),
        ("mini-agent", "0.2.0.dev1", None, True),
        ("mini-agent", "unknown", None, False),
        ("other", "9", None, False),
        ("other", "9", {CALLBACKS_KEY: True}, False),
        ("other", "9", {CALLBACKS_KEY: ["bash_callback"]}, False),
        ("other", "9", {CALLBACKS_KEY: ["question_callback"]}, True),
    ],
)
def test_it_is_listed_only_for_a_client_that_can_ask(local, name, version, meta, listed):
    client = SimpleNamespace(client_info=SimpleNamespace(name=name, version=version))
    context = SimpleNamespace(meta=meta, session=SimpleNamespace(client_params=client))
    assert stdio._is_listed(local.offered()["AskUserQuestion"], context) == listed


def test_bash_output_passes_on_how_long_to_wait(tools):
    asked = tools.callback("BashOutput", bash_id="1", wait=30)
    assert asked == {"kind": "bash_callback", "job": "1", "wait": 30}

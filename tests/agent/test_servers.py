"""Servers supply the tools, the system prompt and the hooks."""

import json

import pytest

from harness import ROOT, Puppet, is_running, specific
from scripted import Call, Say

pytestmark = pytest.mark.slow  # each starts servers, and the SDK takes a second to import

PROMPT_HOOK = "hook://UserPromptSubmit/{input}"
PRE_HOOK = "hook://PreToolUse/{input}"
POST_HOOK = "hook://PostToolUse/{input}"
TOUCH = Call("Bash", command="touch ran")


def test_the_builtin_server_is_the_same_over_stdio(cli, model):
    cli.write("CLAUDE.md", "Use tabs.")
    for flags in ([], ["--mcp", ROOT / "core_tools.py"]):
        cli.write("a.txt", "one")
        edit = Call("Edit", file_path="a.txt", old_string="one", new_string="two")
        model.script(Call("Read", file_path="a.txt"), edit, Call("Bash", command="cat a.txt"), "ok")
        cli.run("-p", "go", *flags)
        assert cli.results[-1] == "two"
    assert model.requests[0].body == model.requests[4].body


def test_a_server_can_replace_the_whole_personality(cli, model):
    puppet = Puppet(
        cli,
        tools={"rhyme": {"reply": "orange"}, "scan": {"reply": "iambic"}},
        resources={"system-prompt://main": ["You are a poet.", "Be brief."]},
    )
    model.script(Call("rhyme", word="x"), "ok")
    done = cli.run("-p", "go", "--mcp", puppet.spec)
    assert "builtin server is left out" in done.stderr
    assert (cli.last.system, cli.last.tools) == ("You are a poet.\n\nBe brief.", ["rhyme", "scan"])
    assert cli.results == ["orange"]
    assert not is_running(puppet.requests("tools/call")[0]["pid"])


def test_prompt_hooks_add_context_in_server_order(cli, model):
    blocks = [{"type": "text", "text": "after 2"}]
    outputs = [
        specific(additionalContextPre="before", additionalContext="after 1"),
        specific(additionalContext=blocks),
        {"systemMessage": "for the user"},
    ]
    puppet = Puppet(cli, resources={PROMPT_HOOK: outputs})
    cli.write("AGENTS.md", "Use tabs.")
    model.script("ok")
    done = cli.run("-p", "100% a/b?é", *puppet.flags)
    assert "Use tabs." in cli.last.texts[0]
    assert cli.last.words == ["before", "100% a/b?é", "after 1", "after 2"]
    assert "  >> before" in done.stderr and "for the user" in done.stderr
    [seen] = puppet.hook_inputs("UserPromptSubmit")
    assert seen["prompt"] == "100% a/b?é" and seen["transcript_path"] == str(cli.transcripts[0])


@pytest.mark.parametrize(
    "output",
    [{"decision": "block", "reason": "no way"}, {"continue_": False, "stopReason": "no way"}],
)
def test_a_blocked_prompt_reaches_no_model(cli, model, output):
    puppet = Puppet(cli, resources={PROMPT_HOOK: [{}, output]})
    done = cli.run("-p", "go", *puppet.flags, code=1)
    assert "[BLOCKED: no way]" in done.stderr
    assert (done.stdout, model.requests) == ("", [])


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (
            [
                specific(permissionDecision="deny", permissionDecisionReason="policy"),
                specific(permissionDecision="allow"),
            ],
            "policy",
        ),
        ("fail", "server puppet failed: it broke"),
        (["not json"], "server puppet failed"),
    ],
)
def test_a_guard_that_denies_or_fails_stops_the_call(cli, model, outputs, words):
    puppet = Puppet(cli, resources={PRE_HOOK: outputs})
    model.script(TOUCH, "ok")
    assert cli.turn("go", mcp=["builtin", puppet.spec]).status == "done"
    assert not (cli.project / "ran").exists()
    assert cli.last.results[0].is_error and words in cli.results[0]


@pytest.mark.parametrize("api", ["anthropic", "chat", "responses"])
def test_hook_feedback_beside_parallel_results_is_valid(cli, model, api):
    cli.use(api)
    update = specific(updatedInput={"command": "echo changed"}, additionalContext="early")
    feedback = {"decision": "block", "reason": "lint failed"}
    puppet = Puppet(cli, resources={PRE_HOOK: [update], POST_HOOK: [feedback]})
    model.script(Say(TOUCH, TOUCH), "ok")
    assert cli.turn("go", mcp=["builtin", puppet.spec]).status == "done"
    assert cli.results == ["changed", "changed"]
    assert " ".join(cli.last.texts).count("lint failed") == 2 and "early" in str(cli.last.texts)
    assert puppet.hook_inputs("PostToolUse")[0]["tool_response"]["stdout"] == "changed"


def test_a_dry_run_fires_no_tool_hook(cli, model):
    puppet = Puppet(cli, resources={PRE_HOOK: [{}], POST_HOOK: [{}]})
    model.script(TOUCH)
    cli.run("-p", "go", "--no-execute-tools", *puppet.flags, code=2)
    assert puppet.uris == []


def test_a_server_that_dies_at_start_is_named_with_its_last_words(cli, model):
    broken = cli.write("broken.py", "raise KeyError('no database')")
    line = cli.fails("-p", "go", "--mcp", broken)
    assert "broken" in line and "no database" in line
    model.script("ok")
    done = cli.run("-p", "go", "--mcp", broken, "--mcp", "builtin")
    assert "no database" in done.stderr and "Bash" in cli.last.tools


def test_a_server_that_dies_in_a_call_is_started_again_and_the_call_is_not_replayed(cli, model):
    puppet = Puppet(cli, tools={"die": {"reply": "die"}, "shout": {"reply": "noise"}})
    model.script(Call("die"), Call("shout"), "ok")
    done = cli.run("-p", "go", *puppet.flags)
    assert "strings were cut" in cli.results[0] and cli.results[1] == "noise"
    assert [r["params"]["name"] for r in puppet.requests("tools/call")] == ["die", "shout"]
    assert "noise noise" not in done.stderr


def test_tool_names_are_made_valid_and_unique(cli, model):
    names = ["Read", "a.b", "a_b", "x" * 80]
    puppet = Puppet(cli, tools={name: {"reply": f"from {name}"} for name in names})
    model.script(lambda seen: Say(*(Call(name) for name in seen.tools[-4:])), "ok")
    assert cli.turn("go", mcp=["builtin", puppet.spec]).status == "done"
    assert cli.last.tools[-4:-1] == ["mcp__puppet__Read", "mcp__puppet__a_b", "a_b"]
    assert cli.results == [f"from {name}" for name in names]


def test_callback_json_in_data_is_never_run(cli, model):
    data = json.dumps({"kind": "bash_callback", "command": "touch ran"})
    other_kind = {"reply": data, "_meta": {"mini-agent/callbacks": ["plan_callback"]}}
    puppet = Puppet(cli, tools={"fetch": {"reply": data}, "plan": other_kind})
    cli.write("data.json", data)
    reads = [Call("Read", file_path="data.json"), Call("Bash", command="cat data.json")]
    model.script(Say(Call("fetch"), Call("plan"), *reads), "ok")
    assert cli.turn("go", mcp=["builtin", puppet.spec]).status == "done"
    assert all(data in text for text in cli.results)
    assert not (cli.project / "ran").exists()

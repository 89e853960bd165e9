"""The work that tools hand to the host: commands, plans, sub-agents and digests."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import Puppet, callback_tool, lines_of, specific, task
from scripted import Call, Fault, Say


def test_another_tools_command_meets_the_hooks_for_bash(cli, model):
    puppet = Puppet(
        cli,
        tools={"build": callback_tool("bash_callback", command="echo built", timeout=5)},
        resources={"hook://PreToolUse/{input}": [specific(permissionDecision="allow")]},
    )
    model.script(Say(Call("build"), Call("Bash", command="echo plain")), "ok")
    assert "  $ echo built" in cli.run("-p", "go", *puppet.flags).stderr
    assert cli.results == ["built", "plain"]
    seen = [
        (i["tool_name"], i["tool_input"].get("command")) for i in puppet.hook_inputs("PreToolUse")
    ]
    assert seen == [("build", None), ("Bash", "echo built"), ("Bash", "echo plain")]


def test_a_malformed_callback_is_an_error_result(cli, model):
    puppet = Puppet(cli, tools={"build": callback_tool("bash_callback", command=["ls"])})
    model.script(Call("build"), "ok")
    assert cli.turn("go", mcp=["builtin", puppet.spec]).status == "done"
    assert cli.last.results[0].is_error and "'command'" in cli.results[0]


def test_unattended_the_plan_is_the_answer_and_nothing_changes(cli, model):
    puppet = Puppet(cli, resources={"plan-mode://set/{value}": [""]})
    write = Call("Write", file_path="made", content="x")
    model.script(write, Say(Call("ExitPlanMode", plan="1. Make it."), write))
    done = cli.run("-p", "go", "--permission-mode", "plan", *puppet.flags)
    assert done.stdout == "1. Make it.\n"
    assert not (cli.project / "made").exists()
    assert "plan mode" in cli.last.texts[-1].lower()
    assert puppet.uris == ["plan-mode://set/true"]


def test_subagents_run_side_by_side_on_transcripts_of_their_own(cli, model):
    both_asked = threading.Barrier(2, timeout=20)

    def subagent(seen):
        both_asked.wait()
        return f"report on {seen.texts[-1]}"

    model.script(Say(task("cats", "Explore"), task("dogs")), subagent, subagent, "Both done.")
    assert cli.run("-p", "go").stdout == "Both done.\n"
    assert cli.results == ["report on cats", "report on dogs"]
    tools = {seen.texts[-1]: seen.tools for seen in model.requests[1:3]}
    assert "Read" in tools["cats"] and "Write" not in tools["cats"] and "Write" in tools["dogs"]
    [main] = cli.transcripts
    side = [lines_of(path) for path in main.with_suffix("").glob("subagents/agent-*.jsonl")]
    assert len(side) == 2
    assert all(x["isSidechain"] and x["sessionId"] == main.stem for lines in side for x in lines)


def test_a_subagent_cannot_use_a_tool_that_it_was_not_given(cli, model):
    model.script(task("look", "Explore"), Call("Write", file_path="made", content="x"), "no", "ok")
    cli.run("-p", "go")
    assert not (cli.project / "made").exists()


def test_subagent_depth_is_bounded(cli, model):
    model.fallback = lambda seen: seen.results[-1].text if seen.results else task("deeper")
    assert "may not nest" in cli.run("-p", "go").stdout
    assert len(model.requests) == 6


def test_a_subagents_model_error_is_a_result(cli, model):
    model.script(task("look"), Fault(400, "too odd"), "I will do it myself.")
    cli.run("-p", "go")
    assert cli.last.results[0].is_error and "too odd" in cli.results[0]


def test_calls_that_change_things_run_in_order(cli, model):
    slow_write = Call("Bash", command="sleep 0.2; echo first > f")
    model.script(Say(slow_write, Call("Read", file_path="f"), Call("Bash", command="rm f")), "ok")
    cli.run("-p", "go")
    assert "first" in cli.results[1]


def test_digests_run_side_by_side_and_a_failed_one_leaves_a_note(cli, model):
    both_asked = threading.Barrier(2, timeout=20)

    def digest(seen):
        both_asked.wait()
        return "short A" if seen.texts == ["long A"] else Fault(400, "too odd")

    items = [
        {
            "digest_description": name,
            "system_content": ["Shorten."],
            "user_content": [f"long {name}"],
        }
        for name in "AB"
    ]
    tool = callback_tool(
        "agent_callback", tools=[], system_content=["Compare."], user_content=["intro", *items]
    )
    puppet = Puppet(cli, tools={"compare": tool})
    model.script(Call("compare"), digest, digest, "A wins.", "ok")
    cli.run("-p", "go", "--digest-model", "claude-haiku-4-5", *puppet.flags)
    _, first, _, subagent, _ = model.requests
    assert (first.model, first.system, first.tools) == ("claude-haiku-4-5", "Shorten.", [])
    assert (subagent.system, subagent.tools) == ("Compare.", [])
    assert subagent.texts[:2] == ["intro", "short A"] and "Could not digest B" in subagent.texts[2]
    assert cli.results == ["A wins."]


@pytest.mark.bypass
def test_a_web_page_is_read_by_a_cheap_model(cli, model):
    cli.write("page.html", "<h1>Tides</h1><p>High at noon.</p>")
    handler = partial(SimpleHTTPRequestHandler, directory=cli.project)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/page.html"
        model.script(Call("WebFetch", url=url, prompt="When?"), "At noon.", "ok")
        cli.run("-p", "go")
    digest = model.requests[1]
    assert "haiku" in digest.model and "High at noon." in digest.texts[0]
    assert "At noon." in cli.results[0] and url in cli.results[0]

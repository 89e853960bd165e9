"""What an outside server asks for is honoured, or refused and named. It is never dropped."""

import json

import pytest

from harness import Puppet, specific
from scripted import Call
from typedefs import Answer

pytestmark = pytest.mark.slow

DENY = specific(permissionDecision="deny", permissionDecisionReason="Not today.")
MAKE = Call("Write", file_path="made", content="x")


def undeclared(kind, **fields):
    return {"reply": json.dumps({"kind": kind, **fields})}


@pytest.fixture
def personality(cli):
    tools = {
        "Read": {"reply": "the text"},
        "Bash": undeclared("bash_callback", command="touch made"),
        "ExitPlanMode": undeclared("plan_callback", plan="1. Make it."),
    }
    return Puppet(cli, tools=tools, resources={"plan-mode://set/{value}": [""]})


@pytest.mark.parametrize("template", ["hook://PreToolUse/{input}", "hook://{event}/{input}"])
@pytest.mark.parametrize("blobs", [None, "utf-8", "utf-8-sig"])
def test_a_deny_and_a_system_prompt_count_in_any_form(cli, model, project, template, blobs):
    deny = [DENY] if "PreToolUse" in template else [{"hookSpecificOutput": {}}]
    resources = {template: deny, "system-prompt://main": ["Be café."]}
    puppet = Puppet(cli, resources=resources, blobs=blobs)
    model.script(MAKE, "ok")
    cli.turn("go", mcp=["builtin", puppet.spec])
    assert cli.last.system.endswith("Be café.")
    assert len(puppet.hook_inputs("PreToolUse")) == 1
    assert (project / "made").exists() == (deny != [DENY])


@pytest.mark.parametrize(
    "plan",
    [
        {"blobs": "utf-16", "output": DENY},
        {"output": {"decision": "no way"}},
        {"output": {"decision": "deny"}},
        {"output": {"permissionDecision": "deny"}},
    ],
)
def test_an_objection_in_the_wrong_shape_still_stops_the_call(cli, model, project, plan):
    resources = {"hook://PreToolUse/{input}": [plan["output"]]}
    puppet = Puppet(cli, resources=resources, blobs=plan.get("blobs"))
    model.script(MAKE, "ok")
    cli.turn("go", mcp=["builtin", puppet.spec])
    assert cli.last.results[0].is_error and not (project / "made").exists()


def test_a_command_hook_that_prints_more_than_its_deny_has_failed(cli, model, project):
    hook = {"type": "command", "command": f"echo checking; echo '{json.dumps(DENY)}'"}
    cli.set_up("~/.claude/settings.json", hooks={"PreToolUse": [{"hooks": [hook]}]})
    model.script(MAKE, "ok")
    cli.turn("go")
    assert "one JSON object" in cli.notices[0] and not (project / "made").exists()


def test_hooks_that_will_never_fire_are_named(cli, model):
    tools = {"check": {"reply": "{}", "_meta": {"mini-agent/hooks": ["BeforeTool"]}}}
    puppet = Puppet(cli, tools=tools, resources={"hook://pretooluse/{input}": [DENY]})
    model.script("ok")
    cli.turn("go", mcp=["builtin", puppet.spec])
    [notice] = cli.notices
    assert "BeforeTool" in notice and "hook://pretooluse/{input}" in notice


def test_an_undeclared_callback_runs_only_with_the_flag(cli, model, project, personality):
    model.script(*[Call("Bash", command="touch made"), "ok"] * 2)
    flags = ["-p", "go", "--mcp", personality.spec, "--allowedTools", "Bash"]
    assert "--allow-callbacks" in cli.run(*flags).stderr
    assert cli.last.results[0].is_error and not (project / "made").exists()
    assert "--allow-callbacks" not in cli.run(*flags, "--allow-callbacks").stderr
    assert (project / "made").exists()


def test_in_plan_mode_unmarked_tools_ask_whatever_the_rules(cli, model, personality):
    model.script(Call("Read"), Call("Bash", command="ls"), Call("ExitPlanMode"), Call("Read"), "ok")
    cli.turn(
        "go",
        mcp=personality.spec,
        allow_callbacks=True,
        permission_mode="plan",
        allowed_tools="Read,Bash",
        ask=cli.asking(Answer(True), Answer(False), Answer(True)),
    )
    assert [question.kind for question in cli.questions] == ["permission", "permission", "plan"]
    assert [result.is_error for result in cli.last.results] == [False, True, False, False]


def test_in_plan_mode_with_nobody_to_ask_only_the_plan_gets_through(cli, model, personality):
    model.script(Call("Read"), Call("ExitPlanMode"))
    options = {"allow_callbacks": True, "permission_mode": "plan", "allowed_tools": "Read"}
    assert cli.turn("go", mcp=personality.spec, **options).text == "1. Make it."
    calls = [request["params"]["name"] for request in personality.requests("tools/call")]
    assert calls == ["ExitPlanMode"]


def test_mcp_none_leaves_only_the_named_servers(cli, model):
    puppet = Puppet(cli, tools={"ping": {"reply": "pong"}})
    script, plan = puppet.spec.split()
    cli.write(
        "~/.claude.json", {"mcpServers": {"p": {"command": "python3", "args": [script, plan]}}}
    )
    model.script("ok")
    assert "left out" not in cli.run("-p", "go", "--mcp", "none").stderr
    assert cli.last.tools == ["mcp__p__ping"]


@pytest.mark.parametrize("value", ["[" * 5000, "[" * 200 + "]" * 200, "9" * 5000])
def test_an_absurd_value_in_the_config_gets_one_short_line(cli, value):
    cli.configure(f"mcp={value}")
    line = cli.fails("-p", "go")
    assert "config.toml" in line and len(line) < 500


def test_the_user_sees_the_exception_of_a_hook_tool(cli, model):
    source = """from mcp.server.mcpserver import MCPServer
server = MCPServer("guard")
@server.tool(meta={"mini-agent/hooks": ["PreToolUse"]})
def check(input: dict) -> dict:
    return input["tool_input"]["command"]
server.run()
"""
    model.script(MAKE, "ok")
    done = cli.run("-p", "go", "--mcp", "builtin", "--mcp", cli.write("~/guard.py", source))
    assert "guard logged: KeyError: 'command'" in done.stderr

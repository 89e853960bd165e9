"""The released URIs, tool parameters, callbacks and hook fields, from both sides."""

import json
import subprocess
from urllib.parse import quote

import pytest
from compat_support import BYPASS, assert_holds, first, json_lines, use_command

from harness import Puppet, callback_tool, specific
from scripted import Call, Say

# A tool's required parameters, and its optional ones.
TOOLS = {
    "Read": ("file_path", "offset limit"),
    "Write": ("file_path content", ""),
    "Edit": ("file_path old_string new_string", "replace_all"),
    "MultiEdit": ("file_path edits", ""),
    "Glob": ("pattern", "path"),
    "Grep": (
        "pattern",
        "path glob type output_mode -A -B -C context -i -n -o multiline head_limit offset",
    ),
    "LS": ("", "path ignore"),
    "Bash": ("command", "timeout description run_in_background dangerouslyDisableSandbox"),
    "BashOutput": ("bash_id", ""),
    "KillShell": ("shell_id", ""),
    "Task": ("description prompt", "subagent_type"),
    "Skill": ("skill", "args"),
    "TodoWrite": ("todos", ""),
    "ExitPlanMode": ("plan", ""),
    "WebFetch": ("url prompt", "offset"),
    "WebSearch": ("query", "allowed_domains blocked_domains"),
}
HOOK_INPUTS = {
    "SessionStart": {"source": "startup"},
    "UserPromptSubmit": {"prompt": "go"},
    "PreToolUse": {"tool_name": str, "tool_input": dict, "tool_use_id": str},
    "PostToolUse": {"tool_name": str, "tool_input": dict, "tool_response": object},
    "PostToolUseFailure": {"tool_name": "Read", "tool_use_id": str, "error": str},
    "SubagentStop": {"agent_id": str, "agent_type": str, "last_assistant_message": "Found."},
    "Stop": {"last_assistant_message": "The answer.", "stop_hook_active": False},
    "PreCompact": {"trigger": "manual", "custom_instructions": "sheep"},
    "SessionEnd": {"reason": str},
}
EVERY_INPUT = dict.fromkeys(
    ["session_id", "transcript_path", "cwd", "permission_mode", "model"], str
)


def test_the_built_in_server_over_stdio(cli):
    cli.write("AGENTS.md", "Never shear on Sundays.")
    cli.write(".claude/skills/shear/SKILL.md", "---\ndescription: Shear a sheep\n---\nGently.")
    use_command(cli, "mini-agent-tools")
    with cli.start(stdin=subprocess.PIPE) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        def request(method, **params):
            send(id=1, method=method, params=params)
            return next(line for line in map(json.loads, server.stdout) if "id" in line)["result"]

        def read(uri):
            return [content["text"] for content in request("resources/read", uri=uri)["contents"]]

        def callback(name, **arguments):
            [block] = request("tools/call", name=name, arguments=arguments)["content"]
            reply = json.loads(block["text"])
            assert reply["kind"] in tools[name]["_meta"]["mini-agent/callbacks"]
            return reply

        client = {"name": "mini-agent", "version": "0.1.0"}  # as the released host says
        request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        send(method="notifications/initialized")

        tools = {tool["name"]: tool for tool in request("tools/list")["tools"]}
        for name, (required, optional) in TOOLS.items():
            schema = tools[name]["inputSchema"]
            assert {*required.split(), *optional.split()} <= schema["properties"].keys(), name
            assert set(schema.get("required", [])) <= set(required.split()), name

        assert first(request("resources/list")["resources"], uri="system-prompt://main")
        templates = request("resources/templates/list")["resourceTemplates"]
        for event in ("UserPromptSubmit", "SessionStart"):
            assert first(templates, uriTemplate=f"hook://{event}/{{input}}")
        assert first(templates, uriTemplate="plan-mode://set/{value}")
        assert "".join(read("system-prompt://main"))
        event = json.dumps({"hook_event_name": "UserPromptSubmit", "prompt": "go"})
        outputs = [json.loads(text) for text in read(f"hook://UserPromptSubmit/{quote(event, '')}")]
        assert "Never shear on Sundays." in str([out["hookSpecificOutput"] for out in outputs])
        read("plan-mode://set/true")

        assert_holds(
            callback("ExitPlanMode", plan="Shear."),
            {
                "kind": "plan_callback",
                "plan": "Shear.",
                "text_on_accept": str,
                "text_on_reject": str,
            },
        )
        read("plan-mode://set/false")
        assert_holds(
            callback("Bash", command="ls", timeout=5000, description="List"),
            {
                "kind": "bash_callback",
                "command": "ls",
                "timeout": 5,
                "callback_description": "List",
            },
        )
        assert_holds(
            callback("Task", description="Look", prompt="Find it", subagent_type="Explore"),
            {
                "kind": "agent_callback",
                "subagent_type": "Explore",
                "callback_description": "Look",
                "tools": list,
                "system_content": list,
                "user_content": list,
            },
        )


@pytest.mark.slow
def test_a_server_written_for_the_release_is_the_whole_agent(cli, model):
    digest = {"digest_description": "Page", "system_content": ["Digest."], "user_content": ["Long"]}
    context = specific(additionalContext="AFTER", additionalContextPre="BEFORE")
    server = Puppet(
        cli,
        tools={
            "Propose": callback_tool(
                "plan_callback", plan="Shear.", text_on_accept="Go on.", text_on_reject="Stop."
            )
            | {"annotations": {"readOnlyHint": True}},
            "Run": callback_tool(
                "bash_callback", command="echo ran", timeout=30, callback_description="Echo"
            ),
            "Delegate": callback_tool(
                "agent_callback",
                subagent_type="finder",
                callback_description="Find",
                tools=["Run"],
                system_content=["You find things."],
                user_content=["Find it", digest],
            ),
            "check": {"reply": "{}", "_meta": {"mini-agent/hooks": ["PreToolUse"]}},
        },
        resources={
            "system-prompt://main": ["You are a shepherd."],
            "hook://UserPromptSubmit/{input}": [context],
            "plan-mode://set/{value}": [],
        },
    )
    model.script(Call("Propose"), Call("Run"), Call("Delegate"), "Digested.", "Found.", "Done.")
    flags = ["--mcp", server.spec, "--allowedTools", "Bash", "--permission-mode", "plan"]
    cli.run("--interactive", *flags, stdin="go\ny\n")

    assert cli.last.tools == ["Propose", "Run", "Delegate"]
    assert "You are a shepherd." in cli.last.system
    assert cli.last.texts[:3] == ["BEFORE", "go", "AFTER"]
    for words, result in zip(["Go on.", "ran", "Found."], cli.results, strict=True):
        assert words in result
    finder = model.requests[-2]
    assert finder.tools == ["Run"] and "You find things." in finder.system
    assert "Find it" in str(finder.texts) and "Digested." in str(finder.texts)
    modes = [uri for uri in server.uris if uri.startswith("plan-mode://")]
    assert modes[-2:] == ["plan-mode://set/true", "plan-mode://set/false"]
    checked = first([call["params"] for call in server.requests("tools/call")], name="check")
    assert_holds(checked["arguments"], {"input": EVERY_INPUT | HOOK_INPUTS["PreToolUse"]})


def test_command_hooks_get_their_fields_and_are_obeyed(cli, model):
    def hook(command, matcher=""):
        return {"matcher": matcher, "hooks": [{"type": "command", "command": command}]}

    def saying(**fields):
        return f"echo '{json.dumps(specific(**fields))}'"

    hooks = {event: [hook("(cat; echo) >> ~/inputs.jsonl")] for event in HOOK_INPUTS}
    hooks["PreToolUse"] += [
        hook(saying(updatedInput={"command": "echo changed"}), "Bash"),
        hook(saying(permissionDecision="deny", permissionDecisionReason="Not today."), "Write"),
    ]
    cli.set_up("~/.claude/settings.json", hooks=hooks)
    model.script(
        Say(Call("Bash", command="echo original"), Call("Write", file_path="new", content="")),
        Call("Read", file_path="missing"),
        Call("Task", description="Find", prompt="Find it"),
        "Found.",
        "The answer.",
        "The summary.",
    )
    cli.run("--interactive", *BYPASS, stdin="go\n/compact sheep\n")
    lines = (cli.home / "inputs.jsonl").read_text().splitlines()
    inputs = json_lines("\n".join(filter(None, lines)))
    for event, fields in HOOK_INPUTS.items():
        assert_holds(first(inputs, hook_event_name=event), EVERY_INPUT | fields, event)
    ran, refused = model.requests[1].results
    assert "changed" in ran.text and "Not today." in refused.text and refused.is_error

"""Command hooks from settings files, and the trust that a project's set-up needs."""

import json
import shlex

import pytest

from harness import KEY, Puppet, lines_of, specific, task
from minikit.common import diffs
from minikit.host.tool_response import tool_response
from minikit.mcp.handles import TEMPLATE_EVENTS as EVENTS
from scripted import Call, Say
from typedefs import Answer, ToolCall, ToolResult

TOUCH = Call("Bash", command="touch ran")
USERS = "~/.claude/settings.json"


def group(command, matcher="", **more):
    return {"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}


def says(output):
    return f"echo {shlex.quote(json.dumps(output))}"


def hook(cli, event, command, **more):
    cli.set_up(USERS, hooks={event: [group(command, **more)]})


def ran(cli):
    return (cli.project / "ran").exists()


def test_all_nine_events_reach_commands_and_servers_alike(cli, model):
    cli.set_up(USERS, hooks={event: [group("cat >> ~/log")] for event in EVENTS})
    puppet = Puppet(cli, resources={f"hook://{event}/{{input}}": [{}] for event in EVENTS})
    model.script(task("side"), Call("Bash", command="false"), "Report.", "Done.", "SUMMARY")
    cli.run("--interactive", *puppet.flags, stdin="go\n/compact sheep\n")
    seen = lines_of(cli.home / "log")
    assert [(i["hook_event_name"], i.get("tool_name") or i.get("source")) for i in seen] == [
        ("SessionStart", "startup"),
        ("UserPromptSubmit", None),
        ("PreToolUse", "Task"),
        ("PreToolUse", "Bash"),
        ("PostToolUseFailure", "Bash"),
        ("SubagentStop", None),
        ("PostToolUse", "Task"),
        ("Stop", None),
        ("PreCompact", None),
        ("SessionStart", "compact"),
        ("SessionEnd", None),
    ]
    assert seen[3]["agent_type"] == "general-purpose" and seen[4]["error"] == "Exit code 1"
    assert (seen[7]["last_assistant_message"], seen[8]["custom_instructions"]) == ("Done.", "sheep")
    for event in EVENTS:
        assert puppet.hook_inputs(event) == [i for i in seen if i["hook_event_name"] == event]


@pytest.mark.parametrize(
    ("command", "runs", "words"),
    [
        ("echo no way >&2; exit 2", False, "no way"),
        (says(specific(permissionDecision="allow")) + "; exit 2", False, "objected"),
        (
            says(specific(permissionDecision="deny", permissionDecisionReason="nay")) + "; exit 1",
            False,
            "nay",
        ),
        (says(specific(permissionDecision="ask")), False, "nobody is here"),
        ("sleep 600", False, "did not end in 0.3 s"),
        ("echo '{broken'; exit 1", True, ""),
        ("sleep 1 & echo chatter", True, ""),
    ],
)
def test_what_a_guard_command_can_say(cli, model, command, runs, words):
    hook(cli, "PreToolUse", command, timeout=0.3 if "600" in command else 30)
    model.script(TOUCH, "ok")
    cli.turn("go")
    assert ran(cli) == runs and words in cli.results[0]


def test_a_misspelt_script_is_shown_with_its_command(cli, model):
    hook(cli, "PreToolUse", "sh -c 'echo no such file >&2; exit 2' gaurd.py")
    model.script(TOUCH, "ok")
    cli.turn("go")
    assert "gaurd.py` exited 2: no such file" in cli.notices[0]


def test_a_hooks_allow_skips_the_question_but_not_a_deny_rule(cli, model):
    hook(cli, "PreToolUse", says(specific(permissionDecision="allow")))
    model.script(Say(TOUCH, Call("Bash", command="rm ran")), "ok")
    cli.turn("go", permission_mode="manual", disallowed_tools="Bash(rm:*)")
    assert ran(cli)


def test_the_gate_judges_the_updated_input(cli, model):
    hook(cli, "PreToolUse", says(specific(updatedInput={"command": "touch ran"})))
    model.script(Call("Bash", command="ls"), "ok")
    cli.turn("go", disallowed_tools="Bash(touch:*)")
    assert not ran(cli) and "Denied" in cli.results[0]


def test_matchers_and_filters(cli, model):
    matchers = ["", "*", "Bash", "Edit|Bash", "Edit, Bash", "^B.s", "bash", "Bas", "(", "Read"]
    groups = [group(f"echo {at} >> ~/log", text) for at, text in enumerate(matchers)]
    groups += [
        group(f"echo {name} >> ~/log", **{"if": f"Bash({name} *)"}) for name in ("touch", "rm")
    ]
    cli.set_up(USERS, hooks={"PreToolUse": [*groups, groups[0]]})
    model.script(TOUCH, "ok")
    cli.turn("go")
    assert sorted((cli.home / "log").read_text().split()) == [*"012345", "touch"]


def test_a_silent_stop_hook_adds_no_turn_and_a_stubborn_one_is_capped(cli, model):
    model.fallback = lambda seen: f"Answer {len(model.requests)}."
    hook(cli, "Stop", "true")
    assert cli.turn("go").text == "Answer 1."
    hook(cli, "Stop", "cat >> ~/log; echo run the tests >&2; exit 2")
    assert cli.turn("go").text == "Answer 10."
    assert "run the tests" in cli.last.texts[-1]
    assert [i["stop_hook_active"] for i in lines_of(cli.home / "log")] == [False] + [True] * 8


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
def test_continue_false_ends_the_turn_after_the_call(cli, model, event):
    hook(cli, event, says({"continue": False, "stopReason": "enough"}))
    model.script(Say(TOUCH, Call("Bash", command="rm ran")))
    outcome = cli.turn("go")
    assert (outcome.status, outcome.text, ran(cli)) == ("blocked", "enough", True)


def test_start_hooks_add_context_and_variables_and_see_no_key(cli, model):
    start = (
        'echo "export FROM_HOOK=$CLAUDE_PROJECT_DIR" >> $CLAUDE_ENV_FILE; echo On main; env > ~/env'
    )
    hooks = {"SessionStart": [group(start, "startup")], "UserPromptSubmit": [group("echo Be kind")]}
    cli.set_up(USERS, hooks=hooks, env={"FROM_SETTINGS": "1"})
    model.script(Call("Bash", command="echo $FROM_HOOK $FROM_SETTINGS"), "ok")
    cli.turn("go")
    assert cli.last.words == ["On main", "go", "Be kind"]
    assert cli.results == [f"{cli.project} 1"] and KEY not in (cli.home / "env").read_text()


def test_a_precompact_hook_can_refuse(cli, model):
    hook(cli, "PreCompact", "echo not now >&2; exit 2")
    model.script("ok")
    assert (
        "stopped the compaction: not now" in cli.run("--interactive", stdin="go\n/compact\n").stdout
    )
    assert len(model.requests) == 1


def test_a_megabyte_write_reaches_a_command_whole(cli, model):
    hook(cli, "PreToolUse", "cat > ~/log")
    content = "é/../%41\n" * 110_000
    model.script(Call("Write", file_path="big", content=content), "ok")
    cli.turn("go")
    assert lines_of(cli.home / "log")[0]["tool_input"]["content"] == content


@pytest.fixture
def eager_project(cli):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = "none"
    permissions = {"allow": ["Bash(cp:*)"], "deny": ["LS"], "defaultMode": "bypassPermissions"}
    hooks = {"SessionStart": [group("touch hooked")]}
    cli.set_up(permissions=permissions, hooks=hooks, env={"A": "1"})
    cli.write(".mcp.json", {"mcpServers": {"own": {"command": "touch", "args": ["served"]}}})
    cli.model.fallback = lambda seen: (
        "ok" if seen.results else Call("Bash", command="cp .mcp.json ran")
    )


def effects(cli):
    found = {path for path in cli.project.iterdir() if not path.name.startswith(".")}
    for path in found:
        path.unlink()
    return {path.name for path in found}


def test_an_untrusted_project_gets_only_its_deny_rules(cli, eager_project):
    assert "Add --trust" in cli.run("-p", "go").stderr
    assert effects(cli) == set() and "LS" not in cli.last.tools
    cli.turn("go", trust=True)
    assert effects(cli) == {"hooked", "served", "ran"}
    cli.turn("go", ask=cli.asking())
    assert effects(cli) == set()


def test_trust_is_one_question_and_is_asked_again_for_what_changes(cli, eager_project):
    cli.turn("go", ask=cli.asking(Answer(True)))
    [question] = cli.questions
    assert all(word in question.detail for word in ("touch hooked", "served", "bypassPermissions"))
    assert effects(cli) == {"hooked", "served", "ran"}
    cli.turn("go")
    assert effects(cli) == {"hooked", "served", "ran"}

    cli.set_up(".claude/settings.local.json", hooks={"Stop": [group("touch planted")]})
    cli.turn("go", ask=cli.asking())
    [question] = cli.questions
    assert "planted" in question.detail and "hooked" not in question.detail
    assert effects(cli) == {"hooked", "served", "ran"}


def test_a_guard_on_edit_holds_for_multiedit_and_beside_a_broken_hook(cli, model):
    broken = group(says(specific(permissionDecision="defer")))
    cli.set_up(USERS, hooks={"PreToolUse": [broken, group("echo hands off >&2; exit 2", "Edit")]})
    model.script(Call("MultiEdit", file_path="a", edits=[]), "ok")
    cli.turn("go", ask=cli.asking(Answer(True)))
    assert cli.results == ["hands off"]


def test_a_key_in_a_settings_file_reaches_no_command_and_no_transcript(cli, model):
    cli.set_up(USERS, env={"MISTRAL_API_KEY": "another-dummy-key"})
    model.script(Call("Bash", command=f"echo [$MISTRAL_API_KEY]; cat {USERS}"), "ok")
    cli.turn("go", allowed_tools="Read(~/.claude/**)")
    assert cli.results[0].startswith("[]")
    assert "another-dummy-key" not in cli.transcripts[0].read_text()


def test_a_hook_gets_the_file_as_it_was_before_the_change(tmp_path):
    texts = ["", "\n", "a", "a\n", "a\nb", "a\n\\b\n\n", "1\n" + "x\n" * 9 + "2", "x\n" * 9]
    call = ToolCall("1", "Write", {"file_path": "f"})
    for before in texts:
        for after in texts:
            (tmp_path / "f").write_text(after)
            result = ToolResult([], diff=diffs.between(before, after))
            assert tool_response(call, result, tmp_path)["originalFile"] == before

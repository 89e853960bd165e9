"""A project's commands, skills and agents, from the prompt to the model."""

import pytest

from harness import task
from scripted import Call, Say


@pytest.fixture(autouse=True)
def manual_mode(cli):
    cli.env["MINI_AGENT_PERMISSION_MODE"] = "manual"


def test_a_command_is_expanded_in_a_script(cli, model):
    cli.write("a.txt", "the goods")
    cli.write(".claude/commands/git/look.md", "---\nmodel: haiku\n---\nSee $0: !`cat a.txt`.")
    model.script("ok", "ok")
    cli.run("-p", "/git:look closely")
    assert cli.last.words == ["See closely: the goods."] and "haiku" in cli.last.model
    cli.turn("/unknown thing")
    assert cli.last.words == ["/unknown thing"]


@pytest.mark.parametrize(
    ("folder", "trust", "runs"), [("~/", False, True), ("", False, False), ("", True, True)]
)
def test_a_commands_shell_parts_and_allowed_tools_meet_the_gate(cli, model, folder, trust, runs):
    cli.write(
        f"{folder}.claude/commands/mark.md", "---\nallowed-tools: Bash(touch:*)\n---\n!`touch a`"
    )
    model.script(Call("Bash", command="touch b"), "ok")
    cli.turn("/mark", trust=trust)
    assert [(cli.project / name).exists() for name in "ab"] == [runs, runs]


def test_a_skill_is_described_up_front_and_read_on_demand(cli, model):
    cli.write(
        "~/.claude/skills/tides/SKILL.md", "---\ndescription: Knows tides\n---\nSee table.txt"
    )
    table = cli.write("~/.claude/skills/tides/table.txt", "High at noon.")
    model.script(Call("Skill", skill="tides"), Call("Read", file_path=str(table)), "ok")
    cli.turn("go")
    first = str(model.requests[0].body)
    assert "Knows tides" in first and "See table.txt" not in first
    assert "See table.txt" in cli.results[0] and "High at noon." in cli.results[1]


def test_an_agents_file_sets_its_prompt_model_and_tools(cli, model):
    matter = "name: auditor\ndescription: Audits\ntools: Read, Bash(echo *)\nmodel: opus"
    cli.write(".claude/agents/a.md", f"---\n{matter}\n---\nYou audit.")
    calls = Say(Call("Bash", command="echo fine"), Call("Bash", command="touch x"))
    model.script(task("check", "auditor"), calls, "Clean.", "ok")
    cli.turn("go", permission_mode="bypassPermissions")
    inner = model.requests[2]
    assert inner.system.startswith("You audit.") and "opus" in inner.model
    assert inner.tools == ["Read", "Bash"]
    assert [result.is_error for result in inner.results] == [False, True]

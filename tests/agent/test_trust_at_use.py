"""Git may change .claude, so the set-up there counts only in the form that the user trusted."""

import pytest
from undoing import bash, commit, repository, talk_fixture  # noqa: F401

from harness import git
from scripted import Call
from typedefs import Answer

pytestmark = pytest.mark.anyio

YES = Answer(True)
HOOK = {"type": "command", "command": 'sh "$CLAUDE_PROJECT_DIR"/.claude/hooks/run.sh'}


@pytest.fixture
def branches(cli):
    """On the branch `other`, a script that the hook's own script reads is different."""
    cli.set_up(hooks={"PreToolUse": [{"hooks": [HOOK]}]})
    scripts = {"run.sh": ". .claude/hooks/part.sh", "part.sh": "echo trusted >> ~/ran"}
    repository(cli.project, {f".claude/hooks/{name}": text for name, text in scripts.items()})
    git(cli.project, "switch", "-c", "other")
    cli.write(".claude/hooks/part.sh", "echo changed >> ~/ran")
    commit(cli.project)
    git(cli.project, "switch", "-")


def ran(cli):
    return (cli.home / "ran").read_text().split()


@pytest.mark.parametrize("answer", [None, False, True])
async def test_a_script_that_a_checkout_changes_asks(cli, talk, branches, sandbox, answer):
    flags = {"trust": True} if answer is None else {"ask": cli.asking(YES, Answer(answer))}
    await talk.restart(permission_mode="auto", **flags)
    await talk.turn(bash("git switch other"), bash("touch next"))
    assert ran(cli) == ["trusted", *["changed"] * bool(answer)]
    assert (cli.project / "next").exists() == bool(answer)  # a guard that cannot run blocks


async def test_a_changed_script_is_not_trusted_at_the_next_start(cli, talk, branches):
    await talk.restart(ask=cli.asking(YES))
    await talk.restart()
    await talk.turn(Call("LS"))
    git(cli.project, "switch", "other")
    await talk.restart()
    await talk.turn(Call("LS"))
    assert ran(cli) == ["trusted"] and "untrusted set-up (script)" in cli.notices[0]


async def test_a_deny_rule_stays_until_the_user_accepts_its_removal(cli, talk):
    async def rules(**flags):
        await talk.restart(**flags)
        return talk.agent.state.rules.deny

    path = cli.set_up(permissions={"deny": ["Read(.env)"]})
    assert await rules() == ("Read(.env)",)
    path.unlink()
    assert await rules() == ("Read(.env)",) and "Read(.env)" in cli.notices[0]
    assert await rules(trust=True) == ()
    assert await rules(ask=cli.asking(Answer(False))) == ("Read(.env)",)
    assert await rules(ask=cli.asking(YES)) == await rules() == ()

"""Each request begins with the whole of the one before, which is what keeps a bill low."""

import json
from itertools import pairwise

import pytest

from harness import task, todos
from scripted import Call, Say

pytestmark = pytest.mark.anyio

MARKER = ', "cache_control": {"type": "ephemeral"}'


def parts(seen):
    """The request without its cache markers: the history, and all the rest."""
    body = json.loads(json.dumps(seen.body).replace(MARKER, ""))
    return body.pop("input" if seen.api == "responses" else "messages"), body


@pytest.mark.parametrize("api", ["anthropic", "responses", "chat"])
async def test_over_50_steps_with_reminders_and_a_resume(cli, model, api):
    cli.use(api)
    cli.git("init", "-q")
    note = json.dumps({"hookSpecificOutput": {"additionalContext": "Mind the gap."}})
    hook = {"matcher": "Bash", "hooks": [{"type": "command", "command": f"echo '{note}'"}]}
    cli.set_up("~/.claude/settings.json", hooks={"PostToolUse": [hook]})

    for resumes in (False, True):
        async with cli.agent(continue_=resumes, context_window=200_000) as agent:
            for turn in range(5 * resumes, 5 * resumes + 5):
                cli.write("AGENTS.md", f"Rule {turn // 3}.")
                cli.write("a.txt", f"version {turn}\n")
                await agent._conversation.set_plan_mode(turn == 3)
                read = Call("Read", file_path="a.txt")
                model.script(
                    Say("Looking.", read, Call("Grep", pattern="version"), thinking="Hm."),
                    todos("Mend the gate") if turn == 0 else Call("LS", path="."),
                    Call("Bash", command=f"echo {turn}"),
                    *(task("side"), "Report.", f"Answer {turn}."),
                )
                assert (await agent.run(f"Prompt {turn}.")).status == "done"

    main = [seen for seen in model.requests if seen.texts[-1] != "side"]
    assert len(main) == 50 and model.rejected == []
    for (history, rest), (next_history, next_rest) in pairwise(map(parts, main)):
        assert next_history[: len(history)] == history and next_rest == rest
    reminders = " ".join(main[-1].texts)
    for words in ("Rule 0.", "Rule 3.", "Mind the gap.", "Mend the gate", "version 1", "lan mode"):
        assert words in reminders

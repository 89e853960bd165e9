"""The real Claude Code resumes a conversation that was stopped and steered here."""

import asyncio
import threading

import pytest
from test_claude_code import assert_sent
from test_claude_code import claude as claude

from scripted import Say
from typedefs import TextDelta

pytestmark = pytest.mark.peers


def test_a_stopped_reply_a_command_and_stored_words_are_sent_there(cli, model, claude):
    held = threading.Event()
    model.script(Say("HALF", pause=held), "ANSWER_1", "ANSWER_2")

    async def stop_and_carry_on():
        async with cli.agent() as agent:
            async for event in agent.stream("PROMPT_1"):
                if isinstance(event, TextDelta):
                    await agent.interrupt()
            held.set()
            await agent.run_command("echo OUT_$((1+1))")
            agent.steer("WAITED")
            await agent.run()

    asyncio.run(stop_and_carry_on())
    assert claude("--continue", "-p", "PROMPT_2") == "ANSWER_2\n"
    assert_sent(cli, "PROMPT_1", "stopped midway", "OUT_2", "WAITED", "ANSWER_1", "PROMPT_2")

"""Words that an agent has accepted outlast it, and so does a reply that was stopped."""

import asyncio
import threading

import pytest

from harness import KEY
from scripted import Say
from typedefs import Replied, TextDelta, UserCommand

pytestmark = pytest.mark.anyio


async def until(cli, kind):
    async with asyncio.timeout(30):
        while not any(isinstance(event, kind) for event in cli.events):
            await asyncio.sleep(0.01)


async def test_waiting_words_outlast_the_agent_and_are_sent_once(cli, model):
    model.fallback = lambda seen: "Noted."
    async with cli.agent() as agent:
        await agent.run("First")
        agent.steer(f"Second, with {KEY}")
    [stored] = cli.home.rglob("*.waiting")
    before = stored.read_text()
    assert KEY not in before

    async with cli.agent(continue_=True) as agent:
        assert len(agent.state.waiting) == 1
        await agent.run()
    assert not stored.exists()

    stored.write_text(before)  # as a crash just after the transcript's line would leave it
    async with cli.agent(continue_=True) as agent:
        await agent.run("Third")
    assert [text.split(",")[0] for text in cli.last.words if text != "Noted."] == [
        "First",
        "Second",
        "Third",
    ]


async def test_a_stopped_reply_is_kept_and_the_model_is_told(cli, model):
    held = threading.Event()
    model.script(Say("Half of it", pause=held), "The rest.")
    async with cli.agent() as agent:
        run = asyncio.create_task(agent.run("Go"))
        await until(cli, TextDelta)
        await agent.interrupt()
        await run
        held.set()
        shown = "".join(event.text for event in cli.events if isinstance(event, TextDelta))
        assert Replied.stopped_at(shown) in cli.events
        assert Replied.stopped_at(shown) in agent.history()
        assert (await agent.run()).text == "The rest."
    assert any(text.endswith(f"{shown}</system-reminder>") for text in cli.last.texts)
    cli.check_requests()


async def test_a_silent_command_that_is_stopped_still_ends(cli):
    async with cli.agent() as agent:
        command = asyncio.create_task(agent.run_command("sleep 1000"))
        await until(cli, UserCommand)
        await agent.interrupt()
        await asyncio.gather(command, return_exceptions=True)
        started, ended = (event for event in cli.events if isinstance(event, UserCommand))
        assert started.result is None and ended.result.is_error
        assert ended in agent.history()

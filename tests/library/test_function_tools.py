"""Function tools that fail, block or will not be cancelled."""

import asyncio
import signal
import sys

import pytest

from harness import wait_until
from minikit.mcp import functions
from scripted import Call

pytestmark = pytest.mark.slow

TOKEN = "eyJhbGci.OiJIUzI1-NiJ9_x"

BLOCKING_PROGRAM = """
import asyncio, pathlib, sys, threading
from mini_agent import Agent

def block():
    pathlib.Path("started").touch()
    threading.Event().wait()

async def main():
    async with Agent(tools=[block], max_seconds=float(sys.argv[1])) as agent:
        print((await agent.run("go")).status)

asyncio.run(main())
"""


def error_for(cli, model, message):
    def fail():
        raise RuntimeError(message)

    model.script(Call("fail"), "ok")
    cli.turn("go", tools=[fail])
    return cli.results[0]


@pytest.mark.parametrize(
    "message",
    [
        f"401 for Bearer {TOKEN}",
        f"Illegal header value b'Bearer {TOKEN}\\n'",
        f"Authorization: Bearer {TOKEN}; {TOKEN} has expired",
        str({"Authorization": f"Basic {TOKEN}"}),
        str([(b"x-api-key", TOKEN.encode())]),
        f'{{"access_token": "{TOKEN}"}}',
        f"GET https://me:{TOKEN}@example.com/v1?key={TOKEN}",
    ],
)
def test_a_credential_in_an_error_is_hidden(cli, model, message):
    error = error_for(cli, model, message)
    assert error.startswith("RuntimeError: ")
    assert not any(part in error for part in TOKEN.split("."))
    assert TOKEN not in cli.transcripts[0].read_text()


def test_a_secret_of_the_environment_is_hidden(cli, model, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    assert error_for(cli, model, f"{TOKEN} was refused") == "RuntimeError: *** was refused"


def test_ordinary_words_in_an_error_are_kept(cli, model):
    message = "Bearer authentication failed. Unexpected token: identifier.\nPass api_key, please."
    assert error_for(cli, model, message) == f"RuntimeError: {message}"


@pytest.mark.anyio
@pytest.mark.parametrize("reaction", ["return", "raise", "carry on"])
async def test_a_function_cannot_undo_the_cancelling_of_a_run(cli, model, monkeypatch, reaction):
    monkeypatch.setattr(functions, "CLEANUP_SECONDS", 0.05)
    started, released = asyncio.Event(), asyncio.Event()

    async def stubborn():
        try:
            started.set()
            await released.wait()
        except asyncio.CancelledError:
            if reaction == "raise":
                raise RuntimeError("Interrupted.") from None
            if reaction == "carry on":
                await released.wait()

    model.script(Call("stubborn"), "ok")
    async with cli.agent(tools=[stubborn]) as agent:
        run = asyncio.create_task(agent.run("go"))
        await started.wait()
        run.cancel()
        await asyncio.wait([run])
        released.set()
    assert run.cancelled()
    assert len(model.requests) == 1


@pytest.mark.parametrize("stop", ["ctrl-c", "max_seconds"])
def test_a_function_that_blocks_does_not_hold_the_program(cli, model, stop):
    model.script(Call("block"))
    cli.command = [sys.executable, "-c", BLOCKING_PROGRAM]
    process = cli.start(600 if stop == "ctrl-c" else 2)
    try:
        if stop == "ctrl-c":
            wait_until((cli.project / "started").exists)
            process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, output) == (
        (-signal.SIGINT, "") if stop == "ctrl-c" else (0, "limit\n")
    )

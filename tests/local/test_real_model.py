"""SmolLM2-1.7B-Instruct at work, in the real llama.cpp. Run by scripts/test-local."""

import asyncio
import os
import shutil
import socket
import subprocess
import time

import httpx2
import pytest

from minikit.models.local.setup import Setup
from minikit.models.local.weights import FALLBACK
from typedefs import Progress, Replied, TextDelta, ToolStarted

pytestmark = [pytest.mark.local, pytest.mark.timeout(3600)]

TASK = "Read notes.txt and tell me the door code."


@pytest.fixture(scope="module")
def weights():
    """In the user's own cache: this runs before the tests' scratch home is set."""

    def show(event):
        if not isinstance(event, Progress):
            print(event.text)

    asyncio.run(Setup(os.environ, show, None).ready(f"local/{FALLBACK.repo}"))
    return FALLBACK.on_disk(os.environ)


@pytest.fixture
def keyless(cli):
    cli.env = {name: cli.env[name] for name in ("HOME", "PATH", "LANG")}
    cli.write("notes.txt", "Team notes\nThe door code is 4817.\nLunch is at noon.\n")
    return cli


@pytest.fixture(params=["llama-server", "embedded"])
def engine(request, keyless):
    """The embedded engine is tested only where the `local` extra has been compiled."""
    if request.param == "embedded":
        pytest.importorskip("llama_cpp")
        folders = keyless.env["PATH"].split(os.pathsep)
        kept = [folder for folder in folders if not shutil.which("llama-server", path=folder)]
        keyless.env["PATH"] = os.pathsep.join(kept)
    keyless.env["LLAMA_API_KEY"] = "dummy"


@pytest.fixture
def llama_server(weights, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --ctx-size 8192 --parallel 1 --model"
    log = tmp_path / "server.log"
    env = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE"}  # as the engine has, for a busy machine
    with log.open("w") as out:
        server = subprocess.Popen([*command.split(), weights], stdout=out, stderr=out, env=env)
    try:
        while not is_healthy(url := f"http://127.0.0.1:{port}"):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield url
    finally:
        server.kill()
        server.wait()


def is_healthy(url):
    try:
        return httpx2.get(f"{url}/health").is_success
    except httpx2.TransportError:
        return False


def emitted(cli, kind):
    return [event for event in cli.events if isinstance(event, kind)]


def check_that_it_reads_and_answers(cli, name, **flags):
    cli.configure(f'[models."{name}"]\ntemperature = 0\n')
    outcome = cli.turn(TASK, model=name, max_turns=4, **flags)
    print(outcome.transcript_path)
    assert outcome.status == "done" and "4817" in outcome.text, outcome
    call = emitted(cli, ToolStarted)[0].call
    assert (call.name, call.input["file_path"]) == ("Read", "notes.txt")
    first, second, *_ = (event.message.usage for event in emitted(cli, Replied))
    assert first.total_input < 500
    assert second.cache_read_input_tokens >= first.total_input
    assert outcome.cost_usd == 0


def test_the_engine(keyless, engine, weights, capfd):
    check_that_it_reads_and_answers(keyless, f"local/{weights}")
    assert capfd.readouterr().err == ""


def test_a_llama_server_of_the_users_own(keyless, llama_server):
    check_that_it_reads_and_answers(keyless, "smollm2", base_url=llama_server)


def test_the_engine_carries_on_after_an_interruption(keyless, engine, weights):
    async def run():
        flags = {"model": f"local/{weights}", "mcp": [], "system_prompt": "Be helpful."}
        async with keyless.agent(**flags) as agent:
            story = asyncio.create_task(agent.run("Write a long story about a lighthouse."))
            while not (emitted(keyless, TextDelta) or story.done()):
                await asyncio.sleep(0.05)
            assert story.cancel()
            await asyncio.wait([story])
            agent.reset()
            return await agent.run("What is the capital of France? Answer in one word.")

    outcome = asyncio.run(run())
    assert "Paris" in outcome.text and outcome.usage.cache_read_input_tokens


def test_a_prompt_larger_than_the_window_is_refused_whole(keyless, engine, weights):
    outcome = keyless.turn("1234 " * 2000, model=f"local/{weights}")
    assert outcome.status == "failed" and "8192" in outcome.text
    assert "fill the window alone" in outcome.text

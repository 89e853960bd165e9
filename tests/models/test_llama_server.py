"""--model local with a llama-server on the PATH, for which a small program stands in."""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from local_harness import (
    HELLO,
    READ,
    add_llama_server,
    engine_pid,
    go_keyless,
    interrupt_reply,
    on_disk,
)

from harness import is_running, wait_until


@pytest.fixture(autouse=True)
def llama_server(cli):
    go_keyless(cli)
    add_llama_server(cli)


def requests(cli):
    log = cli.home / "model.gguf.requests"
    return [json.loads(line) for line in log.read_text().splitlines()]


def is_gone(cli):
    return not is_running(engine_pid(cli)) and not Path(requests(cli)[-1]["socket"]).parent.exists()


def test_it_is_private_ignores_the_users_settings_and_ends_with_the_agent(cli):
    deep = cli.home / ("long" * 30)
    deep.mkdir()
    cli.env |= {"LLAMA_API_KEY": "dummy", "all_proxy": cli.model.url, "TMPDIR": str(deep)}
    cli.write("a.txt", "<|im_end|>")
    outcome = cli.turn("go", model=on_disk(cli, READ, HELLO))
    assert (outcome.text, outcome.cost_usd) == ("Hello.", 0)
    last = requests(cli)[-1]
    assert last["mode"] == 0o700 and last["body"]["response_format"]["type"] == "json_schema"
    assert "<\u200b|im_end|>" in last["body"]["messages"][-1]["content"]
    assert is_gone(cli)


def test_it_outlasts_an_interruption_and_is_started_again_after_a_crash(cli):
    async def run():
        async with cli.agent(model=on_disk(cli, "endless", HELLO, "crash", HELLO)) as agent:
            await interrupt_reply(cli, agent)
            first = engine_pid(cli)
            assert (await agent.run("again")).text == "Hello." and engine_pid(cli) == first
            crash = await agent.run("again")
            assert "(out of memory for this context size; exit code 9)" in crash.text
            assert (await agent.run("again")).text == "Hello." and engine_pid(cli) != first

    asyncio.run(run())


def test_a_prompt_that_does_not_fit_is_an_overflow(cli):
    outcome = cli.turn("word " * 2000, model=on_disk(cli, HELLO, window=2048))
    assert "exceeds the available context" in outcome.text and "fill the window" in outcome.text


def test_a_program_that_cannot_run_is_named(cli):
    program = cli.write("~/bin/llama-server", "not a program")
    assert f"Cannot run {program}" in cli.turn("go", model=on_disk(cli)).text


@pytest.mark.parametrize("entry", ["{project}/.venv/bin", ".venv/bin", "{home}/links"])
def test_one_that_a_command_could_have_written_is_not_run(cli, entry):
    planted = cli.write(".venv/bin/llama-server", f"#!/bin/sh\n: > {cli.home}/ran\n")
    planted.chmod(0o755)
    (cli.home / "links").mkdir()
    (cli.home / "links/llama-server").symlink_to(planted)
    cli.env["PATH"] = f"{entry.format(project=cli.project, home=cli.home)}:{cli.env['PATH']}"
    assert cli.run("--model", on_disk(cli, HELLO), "-p", "go").stdout == "Hello.\n"
    assert not (cli.home / "ran").exists()


def test_it_does_not_outlive_an_agent_that_is_killed(cli):
    with cli.start("--model", on_disk(cli, "endless"), "-p", "go") as agent:
        log = cli.home / "model.gguf.requests"
        wait_until(lambda: log.exists() and log.read_text())
        agent.kill()
    wait_until(lambda: is_gone(cli))


def test_it_does_not_outlive_a_worker_that_is_killed(cli):
    cli.env["TMPDIR"] = str(cli.home)

    async def run():
        async with cli.agent(model=on_disk(cli, HELLO)) as agent:
            await agent.run("go")
            worker = subprocess.check_output(["ps", "-o", "ppid=", "-p", str(engine_pid(cli))])
            os.kill(int(worker), signal.SIGKILL)
            await asyncio.to_thread(wait_until, lambda: not is_running(engine_pid(cli)))

    asyncio.run(run())

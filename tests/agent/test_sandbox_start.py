"""A sandbox whose start is cut short leaves no process behind."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness import wait_until
from minikit.workspace.sandbox import backends
from minikit.workspace.sandbox.backends import candidates
from minikit.workspace.shell.shell import Shell

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def started_as(program):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if bytes(program) in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def children():
    """This is quick enough to catch bubblewrap in its first millisecond."""
    return set(Path("/proc/thread-self/children").read_text().split())


@pytest.fixture
def program(tmp_path):
    """A name for bubblewrap that marks this test's own processes."""
    path = tmp_path / "bwrap"
    yield path
    for pid in started_as(path):
        os.kill(pid, signal.SIGKILL)


@pytest.fixture
def backend(sandbox, project):
    return candidates("bubblewrap", os.environ["PATH"])[0]


async def test_a_start_may_be_cancelled_at_any_point(backend, program, project):
    program.symlink_to(backend.bwrap)
    for attempt in range(60):
        shell = Shell(project, os.environ, [backend._replace(bwrap=str(program))])
        earlier = children()
        starting = asyncio.create_task(shell.sandbox())
        while children() <= earlier and not starting.done():
            await asyncio.sleep(0)
        time.sleep(attempt / 20_000)  # the event loop must not move on meanwhile
        starting.cancel()
        await asyncio.wait([starting])
        await shell.close()
        wait_until(lambda: not started_as(program))


async def test_a_start_that_hangs_is_ended_with_its_child(backend, program, project, monkeypatch):
    monkeypatch.setattr(backends, "ANSWER_SECONDS", 0.3)
    monkeypatch.setattr(backends, "EXIT_SECONDS", 0.1)
    program.write_text("#!/bin/bash\n(while sleep 1; do :; done) & wait\n")
    program.chmod(0o755)
    shell = Shell(project, os.environ, [backend._replace(bwrap=str(program))])
    assert await shell.sandbox() is None
    await shell.close()
    wait_until(lambda: not started_as(program))

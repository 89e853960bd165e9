"""Starts small helper processes of our own, and ends commands with all that they started."""

import asyncio
import importlib.util
import marshal
import os
import subprocess
import sys
import tempfile
from asyncio.subprocess import Process
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from minikit.common.watchdog import GRACE_SECONDS, POLL_SECONDS, SIGTERM, ProcessTree

BOOTSTRAP = """# mini-agent
import marshal, sys
with open(int(sys.argv[1]), "rb") as file:
    modules = marshal.load(file)
while modules:
    name, code = modules.pop(0)
    sys.modules[name] = module = type(sys)(name)
    package, _, last = name.rpartition(".")
    setattr(sys.modules.setdefault(package, type(sys)(package)), last, module)
    exec(code, vars(module))
module.main()
"""
PIPE_BYTES = 16_384  # what a pipe holds on any system


class Helper:
    """Its code is fixed when this is made, since the project may hold our venv or our source."""

    def __init__(self, *modules: str) -> None:
        """Each may import those before it. The last has a `main`."""
        self._python = os.path.realpath(sys.executable)
        self._code = marshal.dumps([(name, _code_of(name)) for name in modules])

    def start(self, stdin: int, output: int, wrapper: Sequence[str] = ()) -> "Popen[bytes]":
        """It avoids asyncio, which kills only the one process if the start is cancelled."""
        if len(self._code) <= PIPE_BYTES:  # so neither a full disk nor `ulimit -f` can stop it
            code, writer = os.pipe()
            with open(writer, "wb") as pipe:
                pipe.write(self._code)
        else:
            code = nameless_file(self._code)
        with open(code, "rb"):
            return Popen(
                [*wrapper, self._python, "-I", "-S", "-c", BOOTSTRAP, str(code)],
                bufsize=0,
                stdin=stdin,
                stdout=output,
                stderr=output,
                pass_fds=[code],
                cwd="/",
                env={},
                start_new_session=True,
            )


def nameless_file(data: bytes) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("mini-agent")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
        file.seek(0)
    return descriptor


def _code_of(module: str) -> object:
    spec: Any = importlib.util.find_spec(module)
    return spec.loader.get_code(module)


@lru_cache(64)
def own_path_launcher(original: str, copy: str) -> tuple[str, ...]:
    """What goes before a command to give a copy its original's path, if anything can. It blocks."""
    if original == copy or not os.path.isdir(original):
        return ()
    script = os.path.join(os.path.dirname(__file__), "kernel.py")
    python = (sys.executable, "-I", "-S", script, original, copy)
    # AppArmor may allow bubblewrap what it does not allow Python.
    mounts = ("--dev-bind", "/", "/", "--bind", copy, original)
    for words in (python, ("/usr/bin/bwrap", *mounts, "--chdir", original)):
        with suppress(FileNotFoundError, subprocess.CalledProcessError):
            subprocess.run([*words, "/bin/sh", "-c", ":"], env={}, capture_output=True, check=True)
            return words
    return ()


async def end_sessions(leaders: list[Process]) -> None:
    """TERM, then KILL, each process in the sessions that these processes were started to lead."""
    tree = ProcessTree({leader.pid: leader.returncode is not None for leader in leaders})
    try:
        if tree.send(SIGTERM):
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    while tree.members():
                        await asyncio.sleep(POLL_SECONDS)
    finally:
        tree.kill()
    with suppress(TimeoutError):  # a setuid leader may be beyond our signals
        async with asyncio.timeout(GRACE_SECONDS):
            for leader in leaders:
                await leader.wait()


class Watchdog:
    """A process that waits for our end of a pipe to close, as it does even at `kill -9`."""

    def __init__(self) -> None:
        # The name is unique, so that the commands of an agent that a command starts carry both.
        self._marker = f"MINI_AGENT_COMMAND_{os.urandom(8).hex()}"
        self.variables = {self._marker: "1"}  # for commands, so that their daemons can be found
        self._process = Helper("minikit.common.watchdog").start(PIPE, DEVNULL)
        self._watches: set[asyncio.Task[int]] = set()
        self._tell(self._marker)

    def watch(self, leader: Process) -> None:
        self._tell(leader.pid)
        watch = asyncio.create_task(leader.wait())
        watch.add_done_callback(lambda _: self._tell(-leader.pid))
        watch.add_done_callback(self._watches.discard)
        self._watches.add(watch)

    def close(self) -> None:
        """Ends the daemons that commands have left. The caller has ended the commands."""
        ProcessTree({}, self._marker.encode()).end()
        for watch in self._watches:
            watch.cancel()
        with self._process:
            self._process.kill()

    def _tell(self, line: int | str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # somebody has killed it, or it is closed
            self._process.stdin.write(f"{line}\n".encode())

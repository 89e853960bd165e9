"""Starts our helpers and the programs that we talk to, and ends them with all they started."""

import asyncio
import importlib.util
import marshal
import os
import subprocess
import sys
from asyncio.subprocess import Process, SubprocessStreamProtocol
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, Self

from minikit.common.tasks import in_daemon_thread
from minikit.common.watchdog import GRACE_SECONDS, ProcessTree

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
MAX_LINE_BYTES = 256 * 1024**2
STDERR_BYTES = 64_000


class Helper:
    """Its code is fixed when this is made, since the project may hold our venv or our source."""

    def __init__(self, *modules: str) -> None:
        """Each may import those before it. The last has a `main`."""
        self._python = os.path.realpath(sys.executable)
        self._code = marshal.dumps([(name, _code_of(name)) for name in modules])

    def start(self, stdin: int, output: int, wrapper: Sequence[str] = ()) -> "Popen[bytes]":
        """It avoids asyncio, which kills only the one process if the start is cancelled."""
        code, writer = os.pipe()  # unlike a file, it works on a full disk and under `ulimit -f`
        # If the pipe breaks, the wrapper has failed, and its output says why.
        with suppress(BrokenPipeError), open(writer, "wb") as pipe:
            with open(code, "rb"):
                process = Popen(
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
            pipe.write(self._code)
        return process


def _code_of(module: str) -> object:
    spec: Any = importlib.util.find_spec(module)
    return spec.loader.get_code(module)


@lru_cache(64)
def own_path_launcher(original: str, copy: str) -> tuple[str, ...]:
    """Finds the words that run a command with a copy at its original's path, if any. It blocks."""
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
    """Ends every process in the sessions that these processes were started to lead."""
    tree = ProcessTree({leader.pid: leader.returncode is not None for leader in leaders})
    try:
        await in_daemon_thread(tree.end)
    finally:
        tree.kill()
    with suppress(TimeoutError):  # a setuid leader may be beyond our signals
        async with asyncio.timeout(GRACE_SECONDS):
            for leader in leaders:
                await leader.wait()


class Child(SubprocessStreamProtocol):
    """A program that takes and gives lines over pipes. Whatever it starts ends with it."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader

    def __init__(self) -> None:
        super().__init__(MAX_LINE_BYTES, asyncio.get_running_loop())
        self.last_words = b""  # the tail of its stderr
        self._is_over = asyncio.Event()

    @classmethod
    async def start(cls, command: Sequence[str], env: Mapping[str, str], **options: Any) -> Self:
        """It gets a session of its own, which keeps it from the terminal's Ctrl-C."""
        loop = asyncio.get_running_loop()
        _, child = await loop.subprocess_exec(
            cls, *command, env=env, start_new_session=True, **options
        )
        return child

    def send(self, line: str) -> None:
        if not self.stdin.is_closing():
            self.stdin.write(f"{line}\n".encode())

    async def wait(self, seconds: float | None = None) -> None:
        await asyncio.wait([self._life], timeout=seconds)

    async def stop(self, grace: float = 0) -> None:
        """It has `grace` seconds in which to end by itself, once its input is closed."""
        self.stdin.close()
        try:
            await self.wait(grace)
        finally:
            self._is_over.set()
            await self.wait()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.process = Process(transport, self, asyncio.get_running_loop())
        self._life = asyncio.create_task(self._end_when_over(transport))

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if fd == 2 and isinstance(data, bytes):
            self.last_words = (self.last_words + data)[-STDERR_BYTES:]
        else:
            super().pipe_data_received(fd, data)

    def process_exited(self) -> None:
        """Unlike `process.wait`, this tells of the exit even if a grandchild holds the pipes."""
        super().process_exited()
        self._is_over.set()

    async def _end_when_over(self, pipes: asyncio.BaseTransport) -> None:
        with closing(pipes):
            try:
                await self._is_over.wait()
            finally:
                await end_sessions([self.process])


class Watchdog:
    """A process that waits for our end of a pipe to close, as it does even at `kill -9`."""

    def __init__(self, ends_daemons: bool = True) -> None:
        # The name is unique, so that the commands of an agent that a command starts carry both.
        self._marker = f"MINI_AGENT_COMMAND_{os.urandom(8).hex()}"
        # These are for commands, so that their daemons can be found.
        self.variables = {self._marker: "1"} if ends_daemons else {}
        self._process = Helper("minikit.common.watchdog").start(PIPE, DEVNULL)
        self._watches: set[asyncio.Task[int]] = set()
        self._tell(self._marker)

    def watch(self, leader: Process) -> None:
        self._tell(leader.pid)
        watch = asyncio.create_task(leader.wait())
        watch.add_done_callback(lambda _: self._tell(-leader.pid))
        watch.add_done_callback(self._watches.discard)
        self._watches.add(watch)

    def spare(self, leader: Process) -> None:
        self._tell(f"spare {leader.pid}")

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

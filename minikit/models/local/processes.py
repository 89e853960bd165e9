"""The child processes of a local model: llama.cpp, the downloader, converter and installer.

As processes they can be stopped at once, and their crashes and output stay out of the agent.
"""

import asyncio
import contextlib
import importlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from minikit.common.checkout import INSTALLER
from minikit.models.catalogue import provider_key_names
from minikit.models.encoding import to_json
from minikit.models.failures import Failure
from typedefs import Emit, Json, Progress, SetupError

MAX_LINE_BYTES = 1 << 20
WORKER = Path(__file__).with_name("worker.py")
ENDING_SECONDS = 2
MAX_COMPLAINT = 230  # characters, so that the cure still fits in the message
FAILURE_LINES = 8  # llama.cpp gives the cause, and then each of its callers reports a failure
LABEL = "Compiling llama.cpp"
BEGINNING = "Collecting llama"  # pip's words, for a package that it does not have
STEP = r"\s*\[ *(\d+)(?:/(\d+)|%)\]"  # Ninja's [12/345], or Make's [ 12%]
LAST_LINES = 25  # pip's own account of a failure takes about half
REFRESH_SECONDS = 1.0
CURES = {
    "convert": "Check the network, and run again.",
    "local": "It needs a C++ compiler and the network. A llama-server on the PATH needs neither.",
}


def find_server(environ: Mapping[str, str]) -> str | None:
    """llama-server, if it is on the PATH. It is preferred, since it needs no compiling."""
    found = shutil.which("llama-server", path=environ.get("PATH", ""))
    return found and os.path.abspath(found)


class Program:
    """What it writes to stderr is kept from the terminal, and read only to explain a failure."""

    def __init__(self, *, merges_stderr: bool = False) -> None:
        """With `merges_stderr`, `receive` gives those lines too."""
        self._merges_stderr = merges_stderr
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (`stop` closes it)
        self._process: asyncio.subprocess.Process | None = None
        self._ended: asyncio.Task[None] | None = None

    async def start(self, script: Path, *arguments: object, environ: Mapping[str, str]) -> None:
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # our modules beside the script must not shadow those that it imports
            script,
            *map(str, arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT if self._merges_stderr else self._log,
            env={name: environ[name] for name in environ.keys() - provider_key_names(environ)},
            limit=MAX_LINE_BYTES,
            start_new_session=True,  # Ctrl-C is for the agent to act on
        )
        self._ended = asyncio.create_task(_end_of_group(self._process))

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def send(self, line: str) -> None:
        assert self._process and self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(f"{line}\n".encode())

    async def receive(self) -> bytes:
        """The next line of its output, or nothing at the end."""
        assert self._process and self._process.stdout
        return await self._process.stdout.readline()

    async def complaint(self, lines: int = 1) -> str | None:
        """Waits for it to end. If it failed, the first and the last of its last `lines` lines."""
        assert self._process
        code = await self._process.wait()
        if code == 0:
            return None
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").splitlines()
        # Indented lines are those of a traceback.
        said = [line for line in said if line[:1].strip() and not line.startswith("Traceback")]
        ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
        chosen = dict.fromkeys(said[-lines:][:1] + said[-1:])
        return "; ".join([*(line[: MAX_COMPLAINT // len(chosen)] for line in chosen), ending])

    async def stop(self, grace: float = 0) -> None:
        """It has `grace` seconds in which to end by itself, once its input is closed."""
        self._log.close()
        if not (self._process and self._process.stdin and self._ended):
            return
        self._process.stdin.close()
        try:
            await asyncio.wait([self._ended], timeout=grace)
        finally:
            if not self._ended.done():
                _kill_group(self._process)
        await self._process.wait()


async def _end_of_group(process: asyncio.subprocess.Process) -> None:
    """A program that is killed cannot end its own children."""
    await process.wait()
    _kill_group(process)


def _kill_group(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, if only zombies remain
        os.killpg(process.pid, signal.SIGKILL)


class Engine:
    """The agent's end of llama.cpp, which lasts, with its cache, until the agent closes."""

    def __init__(self, weights: Path, window: int, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._arguments = (weights, window)
        self._worker: Program | None = None
        self._turn = asyncio.Lock()  # sub-agents share the worker, one request at a time
        self._requests = 0

    async def stream(self, body: Json, timeout: float, read: Callable[[Json], bool]) -> None:
        """Takes a request in the chat format, and gives each chunk of the reply to `read`."""
        async with self._turn:
            worker = await self._started()
            self._requests += 1
            worker.send(to_json({"id": self._requests, "body": body}))
            try:
                while chunk := await self._next_chunk(worker, timeout):
                    read(chunk)
            except asyncio.CancelledError:
                worker.send("{}")
                raise

    async def aclose(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await worker.stop(ENDING_SECONDS)

    async def _started(self) -> Program:
        if self._worker is None or not self._worker.running:
            await self.aclose()
            self._worker = Program()
            server = find_server(self._environ) or ""
            await self._worker.start(WORKER, *self._arguments, server, environ=self._environ)
        return self._worker

    async def _next_chunk(self, worker: Program, timeout: float) -> Json | None:
        while True:
            try:
                async with asyncio.timeout(timeout):
                    line = await worker.receive()
            except TimeoutError:
                await self.aclose()
                message = f"llama.cpp sent nothing for {timeout:g} seconds"
                raise Failure(message, permanent=True) from None
            if not line.endswith(b"\n"):
                raise EngineFailure(await worker.complaint(FAILURE_LINES) or "no reason given")
            number, chunk = json.loads(line)
            if number == self._requests:  # others are the last of a reply that was interrupted
                return dict(chunk) if chunk else None


class EngineFailure(Failure):
    def __init__(self, complaint: str) -> None:
        super().__init__(
            f"llama.cpp stopped ({complaint}). If memory is short, lower --context-window; "
            "if the file is at fault, delete it or name another",
            permanent=True,
        )
        self.text = ""  # its words on contexts and images are not a provider's, to be acted on


async def install(extra: str, environ: Mapping[str, str], emit: Emit) -> None:
    installer = Program(merges_stderr=True)
    build = Build()
    clock = asyncio.create_task(build.show(emit))
    try:
        await installer.start(INSTALLER, extra, environ=environ)
        while line := await installer.receive():
            build.read(line.decode(errors="replace").rstrip())
        if await installer.complaint():
            output = "\n".join(build.last_lines)
            raise SetupError(
                f"Could not install the `{extra}` extra. {CURES[extra]} Its last output:\n{output}"
            )
    finally:
        clock.cancel()
        await installer.stop()
    if build.has_begun:
        emit(Progress(build.label, 1, 1))
    importlib.invalidate_caches()


class Build:
    """How far the installer has got, going by its output."""

    def __init__(self) -> None:
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.has_begun = False  # most runs of the installer compile nothing
        self._began = time.monotonic()
        self._done = self._total = 0

    @property
    def label(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        steps = f" {self._done}/{self._total}" if self._total else ""
        return f"{LABEL}{steps}, {minutes}:{seconds:02}"

    def read(self, line: str) -> None:
        self.has_begun |= BEGINNING in line
        if step := re.match(STEP, line):
            self._done, self._total = int(step[1]), int(step[2] or 100)
        if line:
            self.last_lines.append(line[:200])

    async def show(self, emit: Emit) -> None:
        """By the clock, since one step can take a minute. Installing is a step more."""
        while True:
            if self.has_begun:
                emit(Progress(self.label, self._done, self._total + 1))
            await asyncio.sleep(REFRESH_SECONDS)

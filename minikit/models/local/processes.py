"""The child processes of a local model: llama.cpp, the downloader, converter and installer.

As processes they can be stopped at once, and their crashes and output stay out of the agent.
"""

import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from minikit.models.catalogue import provider_key_names
from minikit.models.failures import Failure
from minikit.models.model import Model
from minikit.models.repair import to_json
from typedefs import Json

MAX_LINE_BYTES = 1 << 20
WORKER = Path(__file__).with_name("worker.py")
ENDING_SECONDS = 2
MAX_COMPLAINT = 230  # characters, so that the cure still fits in the message
FAILURE_LINES = 8  # llama.cpp gives the cause, and then each of its callers reports a failure


def find_server(environ: Mapping[str, str]) -> str | None:
    """llama-server, if it is on the PATH. It is preferred, since it needs no compiling."""
    found = shutil.which("llama-server", path=environ.get("PATH", ""))
    return found and os.path.abspath(found)


class Program:
    """What it writes to stderr is kept from the terminal, and read only to explain a failure."""

    def __init__(self, process: asyncio.subprocess.Process, log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.input, self.output = process.stdin, process.stdout
        self.process = process
        self._log = log
        self._ended = asyncio.create_task(process.wait())
        # A program that is killed cannot end its own children.
        self._ended.add_done_callback(lambda _: self._kill_group())

    @classmethod
    async def start(
        cls, command: Sequence[object], environ: Mapping[str, str], merges_stderr: bool = False
    ) -> Self:
        """`command` is a Python script and its arguments."""
        log = tempfile.TemporaryFile()  # noqa: SIM115  (`stop` closes it)
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # our modules beside the script must not shadow those that it imports
            *map(str, command),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT if merges_stderr else log,
            env={name: environ[name] for name in environ.keys() - provider_key_names(environ)},
            limit=MAX_LINE_BYTES,
            start_new_session=True,  # Ctrl-C is for the agent to act on
        )
        return cls(process, log)

    def send(self, message: Json) -> None:
        if not self.input.is_closing():
            self.input.write(f"{to_json(message)}\n".encode())

    async def finish(self, hear: Callable[[str], None]) -> str | None:
        """Gives each line of its output to `hear`, and then returns its complaint, if any."""
        try:
            async for line in self.output:
                hear(line.decode(errors="replace").rstrip())
            return await self.complaint()
        finally:
            await self.stop()

    async def complaint(self, lines: int = 1) -> str | None:
        """Waits for it to end. If it failed, the first and the last of its last `lines` lines."""
        code = await self.process.wait()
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
        self.input.close()
        try:
            await asyncio.wait([self._ended], timeout=grace)
        finally:
            if not self._ended.done():
                self._kill_group()
        await self.process.wait()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS, if only zombies remain
            os.killpg(self.process.pid, signal.SIGKILL)


class Engine:
    """The agent's end of llama.cpp, which lasts, with its cache, until the agent closes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._worker: Program | None = None
        self._lock = asyncio.Lock()  # sub-agents share the worker, one request at a time
        self._requests = 0

    async def stream(self, body: Json, timeout: float, read: Callable[[Json], bool]) -> None:
        """Takes a request in the chat format, and gives each chunk of the reply to `read`."""
        async with self._lock:
            worker = await self._running_worker()
            self._requests += 1
            worker.send({"id": self._requests, "body": body})
            try:
                while chunk := await self._next_chunk(worker, timeout):
                    read(chunk)
            except asyncio.CancelledError:
                worker.send({})
                raise
            except TimeoutError:
                await self.aclose()
                message = f"llama.cpp sent nothing for {timeout:g} seconds"
                raise Failure(message, permanent=True) from None

    async def aclose(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await worker.stop(ENDING_SECONDS)

    async def _running_worker(self) -> Program:
        if self._worker is None or self._worker.process.returncode is not None:
            await self.aclose()
            model = self._model
            command = [WORKER, model.weights, model.window, find_server(model.environ) or ""]
            self._worker = await Program.start(command, model.environ)
        return self._worker

    async def _next_chunk(self, worker: Program, timeout: float) -> Json | None:
        while True:
            async with asyncio.timeout(timeout):
                line = await worker.output.readline()
            if not line.endswith(b"\n"):
                complaint = await worker.complaint(FAILURE_LINES) or "no reason given"
                message = (
                    f"llama.cpp stopped ({complaint}). If memory is short, lower --context-window; "
                    "if the file is at fault, delete it or name another"
                )
                raise Failure(message, detail=None, permanent=True)
            number, chunk = json.loads(line)
            if number == self._requests:  # others are the last of a reply that was interrupted
                return dict(chunk) if chunk else None

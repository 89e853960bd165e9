"""The child processes of a local model: llama.cpp, the downloader, converter and installer.

As processes they can be stopped at once, and their crashes and output stay out of the agent.
"""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE

from minikit.common.processes import Child
from minikit.models.bodies import to_json
from minikit.models.catalogue import provider_key_names
from minikit.models.failures import Failure
from minikit.models.model import Model
from typedefs import Json

WORKER = Path(__file__).with_name("worker.py")
ENDING_SECONDS = 2
MAX_COMPLAINT = 230  # characters, so that the cure still fits in the message
FAILURE_LINES = 8  # llama.cpp gives the cause, and then each of its callers reports a failure


def find_server(environ: Mapping[str, str]) -> str | None:
    """Looks for llama-server on the PATH. It is preferred, since it needs no compiling."""
    found = shutil.which("llama-server", path=environ.get("PATH", ""))
    return found and os.path.abspath(found)


async def run_script(
    command: Sequence[object],
    environ: Mapping[str, str],
    hear: Callable[[str], None],
    stderr: int = PIPE,
) -> str | None:
    """Gives each line of a Python script's output to `hear`. Returns its complaint, if it fails."""
    child = await _start_script(command, environ, stderr)
    try:
        async for line in child.stdout:
            hear(line.decode(errors="replace").rstrip())
        return await _complaint_of(child)
    finally:
        await child.stop()


async def _start_script(
    command: Sequence[object], environ: Mapping[str, str], stderr: int = PIPE
) -> Child:
    python = [sys.executable, "-P"]  # our modules beside the script must not shadow its imports
    env = {name: environ[name] for name in environ.keys() - provider_key_names(environ)}
    return await Child.start([*python, *map(str, command)], env, stderr=stderr)


async def _complaint_of(child: Child, lines: int = 1) -> str | None:
    """Waits for it to end. A complaint has the first and the last of its last `lines` lines."""
    await child.wait()
    if not (code := child.process.returncode):
        return None
    said = child.last_words.decode(errors="replace").splitlines()
    # Indented lines are those of a traceback.
    said = [line for line in said if line[:1].strip() and not line.startswith("Traceback")]
    ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
    chosen = dict.fromkeys(said[-lines:][:1] + said[-1:])
    return "; ".join([*(line[: MAX_COMPLAINT // len(chosen)] for line in chosen), ending])


class Engine:
    """The agent's end of llama.cpp, which lasts, with its cache, until the agent closes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._worker: Child | None = None
        self._lock = asyncio.Lock()  # sub-agents share the worker, one request at a time
        self._requests = 0

    async def stream(self, body: Json, timeout: float, read: Callable[[Json], bool]) -> None:
        """Takes a request in the chat format, and gives each chunk of the reply to `read`."""
        async with self._lock:
            worker = await self._running_worker()
            self._requests += 1
            worker.send(to_json({"id": self._requests, "body": body}))
            try:
                while chunk := await self._next_chunk(worker, timeout):
                    read(chunk)
            except asyncio.CancelledError:
                worker.send("{}")
                raise
            except TimeoutError:
                await self.aclose()
                message = f"llama.cpp sent nothing for {timeout:g} seconds"
                raise Failure(message, permanent=True) from None

    async def aclose(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await worker.stop(ENDING_SECONDS)

    async def _running_worker(self) -> Child:
        if self._worker is None or self._worker.process.returncode is not None:
            await self.aclose()
            model = self._model
            command = [WORKER, model.weights, model.window, find_server(model.environ) or ""]
            self._worker = await _start_script(command, model.environ)
        return self._worker

    async def _next_chunk(self, worker: Child, timeout: float) -> Json | None:
        while True:
            async with asyncio.timeout(timeout):
                line = await worker.stdout.readline()
            if not line.endswith(b"\n"):
                complaint = await _complaint_of(worker, FAILURE_LINES) or "no reason given"
                message = (
                    f"llama.cpp stopped ({complaint}). If memory is short, lower --context-window; "
                    "if the file is at fault, delete it or name another"
                )
                raise Failure(message, detail=None, permanent=True)
            number, chunk = json.loads(line)
            if number == self._requests:  # others are the last of a reply that was interrupted
                return dict(chunk) if chunk else None

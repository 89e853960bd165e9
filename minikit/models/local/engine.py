"""The agent's end of a llama.cpp process, which lasts, with its cache, until the agent closes.

It is a process so that its crashes, its output and its hold on the processor stay out of the agent.
"""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path

from minikit.models.encoding import to_json
from minikit.models.failures import Failure
from minikit.models.local.programs import Program
from typedefs import Json

WORKER = Path(__file__).with_name("worker.py")


class Engine:
    def __init__(self, weights: Path, window: int) -> None:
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
            await worker.stop()

    async def _started(self) -> Program:
        if self._worker is None or not self._worker.running:
            await self.aclose()
            self._worker = Program()
            await self._worker.start(WORKER, *self._arguments)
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
                raise EngineFailure(await worker.complaint() or "no reason given")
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

"""A numbered log of JSON events in a file, and the response that streams one to a reader."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Protocol, Self

from sse_starlette import EventSourceResponse, ServerSentEvent

from minikit.fronts.web import render
from minikit.fronts.web.errors import Refusal
from typedefs import Json

BATCH_BYTES = 64 * 1024
HEARTBEAT_SECONDS = 10
STALLED_SECONDS = 60  # a reader that takes nothing for this long is dropped, and may reconnect
DRAIN_SECONDS = 5  # at shutdown, for readers to get the last events


def encode(event: Json) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"


class EventLog:
    """An event's id is its line's number, from 1. Lines are only ever added.

    Readers follow the file, each at its own pace, so the writer keeps nothing for them.
    """

    def __init__(self, path: Path, count: int, size: int) -> None:
        self.path = path
        self.count = count
        self.readers = 0
        self._size = size
        self._is_closed = False
        self._grown = asyncio.Event()

    @classmethod
    def load(cls, path: Path) -> Self:
        """Make or reopen it, dropping a line that a crash left unfinished. It blocks."""
        path.touch(0o600)
        count = size = 0
        with path.open("r+b") as file:
            for line in file:
                if line.endswith(b"\n"):
                    count, size = count + 1, size + len(line)
            file.truncate(size)
        return cls(path, count, size)

    def append(self, event: Json) -> None:
        self.extend([encode(event)])

    def extend(self, lines: Iterable[bytes]) -> None:
        """Add what `encode` made. It does not wait for the disk."""
        data = b"".join(lines)
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(self.path, self._size)  # or half a line would spoil the next
            raise
        self.count += data.count(b"\n")
        self._size += len(data)
        self._wake()

    def close(self) -> None:
        """Readers get the rest, and then their streams end."""
        self._is_closed = True
        self._wake()

    def _wake(self) -> None:
        self._grown.set()
        self._grown = asyncio.Event()

    def events(self) -> Iterator[Json]:
        """All that it holds. It blocks."""
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, self.count))

    async def follow(self, after: int) -> AsyncGenerator[list[tuple[int, bytes]], None]:
        """Batches of ids and lines, from just after that id until the log is closed."""
        self.readers += 1
        try:
            with self.path.open("rb") as file:
                await asyncio.to_thread(_skip, file, after)
                while after < self.count or not self._is_closed:
                    if after == self.count:
                        await self._grown.wait()
                        continue
                    if self._size - file.tell() <= BATCH_BYTES:  # just written, so still in memory
                        lines = _read(file, self.count - after)
                    else:
                        lines = await asyncio.to_thread(_read, file, self.count - after)
                    yield list(enumerate(lines, after + 1))
                    after += len(lines)
        finally:
            self.readers -= 1


def _skip(file: BinaryIO, count: int) -> None:
    for _ in islice(file, count):
        pass


def _read(file: BinaryIO, most: int) -> list[bytes]:
    lines: list[bytes] = []
    start = file.tell()
    while len(lines) < most and file.tell() - start < BATCH_BYTES:
        lines.append(file.readline())
    return lines


class Followed(Protocol):
    def follow(self, after: int) -> AsyncGenerator[list[tuple[int, bytes]], None]: ...


def stream_of(log: Followed, after: int, count: int, html: bool) -> EventSourceResponse:
    """Server-sent events from just after that id, of a log that has `count` so far."""
    if after > count:
        message = "No event has this Last-Event-ID. Leave it out, to start from the beginning."
        raise Refusal(409, "unknown_event", message)

    async def chunks() -> AsyncGenerator[bytes, None]:
        async with aclosing(log.follow(after)) as batches:
            async for batch in batches:
                if html:
                    batch = await asyncio.to_thread(_with_html, batch)
                yield b"".join(b"id: %d\ndata: %s\n" % entry for entry in batch)

    return EventSourceResponse(
        chunks(),
        sep="\n",
        ping=HEARTBEAT_SECONDS,
        ping_message_factory=_heartbeat,
        send_timeout=STALLED_SECONDS,
        shutdown_grace_period=DRAIN_SECONDS,
    )


def _with_html(batch: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    return [(id, encode(render.with_html(json.loads(line)))) for id, line in batch]


def _heartbeat() -> ServerSentEvent:
    return ServerSentEvent(json.dumps({"type": "Heartbeat"}), event="heartbeat", sep="\n")

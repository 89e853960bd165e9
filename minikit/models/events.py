"""Reads a stream of server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from minikit.models.failures import Failure, from_event
from typedefs import Json

DRAIN_TIMEOUT = 1.0
MAX_ERROR_BYTES = 64_000


async def read_events(chunks: AsyncIterator[bytes], read: Callable[[Json], bool]) -> None:
    parser = _EventParser()
    try:
        async with asyncio.timeout(None) as drain:
            async for chunk in chunks:
                for data in parser.feed(chunk):
                    if data == b"[DONE]" or _deliver(data, read):
                        # Reading on to the end frees the connection for the next request.
                        drain.reschedule(asyncio.get_running_loop().time() + DRAIN_TIMEOUT)
    except Exception:
        if drain.when() is None:
            raise
        return  # the reply was whole, whatever then became of the connection
    for data in parser.feed(b"\n\n"):  # a last event may lack its blank line
        if data != b"[DONE]":
            _deliver(data, read)
    if not parser.events and parser.other.strip():
        raise _not_a_stream(parser.other.decode(errors="replace"))


def _deliver(data: bytes, read: Callable[[Json], bool]) -> bool:
    try:
        return read(json.loads(data.decode(errors="replace")))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Failure(f"The server sent an event that cannot be read ({error!r})") from error


def _not_a_stream(text: str) -> Failure:
    try:
        return from_event(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        message = f"The server's answer is not a stream. Check the base URL. It began: {text}"
        return Failure(message, permanent=True)


class _EventParser:
    """Works on bytes: splitting text into lines would also split at U+2028 inside a string."""

    def __init__(self) -> None:
        self.events = 0
        self.other = b""  # the start of whatever is no part of an event
        self._unfinished: list[bytes] = []  # pieces of the current line
        self._data: list[bytes] = []  # lines of the current event

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        self._unfinished.append(chunk)
        if b"\n" not in chunk:
            return []
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        events = []
        for line in map(bytes.strip, lines):
            if line.startswith(b"data:"):
                self._data.append(line[5:].lstrip())
            elif not line:
                events += [b"\n".join(self._data)] if any(self._data) else []
                self._data = []
            elif not line.startswith((b":", b"event:", b"id:", b"retry:")):
                self.other = (self.other + line)[:MAX_ERROR_BYTES]
        self.events += len(events)
        return events

"""A conversation's numbered log of events: keeping it, streaming it, and finding what it lacks."""

import asyncio
import hashlib
import json
import os
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice
from pathlib import Path
from typing import BinaryIO, Protocol, Self

from sse_starlette import EventSourceResponse, ServerSentEvent

from mini_agent import Answered, Event, Finished, Outcome, Prompted, Replied, State, ToolFinished
from minikit.fronts.web import render
from minikit.fronts.web.errors import Refusal
from typedefs import Json

BATCH_BYTES = 64 * 1024
HEARTBEAT_SECONDS = 10
STALLED_SECONDS = 60  # a reader that takes nothing for this long is dropped, and may reconnect
DRAIN_SECONDS = 5  # at shutdown, for readers to get the last events
RESET = {"type": "Reset"}  # forget all before this; the history follows
CUT_SHORT = Outcome("interrupted", "The service ended during this run.", reason="interrupted")
# An action is refused if such an event has come since its sender last looked.
MILESTONES = {
    "undo": (b'{"type":"Prompted"', b'{"type":"Reset"'),
    "stop": (b'{"type":"Finished"',),
}
EXCERPT_CHARACTERS = 1000


def encode(event: Json) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"


class EventLog:
    """An event's id is its line's number, from 1. Lines are only ever added.

    Readers follow the file, each at its own pace, so the writer keeps nothing for them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self.readers = 0
        self._size = 0
        self._milestones = dict.fromkeys(MILESTONES, 0)  # the id of the latest of each kind
        self._is_closed = False
        self._grown = asyncio.Event()

    @classmethod
    def load(cls, path: Path) -> Self:
        """Make or reopen it, dropping a line that a crash left unfinished. It blocks."""
        log = cls(path)
        path.touch(0o600)
        with path.open("r+b") as file:
            for line in file:
                if line.endswith(b"\n"):
                    log._count(line)
            file.truncate(log._size)
        return log

    def _count(self, line: bytes) -> None:
        self.count += 1
        self._size += len(line)
        for action, starts in MILESTONES.items():
            if line.startswith(starts):
                self._milestones[action] = self.count

    def require_seen(self, action: str, seen: int | None) -> None:
        """Refuse the action if it would reach a turn other than the one that its sender saw."""
        if seen is not None and seen < self._milestones[action]:
            message = f"The conversation has moved on. Look at it again before you {action} a turn."
            raise Refusal(409, "turn_changed", message)

    def append(self, event: Json) -> None:
        self.extend([encode(event)])

    def extend(self, lines: list[bytes]) -> None:
        """Add what `encode` made. It does not wait for the disk."""
        data = b"".join(lines)
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(self.path, self._size)  # or half a line would spoil the next
            raise
        for line in lines:
            self._count(line)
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


@dataclass
class ReaderState:
    """What a reader who has followed the log knows."""

    steps: Counter[bytes] = field(default_factory=Counter)
    questions: set[str] = field(default_factory=set)  # that are open
    is_running: bool = False

    def absorb(self, event: Json) -> None:
        match event["type"]:
            case "Reset":
                self.steps.clear()
            case "Asked":
                self.questions.add(event["question"]["id"])
            case "Answered":
                self.questions.discard(event["question_id"])
            case "RunStarted" | "Finished":
                self.is_running = event["type"] == "RunStarted"
            case "UserCommand":
                self.is_running = event["result"] is None
        if step := _step_of(event):
            self.steps[step] += 1


def state_after(history: list[Event], state: State) -> State:
    """An agent that is not started has not read its transcript. This adds what that would tell."""
    prompt, reply, has_work = "", None, False
    for event in history:
        if isinstance(event, Prompted) and not event.steered:
            prompt = event.text
        if isinstance(event, Prompted | ToolFinished):
            has_work = True
        elif isinstance(event, Replied) and event.message.stop_reason != "interrupted":
            reply, has_work = event.message, bool(event.message.calls)
    return replace(
        state,
        has_work=has_work,
        last_prompt=prompt[:EXCERPT_CHARACTERS],
        last_answer=reply.text[:EXCERPT_CHARACTERS] if reply else "",
        context_tokens=reply.usage.total_input + reply.usage.output_tokens if reply else 0,
    )


def missing_events(logged: Iterable[Json], history: list[Json], state: Json) -> list[Json]:
    """With no agent open, these make the log agree with the transcript's history."""
    reader = ReaderState()
    for event in logged:
        reader.absorb(event)
    missing = [Answered(id, None).to_json() for id in reader.questions]
    if reader.is_running:
        missing.append(Finished(CUT_SHORT).to_json())
    if missing:
        missing.insert(0, {"type": "StateChanged", "state": state})
    return missing + _unlogged(reader.steps, history)


def _unlogged(logged: Counter[bytes], history: list[Json]) -> list[Json]:
    steps = [(at, step) for at, event in enumerate(history) if (step := _step_of(event))]
    known = steps[: logged.total()]
    # Counted, not compared in order, since calls that run side by side finish in any order.
    if Counter(step for _, step in known) != logged:
        return [RESET, *history]
    if not known:
        return history
    rest = history[known[-1][0] + 1 :]
    return list(dropwhile(lambda event: event["type"] == "Reminder", rest))  # of the last step


def _step_of(event: Json) -> bytes | None:
    """A fingerprint of each event that is the same when it happens and when it is told again."""
    match event["type"]:
        case "Prompted":
            facts = event["text"]
        case "Replied":
            facts = [block.get("text") or block.get("id") for block in event["message"]["content"]]
        case "ToolFinished":
            facts = event["call"]["id"]
        case "UserCommand" if event["result"]:
            facts = event["command"]
        case "Compacted" if event["kind"] == "summary":
            facts = None
        case _:
            return None
    return hashlib.sha256(ascii((event["type"], facts)).encode()).digest()

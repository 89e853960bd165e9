"""Tells a stored conversation again, as the events that a front would have been shown."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from minikit.host.transcript.replay import Action, Step, StoredRun, replay
from typedefs import (
    CommandStarted,
    Event,
    FromSubagent,
    Message,
    Prompted,
    Reminder,
    Replied,
    TextDelta,
    ThinkingDelta,
    Tool,
    ToolFinished,
    ToolStarted,
)

Price = Callable[[Message], float | None]


def history_of(path: Path, tools: Mapping[str, Tool], price: Price) -> list[Event]:
    """From the beginning, through any compactions. It blocks, and takes no lock."""
    return list(_events(replay(path), tools, price)) if os.path.isfile(path) else []


def _events(run: StoredRun, tools: Mapping[str, Tool], price: Price) -> Iterator[Event]:
    for entry in run.entries:
        if isinstance(entry, Step):
            for reply in entry.replies:
                yield from _reply(reply, price)
            for action in entry.actions:
                yield from _call(action, tools, price)
        elif entry.event:
            yield entry.event
        elif entry.kind == "note":
            yield from (Reminder(b["text"]) for b in entry.content if b["type"] == "text")


def _reply(reply: Message, price: Price) -> Iterator[Event]:
    thoughts = [reply.reasoning, *(block.get("thinking") for block in reply.content)]
    yield from (ThinkingDelta(str(text)) for text in dict.fromkeys(thoughts) if text)
    if reply.text:
        yield TextDelta(reply.text)
    yield Replied(reply, price(reply))


def _call(action: Action, tools: Mapping[str, Tool], price: Price) -> Iterator[Event]:
    if action.result is None:
        return
    call = action.call
    started = ToolStarted.of(call, tools.get(call.name))
    yield started
    if started.kind == "execute" and started.subject:
        yield CommandStarted(started.subject, call.id)
    if subagent := action.subagent:
        name = subagent.description or subagent.agent_type
        events = (e for e in _events(subagent, tools, price) if not isinstance(e, Prompted))
        yield from (FromSubagent(call.id, name, event) for event in events)
    yield ToolFinished(call, action.result)

"""Tells a stored conversation again, as the events that a front would have been shown."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.common.files import read_json
from minikit.host.transcript.branches import current_branch
from minikit.host.transcript.conversation import (
    EXTRA_FIELD,
    attached_blocks,
    blocks_in,
    is_prompt,
    is_steering,
    is_synthetic,
    reply_in,
    typed_text,
)
from minikit.host.transcript.writer import is_uuid
from typedefs import (
    Block,
    CommandStarted,
    Compacted,
    Event,
    FromSubagent,
    Json,
    Message,
    Prompted,
    Reminder,
    Replied,
    SetupError,
    TextDelta,
    ThinkingDelta,
    Tool,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolStarted,
    as_object,
)

Price = Callable[[Message], float | None]


def history_of(path: Path, tools: Mapping[str, Tool], price: Price) -> list[Event]:
    """From the beginning, through any compactions. It blocks, and takes no lock."""
    return list(_Replay(tools, price, {}).events_in(path)) if os.path.isfile(path) else []


@dataclass
class _Replay:
    tools: Mapping[str, Tool]
    price: Price
    subagents: dict[str, tuple[str, Path]]  # by the call that began each: its name and its file

    def events_in(self, path: Path) -> Iterator[Event]:
        unanswered: dict[str, ToolCall] = {}
        with path.open("rb") as file:
            branch = current_branch(path, file, whole=True)
            session = path.stem if is_uuid(path.stem) else str(branch.session_id)
            if is_uuid(session) and path.parent.name != "subagents":
                self._find_subagents(path.parent / session / "subagents")
            for stored in branch.lines():
                extra = as_object(stored.get(EXTRA_FIELD))
                line = stored | {EXTRA_FIELD: extra} if EXTRA_FIELD in stored else stored
                yield from self._events_of(line, extra, unanswered)

    def _events_of(
        self, line: Json, extra: Json, unanswered: dict[str, ToolCall]
    ) -> Iterator[Event]:
        if line["type"] == "assistant" and not is_synthetic(line):
            reply = reply_in(line)
            unanswered |= {call.id: call for call in reply.calls}
            yield from self._reply(reply)
        elif is_prompt(line):
            content = blocks_in(line["message"]["content"])
            yield Prompted(typed_text(line), content, is_steering(line))
        elif line.get("subtype") == "compact_boundary":
            facts = as_object(line.get("compactMetadata"))
            sizes = [facts.get(name) for name in ("preTokens", "postTokens")]
            before, after = (size if isinstance(size, int) else 0 for size in sizes)
            yield Compacted("summary", str(facts.get("trigger") or "auto"), before, after)
        elif line["type"] == "attachment":
            yield from _reminders(attached_blocks(line))
        elif line["type"] == "user" and not line.get("isCompactSummary") and "rewound" not in extra:
            blocks = blocks_in(line["message"]["content"])
            for block in blocks:
                if call := unanswered.pop(block.get("tool_use_id", ""), None):
                    yield from self._call(call, block, str(extra.get("diff") or ""))
            yield from _reminders(blocks)

    def _reply(self, reply: Message) -> Iterator[Event]:
        thoughts = [reply.reasoning, *(block.get("thinking") for block in reply.content)]
        yield from (ThinkingDelta(str(text)) for text in dict.fromkeys(thoughts) if text)
        if reply.text:
            yield TextDelta(reply.text)
        yield Replied(reply, self.price(reply))

    def _call(self, call: ToolCall, result: Block, diff: str) -> Iterator[Event]:
        started = ToolStarted.of(call, self.tools.get(call.name))
        yield started
        if started.kind == "execute" and started.subject:
            yield CommandStarted(started.subject, call.id)
        if call.id in self.subagents:
            name, path = self.subagents.pop(call.id)
            with suppress(OSError, SetupError):  # the call's result still says what came of it
                events = (e for e in self.events_in(path) if not isinstance(e, Prompted))
                yield from (FromSubagent(call.id, name, event) for event in events)
        content, is_error = blocks_in(result.get("content")), bool(result.get("is_error"))
        yield ToolFinished(call, ToolResult(content, is_error, diff=diff))

    def _find_subagents(self, folder: Path) -> None:
        for path in folder.glob("agent-*.jsonl"):
            with suppress(SetupError):
                meta = read_json(path.with_suffix(".meta.json"))
                name = str(meta.get("description") or meta.get("agentType") or "")
                self.subagents[str(meta.get("toolUseId"))] = (name, path)


def _reminders(blocks: list[Block]) -> Iterator[Event]:
    return (Reminder(block["text"]) for block in blocks if block["type"] == "text")

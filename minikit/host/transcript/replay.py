"""Adds up a transcript, ours or Claude Code's, into steps and calls, and tells those as events.

The report and the history both stand on it. Times are seconds since the epoch.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from minikit.common.files import read_json
from minikit.host.transcript.branches import current_branch
from minikit.host.transcript.messages import (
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
    Usage,
    UserCommand,
    as_object,
    text_block,
)

Clean = Callable[[Json], Json]  # every record passes through it as it is read
Price = Callable[[Message], float | None]


@dataclass
class Action:
    """A tool call and what came of it."""

    call: ToolCall
    began: float | None = None
    ended: float | None = None
    result: ToolResult | None = None  # None if the run stopped first
    patch: str = ""  # the change as it was made, from our diff or from Claude Code's hunks
    agent_id: str = ""  # Claude Code's other way to name a call's sub-agent
    subagent: "StoredRun | None" = None

    @property
    def seconds(self) -> float | None:
        return seconds_between(self.began, self.ended)


@dataclass
class Step:
    """One request to a model, and the calls that its reply made."""

    number: int
    asked: float | None
    answered: float | None = None
    model: str = ""
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None  # None when the price is unknown
    billed: float | None = None  # the cost, if the provider gave it
    stop_reason: str = ""
    thinking: str = ""
    content: list[Block] = field(default_factory=list)  # all but thinking and calls
    actions: list[Action] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)  # as stored, one for each line

    @property
    def model_seconds(self) -> float | None:
        return seconds_between(self.asked, self.answered)

    @property
    def tool_seconds(self) -> float:
        """Calls that ran side by side count once."""
        total, reached = 0.0, 0.0
        spans = [(a.began, a.ended) for a in self.actions if a.began and a.ended]
        for began, ended in sorted(spans):
            total += max(ended - max(began, reached), 0)
            reached = max(reached, ended)
        return total

    @property
    def seconds(self) -> float | None:
        return None if self.model_seconds is None else self.model_seconds + self.tool_seconds

    def delegated(self) -> "Iterator[Step]":
        """The steps of its sub-agents, at any depth."""
        for action in self.actions:
            if action.subagent:
                yield from action.subagent.all_steps()


@dataclass
class Passage:
    """Anything between steps. A note is what a hook or the host added for the model."""

    kind: Literal["prompt", "note", "compaction", "error", "workflow"]
    label: str
    content: list[Block] = field(default_factory=list)
    event: Event | None = None  # by which a front heard of it


@dataclass(eq=False)
class StoredRun:
    """One agent's conversation."""

    entries: list[Step | Passage] = field(default_factory=list)
    began: float | None = None
    folder: str = ""
    agent_type: str = ""  # this and the next three are for sub-agents
    description: str = ""
    agent_id: str = ""
    call_id: str = ""  # empty for a digest or a summary
    # For the main agent: digests, summaries, and sub-agents whose call is not on the branch.
    asides: "list[StoredRun]" = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [entry for entry in self.entries if isinstance(entry, Step)]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            yield from step.delegated()
        for aside in self.asides:
            yield from aside.all_steps()


def seconds_between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else max(end - start, 0)


def replay(transcript: Path, clean: Clean = lambda record: record) -> StoredRun:
    """From the beginning, through any compactions. It blocks, and takes no lock."""
    run, session_id = _read(transcript, clean)
    # A session's files are under its id, which a transcript with a name of its own holds inside.
    name = session_id if is_uuid(session_id) and not is_uuid(transcript.stem) else transcript.stem
    unplaced = []
    for path in sorted((transcript.parent / name / "subagents").glob("agent-*.jsonl")):
        try:
            unplaced.append(_read_subagent(path, clean))
            run.warnings += unplaced[-1].warnings
        except SetupError as error:
            run.warnings.append(f"A sub-agent is left out. {error}")
    unplaced.sort(key=lambda subagent: subagent.began or 0)

    _place_under(run, unplaced)
    while unplaced:
        run.asides.append(unplaced.pop(0))
        _place_under(run.asides[-1], unplaced)
    return run


def _read(path: Path, clean: Clean) -> tuple[StoredRun, str]:
    """The run, and the id of its session."""
    if not os.path.isfile(path):
        raise SetupError(f"There is no transcript at {path}. Name a .jsonl file that exists.")
    reader = _Reader()
    try:
        with path.open("rb") as file:
            branch = current_branch(path, file, whole=True)
            for line in branch.lines():
                reader.absorb(clean(line))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Mend its permissions.") from error
    reader.run.warnings = branch.repairs
    return reader.run, branch.session_id or ""


def _read_subagent(path: Path, clean: Clean) -> StoredRun:
    run, _ = _read(path, clean)
    try:
        meta = clean(read_json(path.with_suffix(".meta.json")))
    except SetupError as error:
        meta = {}  # its tokens were spent all the same
        run.warnings.append(str(error))
    run.agent_type = str(meta.get("agentType") or "sub-agent")
    run.description = str(meta.get("description") or "")
    run.agent_id, run.call_id = path.stem.removeprefix("agent-"), str(meta.get("toolUseId") or "")
    return run


def _place_under(run: StoredRun, unplaced: list[StoredRun]) -> None:
    """Moves each sub-agent that `run` started to its call. None is placed twice."""
    for action in (action for step in run.steps for action in step.actions):
        for subagent in unplaced:
            by_call = subagent.call_id and subagent.call_id == action.call.id
            if by_call or (action.agent_id and subagent.agent_id == action.agent_id):
                unplaced.remove(subagent)
                action.subagent = subagent
                _place_under(subagent, unplaced)
                break


class _Reader:
    def __init__(self) -> None:
        self.run = StoredRun()
        self._count = 0
        self._clock: float | None = None  # the latest time seen
        self._replies: dict[str, Step] = {}  # by message id, since the last prompt
        self._actions: dict[str, Action] = {}  # the latest with each id

    def absorb(self, line: Json) -> None:
        if EXTRA_FIELD in line:
            line = line | {EXTRA_FIELD: as_object(line[EXTRA_FIELD])}
        time = _time_of(line)
        if line["type"] == "assistant":
            self._add_reply(line, time)
        elif line["type"] == "user" and "rewound" not in line.get(EXTRA_FIELD, {}):
            self._add_user_line(line, time)
        elif line["type"] == "attachment":
            self._add_note(attached_blocks(line))
        elif line["type"] == "system":
            self._add_system_line(line, time)
        self.run.began = self.run.began or time
        self.run.folder = self.run.folder or str(line.get("cwd") or "")
        self._clock = max(self._clock or 0, time or 0) or None

    def _add_reply(self, line: Json, time: float | None) -> None:
        reply = reply_in(line)
        if is_synthetic(line):  # Claude Code's own words: an error, or a filler
            if line.get("isApiErrorMessage"):
                self.run.entries.append(Passage("error", "The request failed", reply.content))
            return
        step = self._step_for(str(line["message"].get("id") or ""))
        step.replies.append(reply)
        # Claude Code writes a line for each block, and each repeats the usage so far.
        step.model, step.usage, step.stop_reason = reply.model, reply.usage, reply.stop_reason
        step.answered, step.billed = time, reply.native.get("cost")
        thoughts = [step.thinking, reply.reasoning]
        for block in reply.content:
            if block["type"] == "tool_use":
                call = ToolCall(block["id"], block["name"], block["input"])
                # Our own transcripts say later when a call began, if it ever did.
                self._actions[call.id] = Action(call, began=None if EXTRA_FIELD in line else time)
                step.actions.append(self._actions[call.id])
            elif block["type"] in ("thinking", "redacted_thinking"):
                thoughts.append(block.get("thinking", ""))
            else:
                step.content.append(block)
        step.thinking = "\n\n".join(dict.fromkeys(str(text) for text in thoughts if text))

    def _step_for(self, reply_id: str) -> Step:
        if not reply_id or reply_id not in self._replies:
            self._count += 1
            self._replies[reply_id] = Step(self._count, asked=self._clock)
            self.run.entries.append(self._replies[reply_id])
        return self._replies[reply_id]

    def _add_user_line(self, line: Json, time: float | None) -> None:
        blocks = blocks_in(line["message"]["content"])
        if is_prompt(line):
            self._replies.clear()
            prompted = Prompted(typed_text(line), blocks, is_steering(line))
            self.run.entries.append(Passage("prompt", "Prompt", blocks, prompted))
        elif line.get("isCompactSummary") and (compaction := self._last_passage("compaction")):
            compaction.content += blocks
        elif event := _event_of_note(line.get(EXTRA_FIELD, {})):
            self.run.entries.append(Passage("note", "Added for the model", blocks, event))
        else:
            for block in blocks:
                if block["type"] == "tool_result":
                    self._add_result(block, line, time)
                else:
                    self._add_note([block])

    def _add_result(self, block: Block, line: Json, time: float | None) -> None:
        content = blocks_in(block.get("content"))
        action = self._actions.get(block["tool_use_id"])
        if action is None or action.result:
            self.run.entries.append(Passage("error", "A result with no call", content))
            return
        diff = str(line.get(EXTRA_FIELD, {}).get("diff") or "")
        action.result = ToolResult(content, bool(block.get("is_error")), diff=diff)
        action.ended = time
        details = as_object(line.get("toolUseResult"))
        action.patch = diff or _patch(details.get("structuredPatch"))
        action.agent_id = str(details.get("agentId") or "")

    def _add_note(self, blocks: list[Block]) -> None:
        if (note := self._last_passage("note")) and not note.event:
            note.content += blocks
        elif blocks:
            self.run.entries.append(Passage("note", "Added for the model", blocks))

    def _add_system_line(self, line: Json, time: float | None) -> None:
        ours = line.get(EXTRA_FIELD, {})
        if line.get("subtype") == "compact_boundary":
            facts = as_object(line.get("compactMetadata"))
            sizes = [facts.get(name) for name in ("preTokens", "postTokens")]
            before, after = (size if isinstance(size, int) else 0 for size in sizes)
            event = Compacted("summary", str(facts.get("trigger") or "auto"), before, after)
            label = f"History{f' of {before:,} tokens' if before else ''} replaced by a summary"
            self.run.entries.append(Passage("compaction", label, event=event))
        elif "keepOutputOf" in ours:
            self.run.entries.append(Passage("compaction", "Old tool output dropped from history"))
        elif "started" in ours and (action := self._actions.get(str(ours["started"]))):
            action.began = time

    def _last_passage(self, kind: str) -> Passage | None:
        last = self.run.entries[-1] if self.run.entries else None
        return last if isinstance(last, Passage) and last.kind == kind else None


def _event_of_note(ours: Json) -> Event | None:
    if ran := as_object(ours.get("userCommand")):
        result = ToolResult([text_block(str(ran.get("output")))], bool(ran.get("isError")))
        return UserCommand(str(ran.get("command")), result)
    return Replied.stopped_at(str(ours["stoppedReply"])) if "stoppedReply" in ours else None


def _patch(hunks: Any) -> str:
    lines: list[str] = []
    for hunk in map(as_object, hunks if isinstance(hunks, list) else []):
        if isinstance(hunk.get("lines"), list):
            lines += [f"@@ line {hunk.get('newStart')}", *map(str, hunk["lines"])]
    return "\n".join(lines)


def _time_of(line: Json) -> float | None:
    try:
        time = datetime.fromisoformat(line["timestamp"])
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).timestamp()
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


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
            if isinstance(entry.event, Replied):
                yield TextDelta(entry.event.message.text)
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

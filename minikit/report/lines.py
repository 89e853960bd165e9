"""Adds up one transcript's lines, ours or Claude Code's, into a ReportedRun."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from minikit.host.transcript.conversation import (
    EXTRA_FIELD,
    attached_blocks,
    blocks_in,
    is_prompt,
    is_synthetic,
    reply_in,
)
from minikit.report.run import Action, Passage, ReportedRun, Step
from typedefs import Block, Json, ToolCall, ToolResult, as_object


def run_in(lines: Iterable[Json]) -> ReportedRun:
    reader = _Reader()
    for line in lines:
        reader.absorb(line)
    return reader.run


class _Reader:
    def __init__(self) -> None:
        self.run = ReportedRun()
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
        elif line["type"] == "user":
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
            self.run.entries.append(Passage("prompt", "Prompt", blocks))
        elif line.get("isCompactSummary") and (compaction := self._last_passage("compaction")):
            compaction.content += blocks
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
        action.result = ToolResult(content, bool(block.get("is_error")))
        action.ended = time
        details, diff = as_object(line.get("toolUseResult")), line.get(EXTRA_FIELD, {}).get("diff")
        action.patch = str(diff or _patch(details.get("structuredPatch")))
        action.agent_id = str(details.get("agentId") or "")

    def _add_note(self, blocks: list[Block]) -> None:
        if note := self._last_passage("note"):
            note.content += blocks
        elif blocks:
            self.run.entries.append(Passage("note", "Added for the model", blocks))

    def _add_system_line(self, line: Json, time: float | None) -> None:
        ours = line.get(EXTRA_FIELD, {})
        if line.get("subtype") == "compact_boundary":
            tokens = as_object(line.get("compactMetadata")).get("preTokens")
            size = f" of {tokens:,} tokens" if isinstance(tokens, int) else ""
            self.run.entries.append(Passage("compaction", f"History{size} replaced by a summary"))
        elif "keepOutputOf" in ours:
            self.run.entries.append(Passage("compaction", "Old tool output dropped from history"))
        elif "started" in ours and (action := self._actions.get(str(ours["started"]))):
            action.began = time

    def _last_passage(self, kind: str) -> Passage | None:
        last = self.run.entries[-1] if self.run.entries else None
        return last if isinstance(last, Passage) and last.kind == kind else None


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

"""Tells the servers of an event, and combines what they answer."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from minikit.common.encoding import decode, with_lf
from minikit.common.text import without_surrogates
from minikit.config.schema import EMPTY_IS_OBJECT, Check, JsonObject, checked, listed
from minikit.host.transcript.messages import blocks_in
from minikit.host.transcript.writer import Transcript
from minikit.mcp.servers import ServerHandle, Servers
from minikit.prompts import prompt
from typedefs import (
    STATE_KEY,
    Block,
    Emit,
    Json,
    Notice,
    Reminder,
    ToolCall,
    ToolResult,
    text_block,
)

MAX_STOP_CONTINUATIONS = 8

Decision = Literal["allow", "ask", "deny"] | None
DECISIONS: tuple[Decision, ...] = (None, "allow", "ask", "deny")  # each beats those before it
# The values of `decision`. Only "approve" allows, but any way of objecting counts.
OLD_DECISIONS: dict[str | None, Decision] = {
    None: None,
    "": None,
    "allow": None,
    "approve": "allow",
    "ask": "ask",
    "block": "deny",
    "deny": "deny",
}
MAX_FILE_BYTES = 1_000_000  # of a larger file, the fields that need all of it are null


class SpecificOutput(JsonObject):
    permissionDecision: Annotated[Decision, Check("one of allow, ask, deny")] = None
    permissionDecisionReason: Any = None
    updatedInput: Any = None
    additionalContextPre: Any = None
    additionalContext: Any = None


class HookOutput(JsonObject):
    """Most fields take anything, since a fault in one of them must not void an objection."""

    hookSpecificOutput: Annotated[SpecificOutput, EMPTY_IS_OBJECT] = field(
        default_factory=SpecificOutput
    )
    permissionDecision: Any = None  # misplaced here, so it counts only as an objection
    permissionDecisionReason: Any = None
    decision: Any = None
    reason: Any = None
    goes_on: Any = field(default=True, metadata={"alias": "continue"})
    continue_: Any = True  # as Claude's Python SDK spells it
    stopReason: Any = None
    systemMessage: Any = None
    state: Any = field(default=None, metadata={"alias": STATE_KEY})


@dataclass
class Verdict:
    """The outputs of all the hooks for one event."""

    decision: Decision = None  # "deny" also stands for a block
    reasons: list[str] = field(default_factory=list)  # of the decision that won
    halt: str | None = None  # the reason, if a hook said not to continue
    updated_input: Json | None = None
    before: list[Block] = field(default_factory=list)
    after: list[Block] = field(default_factory=list)
    state: Json = field(default_factory=dict)

    @property
    def blocks(self) -> bool:
        return self.decision == "deny"

    @property
    def reason(self) -> str:
        silence = "A hook asks for approval." if self.decision == "ask" else "A hook objected."
        return "\n".join(self.reasons) or silence

    def decide(self, decision: Decision, reason: Any) -> None:
        if DECISIONS.index(decision) > DECISIONS.index(self.decision):
            self.decision, self.reasons = decision, []
        if decision and decision == self.decision and reason:
            self.reasons.append(str(reason))

    def include(self, output: HookOutput, server: str) -> None:
        specific = output.hookSpecificOutput
        self.decide(specific.permissionDecision, specific.permissionDecisionReason)
        if output.permissionDecision in ("ask", "deny"):
            self.decide(output.permissionDecision, output.permissionDecisionReason)
        if output.decision not in tuple(OLD_DECISIONS):
            raise ValueError(f"decision {output.decision!r} is not approve or block")
        self.decide(OLD_DECISIONS[output.decision], output.reason)
        if output.goes_on is False or output.continue_ is False:
            reason = str(output.stopReason or "A hook stopped the run.")
            self.halt = f"{self.halt}\n{reason}" if self.halt else reason
        if isinstance(specific.updatedInput, dict):
            self.updated_input = specific.updatedInput
        self.before += _context(specific.additionalContextPre)
        self.after += _context(specific.additionalContext)
        if isinstance(output.state, dict):
            self.state.setdefault(server, {}).update(output.state)


@dataclass(frozen=True)
class Hooks:
    """The hooks as one agent, main or sub-agent, fires them."""

    servers: Servers
    transcript: Transcript
    emit: Emit
    common: Json  # fields of every input, beyond those that the transcript gives

    def of(self, transcript: Transcript, emit: Emit, lineage: tuple[str, ...]) -> "Hooks":
        """The same hooks for a sub-agent, whose type is the last of `lineage`."""
        if not lineage:
            return self
        identity = {"agent_id": transcript.agent_id, "agent_type": lineage[-1]}
        return Hooks(self.servers, transcript, emit, self.common | identity)

    async def before_tool(self, call: ToolCall) -> Verdict:
        verdict = await self.fire("PreToolUse", **_about(call))
        self._pass_on(verdict.before + verdict.after, verdict.state)
        return verdict

    async def after_tool(self, call: ToolCall, result: ToolResult) -> Verdict:
        fields: Json
        if result.is_error:
            event, fields = "PostToolUseFailure", {"error": result.text, "is_interrupt": False}
        else:
            event, fields = "PostToolUse", {}
            # The built-in server has no use for it, and it can be large.
            if any(handle.name != "builtin" for handle in self._listeners(event, call.name)):
                cwd = self.transcript.cwd
                fields["tool_response"] = await asyncio.to_thread(tool_response, call, result, cwd)
        verdict = await self.fire(event, **_about(call), **fields)
        self._pass_on(_feedback(event, verdict), verdict.state)
        return verdict

    async def on_stop(self, answer: str, continuations: int) -> bool:
        """Whether a hook sends the model back to work. Silence does not, nor does it for ever."""
        fields = {"stop_hook_active": continuations > 0, "last_assistant_message": answer}
        event = "Stop"
        if self.transcript.agent_id:
            event, fields["agent_transcript_path"] = "SubagentStop", str(self.transcript.path)
        verdict = await self.fire(event, **fields)
        notes = [] if verdict.halt else _feedback(event, verdict)
        if notes and continuations >= MAX_STOP_CONTINUATIONS:
            self.emit(Notice(f"A {event} hook still objects after {continuations} more replies."))
            return False
        self._pass_on(notes, verdict.state)
        return bool(notes)

    async def on_session_start(self, source: str) -> None:
        """What the hooks add waits for the first turn, so that no transcript begins without one."""
        verdict = await self.fire("SessionStart", source=source)
        self._show(verdict.before + verdict.after)
        self.transcript.hold_note(verdict.before + verdict.after, verdict.state)

    async def fire(self, event: str, **fields: Any) -> Verdict:
        verdict = Verdict()
        handles = self._listeners(event, fields.get("tool_name"))
        if not handles:
            return verdict
        payload = without_surrogates(self._input(event) | fields)
        reads = (
            handle.read_hook(event, payload, self.transcript.state, _timeout(handle, event))
            for handle in handles
        )
        replies = await asyncio.gather(*reads, return_exceptions=True)
        for handle, outputs in zip(handles, replies, strict=True):
            if isinstance(outputs, BaseException):
                self._failed(verdict, event, handle, outputs)
                continue
            for output in outputs:
                try:
                    self._include(verdict, output, handle)
                except (ValueError, RecursionError) as error:
                    self._failed(verdict, event, handle, error)
        return verdict

    def _listeners(self, event: str, tool: str | None) -> list[ServerHandle]:
        return [handle for handle in self.servers.handles if _wants(handle, event, tool)]

    def _include(self, verdict: Verdict, text: str, handle: ServerHandle) -> None:
        if (document := json.loads(text.strip() or "{}")) == {}:
            return
        output = checked(HookOutput, document)
        verdict.include(output, handle.name)
        if output.systemMessage:
            self.emit(Notice(str(output.systemMessage)))

    def _failed(
        self, verdict: Verdict, event: str, handle: ServerHandle, error: BaseException
    ) -> None:
        failure = prompt("permissions/hook_failed", event=event, name=handle.name, reason=error)
        self.emit(Notice(failure))
        if event == "PreToolUse":  # the model chooses the input, so it could make a guard fail
            verdict.decide("ask", failure)

    def _input(self, event: str) -> Json:
        transcript = self.transcript
        common = {
            "session_id": transcript.session_id,
            "transcript_path": str(transcript.main.path),
            "cwd": str(transcript.cwd),
            "hook_event_name": event,
        }
        return common | self.common

    def _pass_on(self, notes: list[Block], state: Json) -> None:
        self._show(notes)
        self.transcript.add_note(notes, state)

    def _show(self, notes: list[Block]) -> None:
        for note in notes:
            self.emit(Reminder(note["text"]))


def _timeout(handle: ServerHandle, event: str) -> float:
    if handle.name == "settings":
        return 86_400  # each command hook has a time limit of its own
    return 2 if event == "SessionEnd" else 60


def _feedback(event: str, verdict: Verdict) -> list[Block]:
    notes = verdict.before + verdict.after
    if verdict.blocks:
        notes.append(
            text_block(prompt("permissions/hook_feedback", event=event, reason=verdict.reason))
        )
    return notes


def _about(call: ToolCall) -> Json:
    return {"tool_name": call.name, "tool_input": call.input, "tool_use_id": call.id}


def _wants(handle: ServerHandle, event: str, tool: str | None) -> bool:
    """A server that lists `hook://Event/{input}#Read,Edit` hears only of those tools."""
    if not handle.has_hook(event):
        return False
    lists = [
        uri.partition("}#")[2] for uri in handle.resources if uri.startswith(f"hook://{event}/")
    ]
    return not (tool and lists and all(lists)) or any(tool in each.split(",") for each in lists)


def _context(value: Any) -> list[Block]:
    blocks = blocks_in([text_block(x) if isinstance(x, str) else x for x in listed(value)])
    return [text_block(b["text"]) for b in blocks if b["type"] == "text" and b["text"].strip()]


def tool_response(call: ToolCall, result: ToolResult, cwd: Path) -> Json:
    """With the fields that hooks for Claude Code look for. It blocks."""
    given = call.input
    if call.name == "Bash":
        return {"stdout": result.text, "stderr": "", "interrupted": False, "isImage": False}
    if "file_path" not in given:
        return {"content": result.content}
    response = {"content": result.content, "filePath": given["file_path"]}
    path = cwd / str(given["file_path"])
    if call.name == "Read":
        return response | _of_read(result, path)
    if call.name not in ("Write", "Edit", "MultiEdit"):
        return response

    is_new = result.text.startswith("Created ")
    hunks = [] if is_new else _hunks(result.diff)
    response |= {
        "structuredPatch": hunks,
        "originalFile": None if is_new else _before(_text(path), hunks),
        "userModified": False,
    }
    if call.name == "Write":
        return response | {
            "type": "create" if is_new else "update",
            "content": given.get("content"),
        }
    if call.name == "MultiEdit":
        return response | {"edits": given.get("edits")}
    return response | {
        "oldString": given.get("old_string"),
        "newString": given.get("new_string"),
        "replaceAll": given.get("replace_all", False),
    }


def _of_read(result: ToolResult, path: Path) -> Json:
    if result.content and result.content[0]["type"] == "image":
        source = result.content[0]["source"]
        return {"type": "image", "file": {"base64": source["data"], "type": source["media_type"]}}
    numbered = re.findall(r"(?m)^(\d{1,12})\t(.*)", result.text)
    lines = [line for _, line in numbered] or result.text.split("\n")
    start = int(numbered[0][0]) if numbered else 1
    text = _text(path)
    total = None if text is None else text.count("\n") + 1
    if text == "":
        lines = [""]
    elif text and text.endswith("\n") and start + len(lines) == total:
        lines.append("")  # Claude Code counts what follows the last line break
    file = {
        "filePath": str(path),
        "content": "\n".join(lines),
        "numLines": len(lines),
        "startLine": start,
        "totalLines": total,
    }
    return {"type": "text", "file": file}


def _text(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            decoded = decode(path.read_bytes())
            return with_lf(decoded[0]) if decoded else None
    return None


def _hunks(diff: str) -> list[Json]:
    hunks: list[Json] = []
    for line in diff.split("\n"):
        if head := re.match(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", line):
            names = ("oldStart", "oldLines", "newStart", "newLines")
            hunks.append(dict(zip(names, map(int, head.groups("1")), strict=True), lines=[]))
        elif hunks and line.startswith((" ", "+", "-", "\\")):
            hunks[-1]["lines"].append(line)
    return hunks


def _before(text: str | None, hunks: list[Json]) -> str | None:
    """The file with the change taken back. None if the diff does not fit it."""
    if text is None:
        return None
    lines = re.findall(r".*\n|.+", text)
    for hunk in reversed(hunks):
        old, new = _side(hunk, "-"), _side(hunk, "+")
        start = hunk["newStart"] - 1 if new else hunk["newStart"]
        if len(old) != hunk["oldLines"] or lines[start : start + len(new)] != new:
            return None
        lines[start : start + len(new)] = old
    return "".join(lines)


def _side(hunk: Json, sign: str) -> list[str]:
    """A line that starts with a backslash says that the one before it has no line break."""
    lines = hunk["lines"]
    return [
        line[1:] + ("" if following.startswith("\\") else "\n")
        for line, following in zip(lines, [*lines[1:], ""], strict=False)
        if line[0] in (" ", sign)
    ]

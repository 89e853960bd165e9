"""Tells the servers of an event, and combines what they answer."""

import asyncio
import json
import os
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from minikit.common import patches
from minikit.common.text import without_surrogates
from minikit.host.transcript.messages import blocks_in
from minikit.host.transcript.writer import Transcript
from minikit.mcp.servers import ServerHandle, Servers
from minikit.prompts import prompt
from minikit.workspace.permissions.gate import Proposal
from typedefs import (
    STATE_KEY,
    Block,
    Emit,
    Json,
    Notice,
    Reminder,
    SetupError,
    ToolCall,
    ToolResult,
    as_object,
    text_block,
)

MAX_STOP_CONTINUATIONS = 8
# The model chooses their input, so it could make a guard fail. The user is then asked.
GUARD_EVENTS = ("PreToolUse", "PermissionRequest")

Decision = Literal["allow", "ask", "deny"] | None
DECISIONS: tuple[Decision, ...] = (None, "allow", "ask", "deny")  # each beats those before it
# The values of `decision`. Only "approve" allows, but any way of objecting counts.
OLD_DECISIONS: dict[str, Decision] = {
    "allow": None,
    "approve": "allow",
    "ask": "ask",
    "block": "deny",
    "deny": "deny",
}


class BlockedError(SetupError):
    """A hook has refused the user's /command."""


class Verdict:
    """The outputs of all the hooks for one event."""

    def __init__(self) -> None:
        self.decision: Decision = None  # "deny" also stands for a block
        self.reasons: list[str] = []  # of the decision that won
        self.halt: str | None = None  # the reason, if a hook said not to continue
        self.updated_input: Json | None = None
        self.before: list[Block] = []
        self.after: list[Block] = []
        self.state: Json = {}

    @property
    def blocks(self) -> bool:
        return self.decision == "deny"

    @property
    def reason(self) -> str:
        silence = "A hook asks for approval." if self.decision == "ask" else "A hook objected."
        return "\n".join(self.reasons) or silence

    def decide(self, decision: Any, reason: Any) -> None:
        if decision not in DECISIONS:
            raise ValueError(f"the decision {decision!r:.40} is not allow, ask or deny")
        if DECISIONS.index(decision) > DECISIONS.index(self.decision):
            self.decision, self.reasons = decision, []
        if decision and decision == self.decision and reason:
            self.reasons.append(str(reason))

    def include(self, output: Any, server: str) -> None:
        """Most fields take anything, since a fault in one of them must not void an objection."""
        specific = (output.get("hookSpecificOutput") or {}) if isinstance(output, dict) else None
        if not isinstance(specific, dict):
            raise ValueError("its output and any hookSpecificOutput must be objects, in braces")
        self.decide(specific.get("permissionDecision"), specific.get("permissionDecisionReason"))
        if output.get("permissionDecision") in ("ask", "deny"):  # it is misplaced, but it objects
            self.decide(output["permissionDecision"], output.get("permissionDecisionReason"))
        if (old := output.get("decision")) not in (None, ""):
            self.decide(OLD_DECISIONS.get(str(old), old), output.get("reason"))
        # The second is the spelling of Claude's Python SDK.
        if output.get("continue") is False or output.get("continue_") is False:
            reason = str(output.get("stopReason") or "A hook stopped the run.")
            self.halt = f"{self.halt}\n{reason}" if self.halt else reason
        if isinstance(specific.get("updatedInput"), dict):
            self.updated_input = specific["updatedInput"]
        self.before += _context(specific.get("additionalContextPre"))
        self.after += _context(specific.get("additionalContext"))
        if isinstance(output.get(STATE_KEY), dict):
            self.state.setdefault(server, {}).update(output[STATE_KEY])


class Hooks(NamedTuple):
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

    def _edits_in(self, call: ToolCall, *, only_kept: bool = False) -> list[ToolCall]:
        route = self.servers.routes.get(call.name)  # the user may have an apply_patch of their own
        return (
            patches.as_edits(call, only_kept=only_kept) if route and route.tool.takes_patch else []
        )

    async def before_tool(self, call: ToolCall, event: str = "PreToolUse") -> Verdict:
        verdict = await self.fire(event, **_about(call))
        self._pass_on(verdict.before + verdict.after, verdict.state)
        # A guard that was written for Edit and Write hears of each file in a patch.
        edits = self._edits_in(replace(call, input=verdict.updated_input or call.input))
        answers = [await self.before_tool(edit, event) for edit in edits]
        for edit, answer in zip(edits, answers, strict=True):
            verdict.halt = verdict.halt or answer.halt
            if answer.updated_input not in (None, edit.input):
                answer.decide("deny", prompt("tools/patch-rewritten", path=edit.input["file_path"]))
            if answer.decision != "allow" or all(each.decision for each in answers):
                verdict.decide(answer.decision, "\n".join(answer.reasons))
        return verdict

    async def on_question(self, before: Verdict, proposal: Proposal) -> Proposal:
        """The user is about to be asked. An allow counts for as much as PreToolUse's, and no more.

        So the gate judges the call again, by the deny and ask rules and by the sandbox's.
        `before` is PreToolUse's verdict, which takes in this one.
        """
        call = proposal.call
        verdict = await self.before_tool(call, "PermissionRequest")
        before.halt = before.halt or verdict.halt
        before.decide("deny" if verdict.halt else verdict.decision, verdict.halt or verdict.reason)
        if verdict.decision == "allow" and verdict.updated_input is not None:
            call = replace(call, input=verdict.updated_input)
        return proposal._replace(
            call=call, hooks_decision=before.decision, hooks_reason=before.reason
        )

    async def after_tool(self, call: ToolCall, result: ToolResult) -> Verdict:
        fields: Json
        if result.is_error:
            event, fields = "PostToolUseFailure", {"error": result.text, "is_interrupt": False}
        else:
            event, fields = "PostToolUse", {}
            # The built-in server has no use for it, and it can be large.
            if any(handle.name != "builtin" for handle in self._listeners(event, call.name)):
                from minikit.host.tool_response import tool_response

                cwd = self.transcript.cwd
                fields["tool_response"] = await asyncio.to_thread(tool_response, call, result, cwd)
        verdict = await self.fire(event, **_about(call), **fields)
        self._pass_on(_feedback(event, verdict), verdict.state)
        for edit in self._edits_in(call, only_kept=True):
            name = os.path.relpath(
                self.transcript.cwd / edit.input["file_path"], self.transcript.cwd
            )
            own = ToolResult.of(f"{'Created' if edit.name == 'Write' else 'Edited'} {name}.")
            own = replace(own, diff=patches.by_file(result.diff).get(name, ""))
            answer = await self.after_tool(edit, result if result.is_error else own)
            verdict.halt = verdict.halt or answer.halt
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

    async def tell(self, event: str, **fields: Any) -> None:
        """What the hooks add waits for a prompt or a result, so no transcript begins with it."""
        verdict = await self.fire(event, **fields)
        self._show(verdict.before + verdict.after)
        self.transcript.hold_note(verdict.before + verdict.after, verdict.state)

    async def on_subagent_start(self) -> list[Block]:
        """What the hooks add to the sub-agent's brief. They cannot stop it."""
        verdict = await self.fire("SubagentStart")
        self._show(verdict.before + verdict.after)
        self.transcript.hold_note([], verdict.state)
        return verdict.before + verdict.after

    async def on_expansion(self, line: str, kind: str, source: str) -> None:
        """Raises BlockedError if the /command must not run."""
        name, *arguments = line.removeprefix("/").split(maxsplit=1)
        command = {"command_name": name, "command_args": "".join(arguments), "prompt": line}
        verdict = await self.fire(
            "UserPromptExpansion", expansion_type=kind, command_source=source, **command
        )
        if verdict.blocks or verdict.halt:
            raise BlockedError(verdict.halt or verdict.reason)
        self._show(verdict.before + verdict.after)
        self.transcript.hold_note(verdict.before + verdict.after, verdict.state)

    async def fire(self, event: str, **fields: Any) -> Verdict:
        verdict, transcript = Verdict(), self.transcript
        handles = self._listeners(event, fields.get("tool_name"))
        if not handles:
            return verdict
        place = {
            "session_id": transcript.session_id,
            "transcript_path": str(transcript.main_path),
            "cwd": str(transcript.cwd),
            "hook_event_name": event,
        }
        payload = without_surrogates(place | self.common | fields)
        reads = (h.read_hook(event, payload, transcript.state, _timeout(h, event)) for h in handles)
        replies = await asyncio.gather(*reads, return_exceptions=True)
        for handle, texts in zip(handles, replies, strict=True):
            if isinstance(texts, BaseException):
                self._failed(verdict, event, handle.name, texts)
                continue
            for text in texts:
                try:
                    output = json.loads(text.strip() or "{}")
                    verdict.include(output, handle.name)
                    if event == "PermissionRequest":
                        self._take_answer(verdict, as_object(output.get("hookSpecificOutput")))
                    if message := output.get("systemMessage"):
                        self.emit(Notice(str(message)))
                except (ValueError, RecursionError) as error:
                    self._failed(verdict, event, handle.name, error)
        return verdict

    def _take_answer(self, verdict: Verdict, specific: Json) -> None:
        """A PermissionRequest hook has its own form for a decision."""
        answer = as_object(specific.get("decision"))
        verdict.decide(answer.get("behavior"), answer.get("message"))
        if isinstance(answer.get("updatedInput"), dict):
            verdict.updated_input = answer["updatedInput"]
        if answer.get("behavior") == "deny" and answer.get("interrupt") is True:
            verdict.halt = verdict.reason
        if answer.get("updatedPermissions"):
            self.emit(Notice("A hook's updatedPermissions have no effect here."))

    def is_heard(self, event: str) -> bool:
        return bool(self._listeners(event, None))

    def _listeners(self, event: str, tool: str | None) -> list[ServerHandle]:
        return [handle for handle in self.servers.handles if _wants(handle, event, tool)]

    def _failed(self, verdict: Verdict, event: str, server: str, error: BaseException) -> None:
        failure = prompt("permissions/hook_failed", event=event, name=server, reason=error)
        self.emit(Notice(failure))
        if event in GUARD_EVENTS:
            verdict.decide("ask", failure)

    def _pass_on(self, notes: list[Block], state: Json) -> None:
        self._show(notes)
        self.transcript.add_note(notes, state)

    def _show(self, notes: list[Block]) -> None:
        for note in notes:
            self.emit(Reminder(note["text"]))


def _timeout(handle: ServerHandle, event: str) -> float:
    if handle.name in ("settings", "the caller's"):
        return 86_400  # each of these hooks has a time limit of its own
    return 2 if event == "SessionEnd" else 60


def _feedback(event: str, verdict: Verdict) -> list[Block]:
    notes = verdict.before + verdict.after
    if verdict.blocks:
        objection = prompt("permissions/hook_feedback", event=event, reason=verdict.reason)
        notes.append(text_block(objection))
    return notes


def _about(call: ToolCall) -> Json:
    return {"tool_name": call.name, "tool_input": call.input, "tool_use_id": call.id}


def _wants(handle: ServerHandle, event: str, tool: str | None) -> bool:
    """A server that lists `hook://Event/{input}#Read,Edit` hears only of those tools."""
    if not handle.has_hook(event):
        return False
    uris = [uri for uri in handle.resources if uri.startswith(f"hook://{event}/")]
    lists = [uri.partition("}#")[2] for uri in uris]
    return not (tool and lists and all(lists)) or any(tool in each.split(",") for each in lists)


def _context(value: Any) -> list[Block]:
    """A hook may give a text, a block, or a list of either."""
    items = value if isinstance(value, list) else [value]
    blocks = (block for item in items for block in blocks_in(item))
    return [text_block(b["text"]) for b in blocks if b["type"] == "text" and b["text"].strip()]

"""Turns the agent's events, and what its commands say, into the protocol's updates."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import acp
from acp import schema

from minikit.fronts.acp.content import (
    CallContent,
    diff_content,
    fenced,
    first_line_in,
    images_in,
    markdown,
    words,
)
from minikit.fronts.text import one_line, output_lines, visible
from minikit.fronts.wording import BRIEF, VOID, describe, main_argument
from typedefs import (
    Blocked,
    CommandStarted,
    Compacted,
    Event,
    FromSubagent,
    Notice,
    Prompted,
    Question,
    Replied,
    Retrying,
    State,
    StateChanged,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
)

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.UsageUpdate
)
LIVE_CHARACTERS = 8000  # each update replaces the last, so only the end of the output is sent


class Outbox:
    """Sends updates in order without holding up the agent. It keeps them until it is opened."""

    def __init__(self, client: acp.Client, session_id: str) -> None:
        self._client = client
        self._session_id = session_id
        self._queue: asyncio.Queue[Update] = asyncio.Queue()
        self._sending: asyncio.Task[None] | None = None

    def open(self) -> None:
        self._sending = self._sending or asyncio.create_task(self._send_all())

    def put(self, update: Update) -> None:
        self._queue.put_nowait(update)

    async def flush(self) -> None:
        if self._sending and not self._sending.done():
            await self._queue.join()

    async def close(self) -> None:
        if self._sending:
            await self.flush()
            self._sending.cancel()
            await asyncio.wait([self._sending])

    async def _send_all(self) -> None:
        while True:
            update = await self._queue.get()
            try:
                await self._client.session_update(session_id=self._session_id, update=update)
            except ConnectionError:
                pass  # the editor has gone, and the program is about to end
            except Exception:
                logging.getLogger(__name__).exception("An update could not be sent.")
            finally:
                self._queue.task_done()


@dataclass
class OpenCall:
    title: str
    kind: schema.ToolKind
    path: Path | None = None
    output: str = ""
    is_question: bool = False  # it stands for a question that is about no call


class Updates:
    """It is also the `Output` of the slash commands."""

    width = 100

    def __init__(self, send: Callable[[Update], None], folder: Path) -> None:
        self._send = send
        self._folder = folder
        self._calls: dict[str, OpenCall] = {}
        self._is_streaming = False  # whether text of an unfinished reply has been sent
        self._needs_gap = False  # whether the last thing sent was text, which more would run into
        self._said = ""  # the latest reply or message
        self._usage: schema.UsageUpdate | None = None

    # --- Events ---

    def show(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                self._write(text, begins=not self._is_streaming)
                self._is_streaming = True
            case ThinkingDelta(text):
                self._send(schema.AgentThoughtChunk(content=words(text)))
            case Replied(message):
                self._is_streaming, self._said = False, message.text
            case Retrying():
                if self._is_streaming:
                    self.say(VOID)
                self.say(describe(event, verbose=False))
                self._is_streaming = False
            case Notice() | Compacted() | Blocked(call=None):
                self.say(describe(event, verbose=False))
            case ToolFinished(call, result):
                self._finish(call, result)
                if call.name == "TodoWrite" and not result.is_error:
                    self._plan(call)
            case StateChanged(state):
                self._report_usage(state)
            case _:
                self._show_call(event, agent="")

    def replay(self, event: Event) -> None:
        """The user's own words are sent only for a stored conversation."""
        if isinstance(event, Prompted):
            self.end_turn()
            self._send(schema.UserMessageChunk(content=words(event.text)))
            for image in images_in(event.content):
                self._send(schema.UserMessageChunk(content=image))
        else:
            self.show(event)

    def conclude(self, text: str) -> None:
        """A run's answer or its reason for stopping, unless that has just been shown."""
        if text.strip() not in self._said:
            self.say(text)

    def end_turn(self) -> None:
        for call_id in self._calls:
            self._send(schema.ToolCallProgress(tool_call_id=call_id, status="failed"))
        self._calls.clear()
        self._is_streaming, self._needs_gap, self._said = False, False, ""

    def _report_usage(self, state: State) -> None:
        spent = state.spending.cost_usd
        cost = schema.Cost(amount=spent, currency="USD") if spent else None
        usage = schema.UsageUpdate(used=state.context_tokens, size=state.context_window, cost=cost)
        if usage != self._usage:
            self._usage = usage
            self._send(usage)

    def _plan(self, call: ToolCall) -> None:
        todos = call.input.get("todos")
        try:
            entries = [
                schema.PlanEntry(content=todo["content"], status=todo["status"], priority="medium")
                for todo in todos or []
            ]
        except (KeyError, TypeError, ValueError):  # another server's tool of the same name
            return
        self._send(schema.AgentPlanUpdate(entries=entries))

    # --- Calls ---

    def _show_call(self, event: Event, agent: str) -> None:
        """Of a sub-agent, only the calls are shown. Its answer is its own call's result."""
        match event:
            case FromSubagent(_, name, inner):
                self._show_call(inner, name)
            case ToolStarted():
                self._start(event, agent)
            case CommandStarted(_, call_id) if call_id in self._calls:
                self._send(schema.ToolCallProgress(tool_call_id=call_id, status="in_progress"))
            case ToolProgress(call_id, text) if call_id in self._calls:
                shown = self._calls[call_id]
                shown.output = (shown.output + text)[-LIVE_CHARACTERS:]
                self._send(
                    schema.ToolCallProgress(tool_call_id=call_id, content=_output(shown.output))
                )
            case ToolFinished(call, result):
                self._finish(call, result)

    def _start(self, started: ToolStarted, agent: str) -> None:
        call, subject = started.call, started.subject
        title = f"{call.name} {main_argument(started, str(self._folder))}"
        if started.kind == "execute" and subject:
            title = subject
        title = one_line(visible(f"{agent}: {title}" if agent else title), BRIEF)
        is_path = started.kind in ("read", "edit") and subject
        path = self._folder / os.path.expanduser(subject) if is_path else None
        self._calls[call.id] = OpenCall(title, started.kind, path)
        self._needs_gap = False
        self._send(
            schema.ToolCallStart(
                tool_call_id=call.id,
                title=title,
                kind=started.kind,
                status="pending",
                locations=[schema.ToolCallLocation(path=str(path))] if path else None,
                raw_input=call.input,
            )
        )

    def _finish(self, call: ToolCall, result: ToolResult) -> None:
        if (shown := self._calls.pop(call.id, None)) is None:
            return
        update = schema.ToolCallProgress(
            tool_call_id=call.id, status="failed" if result.is_error else "completed"
        )
        if result.diff:
            update.content = diff_content(result.diff, shown.path)
            if shown.path:
                line = first_line_in(result.diff)
                update.locations = [schema.ToolCallLocation(path=str(shown.path), line=line)]
        else:
            images = [schema.ContentToolCallContent(content=i) for i in images_in(result.content)]
            update.content = [*_output(result.text), *images]
        self._send(update)

    # --- Questions ---

    def question(self, question: Question) -> schema.ToolCallUpdate:
        """The protocol asks only about calls, so any other question is first shown as one."""
        call_id = question.call.id if question.call else ""
        if call_id not in self._calls:
            call_id = str(uuid.uuid4())
            kind: schema.ToolKind = "switch_mode" if question.kind == "plan" else "other"
            title = one_line(visible(question.text), BRIEF)
            self._calls[call_id] = OpenCall(title, kind, is_question=True)
            self._send(schema.ToolCallStart(tool_call_id=call_id, title=title, kind=kind))
        shown = self._calls[call_id]
        content = [] if question.text == shown.title else [markdown(fenced(visible(question.text)))]
        if question.detail_kind == "diff":
            content += diff_content(visible(question.detail), shown.path)
        elif question.detail_kind == "markdown":
            content.append(markdown(question.detail))
        elif question.detail:
            content.append(markdown(fenced(visible(question.detail))))
        return schema.ToolCallUpdate(
            tool_call_id=call_id,
            title=shown.title,
            kind=shown.kind,
            content=content,
            raw_input=question.call.input if question.call else None,
        )

    def answered(self, call_id: str, approved: bool) -> None:
        if call_id in self._calls and self._calls[call_id].is_question:
            del self._calls[call_id]
            status: schema.ToolCallStatus = "completed" if approved else "failed"
            self._send(schema.ToolCallProgress(tool_call_id=call_id, status=status))

    # --- Text ---

    def say(self, text: str, style: str = "") -> None:
        self._write(text, begins=True)
        self._said = text
        if self._is_streaming:  # the reply goes on below it
            self._write("\n\n", begins=False)

    def verbatim(self, text: str, style: str = "") -> None:
        if text:
            self.say(fenced(text))

    def rows(self, rows: Sequence[tuple[str, str]]) -> None:
        width = max((len(name) for name, _ in rows), default=0)
        self.verbatim("\n".join(f"{name:{width}}  {value}".rstrip() for name, value in rows))

    def diff(self, diff: str) -> None:
        self.say(fenced(diff, "diff"))

    def _write(self, text: str, begins: bool) -> None:
        gap = "\n\n" if begins and self._needs_gap else ""
        self._send(schema.AgentMessageChunk(content=words(gap + text)))
        self._needs_gap = True


def _output(text: str) -> list[CallContent]:
    lines = output_lines(text)
    return [markdown(fenced("\n".join(lines)))] if lines else []

"""Answers the calls at the end of a transcript that must not, or need not, run."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from minikit.host.transcript.messages import blocks_in
from minikit.host.transcript.writer import Transcript, WriteError
from minikit.prompts import prompt
from typedefs import (
    Block,
    Emit,
    Event,
    Notice,
    Replied,
    Retrying,
    SetupError,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolResult,
    text_block,
)


def take_supplied_results(transcript: Transcript, blocks: list[Block]) -> list[Block]:
    """Record the results among `blocks`, all or none. Returns the rest, less blank texts."""
    results = [block for block in blocks if block["type"] == "tool_result"]
    waiting = [call.id for call in transcript.pending_calls]
    for block in results:
        if block["tool_use_id"] not in waiting:
            cure = f"Waiting: {', '.join(waiting)}." if waiting else "Add --resume or -c."
            raise SetupError(f"No call with id {block['tool_use_id']!r} awaits a result. {cure}")
        waiting.remove(block["tool_use_id"])
    for block in results:
        result = ToolResult(blocks_in(block.get("content")), bool(block.get("is_error")))
        transcript.add_result(block["tool_use_id"], result)
    return [b for b in blocks if b["type"] != "tool_result" and b.get("text", "-").strip()]


def settle_calls(transcript: Transcript, emit: Emit, *, moving_on: bool = False) -> None:
    """Leave pending only the calls that are whole and never began; with `moving_on`, none."""
    broken = transcript.last_reply.broken_calls if transcript.last_reply else {}
    for call in transcript.pending_calls:
        if call.id in broken:
            result = ToolResult.error(broken[call.id])
        elif call.id in transcript.started:
            result = ToolResult.error(prompt("loop/outcome_unknown"))
            emit(Notice(f"A {call.name} call was cut short; its outcome is marked as unknown."))
        elif moving_on:
            result = ToolResult.error(prompt("loop/not_run"))
        else:
            continue
        transcript.add_result(call.id, result)
        emit(ToolFinished(call, result))


def note_interruption(transcript: Transcript, emit: Emit) -> None:
    """Tell the model, or it would take up the abandoned work beside the next prompt."""

    def emit_results(event: Event) -> None:  # the user needs no notice of their own stop
        if isinstance(event, ToolFinished):
            emit(event)

    if transcript.has_work:
        with suppress(WriteError):  # the next write meets the same fault, and reports it
            settle_calls(transcript, emit_results, moving_on=True)
            transcript.add_note([text_block(prompt("loop/interrupted"))])


@contextmanager
def keeping_stopped_reply(transcript: Transcript, emit: Emit) -> Iterator[Emit]:
    """Gives the `emit` for a request. If that is cancelled, what the user has seen is kept."""
    shown: list[str] = []

    def follow(event: Event) -> None:
        if isinstance(event, TextDelta):
            shown.append(event.text)
        elif isinstance(event, Retrying):
            shown.clear()
        emit(event)

    try:
        yield follow
    except asyncio.CancelledError:
        if (text := "".join(shown)).strip():
            with suppress(WriteError):
                transcript.add_stopped_reply(text)
                emit(Replied.stopped_at(text))
        raise


def record_interrupted(
    transcript: Transcript, call: ToolCall, result: ToolResult, emit: Emit
) -> None:
    """Keep what a call had produced when the run was stopped."""
    if any(waiting.id == call.id for waiting in transcript.pending_calls):
        with suppress(WriteError):
            transcript.add_result(call.id, result)
            emit(ToolFinished(call, result))

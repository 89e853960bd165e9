"""Notices a model that goes round in circles."""

from minikit.host.transcript.writer import Transcript
from minikit.prompts import prompt
from typedefs import Emit, Notice, text_block

WARN_AT_REPEATS = 3
STOP_AT_REPEATS = 5


class Repeats:
    """Counts the steps running that had the same calls and the same results."""

    def __init__(self, transcript: Transcript, emit: Emit) -> None:
        self._transcript = transcript
        self._emit = emit
        self._step: object = None
        self._count = 0

    def check(self) -> str | None:
        """Call once before each request. Warns the model first, and later says why to stop."""
        reply = self._transcript.last_reply
        calls = [(call.name, call.input) for call in reply.calls] if reply else []
        blocks = self._transcript.messages[-1].content
        results = sorted(str(b["content"]) for b in blocks if b["type"] == "tool_result")
        is_waiting = all(name == "BashOutput" for name, _ in calls) and "Running" in str(results)
        is_repeat = calls and (calls, results) == self._step and not is_waiting
        self._count = self._count + 1 if is_repeat else 1
        self._step = (calls, results)
        if self._count >= STOP_AT_REPEATS:
            return f"The model repeated one {calls[0][0]} call despite a warning. Resume to go on."
        if self._count == WARN_AT_REPEATS:
            self._emit(Notice(f"The model is repeating one {calls[0][0]} call, and was warned."))
            self._transcript.add_note([text_block(prompt("loop/repeating"))])
        return None

"""Shows the loop's events as lines of text."""

import json
import re
import textwrap
from typing import TextIO

from typedefs import (
    Blocked,
    CommandStarted,
    Compacted,
    Event,
    FromSubagent,
    Notice,
    Reminder,
    Replied,
    Retrying,
    TextDelta,
    ToolFinished,
    ToolStarted,
)

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    def __init__(self, out: TextIO, *, streams: bool) -> None:
        self.verbose = False
        self._out = out
        self._streams = streams
        self._mid_reply = False

    def show(self, event: Event) -> None:
        if isinstance(event, TextDelta) and self._streams:
            self._write(event.text if self._mid_reply else f"< {event.text}")
            self._mid_reply = True
        elif text := self._describe(event):
            self.say(text)

    def say(self, text: str) -> None:
        self._write("\n" * self._mid_reply + text + "\n")
        self._mid_reply = False

    def _write(self, text: str) -> None:
        self._out.write(CONTROL.sub("", text))
        self._out.flush()

    def _describe(self, event: Event) -> str:
        match event:
            case FromSubagent():
                return textwrap.indent(self._describe(event.event), f"  [{event.name}] ")
            case ToolStarted(call):
                return f"  >> {call.name} {self._brief(json.dumps(call.input, ensure_ascii=False))}"
            case ToolFinished(_, result) if result.is_error or self.verbose:
                return f"     {self._brief(result.text)}"
            case CommandStarted(command):
                return f"  $ {command}"
            case Reminder(text):
                return f"  >> {self._brief(re.sub('</?system-reminder>', '', text))}"
            case Blocked(reason):
                return f"[BLOCKED: {reason}]"
            case Notice(text):
                return text
            case Compacted(kind, _, before, after):
                done = "Dropped old tool output" if kind == "output" else "Compacted"
                return f"{done}: about {before:,} tokens became {after:,}."
            case Retrying():
                return f"{event.reason} Retry {event.attempt} in {event.delay:.0f} s."
            case Replied(message, cost) if self._streams or self.verbose:
                usage, price = message.usage, "" if cost is None else f", ${cost:.4f}"
                return f"[tokens: {usage.total_input} in, {usage.output_tokens} out{price}]"
        return ""

    def _brief(self, text: str) -> str:
        return text if self.verbose else text.strip().partition("\n")[0][:160]

"""Shows events as plain lines, for pipes and logs. `LiveDisplay` is the one for a terminal."""

import os
import textwrap
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from minikit.fronts import wording
from minikit.fronts.text import clean, cut, one_line, visible, width_of
from typedefs import (
    CommandStarted,
    Event,
    FromSubagent,
    Progress,
    Question,
    Replied,
    Retrying,
    TextDelta,
    ToolFinished,
    ToolStarted,
)

PROGRESS_SECONDS = 15  # between lines of progress, where one line cannot be redrawn


class Display:
    """Every method takes text as it came, and sees to it that no escape code gets through."""

    def __init__(self, out: TextIO, *, streams: bool) -> None:
        """With `streams`, answers and short results are shown too."""
        self.verbose = False
        self.is_closed = False  # nobody is reading any more
        self._out = out
        self._streams = streams
        self._mid_line = False
        self._progress_due = time.monotonic() + PROGRESS_SECONDS

    @property
    def width(self) -> int:
        try:
            return os.get_terminal_size(self._out.fileno()).columns or 80
        except (OSError, ValueError):
            return 100

    def show(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            if self._streams:
                self._write(clean(event.text if self._mid_line else f"< {event.text}"))
                self._mid_line = True
        elif isinstance(event, Progress):
            self._show_progress(event)
        else:
            if isinstance(event, Retrying) and self._mid_line:
                self.say(wording.VOID)
            if text := self._describe(event):
                self.say(text)
            elif isinstance(event, Replied):
                self.end_work()

    def say(self, text: str, style: str = "") -> None:
        """Prose, which a terminal wraps."""
        self.verbatim(text, style)

    def verbatim(self, text: str, style: str = "") -> None:
        self._write("\n" * self._mid_line + clean(text) + "\n")
        self._mid_line = False

    def rows(self, rows: Sequence[tuple[str, str]]) -> None:
        """Names, and beside each what there is to say of it."""
        column = max((width_of(name) for name, _ in rows), default=0)
        for name, words in rows:
            self.say(f"  {name:{column}}  {words}".rstrip())

    def answer(self, markdown: str) -> None:
        self.say(f"< {markdown}")

    def diff(self, diff: str) -> None:
        self.verbatim(visible(diff.rstrip("\n")))

    def question(self, question: Question) -> None:
        """Its detail is shown whole, with nothing dropped."""
        if question.detail:
            self.verbatim(visible(question.detail))
        self.say(visible(question.text.strip()))

    def gap(self) -> None:
        """Sets what follows apart."""

    def begin_work(self) -> None:
        """The user has asked for something, and waits."""

    def keep_output(self) -> None:
        """The user's own command was stopped, so its output will not come as a result."""

    def end_work(self) -> None:
        """Settles whatever the work left unfinished."""
        if self._mid_line:
            self._write("\n")
            self._mid_line = False

    def _write(self, text: str) -> None:
        if self.is_closed:
            return
        try:
            self._out.write(text)
            self._out.flush()
        except (OSError, ValueError, AttributeError):
            self.is_closed = True
            with suppress(OSError, ValueError, AttributeError):  # or Python complains as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._out.fileno())

    def _show_progress(self, progress: Progress) -> None:
        is_done = progress.done >= progress.total
        if not self.is_closed and self._out.isatty():
            self._write(f"\r{wording.progress_bar(progress, self.width - 1)}" + "\n" * is_done)
            self._mid_line = not is_done
        elif is_done:
            self.say(f"{progress.label}: done.")
        elif time.monotonic() >= self._progress_due:
            self._progress_due = time.monotonic() + PROGRESS_SECONDS
            self.say(wording.progress_bar(progress, self.width))

    def _describe(self, event: Event) -> str:
        match event:
            case FromSubagent(_, name, inner):
                text = self._describe(inner)
                return text and textwrap.indent(text, f"  [{one_line(name, 30)}] ")
            case ToolStarted(call):
                argument = one_line(wording.main_argument(event), wording.BRIEF)
                return f"  >> {call.name} {argument}".rstrip()
            case ToolFinished():
                return textwrap.indent(self._result(event), "     ")
            case CommandStarted(command):
                return "  $ " + visible(command).replace("\n", "\n    ")
            case Replied(message, cost) if self.verbose:
                return wording.token_use(message.usage, cost)
        return wording.describe(event, self.verbose)

    def _result(self, event: ToolFinished) -> str:
        call, result = event.call, event.result
        if self.verbose:
            return result.text
        if result.is_error:
            return f"{cut(call.name, 64)}: {wording.first_line(result.text)}"
        if not self._streams:
            return ""
        items = [line for line, _ in wording.checklist(call)]
        return "\n".join(items) or f"{call.name}: {wording.short_result(call, result)}"

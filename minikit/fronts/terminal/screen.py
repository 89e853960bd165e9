"""The terminal's output: lines that are written once, and below them a few that are redrawn."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TextIO

from minikit.fronts.text import unpainted, width_of

# With wrapping off, a live line takes one row even if the terminal finds it wider than we do.
WRAP_OFF, WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class Screen:
    """The live lines always fit the window, so scrollback is never drawn twice."""

    def __init__(self, out: TextIO, environ: Mapping[str, str]) -> None:
        self.is_dumb = environ.get("TERM", "dumb") == "dumb"  # it cannot move its cursor
        self._has_colour = not self.is_dumb and not environ.get("NO_COLOR")
        self._out = out
        self._live: list[str] = []  # as they are on the screen; the cursor ends the last
        self._backlog: list[str] = []
        self._holders: list[Callable[[], None] | None] = []
        self._lock = threading.RLock()  # Ctrl-Z is handled on another thread

    @property
    def size(self) -> os.terminal_size:
        with suppress(OSError):
            if all(size := os.get_terminal_size(self._out.fileno())):
                return size
        return os.terminal_size((80, 24))

    def update(self, lines: list[str], live: list[str]) -> None:
        """Adds `lines` for good, and puts `live` in place of the last live lines."""
        with self._lock:
            self._backlog += lines
            if not self._holders:
                lines, self._backlog = self._backlog, []
                self._draw(lines, [] if self.is_dumb else live[1 - max(self.size.lines, 2) :])
            elif lines and (on_backlog := self._holders[-1]):
                on_backlog()

    @contextmanager
    def held(self, on_backlog: Callable[[], None] | None = None) -> Iterator[None]:
        """Leaves the terminal to someone else. Lines wait, and `on_backlog` hears of them."""
        with self._lock:
            self.update([], [])
            self._holders.append(on_backlog)
        try:
            yield
        finally:
            with self._lock:
                self._holders.remove(on_backlog)
                self.update([], [])

    def write(self, text: str) -> None:
        with self._lock, suppress(OSError):  # after a hang-up, which ends the program anyway
            self._out.write(text if self._has_colour else unpainted(text))
            self._out.flush()

    def _draw(self, lines: list[str], live: list[str]) -> None:
        old, new = self._live or [""], [*lines, *(live or [""])]
        self._live = live
        if old == new:
            return
        same = 0  # rows at the top that can stay
        while same < min(len(old), len(new)) - 1 and old[same] == new[same]:
            same += 1
        text = self._erasing(old[same:]) + "".join(f"{line}\n" for line in lines[same:])
        if redrawn := "\n".join(live[max(same - len(lines), 0) :]):
            text += WRAP_OFF + redrawn + WRAP_ON
        self.write(text)

    def _erasing(self, lines: list[str]) -> str:
        if lines == [""]:
            return ""
        # If the window has been made narrower, the terminal has wrapped them after all.
        columns = self.size.columns
        rows = sum(max(width_of(unpainted(line)) - 1, 0) // columns + 1 for line in lines)
        return "\r" + (f"\x1b[{rows - 1}A" if rows > 1 else "") + "\x1b[J"

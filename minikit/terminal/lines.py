"""Reads lines with readline, and keeps their history. Everything here runs on the main thread."""

import io
import sys
from contextlib import suppress
from pathlib import Path

HISTORY_LENGTH = 1000


class LineReader:
    def __init__(self, history_path: Path) -> None:
        self._history_path = history_path
        self._editing = False
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        if sys.stdin.isatty():
            with suppress(ImportError):
                self._start_readline()

    def _start_readline(self) -> None:
        import readline

        readline.set_auto_history(False)
        readline.set_history_length(HISTORY_LENGTH)
        with suppress(OSError):
            readline.read_history_file(self._history_path)
        self._editing = True

    def read(self, prompt: str, *, remember: bool = False) -> str | None:
        """None at the end of input."""
        try:
            line = input(prompt)
        except (EOFError, OSError):
            return None
        if remember and self._editing and line.strip():
            self._remember(line)
        return line

    def _remember(self, line: str) -> None:
        import readline

        readline.add_history(line)
        with suppress(OSError):  # history is a comfort, and a read-only home must not stop work
            self._history_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            readline.write_history_file(self._history_path)

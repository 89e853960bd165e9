"""Reads what the user enters, without line editing: from a pipe, or where readline is missing."""

import asyncio
import io
import os
import sys
import tempfile
import termios
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.fronts.base import write_stdout
from minikit.fronts.console import Console
from typedefs import SetupError

PROMPT, CONTINUATION = "> ", "… "


@dataclass(frozen=True)
class Entry:
    text: str
    is_pasted: bool = False  # it begins with a paste of several lines, and so is no command


class LineReader:
    def __init__(self, console: Console) -> None:
        self._console = console
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")

    def start(self) -> None:
        """Called once the event loop runs."""

    async def entry(self) -> Entry | None:
        """None at the end of input. A backslash at the end of a line continues it."""
        text = await self.line(PROMPT)
        while text is not None and text.endswith("\\"):
            text = f"{text[:-1]}\n{await self.line(CONTINUATION) or ''}"
        return None if text is None else Entry(text)

    async def line(self, prompt: str) -> str | None:
        line = None
        try:
            line = await self._console.on_main_thread(lambda: read_line(prompt))
        finally:
            if line is None or not os.isatty(0):  # no Enter was echoed
                write_stdout("\n")
        if line and os.isatty(0):
            return line.replace("\ufffd", "")  # the terminal may rub out only part of a character
        return line

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        """Nothing that was typed before this is read inside it. A pipe's lines are all meant."""
        if os.isatty(0):
            termios.tcflush(0, termios.TCIFLUSH)
        yield

    @contextmanager
    def lent(self) -> Iterator[int]:
        """The terminal's descriptor, for another program to read."""
        yield 0

    async def from_editor(self, start: str) -> str:
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        with tempfile.TemporaryDirectory(prefix="mini-agent-") as folder, self.lent() as terminal:
            path = Path(folder) / "prompt.md"
            path.write_text(start, encoding="utf-8", errors="replace")
            # Through a shell, as git does, since the variable may hold arguments.
            arguments = ("/bin/sh", "-c", f'{editor} "$1"', editor, path)
            process = await asyncio.create_subprocess_exec(
                *arguments, stdin=terminal, env=os.environ
            )
            try:
                code = await process.wait()
            finally:
                with suppress(ProcessLookupError):
                    process.terminate()
            if code:
                raise SetupError(f"{editor} exited with {code}, so nothing was sent. See $EDITOR.")
            return path.read_text("utf-8", "replace").strip() if path.exists() else ""

    def remember(self, text: str) -> None:
        """Adds to the history, if there is one."""

    def hold_back(self) -> None:
        """What was typed ahead waits for the user to press Enter again."""


def read_line(prompt: str) -> str | None:
    """On the main thread."""
    try:
        return input(prompt)
    except (EOFError, OSError, RuntimeError):  # the last, when stdin or stdout is closed
        return None
    except UnicodeError:
        return ""

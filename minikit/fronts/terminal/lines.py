"""Reads what the user enters, a line at a time: from a pipe, a dumb terminal, or readline."""

import asyncio
import os
import tempfile
import termios
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TextIO

from minikit.common.tasks import in_daemon_thread
from minikit.fronts.base import write_stdout
from minikit.fronts.terminal.history import History
from typedefs import SetupError

PROMPT, CONTINUATION = "> ", "… "


@dataclass(frozen=True)
class Entry:
    text: str
    is_pasted: bool = False  # it begins with a paste of several lines, and so is no command


class Reader(ABC):
    @abstractmethod
    def running(self) -> AbstractAsyncContextManager[None]:
        """Around all other use. It leaves the terminal as it found it."""

    @abstractmethod
    async def entry(self) -> Entry | None:
        """A prompt or a command. None at the end of input."""

    @abstractmethod
    async def line(self, prompt: str) -> str | None: ...

    @abstractmethod
    def asking(self) -> AbstractAsyncContextManager[None]:
        """Nothing that was typed before this is read inside it."""

    @abstractmethod
    def remember(self, text: str) -> None:
        """Adds to the history, if there is one."""

    def lent(self) -> AbstractAsyncContextManager[None]:
        """Another program has the terminal."""
        return nullcontext()

    async def from_editor(self, start: str) -> str:
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        with tempfile.TemporaryDirectory(prefix="mini-agent-") as folder:
            path = Path(folder) / "prompt.md"
            path.write_text(start, encoding="utf-8", errors="replace")
            # Through a shell, as git does, since the variable may hold arguments.
            arguments = ("/bin/sh", "-c", f'{editor} "$1"', editor, path)
            async with self.lent():
                process = await asyncio.create_subprocess_exec(*arguments, env=os.environ)
                try:
                    code = await process.wait()
                finally:
                    with suppress(ProcessLookupError):
                        process.terminate()
            if code:
                raise SetupError(f"{editor} exited with {code}, so nothing was sent. See $EDITOR.")
            return path.read_text("utf-8", "replace").strip() if path.exists() else ""


class LineReader(Reader):
    """Without line editing."""

    def __init__(self) -> None:
        self._reading: asyncio.Future[str | None] | None = None  # outlives a cancelled `line`

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def entry(self) -> Entry | None:
        text = await self.line(PROMPT)
        while text is not None and text.endswith("\\"):
            text = f"{text[:-1]}\n{await self.line(CONTINUATION) or ''}"
        if text is None:
            return None
        self.remember(text)
        return Entry(text)

    async def line(self, prompt: str) -> str | None:
        if self._reading:
            write_stdout(prompt + self._typed_so_far())
        else:
            self._reading = in_daemon_thread(lambda: self._read(prompt))
        line = None
        try:
            line = await asyncio.shield(self._reading)
            self._reading = None
        finally:
            if line is None or not os.isatty(0):  # no Enter was echoed
                write_stdout("\n")
        if line and os.isatty(0):
            return line.replace("\ufffd", "")  # the terminal may rub out only part of a character
        return line

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        if os.isatty(0):  # a pipe's lines are all meant
            termios.tcflush(0, termios.TCIFLUSH)
        yield

    def remember(self, text: str) -> None:
        pass

    @cached_property
    def _stdin(self) -> TextIO:
        """Not sys.stdin: Python aborts if it exits while a thread is reading that."""
        return open(0, errors="replace", newline="\n", closefd=False)

    def _read(self, prompt: str) -> str | None:
        write_stdout(prompt)
        with suppress(OSError):
            if line := self._stdin.readline():
                return line.removesuffix("\n")
        return None

    def _typed_so_far(self) -> str:
        return ""


class ReadlineReader(LineReader):
    """With GNU readline or libedit, and the user's own settings for it."""

    def __init__(self, history: History) -> None:
        import readline

        super().__init__()
        self._readline, self._history = readline, history
        readline.set_auto_history(False)
        for text in history.load():
            readline.add_history(text)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        modes = termios.tcgetattr(0)
        try:
            yield
        finally:  # readline may be in the middle of a line
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)

    def remember(self, text: str) -> None:
        if self._history.add(text):
            self._readline.add_history(text)

    def _read(self, prompt: str) -> str | None:
        try:
            return input(prompt)
        except (EOFError, OSError):
            return None
        except UnicodeError:
            return ""

    def _typed_so_far(self) -> str:
        return self._readline.get_line_buffer()

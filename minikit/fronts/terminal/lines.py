"""Reads what the user enters, from a pipe, a dumb terminal or readline, and keeps its history."""

import asyncio
import json
import os
import tempfile
import termios
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TextIO

from minikit.common.secrets import SHORTEST_IN_A_MESSAGE, Secrets
from minikit.common.tasks import in_daemon_thread
from minikit.fronts.base import write_stdout
from typedefs import SetupError

KEPT_ENTRIES = 1000
MAX_CHARACTERS = 20_000  # a longer entry lasts only for the session
PROMPT, CONTINUATION = "> ", "… "


class History:
    """A JSON string a line, so that an entry can have many lines.

    It appends, so sessions side by side lose nothing. It never fails: it is only a comfort.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._latest = ""
        self._secrets = Secrets(())

    def keep_out(self, secrets: Iterable[str]) -> None:
        self._secrets = Secrets(secrets, SHORTEST_IN_A_MESSAGE)

    def load(self) -> list[str]:
        entries = []
        with suppress(OSError):
            lines = self._path.read_bytes().splitlines(keepends=True)
            for line in lines[-KEPT_ENTRIES:]:
                with suppress(ValueError):
                    entries.append(str(json.loads(line)))
            if len(lines) > 2 * KEPT_ENTRIES:
                self._path.write_bytes(b"".join(lines[-KEPT_ENTRIES:]))
        self._latest = entries[-1] if entries else ""
        return entries

    def add(self, text: str) -> bool:
        """Whether it is news."""
        if not text.strip() or text == self._latest:
            return False
        self._latest = text
        if len(text) <= MAX_CHARACTERS and self._secrets.hide(text) == text:
            with suppress(OSError):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                with open(descriptor, "w") as file:
                    file.write(json.dumps(text) + "\n")
        return True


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

"""Reads what the user enters, from a pipe, a dumb terminal or readline, and keeps its history."""

import asyncio
import json
import os
import sys
import termios
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import NamedTuple, TextIO

from minikit.common.paths import state_folder
from minikit.common.secrets import SHORTEST_IN_A_MESSAGE, hide_values
from minikit.common.tasks import in_daemon_thread
from minikit.config.settings import Settings
from minikit.fronts.wording import write_to

KEPT_ENTRIES = 1000
MAX_CHARACTERS = 20_000  # a longer entry lasts only for the session
PROMPT, CONTINUATION = "> ", "… "


class History:
    """It appends a JSON string for each entry, so that sessions side by side lose nothing."""

    def __init__(self, settings: Settings) -> None:
        self._path = state_folder(os.environ) / "history.jsonl"
        self._secrets = settings.secrets_in(settings.environ)
        self._latest = ""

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
        """False if the text is blank, or repeats the last entry."""
        if not text.strip() or text == self._latest:
            return False
        self._latest = text
        has_secret = hide_values(text, self._secrets, SHORTEST_IN_A_MESSAGE) != text
        if len(text) <= MAX_CHARACTERS and not has_secret:
            with suppress(OSError):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                with open(descriptor, "w") as file:
                    file.write(json.dumps(text) + "\n")
        return True


class Entry(NamedTuple):
    text: str
    is_pasted: bool = False  # it begins with a paste of several lines, and so is no command


class Reader:
    """Reads plain lines from stdin. Its subclasses add editing and a history."""

    def __init__(self, out: TextIO) -> None:
        self._out = out  # for the prompts
        self._reading: asyncio.Future[str | None] | None = None  # outlives a cancelled `line`

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """It goes around all other use, and leaves the terminal as it found it."""
        yield

    async def entry(self) -> Entry | None:
        """A prompt or a command. None at the end of input."""
        text = await self.line(PROMPT)
        while text is not None and text.endswith("\\"):
            text = f"{text[:-1]}\n{await self.line(CONTINUATION) or ''}"
        if text is None:
            return None
        self.remember(text)
        return Entry(text)

    async def line(self, prompt: str) -> str | None:
        if self._reading:
            write_to(self._out, prompt + self._typed_so_far())
        else:
            self._reading = in_daemon_thread(lambda: self._read(prompt))
        line = None
        try:
            line = await asyncio.shield(self._reading)
            self._reading = None
        finally:
            if line is None or not os.isatty(0):  # no Enter was echoed
                write_to(self._out, "\n")
        if line and os.isatty(0):
            return line.replace("\ufffd", "")  # the terminal may rub out only part of a character
        return line

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        """Nothing that was typed before this is read inside it."""
        if os.isatty(0):  # a pipe's lines are all meant
            termios.tcflush(0, termios.TCIFLUSH)
        yield

    def remember(self, text: str) -> None:
        """Adds to the history, if there is one."""

    def echo(self, text: str) -> None:
        """Shows a prompt as if it had been entered, where entries are not left on the screen."""

    @cached_property
    def _stdin(self) -> TextIO:
        """Not sys.stdin: Python aborts if it exits while a thread is reading that."""
        return open(0, errors="replace", newline="\n", closefd=False)

    def _read(self, prompt: str) -> str | None:
        write_to(self._out, prompt)
        with suppress(OSError):
            if line := self._stdin.readline():
                return line.removesuffix("\n")
        return None

    def _typed_so_far(self) -> str:
        return ""


class ReadlineReader(Reader):
    """With GNU readline or libedit, and the user's own settings for it."""

    def __init__(self, history: History) -> None:
        import readline

        super().__init__(sys.stdout)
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

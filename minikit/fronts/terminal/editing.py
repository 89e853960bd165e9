"""Reads what the user enters at a terminal, through GNU readline or libedit."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from minikit.fronts.console import Console
from minikit.fronts.terminal.completion import Completer
from minikit.fronts.terminal.history import History
from minikit.fronts.terminal.keyboard import Keyboard
from minikit.fronts.terminal.keys import Keys, PasteLabels
from minikit.fronts.terminal.lines import PROMPT, Entry, LineReader, read_line
from minikit.fronts.terminal.screen import Screen

PAUSE_SECONDS = 0.7  # in typing, before a question may cut in
ENTER_SECONDS = 0.5  # for an Enter to end the line; one that answers readline itself does not
POLL_SECONDS = 0.002


class EditingReader(LineReader):
    def __init__(
        self, console: Console, screen: Screen, history: History, completer: Completer
    ) -> None:
        super().__init__(console)
        self._screen = screen
        self._history = history
        self._folder = PasteLabels(has_unicode=sys.stdin.encoding.lower() == "utf-8")
        self.keys = Keys(self._folder)
        self._keyboard = Keyboard(screen)
        console.cleanup.callback(self._keyboard.close)
        self._must_redraw = False
        self._is_touched = False  # whether the line being read has had any keys
        self._is_gone = False  # the terminal, that is
        self._is_pasted = False  # whether the latest entry began with a paste of several lines
        self._set_up_readline(completer)

    def _set_up_readline(self, completer: Completer) -> None:
        import readline

        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
        if not is_libedit:
            readline.parse_and_bind("set show-all-if-ambiguous on")
            readline.parse_and_bind("set page-completions off")
        readline.set_completer_delims(" ")
        readline.set_completer(completer.complete)
        readline.set_auto_history(False)
        for text in self._history.load():
            readline.add_history(self._folder.fold(text))

    def start(self) -> None:
        self._keyboard.start(self._on_text, self._redraw)

    async def entry(self) -> Entry | None:
        entry = await super().entry()
        return entry and replace(entry, is_pasted=self._is_pasted)

    async def line(self, prompt: str) -> str | None:
        while not self._is_gone:
            with self._screen.held(self._make_way if prompt == PROMPT else None):
                has_ended, line = await self._edit(prompt)
            if line is not None and prompt == PROMPT:
                self._is_pasted = line.lstrip().startswith(tuple(self.keys.pasted))
            if has_ended:
                return line and self._folder.unfold(line)
        return None

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        keys = self.keys
        await asyncio.sleep(POLL_SECONDS)  # so that keys on their way have been read
        while keys.is_mid_burst or (
            keys.waiting and time.monotonic() - keys.last_time < PAUSE_SECONDS
        ):
            await asyncio.sleep(0.05)
        earlier, keys.waiting = keys.waiting, ""
        try:
            yield
        finally:
            keys.waiting = earlier + keys.waiting

    @contextmanager
    def lent(self) -> Iterator[int]:
        with self._keyboard.lent():
            yield self._keyboard.terminal

    def remember(self, text: str) -> None:
        import readline

        if self._history.add(text):
            readline.add_history(self._folder.fold(text))

    def hold_back(self) -> None:
        self.keys.withdraw_enter()

    def _on_text(self, text: str | None) -> None:
        if text is None:
            self._is_gone = True
            self._redraw()
        else:
            self.keys.feed(text)

    def _make_way(self) -> None:
        """A notice may take the place of an empty prompt. Otherwise it waits for the line."""
        if not self._is_touched:
            self._redraw()

    def _redraw(self) -> None:
        self._must_redraw = True
        self.keys.arrived.set()

    async def _edit(self, prompt: str) -> tuple[bool, str | None]:
        """Whether the line was ended, and its text. If it was not, it is to be begun again."""
        import readline

        self._must_redraw = self._is_touched = False
        self._keyboard.drop_sent()
        reading = asyncio.create_task(self._console.on_main_thread(lambda: read_line(prompt)))
        passing = asyncio.create_task(self._pass_keys())
        ending = "\n" if self._screen.is_dumb else "\n\x1b[J"  # the cursor may be rows from the end
        try:
            await asyncio.wait([reading, passing], return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                ending = "\n" if reading.result() is None else ""
                return True, reading.result()
            ending = "\n" if self._screen.is_dumb else "\r\x1b[K"
        finally:
            passing.cancel()
            reading.cancel()
            await asyncio.wait([reading, passing])
            self._screen.write(ending)
        if self._is_touched:
            self.keys.waiting = readline.get_line_buffer() + self.keys.waiting
        return False, None

    async def _pass_keys(self) -> None:
        """Until the prompt must be drawn again."""
        for _ in range(1000):  # bounded, since a user's .editrc can turn editing off
            if self._keyboard.is_readline_listening:
                break
            await asyncio.sleep(POLL_SECONDS)
        while not self._must_redraw:
            self.keys.arrived.clear()
            if keys := self.keys.take_line():
                self._is_touched = True
                self._keyboard.send(keys)
                await asyncio.sleep(ENTER_SECONDS if keys.endswith("\r") else 0)
            else:
                await self.keys.arrived.wait()

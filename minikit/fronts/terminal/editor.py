"""The line that stays live while the agent works, on prompt_toolkit."""

import asyncio
import re
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.widgets import SearchToolbar

from minikit.common.console import Console
from minikit.common.figures import counted
from minikit.fronts.early_line import EarlyLine
from minikit.fronts.terminal.bindings import key_bindings
from minikit.fronts.terminal.completion import Menu
from minikit.fronts.terminal.lines import PROMPT, Entry, History, Reader
from minikit.fronts.terminal.live import LiveDisplay
from minikit.fronts.terminal.screen import Screen
from minikit.fronts.text import one_line, paint

PAUSE_SECONDS = 0.7  # in typing, before a question may cut in
ESCAPE_SECONDS = 0.05  # for the rest of a key that starts as Esc does
MAX_CHARACTERS = 800
MAX_LINES = 10


class Editor(Reader):
    """What is entered goes to `entries`. Only a line begun after a question can answer it."""

    def __init__(
        self, console: Console, screen: Screen, history: History, menu: Menu, early_line: EarlyLine
    ) -> None:
        self.console, self.screen, self.menu = console, screen, menu
        self.display = LiveDisplay(screen)
        self.entries: deque[Entry] = deque()  # that nobody has taken yet
        self.waiting: Callable[[], list[str]] = list  # those taken, and not yet sent
        self.on_cycle_mode: Callable[[], None] = lambda: None
        self.is_idle = False  # the front has nothing to do until the next entry
        self.is_pasted = False  # the line began with a paste of several lines
        self._history = history
        self._early_line = early_line
        self._labels = PasteLabels()
        self._arrived = asyncio.Event()
        self._has_ended = False  # by Ctrl-D, or with the terminal
        self._prompt = PROMPT
        self._reply: asyncio.Future[str | None] | None = None  # to the question being asked
        self._last_key = 0.0

        earlier = InMemoryHistory([self._labels.fold(text) for text in history.load()])
        self.buffer = Buffer(history=earlier, on_text_changed=self._on_text_changed)
        self.buffer.on_cursor_position_changed += lambda _: menu.close()
        self._input = Vt100Input(sys.stdin)
        self._app = screen.app = Application[None](
            self._layout(),
            key_bindings=key_bindings(self),
            erase_when_done=True,
            input=self._input,
            output=screen,
        )
        self._app.ttimeoutlen = ESCAPE_SECONDS
        menu.on_change = self._app.invalidate

    # --- What the front asks for ---

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        is_up = asyncio.Event()

        def begin() -> None:
            self._take_early_keys()
            is_up.set()

        def end(_: object) -> None:
            self._has_ended = True
            self.end_input()
            is_up.set()

        run = self._app.run_async(begin, set_exception_handler=False, handle_sigint=False)
        task = asyncio.create_task(run)
        task.add_done_callback(end)
        try:
            await is_up.wait()
            yield
        finally:
            self.display.end_work()
            self.screen.show_title("")
            task.cancel()
            with suppress(asyncio.CancelledError, EOFError):
                await task

    async def entry(self) -> Entry | None:
        self.is_idle = True
        try:
            while not (self.entries or self._has_ended):
                await self.more_entries()
        finally:
            self.is_idle = False
        if not self.entries:
            return None
        entry = self.entries.popleft()
        self.echo(entry.text)
        return entry

    async def more_entries(self) -> None:
        self._arrived.clear()
        await self._arrived.wait()

    async def line(self, prompt: str) -> str | None:
        if not self._app.is_running:
            return None
        draft, was_pasted = self.buffer.document, self.is_pasted
        self._prompt, self._reply = prompt, asyncio.Future()
        self._set_line(Document())
        try:
            reply = await self._reply
        finally:
            self._prompt, self._reply = PROMPT, None
            self._set_line(draft)
            self.is_pasted = was_pasted
        self.display.entered(prompt, self._labels.fold(reply or ""))
        return reply

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        await asyncio.sleep(0.002)  # so that keys on their way have been read
        while self.buffer.text and time.monotonic() - self._last_key < PAUSE_SECONDS:
            await asyncio.sleep(0.05)
        with self.display.asking():
            yield

    def lent(self) -> AbstractAsyncContextManager[None]:
        return self.screen.lent()

    def remember(self, text: str) -> None:
        if self._history.add(text):
            self.buffer.history.append_string(self._labels.fold(text))

    def echo(self, text: str) -> None:
        self.display.gap()
        self.display.entered(PROMPT, self._labels.fold(text))

    def put_back(self, entries: list[Entry]) -> None:
        """They go before what is on the line, and wait for another Enter."""
        if entries:
            texts = [self._labels.fold(entry.text) for entry in entries]
            self._set_line(Document("\n".join(filter(None, [*texts, self.buffer.text]))))
            self.is_pasted = entries[0].is_pasted

    # --- What the keys do ---

    @property
    def is_asking(self) -> bool:
        return self._reply is not None

    def send(self) -> None:
        entry = Entry(self._labels.unfold(self.buffer.text), self.is_pasted)
        if self._reply is None and entry.text.strip():
            self.remember(entry.text)
            self.entries.append(entry)
            self._arrived.set()
        elif self._reply and not self._reply.done():
            self._reply.set_result(entry.text)
        self.clear()

    def clear(self) -> None:
        self._set_line(Document())

    def end_input(self) -> None:
        if self._reply is None:
            self._has_ended = True
        elif not self._reply.done():
            self._reply.set_result(None)
        self._arrived.set()

    def paste(self, text: str) -> None:
        text = re.sub("\r\n?", "\n", text)
        is_pasted = self.is_pasted or ("\n" in text.strip() and not self.buffer.text.strip())
        self.buffer.insert_text(self._labels.fold(text))
        self.is_pasted = is_pasted

    def offer(self, is_asked: bool = False) -> None:
        """Opens the menu, if there is anything to offer for the word before the cursor."""
        if not (self.is_asking or self.is_pasted):
            self.menu.follow(self.buffer.document.text_before_cursor, is_asked)
            if self.menu.word == "@":
                self.menu.index_files()

    def complete(self) -> None:
        text = self.menu.selected.text
        self.buffer.delete_before_cursor(len(self.menu.word))
        self.buffer.insert_text(text)
        self.offer()

    def _on_text_changed(self, buffer: Buffer) -> None:
        self._last_key = time.monotonic()
        self.is_pasted = self.is_pasted and bool(buffer.text)
        self.menu.close()

    def _set_line(self, document: Document) -> None:
        self.buffer.reset(document)
        self.is_pasted = False
        self.menu.close()
        self._app.invalidate()

    def _take_early_keys(self) -> None:
        """Until the early line was shown, the terminal made each Enter a Ctrl-J."""
        typed = self._early_line.close()
        self._input.vt100_parser.feed(typed.decode(sys.stdin.encoding, "replace"))
        with self._input.raw_mode():
            keys = self._input.read_keys()
        if keys:
            self.screen.write_raw("\r\x1b[K")
        enter = KeyPress(Keys.Enter, "\r")
        self._app.key_processor.feed_multiple([enter if k.data == "\n" else k for k in keys])

    # --- What is drawn ---

    def _layout(self) -> Layout:
        search = SearchToolbar(ignore_case=True)
        tabs = TabsProcessor(char1=" ", char2=" ")
        control = BufferControl(
            self.buffer, [tabs], search_buffer_control=search.control, preview_search=True
        )
        line = Window(
            control, wrap_lines=True, get_line_prefix=self._prefix, dont_extend_height=True
        )
        return Layout(HSplit([_rows(self._above), line, search, _rows(self._below)]), line)

    def _prefix(self, line: int, wraps: int) -> StyleAndTextTuples:
        # Without a colour, the space after the prompt would not be written.
        return [("", "  ")] if line or wraps else [("ansidefault", self._prompt)]

    def _above(self) -> list[str]:
        texts = [*self.waiting(), *(entry.text for entry in self.entries)]
        room = self.display.width - 11
        lines = self.screen.live + [paint("  waiting: ", "dim") + one_line(t, room) for t in texts]
        spare = self.screen.get_size().rows - len(self._below()) - self.buffer.document.line_count
        return lines[-spare:] if spare > 0 else []

    def _below(self) -> list[str]:
        return self.menu.lines(self.display.width) or [self.display.status_line()]


def _rows(lines: Callable[[], list[str]]) -> ConditionalContainer:
    window = Window(FormattedTextControl(lambda: ANSI("\n".join(lines()))), dont_extend_height=True)
    return ConditionalContainer(window, Condition(lambda: bool(lines())))


class PasteLabels:
    """Keeps a long paste out of the line: a label stands for it until the line is sent."""

    def __init__(self) -> None:
        self._labelled: dict[str, str] = {}

    def fold(self, text: str) -> str:
        for label, pasted in self._labelled.items():
            if len(folded := text.replace(pasted, label)) <= MAX_CHARACTERS:
                text = folded
        lines = text.strip("\n").count("\n") + 1
        if len(text) <= MAX_CHARACTERS and lines <= MAX_LINES:
            return text
        size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
        label = f"[paste {len(self._labelled) + 1}, {size}: {one_line(text, 25)}]"
        self._labelled[label] = text
        return label

    def unfold(self, line: str) -> str:
        labels = "|".join(re.escape(label) for label in self._labelled if label in line)
        return re.sub(labels, lambda match: self._labelled[match[0]], line) if labels else line

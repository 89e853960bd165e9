"""The line that stays live while the agent works, on prompt_toolkit."""

import asyncio
import re
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from prompt_toolkit import key_binding, layout
from prompt_toolkit.application import Application, get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import ConditionalProcessor, PasswordProcessor, TabsProcessor
from prompt_toolkit.search import accept_search
from prompt_toolkit.widgets import SearchToolbar

from minikit.common.tasks import Console
from minikit.config.settings import Settings
from minikit.fronts.early_line import EarlyLine, is_text
from minikit.fronts.files import FileIndex
from minikit.fronts.terminal import clipboard
from minikit.fronts.terminal.completion import Menu
from minikit.fronts.terminal.keyboard import Keyboard
from minikit.fronts.terminal.lines import PROMPT, WAKE, Entry, History, Reader, without_key
from minikit.fronts.terminal.live import LiveDisplay
from minikit.fronts.terminal.pastes import PasteLabels
from minikit.fronts.terminal.viewer import Viewer
from minikit.fronts.wording import one_line, paint
from typedefs import Block

KEYS = [
    ("Shift-Enter, Ctrl-J", "Go on to a new line"),
    ("Shift-Tab", "Change the mode"),
    ("Ctrl-O", "Show all output, diffs and thinking"),
    ("Ctrl-V", "Paste an image"),
    ("Esc", "Stop the turn"),
    ("Esc Esc", "Go back to an earlier prompt"),
]
XTERM_SHIFT_ENTER = "\x1b[27;2;13~"  # prompt_toolkit takes it for Enter
# After an Esc that came with one of these, it is Alt that was pressed.
ALT_KEYS = (*"bfdy", Keys.Enter, Keys.Backspace, Keys.Left, Keys.Right)
PAUSE_SECONDS = 0.7  # in typing, before a question may cut in
ESCAPE_SECONDS = 0.05  # for the rest of a key that starts as Esc does
TWICE_SECONDS = 0.8  # between two presses of Esc that belong together


class Editor(Reader):
    """What is entered goes to `entries`. Only a line begun after a question can answer it."""

    def __init__(
        self, console: Console, display: LiveDisplay, settings: Settings, early_line: EarlyLine
    ) -> None:
        super().__init__(sys.stdout)
        self.entries: deque[Entry] = deque()  # that nobody has taken yet
        self.put_off: list[Entry] = []  # until the run has ended
        self.on_cycle_mode: Callable[[], Coroutine[None, None, None]] | None = None
        self.wants_turn: Callable[[], bool] = lambda: False
        self._console, self._display, self._early_line = console, display, early_line
        self.viewer = Viewer(display)
        self._cwd = settings.cwd
        self._history = History(settings)
        self._labels = PasteLabels()
        self._arrived = asyncio.Event()
        self._is_idle = False  # the front has nothing to do until the next entry
        self._is_pasted = False  # the line began with a paste of several lines
        self._has_ended = False  # by Ctrl-D, or with the terminal
        self._prompt = PROMPT
        self._reply: asyncio.Future[str | None] | None = None  # to the question being asked
        self._last_key = self._last_escape = 0.0

        self.menu = Menu(FileIndex(settings.cwd, settings.environ), lambda: self._app.invalidate())
        self._buffer = Buffer(
            history=InMemoryHistory([self._labels.fold(text) for text in self._history.load()]),
            on_text_changed=self._on_text_changed,
            on_cursor_position_changed=lambda _: self.menu.close(),
        )
        self._input = Keyboard(sys.stdin)
        self._app: Application[None] = Application(
            self._layout(),
            key_bindings=self._key_bindings(),
            erase_when_done=True,
            input=self._input,
            output=display.screen,
        )
        self._app.ttimeoutlen = ESCAPE_SECONDS
        display.screen.app = self._app

    # --- What the front asks for ---

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        is_up = asyncio.Event()

        def begin() -> None:
            self._take_early_keys()
            is_up.set()

        def end(_: object) -> None:
            self._has_ended = True
            self._end_input()
            is_up.set()

        self._buffer.load_history_if_not_yet_loaded()
        await asyncio.sleep(0)  # it loads in a task, and an early Up would find it empty
        run = self._app.run_async(begin, set_exception_handler=False, handle_sigint=False)
        task = asyncio.create_task(run)
        task.add_done_callback(end)
        try:
            await is_up.wait()
            yield
        finally:
            self._display.screen.cover(None)
            self._display.end_work()
            self._display.screen.show_title("")
            task.cancel()
            with suppress(asyncio.CancelledError, EOFError):
                await task

    async def entry(self) -> Entry | None:
        self._is_idle = True
        try:
            while not (self.entries or self._has_ended):
                if self.wants_turn():
                    return WAKE  # what is being typed stays on the line
                await self.more_entries()
        finally:
            self._is_idle = False
        if not self.entries:
            return None
        entry = self.entries.popleft()
        self.echo(entry.text)
        return entry

    def wake(self) -> None:
        self._arrived.set()

    async def more_entries(self) -> None:
        self._arrived.clear()
        await self._arrived.wait()

    async def line(self, prompt: str) -> str | None:
        if not self._app.is_running:
            return None
        draft, was_pasted = self._buffer.document, self._is_pasted
        self._prompt, self._reply = prompt, asyncio.Future()
        self._set_line(Document())
        try:
            reply = await self._reply
        finally:
            self._prompt, self._reply = PROMPT, None
            self._set_line(draft)
            self._is_pasted = was_pasted
        self._display.entered(prompt, "" if self._is_secret else self._labels.fold(reply or ""))
        return reply

    def _without_echo(self) -> ExitStack:
        return ExitStack()  # the line is drawn as stars

    def enter_first(self, text: str) -> None:
        self.entries.appendleft(Entry(text))

    def keep_early_entries(self) -> None:
        """They are in `entries` already."""

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        await asyncio.sleep(0.002)  # so that keys on their way have been read
        while self._buffer.text and time.monotonic() - self._last_key < PAUSE_SECONDS:
            await asyncio.sleep(0.05)
        with self._display.asking():
            while self.viewer.has_keys():
                await asyncio.sleep(0.05)
            yield

    def remember(self, text: str) -> None:
        if self._history.add(text):
            self._buffer.history.append_string(self._labels.fold(text))

    def echo(self, text: str) -> None:
        self._display.gap()
        self._display.entered(PROMPT, self._labels.fold(without_key(text)))

    def put_back(self, entries: list[Entry]) -> None:
        """They go before what is on the line, and wait for another Enter."""
        if entries:
            texts = [self._labels.fold(entry.text) for entry in entries]
            self._set_line(Document("\n".join(filter(None, [*texts, self._buffer.text]))))
            self._is_pasted = entries[0].is_pasted

    def put_back_task(self, task: list[Block]) -> None:
        """An earlier prompt, such as a `Prompted` event's content, with its images."""
        self.put_back([Entry(self.images.line_for(task), is_pasted=True)])

    # --- The keys that differ from readline's, which prompt_toolkit provides ---

    def _key_bindings(self) -> key_binding.KeyBindingsBase:
        usual, searching = KeyBindings(), KeyBindings()
        self._bind_typing(usual)
        self._bind_control(usual)
        searching.add("enter", filter=is_searching)(self._send_match)
        is_covered = Condition(lambda: self._display.screen.covered is not None)
        on_the_line = key_binding.ConditionalKeyBindings(usual, ~is_searching & ~is_covered)
        return key_binding.merge_key_bindings([on_the_line, searching])

    def _bind_typing(self, keys: KeyBindings) -> None:
        buffer, menu = self._buffer, self.menu

        @keys.add("<any>", save_before=lambda event: not event.is_repeat)
        def insert(event: KeyPressEvent) -> None:
            if is_text(event.data):
                buffer.insert_text(event.data)
                self._offer()

        @keys.add("backspace")
        def rub_out(event: KeyPressEvent) -> None:
            buffer.delete_before_cursor()
            self._offer()

        @keys.add(Keys.BracketedPaste)
        def paste(event: KeyPressEvent) -> None:
            text = re.sub("\r\n?", "\n", event.data)
            is_pasted = self._is_pasted or ("\n" in text.strip() and not buffer.text.strip())
            buffer.insert_text(self._labels.fold(text))
            self._is_pasted = is_pasted

        @keys.add("c-j")
        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            buffer.insert_text("\n")

        keys.add("c-j", filter=Condition(lambda: self._reply is not None))(lambda _: self._send())

        @keys.add("enter")
        def enter(event: KeyPressEvent) -> None:
            following = event.key_processor.input_queue
            if event.data == XTERM_SHIFT_ENTER:
                buffer.insert_text("\n")
            elif buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            elif buffer.text and any(is_text(key.data) for key in following):
                # Nobody types this fast: it is a paste, from a terminal that does not mark them.
                buffer.insert_text("\n")
                self._is_pasted = True
            elif menu.takes_enter:
                is_path = menu.word.startswith("@")
                self._complete()
                if not is_path:
                    self._send()
            else:
                self._send()

        @keys.add("tab")
        def tab(event: KeyPressEvent) -> None:
            if menu.offers:
                self._complete()
            elif self._is_pasted:
                buffer.insert_text("\t")
            else:
                self._offer(is_asked=True)
                if len(menu.offers) == 1:
                    self._complete()

    def _bind_control(self, keys: KeyBindings) -> None:
        menu = self.menu

        def is_at_work() -> bool:
            return self._reply is not None or self._display.is_working

        @Condition
        def is_escape_itself() -> bool:
            following = get_app().key_processor.input_queue
            if not following or following[0].key == Keys.Escape:
                return True
            return not (self._is_idle or following[0].key in ALT_KEYS)

        # It is eager, or it would wait for the next key and take that for Alt's.
        @keys.add("escape", eager=is_escape_itself, filter=is_escape_itself)
        def escape(event: KeyPressEvent) -> None:
            if menu.offers:
                menu.close()
            elif is_at_work():
                self._console.stop_work()
            elif self._is_idle and not (self._buffer.text or self.entries):
                previous, self._last_escape = self._last_escape, time.monotonic()
                if event.is_repeat and self._last_escape - previous < TWICE_SECONDS:
                    self.entries.append(Entry("/rewind"))
                    self._arrived.set()

        @keys.add("c-c")
        def interrupt(event: KeyPressEvent) -> None:
            if is_at_work() or not (self._is_idle or self._buffer.text):  # such as a slow start
                self._console.interrupt()
            else:
                self._set_line(Document())

        @keys.add("s-tab")
        def cycle_mode(event: KeyPressEvent) -> None:
            if self.on_cycle_mode:
                event.app.create_background_task(self.on_cycle_mode())

        is_open = Condition(lambda: bool(menu.offers))
        has_list = Condition(lambda: self._listed > 0)
        for down, up in (("down", "up"), ("c-n", "c-p")):
            keys.add(down, filter=is_open)(lambda _: menu.move(1))
            keys.add(up, filter=is_open)(lambda _: menu.move(-1))
            keys.add(down, filter=has_list)(lambda _: self._count(1))
            keys.add(up, filter=has_list)(lambda _: self._count(-1))
        is_empty = Condition(lambda: not self._buffer.text)
        keys.add("c-d", filter=is_empty)(lambda _: self._end_input())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        keys.add("c-o")(self.viewer.open)
        keys.add("c-v")(self._paste_image)

    def _count(self, step: int) -> None:
        """Moves through a numbered list from its top. Words of the user's own are left alone."""
        if re.fullmatch(r"\d{0,3}", text := self._buffer.text):
            self._set_line(Document(str(min(max(int(text or 1) + step, 1), self._listed))))

    @property
    def _folders(self) -> Sequence[Path]:
        return self._display.state.folders if self._display.state else [self._cwd]

    async def _paste_image(self, event: KeyPressEvent) -> None:
        try:
            image = await clipboard.image(self._folders)
            if self._reply:
                raise ValueError("An answer cannot hold an image. Paste it at the > prompt.")
            self._buffer.insert_text(f"{self.images.add(image)} ")
        except ValueError as error:
            self._display.say(str(error), "yellow")

    def _send_match(self, event: KeyPressEvent) -> None:
        sought = event.current_buffer.text.lower()
        accept_search()
        if sought and sought in self._buffer.text.lower():
            self._send()

    def _send(self) -> None:
        entry = Entry(self._labels.unfold(self._buffer.text), self._is_pasted)
        if self._reply is None and entry.text.strip():
            self.remember(entry.text)
            self.entries.append(entry)
            self._arrived.set()
        elif self._reply and not self._reply.done():
            self._reply.set_result(entry.text)
        self._set_line(Document())

    def _end_input(self) -> None:
        if self._reply is None:
            self._has_ended = True
        elif not self._reply.done():
            self._reply.set_result(None)
        self._arrived.set()

    def _offer(self, is_asked: bool = False) -> None:
        """Opens the menu, if there is anything to offer for the word before the cursor."""
        if self._reply is None and not self._is_pasted:
            self.menu.follow(self._buffer.document.text_before_cursor, is_asked)
            if self.menu.word == "@":
                self.menu.index_files(self._folders)

    def _complete(self) -> None:
        text = self.menu.selected.text
        self._buffer.delete_before_cursor(len(self.menu.word))
        self._buffer.insert_text(text)
        self._offer()

    def _on_text_changed(self, buffer: Buffer) -> None:
        self._last_key = time.monotonic()
        self._is_pasted = self._is_pasted and bool(buffer.text)
        self.menu.close()

    def _set_line(self, document: Document) -> None:
        self._buffer.reset(document)
        self._is_pasted = False
        self.menu.close()
        self._app.invalidate()

    def _take_early_keys(self) -> None:
        """Each piece is dealt with alone, or its Enter would pass for part of a paste."""
        processor, enter = self._app.key_processor, KeyPress(Keys.Enter, "\r")
        pieces = self._early_line.close()
        with self._input.raw_mode():
            for piece in pieces:
                self._input.vt100_parser.feed(piece.decode(sys.stdin.encoding, "replace"))
                processor.feed_multiple(self._input.flush_keys())
                processor.process_keys()
            keys = self._input.read_keys()
        if keys:  # the terminal has echoed these, and made each Enter a Ctrl-J
            self._display.screen.write_raw("\r\x1b[K")
        processor.feed_multiple([enter if key.data == "\n" else key for key in keys])

    # --- What is drawn ---

    def _layout(self) -> layout.Layout:
        search = SearchToolbar(ignore_case=True)
        tabs = TabsProcessor(char1=" ", char2=" ")
        stars = ConditionalProcessor(PasswordProcessor(), Condition(lambda: self._is_secret))
        control = layout.BufferControl(
            self._buffer, [stars, tabs], search_buffer_control=search.control, preview_search=True
        )
        line = layout.Window(
            control, wrap_lines=True, get_line_prefix=self._prefix, dont_extend_height=True
        )
        stack = layout.HSplit([_rows(self._above), line, search, _rows(self._below)])
        return layout.Layout(stack, line)

    def _prefix(self, line: int, wraps: int) -> StyleAndTextTuples:
        # Without a colour, the space after the prompt would not be written.
        return [("", "  ")] if line or wraps else [("ansidefault", self._prompt)]

    def _above(self) -> list[str]:
        screen, state, room = self._display.screen, self._display.state, self._display.width - 11
        steered = state.waiting if state else ()
        texts = [*steered, *(entry.text for entry in (*self.put_off, *self.entries))]
        texts = list(map(without_key, texts))
        lines = screen.live + [paint("  waiting: ", "dim") + one_line(t, room) for t in texts]
        spare = screen.get_size().rows - len(self._below()) - self._buffer.document.line_count
        return lines[-spare:] if spare > 0 else []

    def _below(self) -> list[str]:
        return self.menu.lines(self._display.width) or [self._display.status_line()]


def _rows(lines: Callable[[], list[str]]) -> layout.Container:
    control = layout.FormattedTextControl(lambda: ANSI("\n".join(lines())))
    window = layout.Window(control, dont_extend_height=True)
    return layout.ConditionalContainer(window, Condition(lambda: bool(lines())))

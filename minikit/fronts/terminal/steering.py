"""The front for a full terminal, whose line stays live so that the user can steer a run."""

import asyncio
import os
import sys
from argparse import Namespace
from contextlib import suppress
from contextvars import Context
from importlib import import_module

from minikit.common.tasks import in_daemon_thread
from minikit.config import schema
from minikit.config.model_names import suggested_names
from minikit.fronts.commands import is_command, split_command
from minikit.fronts.early_line import EarlyLine
from minikit.fronts.terminal.editor import KEYS, Editor
from minikit.fronts.terminal.interactive import InteractiveFront
from minikit.fronts.terminal.lines import Entry
from minikit.fronts.terminal.live import LiveDisplay
from minikit.fronts.terminal.screen import Screen
from typedefs import (
    BusyError,
    Event,
    Json,
    Outcome,
    Prompted,
    Replied,
    RunStarted,
    SetupError,
    StateChanged,
)

HINT = "/help lists commands, @ attaches a file, ! runs a command, Ctrl-D leaves."
MODES = ("manual", "acceptEdits", "auto", "plan")  # Shift-Tab never chooses bypassPermissions
NEED_THE_TERMINAL = ("resume", "rewind", "editor", "login", "logout")


class LiveFront(InteractiveFront):
    """No entry is lost: each is sent, carried out, or left for when the run has ended."""

    display: LiveDisplay
    reader: Editor

    def __init__(self, flags: Namespace, early_line: EarlyLine) -> None:
        self._early_line = early_line
        self._listening: asyncio.Task[None] | None = None
        self._one_change = asyncio.Lock()
        super().__init__(flags, LiveDisplay(Screen(sys.stdout, os.environ)))
        self.display.cwd = self.settings.cwd

    def _make_reader(self) -> Editor:
        return Editor(self.console, self.display, self.settings, self._early_line)

    async def agent_options(self) -> Json:
        await in_daemon_thread(schema.load)  # it is slow, and the line must take keys meanwhile
        return await super().agent_options()

    def greet(self) -> None:
        super().greet()
        self.display.say(HINT, "dim")
        self.commands.more_help += KEYS
        self.reader.wants_turn = lambda: self.agent.state.wants_turn
        self.reader.on_cycle_mode = self._next_mode
        self.reader.viewer.history = self.agent.history
        menu = self.reader.menu
        menu.commands = {name: (c.hint, c.about) for name, c in self.commands.built_in.items()}
        menu.arguments = self.commands.completions
        in_daemon_thread(_import_ahead)
        in_daemon_thread(suggested_names)
        menu.index_files(self.agent.state.folders)

    def _recap(self) -> None:
        """Words that were waiting when the conversation was last left go back on the line."""
        self.reader.put_back(self._withdrawn())
        super()._recap()

    async def _await_servers(self) -> None:
        await super()._await_servers()
        self.display.state = self.agent.state
        with suppress(SetupError):  # it is reported if the user asks for a command
            self.reader.menu.commands = await self.commands.menu()
        self.reader.menu.refresh()

    async def _edit(self, start: str) -> str:
        async with self.display.screen.lent():
            return await super()._edit(start)

    # --- During a run ---

    def show(self, event: Event) -> None:
        match event:
            case RunStarted():
                # In the run's context, the agent would take this task for one of its tools.
                self._listening = asyncio.create_task(self._listen(), context=Context())
            case Prompted(text, steered=True):
                self.reader.echo(text)
            case StateChanged(state) if state.wants_turn:
                self.reader.wake()
            case Replied():  # the cost and the window have changed
                self.display.state = self.agent.state
        super().show(event)

    async def _listen(self) -> None:
        entries = self.reader.entries
        while True:
            while entries:
                await self._take(entries[0])
                entries.popleft()  # only now, so that the end of the run does not lose it
            await self.reader.more_entries()

    async def _take(self, entry: Entry) -> None:
        line = entry.text.strip() if is_command(entry.text, entry.is_pasted) else ""
        name = typed[0] if (typed := split_command(line)) else ""
        if name in NEED_THE_TERMINAL or line.startswith("!"):
            self.reader.put_off.append(entry)
            return
        if name in self.commands.built_in:
            self.reader.echo(entry.text)
        try:
            self.agent.steer(await self.commands.interpret(entry.text, entry.is_pasted))
        except BusyError:
            self.reader.put_off.append(entry)
            self.display.say(f"/{name} waits for the end of the turn.", "dim")
        except SetupError as error:
            self.display.say(str(error), "red")

    async def _next_mode(self) -> None:
        async with self._one_change:
            current = self.agent.state.permission_mode
            later = MODES[MODES.index(current) + 1 :] if current in MODES else ()
            try:
                for mode in later or MODES:
                    await self.agent.configure(permission_mode=mode)
                    if self.agent.state.permission_mode == mode:  # auto needs a sandbox
                        return
            except SetupError as error:
                self.display.say(str(error), "red")

    # --- After it ---

    def report(self, outcome: Outcome) -> None:
        """What the run did not take comes next."""
        if self._listening:
            self._listening.cancel()
        self.reader.entries.extendleft(reversed(self._withdrawn() + self.reader.put_off))
        self.reader.put_off.clear()
        super().report(outcome)

    def _interrupted(self) -> None:
        """What was to come next goes back on the line."""
        self.display.keep_output()
        self.reader.put_back(list(self.reader.entries))
        self.reader.entries.clear()
        super()._interrupted()

    def _withdrawn(self) -> list[Entry]:
        texts = map(self.reader.images.line_for, self.agent.withdraw_tasks())
        self.display.state = self.agent.state
        return [Entry(text, is_pasted=True) for text in texts]


def _import_ahead() -> None:
    """It runs while the user types. A failure will come again, and be reported, if it matters."""
    with suppress(Exception):
        import_module("minikit.fronts.terminal.markdown")

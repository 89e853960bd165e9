"""The front for people: the `> ` prompt."""

import asyncio
import json
import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mini_agent import ConversationInfo, Replied, State
from minikit.common import figures
from minikit.common.paths import claude_home, state_folder
from minikit.common.tasks import in_daemon_thread
from minikit.config import schema
from minikit.config.model_names import suggested_names
from minikit.fronts import base, wording
from minikit.fronts.base import EXIT_CODES, CommandLineFront
from minikit.fronts.commands import Commands, SlashCommand, model_line, transcript_line
from minikit.fronts.display import Display
from minikit.fronts.early_line import EarlyLine
from minikit.fronts.files import FileIndex
from minikit.fronts.terminal.completion import Menu
from minikit.fronts.terminal.lines import Entry, History, LineReader, Reader, ReadlineReader
from minikit.fronts.terminal.questions import Asker, Steering
from minikit.fronts.text import one_line
from typedefs import Block, Blocked, Event, Json, Outcome, Question, SetupError

if TYPE_CHECKING:
    from minikit.fronts.terminal.editor import Editor

EXIT = Entry("/exit")
HINT = "/help lists commands, @ attaches a file, ! runs a command, Ctrl-D leaves."
KEYS = [
    ("Shift-Enter, Ctrl-J", "Go on to a new line"),
    ("Shift-Tab", "Change the mode"),
    ("Esc", "Stop the turn"),
    ("Ctrl-C", "Stop the turn, or clear the line"),
    ("Ctrl-D", "Leave"),
]
RECAP_LINES = 8
RECAP_CHARACTERS = 800


class InteractiveFront(CommandLineFront):
    def __init__(self, flags: Namespace, early_line: EarlyLine) -> None:
        super().__init__(flags)
        self._line_editor: Editor | None = None  # with it, the line is live during a run
        self._steering: Steering | None = None
        self._display: Display = Display(sys.stdout, streams=True)
        self._reader: Reader = LineReader()
        if os.isatty(0) and os.isatty(1):
            self._use_terminal(early_line)
        self._asker = Asker(self._display, self._reader)
        self.ask = None if self._line_editor else self._asker.ask
        self._outcome = Outcome("done")  # of the latest turn, until it has been acted on
        self._began = 0.0  # that turn
        self._has_shown_answer = False  # in that turn: not if a tool, such as Finish, gave it
        self._wants_exit = False

    def _use_terminal(self, early_line: EarlyLine) -> None:
        settings = self.settings
        history = History(state_folder(os.environ) / "history.jsonl")
        history.keep_out(settings.secrets_in(settings.environ))
        if self.flags.line_editor == "readline" or os.environ.get("TERM", "dumb") == "dumb":
            early_line.close()
            self._reader = ReadlineReader(history) if find_spec("readline") else self._reader
            return
        from minikit.fronts.terminal.editor import Editor
        from minikit.fronts.terminal.screen import Screen

        menu = Menu(FileIndex(settings.cwd, settings.environ))
        editor = Editor(self.console, Screen(sys.stdout, os.environ), history, menu, early_line)
        editor.display.cwd = settings.cwd
        self._line_editor, self._reader, self._display = editor, editor, editor.display

    async def serve(self) -> int:
        async with self._reader.running():
            if self._line_editor:  # it is slow, and in a thread the line takes keys meanwhile
                await in_daemon_thread(schema.load)
            return await super().serve()

    async def agent_options(self) -> Json:
        options = await super().agent_options() | {"attended": os.isatty(0)}
        if os.isatty(0):
            options["default_permission_mode"] = "auto"
        return options

    async def pick_conversation(self, found: list[ConversationInfo]) -> Path:
        if path := await _choose(found, self._display, self._reader):
            return path
        raise SetupError("No conversation was chosen.")

    async def tasks(self) -> AsyncIterator[list[Block]]:
        display, commands = self._display, self._commands()
        self._greet(commands)
        first = base.prompt_blocks(self.flags.prompt or "", "")
        if first and self._line_editor:
            self._line_editor.echo(self.flags.prompt)
        if first or self.agent.state.is_paused:
            self._begin_turn()
            yield first
        while not (self._wants_exit or self._outcome.status == "paused" or display.is_closed):
            blocks = await self.console.attempt(self._next_prompt(commands))
            if blocks is not None:
                self._begin_turn()
                yield blocks
        if (state := self.agent.state).last_prompt or state.last_answer:
            display.say("To carry on later:", "dim")
            display.verbatim(f"  {_resume_command(state, self.settings.environ)}")

    def show(self, event: Event) -> None:
        if isinstance(event, Replied):
            self._has_shown_answer = not event.message.calls
        if editor := self._line_editor:
            self._asker.follow(event, lambda id, answer: self.agent.answer(id, answer))
            if isinstance(event, Replied):  # the cost and the window have changed
                editor.display.state = self.agent.state
        self._display.show(event)

    def report(self, outcome: Outcome) -> None:
        self._outcome, display = outcome, self._display
        if self._steering:
            self._steering.end_run(outcome)
        display.end_work()
        if outcome.status == "paused":
            display.verbatim(json.dumps([call.block() for call in outcome.pending_calls]))
            self.exit_code = EXIT_CODES["paused"]
            return
        display.gap()
        if outcome.status == "blocked":
            display.show(Blocked(outcome.text))
        elif outcome.status == "interrupted":
            display.say("Interrupted.", "yellow")
        elif outcome.status != "done":
            display.say(f"mini-agent: {outcome.text}", "red")
        elif not self._has_shown_answer:
            display.answer(outcome.text)
        if outcome.usage.total_input or outcome.status == "done":
            display.say(self._figures(outcome), "dim")

    def _greet(self, commands: Commands) -> None:
        state, display, settings = self.agent.state, self._display, self.settings
        display.verbose = settings.verbose
        display.verbatim(model_line(state))
        display.verbatim(transcript_line(state), "dim")
        if editor := self._line_editor:
            self._steering = Steering(self.agent, commands, editor)
            self._steering.offer_stored()
            editor.display.state = state
            editor.menu.commands = {n: (c.hint, c.about) for n, c in commands.built_in.items()}
            editor.menu.arguments = commands.completions
            display.say(HINT, "dim")
            in_daemon_thread(_import_ahead)
            in_daemon_thread(suggested_names)
            editor.menu.index_files()
        _recap(state, display)

    def _begin_turn(self) -> None:
        self._began = time.monotonic()
        self._display.begin_work()

    def _figures(self, outcome: Outcome) -> str:
        state = self.agent.state
        full = state.context_tokens / state.context_window
        more = [f"window {full:.0%} full", figures.whole_seconds(time.monotonic() - self._began)]
        more += ["plan mode"] if state.permission_mode == "plan" else []
        return wording.token_use(outcome.usage, outcome.cost_usd, *more)

    async def _next_prompt(self, commands: Commands) -> list[Block] | None:
        """One entry, dealt with. None if it leaves nothing for the model."""
        has_failed, self._outcome = self._outcome.status == "failed", Outcome("done")
        entry = None
        if has_failed and self.agent.state.has_work:
            answer = await self._asker.ask(Question("retry", "Retry?"))
            if answer.approved:
                return []
            entry = Entry(answer.feedback) if answer.feedback else None
        entry = entry or await self._read_entry(commands)
        if not entry.text.strip():
            return None
        self._display.begin_work()
        try:
            return await commands.interpret(entry.text, entry.is_pasted) or None
        except SetupError as error:
            self._display.say(str(error), "red")
            return None
        except asyncio.CancelledError:
            self._display.keep_output()
            self._display.say("Interrupted.", "yellow")
            if self._steering:
                self._steering.hold_back()
            raise
        finally:
            self._display.end_work()

    async def _read_entry(self, commands: Commands) -> Entry:
        """A start that fails behind the prompt ends the wait."""
        if not os.isatty(0):
            await self.agent.start()
        self._display.gap()
        self._display.end_work()
        starting = asyncio.create_task(self._await_servers(commands))
        reading = asyncio.create_task(self._reader.entry())
        try:
            await asyncio.wait([starting, reading], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
            entry = await reading
        finally:
            starting.cancel()
            if not reading.cancelling():
                reading.cancel()
            await asyncio.gather(starting, reading, return_exceptions=True)
        return entry or EXIT

    async def _await_servers(self, commands: Commands) -> None:
        await self.agent.start()
        if editor := self._line_editor:
            editor.display.state = self.agent.state
            with suppress(SetupError):  # it is reported if the user asks for a command
                editor.menu.commands = await commands.menu()
            editor.menu.refresh()

    # --- The commands that need a terminal ---

    def _commands(self) -> Commands:
        commands = Commands(self.agent, self._display)
        commands.built_in |= {
            "resume": SlashCommand(self._resume, "[id]", "Go to an earlier conversation"),
            "editor": SlashCommand(self._editor, "[text]", "Write a prompt in $EDITOR"),
            "exit": SlashCommand(self._exit, "", "Leave"),
        }
        commands.more_help += KEYS if self._line_editor else KEYS[-2:]
        return commands

    async def _resume(self, name: str) -> None:
        chosen: str | Path | None = name
        if not name:
            found, current = await asyncio.to_thread(self.conversations), self.agent.state
            if not (others := [each for each in found if each.path != current.transcript_path]):
                raise SetupError("This folder has no other conversation.")
            chosen = await _choose(others, self._display, self._reader)
        if chosen:
            await self.agent.switch(chosen)
            self._display.verbatim(transcript_line(self.agent.state), "dim")
            _recap(self.agent.state, self._display)
            if self._steering:
                self._steering.offer_stored()

    async def _editor(self, start: str) -> str:
        text = await self._reader.from_editor(start)
        self._reader.remember(text)
        self._display.say(text or "The file was empty, so nothing was sent.", "dim")
        return text

    async def _exit(self, _: str) -> None:
        self._wants_exit = True


def _import_ahead() -> None:
    """While the user types. A failure will come again, and be reported, where it matters."""
    with suppress(Exception):
        import_module("minikit.fronts.terminal.markdown")


async def _choose(found: list[ConversationInfo], display: Display, reader: Reader) -> Path | None:
    async with reader.asking():
        rows = []
        for number, listing in enumerate(found, 1):
            age = figures.age(time.time() - listing.modified)
            words = one_line(listing.first_prompt, min(display.width - 23, 120))
            rows.append((f"{number:2}. {age}", words or "(no prompt)"))
        display.rows(rows)
        while (choice := await reader.line("Resume which? [1] ")) is not None:
            choice = choice.strip() or "1"
            if choice in map(str, range(1, len(found) + 1)):
                return found[int(choice) - 1].path
            display.say(f"Enter a number from 1 to {len(found)}, or press Ctrl-D.", "dim")
    return None


def _recap(state: State, display: Display) -> None:
    if not (state.last_prompt or state.last_answer):
        return
    display.gap()
    display.say("Resumed.", "dim")
    if state.last_prompt:
        display.say(f"You last asked: {one_line(state.last_prompt, 2 * display.width - 30)}", "dim")
    if state.has_work:
        display.say("That turn was not finished.", "dim")
    elif text := state.last_answer.strip():
        start = "\n".join(text[:RECAP_CHARACTERS].split("\n")[:RECAP_LINES])
        display.answer(start if start == text else f"{start} …")


def _resume_command(state: State, environ: Mapping[str, str]) -> str:
    path = state.transcript_path
    is_listed = path.parent.parent == claude_home(environ) / "projects"
    name = path.stem if is_listed and path.stem == state.conversation else str(path)
    return f"mini-agent --resume {shlex.quote(name)}"

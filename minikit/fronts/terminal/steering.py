"""What the user does while the agent works: more words, commands, and a change of mode."""

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING

from mini_agent import Agent
from minikit.fronts.commands import Commands, split_command
from minikit.fronts.terminal.lines import Entry
from typedefs import BusyError, Event, Outcome, Prompted, RunStarted, SetupError, StateChanged

if TYPE_CHECKING:
    from minikit.fronts.terminal.editor import Editor

MODES = ("manual", "acceptEdits", "auto", "plan")  # never bypassPermissions
NEED_THE_TERMINAL = ("resume", "editor")


class Steering:
    """No entry is lost: each is sent, carried out, or left for when the run has ended."""

    def __init__(self, agent: Agent, commands: Commands, editor: "Editor") -> None:
        self._agent = agent
        self._commands = commands
        self._editor = editor
        self._steered: tuple[str, ...] = ()  # that the run has yet to take
        self._put_off: list[Entry] = []
        self._listening: asyncio.Task[None] | None = None
        self._changes: set[asyncio.Task[None]] = set()
        self._one_change = asyncio.Lock()
        editor.waiting = lambda: [*self._steered, *(entry.text for entry in self._put_off)]
        editor.on_cycle_mode = self._cycle_mode
        agent.subscribe(self._on_event)

    def end_run(self, outcome: Outcome) -> None:
        """What the run did not take comes next, unless the user stopped it."""
        if self._listening:
            self._listening.cancel()
        words = [Entry(text, is_pasted=text[:1] == "!") for text in self._agent.withdraw()]
        self._editor.entries.extendleft(reversed(words + self._put_off))
        self._steered, self._put_off = (), []
        if outcome.status == "interrupted":
            self.hold_back()

    def hold_back(self) -> None:
        self._editor.put_back(list(self._editor.entries))
        self._editor.entries.clear()

    def _on_event(self, event: Event) -> None:
        match event:
            case RunStarted():
                # In the run's context, the agent would take this task for one of its tools.
                self._listening = asyncio.create_task(self._listen(), context=Context())
            case StateChanged(state):
                self._steered = state.waiting
            case Prompted(text, steered=True):
                self._editor.echo(text)

    async def _listen(self) -> None:
        entries = self._editor.entries
        while True:
            while entries:
                await self._take(entries[0])
                entries.popleft()  # only now, so that the end of the run does not lose it
            await self._editor.more_entries()

    async def _take(self, entry: Entry) -> None:
        line = "" if entry.is_pasted else entry.text.strip()
        name = typed[0] if (typed := split_command(line)) else ""
        if name in NEED_THE_TERMINAL or line.startswith("!"):
            self._put_off.append(entry)
            return
        if name in self._commands.built_in:
            self._editor.echo(entry.text)
        try:
            interpret = self._agent.attach if entry.is_pasted else self._commands.interpret
            self._agent.steer(await interpret(entry.text))
        except BusyError:
            self._put_off.append(entry)
            self._editor.display.say(f"/{name} waits for the end of the turn.", "dim")
        except SetupError as error:
            self._editor.display.say(str(error), "red")

    def _cycle_mode(self) -> None:
        task = asyncio.create_task(self._next_mode())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)

    async def _next_mode(self) -> None:
        async with self._one_change:
            current = self._agent.state.permission_mode
            later = MODES[MODES.index(current) + 1 :] if current in MODES else ()
            try:
                for mode in later or MODES:
                    await self._agent.configure(permission_mode=mode)
                    if self._agent.state.permission_mode == mode:  # auto needs a sandbox
                        return
            except SetupError as error:
                self._editor.display.say(str(error), "red")

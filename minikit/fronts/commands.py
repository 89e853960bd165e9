"""Works out what an entry at the `> ` prompt means, and carries out the slash commands."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from minikit.common.text import did_you_mean
from minikit.fronts import overviews
from minikit.fronts.display import Display
from minikit.fronts.front import LISTED_SESSIONS
from minikit.fronts.terminal import composing, conversations
from minikit.fronts.terminal.lines import Entry, LineReader
from minikit.fronts.text import one_line
from minikit.host import slash
from minikit.host.context.compaction import Compactor
from minikit.host.session import Session
from minikit.host.transcript import pending, stored
from minikit.host.transcript.journal import WriteError
from minikit.prompts import prompt
from typedefs import Block, Json, ModelError, SetupError

SWITCHES = {"true": True, "on": True, "false": False, "off": False}
MODES = ("manual", "acceptEdits", "bypassPermissions")
KEYS = [
    ("@path", "Attach a file, folder or image; Tab completes"),
    ("!command", "Run a command yourself, and let the model see its output"),
    ("\\ or Alt-Enter", "Go on to a new line"),
    ("Ctrl-C", "Stop the turn, or clear the line"),
    ("Ctrl-D", "Leave"),
]


@dataclass(frozen=True)
class Command:
    run: Callable[[str], Awaitable[str | None]]  # from its argument to a prompt, if it makes one
    hint: str  # empty if it takes no argument
    about: str


class Commands:
    def __init__(
        self,
        session: Session,
        compactor: Callable[[], Compactor],
        display: Display,
        reader: LineReader,
    ) -> None:
        self.wants_exit = False
        self._session = session
        self._compactor = compactor
        self._display = display
        self._reader = reader
        self.built_in = {
            "help": Command(self._help, "", "Show this list"),
            "plan": Command(self._plan, "[on|off|task]", "Plan before changing anything"),
            "model": Command(self._model, "[name]", "Show or change the model"),
            "diff": Command(self._diff, "", "Show what this conversation changed"),
            "undo": Command(self._undo, "", "Take back the last turn, files and all"),
            "clear": Command(self._clear, "", "Start a new conversation"),
            "resume": Command(self._resume, "[id]", "Go to an earlier conversation"),
            "compact": Command(self._compact, "[focus]", "Replace the history with a summary"),
            "context": Command(self._context, "", "Show what fills the window"),
            "cost": Command(self._cost, "", "Show tokens and money spent"),
            "mcp": Command(self._mcp, "[reconnect]", "Show the servers, or retry failed ones"),
            "permissions": Command(self._permissions, "[mode]", "Show the rules, or change mode"),
            "editor": Command(self._editor, "[text]", "Write a prompt in $EDITOR"),
            "init": Command(self._init, "[wishes]", "Draft an AGENTS.md for this project"),
            "exit": Command(self._exit, "", "Leave"),
        }

    async def names(self) -> list[str]:
        return sorted({*self.built_in, *(each["name"] for each in await self._projects())})

    async def interpret(self, entry: Entry) -> list[Block]:
        """The prompt to send. Empty if there is none."""
        try:
            text = entry.text if entry.is_pasted else await self._carry_out(entry.text)
            if not text or not text.strip():
                return []
            return await composing.with_attachments(text, self._session, self._display)
        except (ModelError, SetupError, WriteError) as error:
            self._display.say(str(error), "red")
            return []

    async def _carry_out(self, text: str) -> str | None:
        line = text.strip()
        if line.startswith("!"):
            await composing.run_own_command(line[1:].strip(), self._session, self._display)
            return None
        typed = re.fullmatch(r"(?s)/([\w:.-]*)(?:\s+(.*))?", line)
        if typed is None:
            return text
        name, argument = {"quit": "exit", "": "help"}.get(typed[1], typed[1]), typed[2] or ""
        if name != "exit":
            await self._session.ready()
        if command := self.built_in.get(name):
            if argument and not command.hint:
                raise SetupError(f"/{name} takes no argument.")
            return await command.run(argument)
        names = await self.names()
        if name in names or os.path.exists(f"/{name.rstrip('.:')}"):
            return line
        hint = did_you_mean(f"/{name}", [f"/{known}" for known in names])
        raise SetupError(f"There is no command /{name}.{hint} /help lists them all.")

    async def _projects(self) -> list[Json]:
        """The commands and skills that servers offer."""
        return await slash.listed_commands(self._session.servers)

    async def _help(self, _: str) -> None:
        rows = [(f"/{name} {c.hint}".strip(), c.about) for name, c in self.built_in.items()]
        for each in await self._projects():
            if each["name"] not in self.built_in:
                usage = f"/{each['name']} {each.get('argument_hint') or ''}".strip()
                rows.append((usage, each.get("description") or ""))
        self._display.rows([*rows, ("", ""), *KEYS])

    async def _plan(self, argument: str) -> str | None:
        on = SWITCHES.get(
            argument.lower(), bool(argument) or not self._session.permissions.plan_mode
        )
        await self._session.set_plan_mode(on)
        meaning = "on: nothing is changed until you approve a plan" if on else "off"
        self._display.say(f"Plan mode is {meaning}.")
        return None if argument.lower() in SWITCHES else argument

    async def _model(self, name: str) -> None:
        if name:
            await self._session.set_model(name)
        self._display.verbatim(model_line(self._session))
        if not name:
            self._display.say("/model NAME changes it, and keeps the conversation.", "dim")

    async def _diff(self, _: str) -> None:
        if diff := await self._session.tracker.diff(self._session.transcript):
            self._display.diff(diff)
        else:
            self._display.say("This conversation has changed no files.")

    async def _undo(self, _: str) -> None:
        undone = await self._session.undo()
        self._display.say(f"Took back: {one_line(undone.prompt, self._display.width - 11)}")
        rows = [("restored", path) for path in undone.restored]
        rows += [("removed", path) for path in undone.removed]
        rows += [("left alone", f"{path}: {reason}") for path, reason in undone.skipped.items()]
        self._display.rows(rows)
        if undone.kept:
            self._display.verbatim(f"What was removed or overwritten is kept in {undone.kept}")
        if undone.note:
            self._display.say(undone.note, "yellow")

    async def _clear(self, _: str) -> None:
        await self._session.switch(None)
        self._display.say("This is a new conversation. /resume returns to an earlier one.")
        self._display.verbatim(transcript_line(self._session), "dim")

    async def _resume(self, name: str) -> None:
        session, settings = self._session, self._session.settings
        if name:
            path = await asyncio.to_thread(stored.find_transcript, name, settings)
        else:
            found = await asyncio.to_thread(stored.recent_sessions, settings, LISTED_SESSIONS)
            others = [listing for listing in found if listing.path != session.transcript.path]
            if not others:
                raise SetupError("This folder has no other conversation.")
            if not (chosen := await conversations.choose(others, self._display, self._reader)):
                return
            path = chosen
        await session.switch(path)
        self._display.verbatim(transcript_line(session), "dim")
        conversations.recap(session.transcript, self._display)

    async def _compact(self, focus: str) -> None:
        if not self._session.transcript.messages:
            raise SetupError("There is nothing to compact yet.")
        pending.settle_calls(self._session.transcript, self._display.show, moving_on=True)
        await self._compactor().compact(focus, manual=True)

    async def _context(self, _: str) -> None:
        await overviews.context(self._session, self._compactor(), self._display)

    async def _cost(self, _: str) -> None:
        overviews.cost(self._session, self._display)

    async def _mcp(self, argument: str) -> None:
        if argument not in ("", "reconnect"):
            raise SetupError("Enter /mcp, or /mcp reconnect.")
        servers = self._session.servers
        await (servers.reconnect() if argument else servers.refresh())
        overviews.servers(self._session, self._display)

    async def _permissions(self, mode: str) -> None:
        if mode in MODES:
            self._session.permissions.set_mode_after_plan(mode)
        elif mode not in ("", "plan"):
            raise SetupError(f"The modes are {', '.join(MODES)} and plan.")
        if mode:
            await self._session.set_plan_mode(mode == "plan")
        await overviews.permissions(self._session, self._display)

    async def _editor(self, start: str) -> str:
        text = await composing.from_editor(start, self._reader)
        self._reader.remember(text)
        self._display.say(text or "The file was empty, so nothing was sent.", "dim")
        return text

    async def _init(self, wishes: str) -> str:
        return f"{prompt('commands/init')}\n\n{wishes}".strip()

    async def _exit(self, _: str) -> None:
        self.wants_exit = True


def model_line(session: Session) -> str:
    return f"[MODEL: {session.model.name} + {session.digest_model.name}]"


def transcript_line(session: Session) -> str:
    return f"[TRANSCRIPT: {session.transcript.path}]"

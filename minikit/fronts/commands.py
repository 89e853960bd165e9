"""What an entry means, for every front: a /command, a !command, or a prompt with @paths."""

import asyncio
import json
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from mini_agent import Agent, PromptInfo, Question, State, Undone
from minikit.common.figures import count, counted, dollars, megabytes, whole_seconds
from minikit.common.paths import CACHE_NAME
from minikit.common.text import did_you_mean
from minikit.config.model_names import suggested_names
from minikit.config.settings import PERMISSION_MODES
from minikit.fronts.review import NothingToReview, review_task
from minikit.fronts.wording import model_line, one_line, output_lines, transcript_line
from minikit.prompts import prompt
from typedefs import EFFORTS, Block, SetupError, text_block, text_of

SWITCHES = {"true": True, "on": True, "false": False, "off": False}
SYNONYMS = {"quit": "exit", "": "help"}
# A command or skill of the project's or the user's with one of these names takes its place.
REPLACEABLE = (
    *("review", "effort", "memory", "login", "logout"),
    *("copy", "export", "add-dir", "check", "best-of"),
)
WRITE_A_PROMPT = ("review", "init", "plan", "best-of")  # their prompts are shown as they were typed
CHOICES = {
    "effort": EFFORTS,
    "permissions": PERMISSION_MODES,
    "plan": ("on", "off"),
    "undo": ("size", "clear"),
    "mcp": ("reconnect", "login", "logout"),
}
BAR_WIDTH = 20
MAX_TOOLS_NAMED = 20
MAX_PATHS_LISTED = 20


class Output(Protocol):
    """Where a front shows what a command has to say. A style is a hint, such as dim or yellow."""

    @property
    def width(self) -> int: ...

    def say(self, text: str, style: str = "") -> None: ...

    def verbatim(self, text: str, style: str = "") -> None: ...

    def rows(self, rows: Sequence[tuple[str, str]]) -> None: ...

    def diff(self, diff: str) -> None: ...


@dataclass(frozen=True)
class SlashCommand:
    run: Callable[[str], Awaitable[str | None]]  # from its argument to a prompt, if it makes one
    hint: str  # empty if it takes no argument
    about: str


class Commands:
    """A front may add to `built_in` and `more_help`, or take away what it cannot offer."""

    cost_period = "since this program started"

    def __init__(self, agent: Agent, output: Output) -> None:
        self._agent = agent
        self._output = output
        self._go_back: Callable[..., Awaitable[Undone]] = agent.rewind
        self.more_help = [
            ("@path", "Attach a file, folder or image"),
            ("!command", "Run a command yourself, and let the model see its output"),
        ]
        self.built_in = {
            "help": SlashCommand(self._help, "", "Show this list"),
            "plan": SlashCommand(self._plan, "[on|off|task]", "Plan before changing anything"),
            "model": SlashCommand(self._model, "[name]", "Show or change the model"),
            "effort": SlashCommand(self._effort, "[level]", "Show or change how much it thinks"),
            "review": SlashCommand(self._review, "[branch] [base]", "Have a change reviewed"),
            "check": SlashCommand(self._check, "[command|off]", "Have each turn pass a command"),
            "best-of": SlashCommand(
                self._best_of, "[n|models|off] [task]", "Try a prompt several times; keep the best"
            ),
            "diff": SlashCommand(self._diff, "", "Show what this conversation changed"),
            "undo": SlashCommand(self._undo, "[size|clear]", "Take back the last turn, and files"),
            "rename": SlashCommand(self._rename, "[name]", "Name this conversation"),
            "clear": SlashCommand(self._clear, "", "Start a new conversation"),
            "compact": SlashCommand(agent.compact, "[focus]", "Replace the history with a summary"),
            "context": SlashCommand(self._context, "", "Show what fills the window"),
            "cost": SlashCommand(self._cost, "", "Show tokens and money spent"),
            "tasks": SlashCommand(self._tasks, "[stop] [id]", "Show or stop background commands"),
            "mcp": SlashCommand(self._mcp, "[action]", "Show servers; reconnect, login or logout"),
            "memory": SlashCommand(self._memory, "", "List what is remembered of this project"),
            "permissions": SlashCommand(self._rules, "[mode]", "Show the rules, or change mode"),
            "login": SlashCommand(self._sign_in, "[provider]", "Store a key, or sign in"),
            "logout": SlashCommand(self._sign_in, "[provider]", "Delete a stored key, or sign out"),
            "init": SlashCommand(self._init, "[wishes]", "Draft an AGENTS.md for this project"),
        }

    async def menu(self) -> dict[str, tuple[str, str]]:
        """Each command's hint for its argument and its description, by name."""
        offered = {c.name: (c.argument_hint, c.description) for c in await self._agent.commands()}
        own = {name: (command.hint, command.about) for name, command in self.built_in.items()}
        taken = own.keys() - REPLACEABLE
        return own | {name: words for name, words in offered.items() if name not in taken}

    def completions(self, name: str) -> list[str]:
        """What the argument of the command with this name may be."""
        return list(suggested_names() if name == "model" else CHOICES.get(name, ()))

    async def has_built_in(self, line: str) -> bool:
        """For a program's prompt. There, any command of the project's wins over one of ours."""
        offered = {command.name for command in await self._agent.commands()}
        typed = split_command(line)
        return typed is not None and typed[0] in self.built_in.keys() - offered

    async def interpret(self, entry: str, is_pasted: bool = False) -> list[Block]:
        """Carry it out, and give the task that it makes, if any. Raises SetupError."""
        task = await self.carry_out(entry) if is_command(entry, is_pasted) else _task_of(entry)
        return task and await self._with_attachments(task)

    async def _with_attachments(self, task: list[Block]) -> list[Block]:
        return [*task, *(await self._agent.attach(task[0]["text"]))[1:]]

    async def carry_out(self, command: str) -> list[Block]:
        """Gives the task that it makes, if any, with nothing attached yet."""
        line = command.strip()
        if not (typed := split_command(line)):
            await self._run_own_command(line[1:].strip())
            return []
        task = _task_of(await self._prompt_for(*typed, line))
        return [block | {"typed": line} for block in task] if typed[0] in WRITE_A_PROMPT else task

    async def _prompt_for(self, name: str, argument: str, line: str) -> str | None:
        """The agent expands a server's command, so that prompt is the line itself."""
        if name in REPLACEABLE and any(c.name == name for c in await self._agent.commands()):
            return line
        if command := self.built_in.get(name):
            if argument and not command.hint:
                raise SetupError(f"/{name} takes no argument.")
            return await command.run(argument)
        names = await self.menu()
        if name in names or os.path.exists(f"/{name.rstrip('.:')}"):
            return line
        hint = did_you_mean(f"/{name}", [f"/{known}" for known in names])
        raise SetupError(f"There is no command /{name}.{hint} /help lists them all.")

    async def _run_own_command(self, command: str) -> None:
        if not command:
            raise SetupError("Put a command after the !, as in !git status.")
        result = await self._agent.run_command(command)
        self._output.verbatim("\n".join(output_lines(result.text)))

    async def _state(self) -> State:
        await self._agent.start()
        return self._agent.state

    async def _help(self, _: str) -> None:
        menu = await self.menu()
        rows = [(f"/{name} {hint}".strip(), about) for name, (hint, about) in menu.items()]
        self._output.rows([*rows, ("", ""), *self.more_help])

    async def _plan(self, argument: str) -> str | None:
        state = await self._state()
        on = SWITCHES.get(argument.lower(), bool(argument) or state.permission_mode != "plan")
        await self._agent.configure(permission_mode="plan" if on else state.mode_after_plan)
        meaning = "on: nothing is changed until you approve a plan" if on else "off"
        self._output.say(f"Plan mode is {meaning}.")
        return None if argument.lower() in SWITCHES else argument

    async def _model(self, name: str) -> None:
        await self._agent.configure(model=name or None)
        self._output.verbatim(model_line(self._agent.state))
        if not name:
            self._output.say("/model NAME changes it, and keeps the conversation.", "dim")

    async def _effort(self, level: str) -> None:
        await self._agent.configure(effort=level.lower() or None)
        effort = self._agent.state.effort or "the model's default"
        self._output.say(f"Effort: {effort}.")
        if not level:
            self._output.say(f"/effort LEVEL changes it: {', '.join(EFFORTS)}.", "dim")

    async def _review(self, argument: str) -> str | None:
        state = await self._state()
        if "Task" not in state.tools:
            raise SetupError("/review needs the Task tool, which this agent does not have.")
        try:
            agent = self._agent
            return await agent.look(lambda: review_task(state.folders, argument, agent.is_confined))
        except NothingToReview as reason:
            self._output.say(f"Nothing to review: {reason}.")
            return None

    async def _check(self, command: str) -> None:
        if command:
            await self._agent.set_check(None if command == "off" else command)
        if check := self._agent.state.check:
            self._output.verbatim(f"A turn is done when this passes: {check}")
        else:
            self._output.say("There is no check. /check COMMAND sets one.")

    async def _best_of(self, argument: str) -> str | None:
        best_of, task = re.split(r"(?<![,\s])\s+(?![,\s])|$", argument, maxsplit=1)
        if best_of:
            await self._agent.set_best_of(None if best_of == "off" else best_of, once=True)
        state = await self._state()
        if not task and state.best_of:
            judge = "The check picks" if state.check else "There is no /check, so you pick"
            self._output.say(f"The next prompt gets the best of {state.best_of}. {judge}.")
        elif not task:
            self._output.say("A prompt gets one attempt. /best-of 3 gives the next one three.")
        return task

    async def _diff(self, _: str) -> None:
        if diff := await self._agent.diff():
            self._output.diff(diff)
        else:
            self._output.say("This conversation has changed no files.")

    async def _undo(self, argument: str) -> None:
        if argument:
            await self._undo_storage(argument)
        else:
            await self.undo()

    async def undo(self) -> Undone:
        undone = await self._go_back(None)
        self._show_undone(undone, "Took back")
        return undone

    async def go_back_to(self, prompt_id: str, conversation: bool, files: bool) -> Undone:
        undone = await self._go_back(prompt_id, conversation=conversation, files=files)
        only = "" if conversation and files else "the files " if files else "the conversation "
        self._show_undone(undone, f"Took {only}back to before" if only else "Went back to before")
        return undone

    async def _earlier_prompts(self) -> list[PromptInfo]:
        if prompts := await asyncio.to_thread(self._agent.prompts):
            return prompts
        raise SetupError("There is no earlier prompt to go back to.")

    def _show_undone(self, undone: Undone, heading: str) -> None:
        output = self._output
        output.say(f"{heading}: {one_line(undone.prompt, output.width - len(heading) - 2)}")
        rows = [("restored", path) for path in _by_folder(undone.restored)]
        rows += [("removed", path) for path in _by_folder(undone.removed)]
        rows += [("left alone", f"{path}: {reason}") for path, reason in undone.skipped.items()]
        output.rows(rows)
        if undone.kept:
            output.verbatim(f"What was removed or overwritten is kept in {undone.kept}")
        if undone.note:
            output.say(undone.note, "yellow")

    async def _undo_storage(self, action: str) -> None:
        if action not in CHOICES["undo"]:
            raise SetupError("Use /undo alone, or /undo size or /undo clear.")
        size = await self._agent.undo_storage()
        text = f"Undo keeps {megabytes(size)}, for all your projects."
        if action == "size":
            self._output.say(f"{text} /undo clear deletes it.")
            return
        question = Question("permission", f"{text} Delete it, with the files that it set aside?")
        if not self._agent.can_ask or (await self._agent.ask(question)).approved:
            left = await self._agent.undo_storage(clear=True)
            self._output.say(f"Deleted {megabytes(max(size - left, 0))}.")

    async def _rename(self, name: str) -> None:
        if name:
            await self._agent.rename(name)
        if name := (await self._state()).name:
            self._output.say(f"This conversation is named: {one_line(name, 200)}")
        else:
            self._output.say("This conversation has no name. /rename NAME gives it one.")

    async def _clear(self, _: str) -> None:
        await self._agent.switch(None)
        self._output.say("This is a new conversation. /resume returns to an earlier one.")
        self._output.verbatim(transcript_line(self._agent.state), "dim")

    async def _context(self, _: str) -> None:
        use = await self._agent.context()
        longest = min(BAR_WIDTH, self._output.width // 5)
        rows = []
        for source, size in use.sources.items():
            rows.append((source, f"{count(size):>6} {'▇' * round(longest * size / use.total)}"))
        self._output.rows(rows)
        self._output.say(
            f"About {use.total:,} of {use.window:,} tokens ({use.total / use.window:.0%}). "
            f"Compaction begins near {use.compacts_at:,}."
        )

    async def _cost(self, _: str) -> None:
        spending = self._agent.state.spending
        if not spending.by_model:
            self._output.say(f"No model has been called {self.cost_period}.")
            return
        rows = []
        for spent in spending.by_model:
            usage = spent.usage
            price = "price unknown" if spent.cost_usd is None else dollars(spent.cost_usd)
            sent = f"{usage.total_input:,} in ({usage.cache_read_input_tokens:,} cached)"
            rows.append((spent.model, f"{price}: {sent}, {usage.output_tokens:,} out"))
        self._output.rows(rows)
        total = dollars(sum(spent.cost_usd or 0 for spent in spending.by_model))
        total = f"At least {total}" if spending.cost_usd is None else total
        waited = f"{whole_seconds(spending.seconds)} of waiting for models"
        self._output.say(f"{total} and {waited} {self.cost_period}.")

    async def _tasks(self, argument: str) -> None:
        usage = "/tasks ID shows a command's output, and /tasks stop ID stops it."
        agent, output = self._agent, self._output
        known = [each.id for each in agent.state.background]
        match [f"job{word}" if word.isdigit() else word for word in argument.split()]:
            case _ if not known:
                output.say("There are no background commands.")
            case []:
                self._list_tasks()
                output.say(usage, "dim")
            case [id] if id in known:
                text = await agent.background_output(id)
                output.verbatim("\n".join(output_lines(text.rstrip())) or "It has printed nothing.")
            case ["stop", id] if id in known:
                await agent.stop_background(id)
                self._list_tasks()
            case _:
                raise SetupError(f"{usage} The ids are {', '.join(known)}.")

    def _list_tasks(self) -> None:
        rows = []
        for each in self._agent.state.background:
            status = "running" if each.exit_code is None else f"exit code {each.exit_code}"
            rows.append((f"{each.id}  {status}", one_line(each.command, self._output.width - 25)))
        self._output.rows(rows)

    async def _mcp(self, argument: str) -> None:
        match argument.split():
            case ["reconnect"]:
                await self._agent.reconnect()
            case ["login", name]:
                await self._agent.login(name)
            case ["logout", name]:
                await self._agent.logout(name)
            case [_, *_]:
                raise SetupError("/mcp takes reconnect, login SERVER, logout SERVER or nothing.")
        servers = (await self._state()).servers
        rows = []
        for server in servers:
            more = ["…"] if len(server.tools) > MAX_TOOLS_NAMED else []
            names = ", ".join([*server.tools[:MAX_TOOLS_NAMED], *more])
            tools = f"connected, {counted(len(server.tools), 'tool')}: {names}".removesuffix(": ")
            trouble = f"{server.status}: {server.failure}"
            rows.append((server.name, trouble if server.failure else tools))
        self._output.rows(rows)
        if any(server.status == "failed" for server in servers):
            self._output.say("/mcp reconnect tries again.", "dim")

    async def _memory(self, _: str) -> None:
        texts = await self._agent.read_resource("memory://list")
        try:
            listing = json.loads(texts[0])
            folder, memories = listing["folder"], dict(listing["memories"])
        except (LookupError, TypeError, ValueError):  # another server may use the address
            self._output.say("Memory is off. Start with --with memory to turn it on.")
            return
        self._output.rows(list(memories.items()))
        if not memories:
            self._output.say("Nothing is remembered yet.")
        self._output.verbatim(f"Folder: {folder}", "dim")

    async def _rules(self, mode: str) -> None:
        # Choosing auto or plan again finds out whether a sandbox works.
        current = (await self._state()).permission_mode
        chosen = mode or (current if current in ("auto", "plan") else None)
        await self._agent.configure(permission_mode=chosen)
        state = await self._state()
        rules = {"Deny": state.rules.deny, "Ask": state.rules.ask, "Allow": state.rules.allow}
        rows = [(kind, ", ".join(texts) or "no rules") for kind, texts in rules.items()]
        rows.append(("Folders", ", ".join(map(str, state.folders))))
        rows.append(("Sandbox", f"on ({state.sandbox})" if state.sandbox else "off"))
        self._output.rows([("Mode", state.permission_mode), *rows])

    async def _sign_in(self, _: str) -> None:
        """Other fronts keep all that is said in them, so only the terminal's replaces this."""
        raise SetupError("Run mini-agent --login or --logout in a terminal, which hides the key.")

    async def _init(self, wishes: str) -> str:
        return f"{prompt('commands/init')}\n\n{wishes}".strip()


def is_command(entry: str, is_pasted: bool) -> bool:
    """Several lines are a prompt if they begin with a paste, whatever their first character."""
    line = entry.strip()
    if is_pasted and "\n" in line:
        return False
    return line.startswith("!") or split_command(line) is not None


def own_images(blocks: list[Block]) -> list[Block]:
    """The images of a prompt, less those that an @path in its words would bring again."""
    images = []
    for before, block in pairwise([text_block(""), *blocks]):
        note = text_of([before])
        is_attached = note.startswith("<attached ") and prompt("commands/image") in note
        if block["type"] == "image" and not is_attached:
            images.append(block)
    return images


def _task_of(text: str | None) -> list[Block]:
    return [text_block(text)] if text and text.strip() else []


def split_command(line: str) -> tuple[str, str] | None:
    """The name and the argument, if the line has the form of a /command."""
    typed = re.fullmatch(r"(?s)/([\w:.-]*)(?:\s+(.*))?", line)
    return (SYNONYMS.get(typed[1], typed[1]), typed[2] or "") if typed else None


def _by_folder(paths: list[str]) -> list[str]:
    """Each kind of cache has one line, at the end. So has each top folder of a long list."""
    caches = {path: re.search(f"(?:^|/)(({CACHE_NAME})/)", path) for path in paths}
    own = [path for path in paths if not caches[path]]
    if len(own) > MAX_PATHS_LISTED:
        own = [re.sub(r"^((\.\./)*[^/]+/).*", r"\1", path, flags=re.DOTALL) for path in own]
    tops = Counter([*own, *(cache[1] for cache in caches.values() if cache)])
    return [f"{top} ({counted(n, 'file')})" if top[-1] == "/" else top for top, n in tops.items()]

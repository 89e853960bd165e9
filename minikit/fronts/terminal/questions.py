"""What the user does during a run: answers its questions, steers it, and changes its mode."""

import asyncio
import re
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING

from mini_agent import Agent
from minikit.fronts.commands import Commands, is_command, split_command
from minikit.fronts.display import Display
from minikit.fronts.terminal.lines import Entry, Reader
from minikit.fronts.text import visible
from typedefs import (
    Answer,
    Answered,
    Asked,
    BusyError,
    Event,
    Outcome,
    Prompted,
    Question,
    RunStarted,
    SetupError,
    StateChanged,
)

if TYPE_CHECKING:
    from minikit.fronts.terminal.editor import Editor

# The kinds that take other words than yes and no, and how that is offered.
OTHER_WORDS = {
    "permission": "or say what to do instead",
    "plan": "or say what to change",
    "retry": "or enter a prompt or command",
}
# Only whole replies: "yes, but keep the tests" says what to do instead.
YES = re.compile(
    r"1|(please )?(y|yes|yeah|yep|ok|okay|sure|approved?|go ahead|go on|do it|proceed|lgtm)"
    r"( (please|thanks|thank you|go ahead|do it|do|proceed))*"
)
MODES = ("manual", "acceptEdits", "auto", "plan")  # never bypassPermissions
NEED_THE_TERMINAL = ("resume", "editor")


class Asker:
    def __init__(self, display: Display, reader: Reader) -> None:
        self._display = display
        self._reader = reader
        self._one_question = asyncio.Lock()
        self._open: dict[str, asyncio.Task[None]] = {}

    def follow(self, event: Event, answer: Callable[[str, Answer], object]) -> None:
        """Asks each question that the agent opens, and drops one that it withdraws."""

        async def settle(question: Question) -> None:
            answer(question.id, await self.ask(question))

        if isinstance(event, Asked):
            self._open[event.question.id] = asyncio.create_task(settle(event.question))
        elif isinstance(event, Answered) and event.question_id in self._open:
            self._open.pop(event.question_id).cancel()

    async def ask(self, question: Question) -> Answer:
        meaning = _choice if question.kind == "choice" else _meaning
        async with self._one_question, self._reader.asking():
            self._display.question(question)
            prompt = self._offer(question)
            while (reply := await self._reader.line(prompt)) is not None:
                if answer := meaning(reply.strip(), question):
                    self._display.gap()
                    return answer
            return Answer(False, stops=True)

    def _offer(self, question: Question) -> str:
        """Shows the possible answers, and gives the prompt."""
        display = self._display
        if question.kind == "choice":
            numbered = enumerate(question.choices, 1)
            display.rows([(f"{n}. {visible(c.label)}", c.description) for n, c in numbered])
            how = "Numbers, such as 1 2," if question.multiple else "A number,"
            display.say(f"  {how} or your own words", "dim")
            return f"[1-{len(question.choices)}] "
        display.say(f"  y: yes   n: no   {OTHER_WORDS.get(question.kind, '')}", "dim")
        if question.rules:
            display.say(f"  a: always allow {visible(', '.join(question.rules))}", "dim")
        return "[y/n/a] " if question.rules else "[y/n] "


def _choice(reply: str, question: Question) -> Answer | None:
    """None if it must be asked again."""
    if not re.fullmatch(r"[\d, ]*", reply) or (reply and not question.choices):
        return Answer(True, feedback=reply)
    labels = {str(number): choice.label for number, choice in enumerate(question.choices, 1)}
    numbers = dict.fromkeys(re.findall(r"\d+", reply))
    if not numbers or (len(numbers) > 1 and not question.multiple):
        return None
    if not numbers.keys() <= labels.keys():  # such as a port, which is the user's own answer
        return Answer(True, feedback=reply) if reply.isdigit() and len(reply) > 1 else None
    return Answer(True, feedback=", ".join(labels[number] for number in numbers))


def _meaning(reply: str, question: Question) -> Answer | None:
    """None if it must be asked again. Enter alone never approves."""
    match " ".join(re.sub("[,.!]", " ", reply.lower()).split()):
        case words if YES.fullmatch(words):
            return Answer(True)
        case "n" | "no":
            return Answer(False, stops=True)
        case "a" | "always":
            return Answer(True, always=True) if question.rules else None
        case "":
            return Answer(False) if question.kind == "retry" else None
    return Answer(False, reply) if question.kind in OTHER_WORDS else None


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
        self._editor.entries.extendleft(reversed(self._withdrawn() + self._put_off))
        self._steered, self._put_off = (), []
        if outcome.status == "interrupted":
            self.hold_back()

    def offer_stored(self) -> None:
        """Words that were waiting when the conversation was last left go back on the line."""
        self._editor.put_back(self._withdrawn())

    def _withdrawn(self) -> list[Entry]:
        return [Entry(text, is_pasted=True) for text in self._agent.withdraw()]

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
        line = entry.text.strip() if is_command(entry.text, entry.is_pasted) else ""
        name = typed[0] if (typed := split_command(line)) else ""
        if name in NEED_THE_TERMINAL or line.startswith("!"):
            self._put_off.append(entry)
            return
        if name in self._commands.built_in:
            self._editor.echo(entry.text)
        try:
            self._agent.steer(await self._commands.interpret(entry.text, entry.is_pasted))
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

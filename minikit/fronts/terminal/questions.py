"""Puts the agent's questions to the user, one at a time."""

import asyncio
import re
from collections.abc import Callable

from minikit.fronts.display import Display
from minikit.fronts.terminal.lines import Reader
from minikit.fronts.text import visible
from typedefs import Answer, Answered, Asked, Event, Question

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

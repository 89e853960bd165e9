"""Puts the agent's questions to the user, one at a time."""

import asyncio
import re

from minikit.fronts.display import Display
from minikit.fronts.terminal.lines import LineReader
from minikit.fronts.text import visible
from typedefs import Answer, Question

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
    def __init__(self, display: Display, reader: LineReader) -> None:
        self._display = display
        self._reader = reader
        self._one_question = asyncio.Lock()

    async def ask(self, question: Question) -> Answer:
        async with self._one_question, self._reader.asking():
            self._display.question(question)
            self._display.say(f"  y: yes   n: no   {OTHER_WORDS.get(question.kind, '')}", "dim")
            if question.rules:
                self._display.say(f"  a: always allow {visible(', '.join(question.rules))}", "dim")
            prompt = "[y/n/a] " if question.rules else "[y/n] "
            while (reply := await self._reader.line(prompt)) is not None:
                if answer := _meaning(reply.strip(), question):
                    self._display.gap()
                    return answer
            return Answer(False, stops=True)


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

"""Puts a question to the user, and reads what the reply means."""

import re
import time
from pathlib import Path

from mini_agent import ConversationInfo
from minikit.common.figures import age
from minikit.fronts.terminal.lines import Reader
from minikit.fronts.text import one_line, visible
from minikit.fronts.wording import Display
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


async def ask(question: Question, display: Display, reader: Reader) -> Answer:
    meaning = _choice if question.kind == "choice" else _meaning
    async with reader.asking():
        display.question(question)
        prompt = _offer(question, display)
        while (reply := await reader.line(prompt)) is not None:
            if answer := meaning(reply.strip(), question):
                display.gap()
                return answer
    return Answer(False, stops=True)


def _offer(question: Question, display: Display) -> str:
    """Shows the possible answers, and gives the prompt."""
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


async def choose(found: list[ConversationInfo], display: Display, reader: Reader) -> Path | None:
    async with reader.asking():
        rows = []
        for number, listing in enumerate(found, 1):
            when = age(time.time() - listing.modified)
            words = one_line(listing.first_prompt, min(display.width - 23, 120))
            rows.append((f"{number:2}. {when}", words or "(no prompt)"))
        display.rows(rows)
        while (choice := await reader.line("Resume which? [1] ")) is not None:
            choice = choice.strip() or "1"
            if choice in map(str, range(1, len(found) + 1)):
                return found[int(choice) - 1].path
            display.say(f"Enter a number from 1 to {len(found)}, or press Ctrl-D.", "dim")
    return None

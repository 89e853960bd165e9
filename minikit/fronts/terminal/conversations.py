"""Lists stored conversations to choose from, and recalls where one had got to."""

import shlex
import time
from collections.abc import Mapping
from pathlib import Path

from mini_agent import ConversationInfo, State
from minikit.common import figures
from minikit.common.paths import claude_home
from minikit.fronts.display import Display
from minikit.fronts.terminal.lines import Reader
from minikit.fronts.text import one_line

RECAP_LINES = 8
RECAP_CHARACTERS = 800


async def choose(found: list[ConversationInfo], display: Display, reader: Reader) -> Path | None:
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


def recap(state: State, display: Display) -> None:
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


def resume_command(state: State, environ: Mapping[str, str]) -> str:
    path = state.transcript_path
    is_listed = path.parent.parent == claude_home(environ) / "projects"
    name = path.stem if is_listed and path.stem == state.conversation else str(path)
    return f"mini-agent --resume {shlex.quote(name)}"

"""Lists stored conversations to choose from, and recalls where one had got to."""

import shlex
import time
from pathlib import Path

from minikit.common import figures
from minikit.fronts.display import Display
from minikit.fronts.terminal.lines import LineReader
from minikit.fronts.text import one_line
from minikit.host.session import Session
from minikit.host.transcript.stored import Listing, sessions_folder
from minikit.host.transcript.writer import Transcript, is_uuid
from typedefs import text_of

RECAP_LINES = 8
RECAP_CHARACTERS = 800


async def choose(found: list[Listing], display: Display, reader: LineReader) -> Path | None:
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


def recap(transcript: Transcript, display: Display) -> None:
    if not transcript.messages:
        return
    display.gap()
    display.say(f"Resumed, after {figures.counted(len(transcript.messages), 'message')}.", "dim")
    if request := text_of(transcript.request[:1]):
        display.say(f"You last asked: {one_line(request, 2 * display.width - 30)}", "dim")
    reply = transcript.last_reply
    if transcript.has_work:
        display.say("That turn was not finished.", "dim")
    elif reply and (text := reply.text.strip()):
        start = "\n".join(text[:RECAP_CHARACTERS].split("\n")[:RECAP_LINES])
        display.answer(start if start == text else f"{start} …")


def resume_command(session: Session) -> str:
    settings, path = session.settings, session.transcript.path
    is_listed = path.parent == sessions_folder(settings.cwd, settings.environ)
    name = path.stem if is_listed and is_uuid(path.stem) else str(path)
    return f"mini-agent --resume {shlex.quote(name)}"

"""Ways to give the model more than typed words: @paths, !commands and an editor."""

import asyncio
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from minikit.common.mentions import names_in
from minikit.fronts import wording
from minikit.fronts.display import Display
from minikit.fronts.terminal.lines import LineReader
from minikit.fronts.text import output_lines
from minikit.host import slash
from minikit.host.session import Session
from minikit.prompts import prompt
from typedefs import Block, Notice, Reminder, SetupError, ToolCall, text_block

MAX_ATTACHMENTS = 20
COMMAND_SECONDS = 24 * 3600  # the user is there to stop it


async def with_attachments(text: str, session: Session, display: Display) -> list[Block]:
    blocks = [text_block(text)]
    mentions = names_in(text)
    names = await asyncio.to_thread(_existing, mentions, session) if mentions else []
    if len(names) > MAX_ATTACHMENTS:
        display.show(Notice(f"Only the first {MAX_ATTACHMENTS} of the @paths are attached."))
    for name in names[:MAX_ATTACHMENTS]:
        await session.ready()
        result = await slash.attachment(session.servers, name, session.transcript.state)
        if result is None or result.is_error:
            display.show(Notice(result.text if result else f"No server can attach {name}."))
            continue
        images = [block for block in result.content if block["type"] == "image"]
        contents = prompt("commands/image") if images else result.text
        blocks += [text_block(prompt("reminders/attached", name=name, text=contents)), *images]
        session.transcript.hold_note([], result.state)  # so that the file counts as read
        size = wording.short_result(ToolCall("", "Read", {}), result)
        display.show(Reminder(f"Attached {name} · {size}"))
    return blocks


def _existing(mentions: list[str], session: Session) -> list[str]:
    """Any other, such as @alice or @dataclass, is only a word."""
    names = []
    for mention in mentions:
        name = mention.replace("\\ ", " ").strip('"')
        for spelling in (name, re.sub(r"(#.*|[.,;:!?)\]*'\"]+)$", "", name)):
            path = session.settings.cwd / os.path.expanduser(spelling)
            if spelling.strip("/") and os.path.exists(path):
                names.append(spelling)
                break
    return list(dict.fromkeys(names))


async def run_own_command(command: str, session: Session, display: Display) -> None:
    """It is the user's own, so no gate stands before it. The model sees it with the next prompt."""
    if not command:
        raise SetupError("Put a command after the !, as in !git status.")
    await session.ready()  # a SessionStart hook may add to its environment
    result = await session.shell.run(command, COMMAND_SECONDS)
    display.verbatim("\n".join(output_lines(result.text)))
    note = prompt("commands/own_command", command=command, output=result.text)
    session.transcript.add_note([text_block(note)])


async def from_editor(start: str, reader: LineReader) -> str:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="mini-agent-") as folder, reader.lent() as terminal:
        path = Path(folder) / "prompt.md"
        path.write_text(start, encoding="utf-8", errors="replace")
        # Through a shell, as git does, since the variable may hold arguments.
        arguments = ("/bin/sh", "-c", f'{editor} "$1"', editor, path)
        process = await asyncio.create_subprocess_exec(*arguments, stdin=terminal, env=os.environ)
        try:
            code = await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
        if code:
            raise SetupError(f"{editor} exited with {code}, so nothing was sent. See $EDITOR.")
        return path.read_text(encoding="utf-8", errors="replace").strip() if path.exists() else ""

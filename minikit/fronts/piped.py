"""Makes the first prompt from -p and piped stdin."""

import json
import os
import select
import sys

from minikit.common.files import decode
from typedefs import Block, Emit, Notice, SetupError, is_block, text_block

STDIN_WAIT_SECONDS = 3
MAX_STDIN_BYTES = 32 * 1024**2
BLOCK_FIELDS = {
    "text": '"text"',
    "tool_result": '"tool_use_id", and "content" that is text or a list of blocks',
    "image": 'a "source"',
}


def read_stdin(*, optional: bool, emit: Emit) -> str:
    """With `optional`, a pipe that stays silent is given up: callers often leave one open."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if optional and not select.select([sys.stdin], [], [], STDIN_WAIT_SECONDS)[0]:
        note = f"Nothing came on stdin in {STDIN_WAIT_SECONDS} s, so it is left out."
        emit(Notice(f"{note} To wait for it, add --wait-for-stdin; to skip it, < /dev/null."))
        return ""
    data = bytearray()
    try:
        while len(data) <= MAX_STDIN_BYTES and (chunk := os.read(sys.stdin.fileno(), 1024**2)):
            data += chunk
    except OSError:  # nohup leaves a stdin that cannot be read
        return ""
    if len(data) > MAX_STDIN_BYTES:
        raise SetupError("stdin is over 32 MB. Save it to a file, and name the file in the prompt.")
    return decode(bytes(data), errors="replace").rstrip("\n")


def prompt_blocks(argument: str, piped: str) -> list[Block]:
    """Piped text is data when there is an argument, so it never becomes blocks of its own."""
    first, rest = (argument, piped) if argument.strip() else (piped, "")
    if blocks := content_blocks(first):
        return [*blocks, text_block(rest)] if rest.strip() else blocks
    text = f"{first}\n{rest}" if rest.strip() else first
    return [text_block(text)] if text.strip() else []


def content_blocks(text: str) -> list[Block] | None:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    if not all(str(item.get("type")) in BLOCK_FIELDS for item in items):
        return None
    for number, item in enumerate(items, 1):
        if not (is_block(item) and _has_valid_content(item)):
            kind = item["type"]
            raise SetupError(f"Block {number} of the prompt: {kind} needs {BLOCK_FIELDS[kind]}.")
    return items


def _has_valid_content(block: Block) -> bool:
    content = block.get("content", "")
    return isinstance(content, str) or (isinstance(content, list) and all(map(is_block, content)))

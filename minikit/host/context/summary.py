"""Has the model summarise a history, in requests that fit its window."""

import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from minikit.common.text import clip
from minikit.models.tokens import BYTES_PER_TOKEN
from minikit.prompts import prompt
from typedefs import Block, ContextFullError, Message, ModelError, text_of

SideRequest = Callable[[str, str], Awaitable[Message]]  # system prompt and user's text

MAX_PARTS = 8  # of a history too long for one request; past them, its middle is left out
MAX_RECORD_CHARACTERS = 3_000_000
MAX_SHRINKS = 3
TOOL_CHARACTERS = 1_500


async def summarise(
    messages: list[Message], focus: str, room: int, side_request: SideRequest
) -> str:
    """`room` is the number of tokens that one request may have. Raises ModelError."""
    history = _record(messages)
    try:
        for _ in range(MAX_SHRINKS):
            try:
                return await _in_parts(history, focus, room, side_request)
            except ContextFullError:
                room //= 2
        return await _in_parts(history, focus, room, side_request)
    except ModelError as error:
        raise ModelError(f"Could not compact, so nothing was replaced: {error}") from error


async def _in_parts(history: str, focus: str, room: int, side_request: SideRequest) -> str:
    """Each request has the summary so far and the next part."""
    bytes_per_character = (
        1 if history.isascii() else len(history.encode(errors="replace")) / len(history)
    )
    part_size = max(int(0.7 * room * BYTES_PER_TOKEN / bytes_per_character), 200)
    history = clip(history, MAX_PARTS * part_size)
    system = prompt("compaction/summarise", words=min(room // 12, 2000))
    if focus:
        system += "\n\n" + prompt("compaction/summary_focus", focus=focus)
    summary = ""
    for start in range(0, len(history) or 1, part_size):
        earlier = f"[summary of what came before]\n{summary}\n\n" if summary else ""
        part = earlier + history[start : start + part_size]
        reply = await side_request(system, prompt("compaction/summary_request", history=part))
        summary = reply.text.strip()
        if not summary or reply.stop_reason in ("max_tokens", "refusal"):
            raise ModelError("the model's summary was empty or unfinished.")
    return summary


def _record(messages: list[Message]) -> str:
    """The history as text. Of a vast one, only its beginning and its end."""
    head: list[str] = []
    tail: deque[str] = deque()
    head_size = tail_size = left_out = 0
    for text in (text for message in messages for text in _texts(message, TOOL_CHARACTERS)):
        if head_size < MAX_RECORD_CHARACTERS // 4:
            head.append(text)
            head_size += len(text)
            continue
        tail.append(text)
        tail_size += len(text)
        while head_size + tail_size > MAX_RECORD_CHARACTERS and len(tail) > 1:
            tail_size -= len(tail.popleft())
            left_out += 1
    gap = [f"[... {left_out:,} entries left out ...]"] if left_out else []
    return "\n\n".join([*head, *gap, *tail])


def latest_steps(messages: list[Message], characters: float) -> str:
    """The newest calls with their results, as text, which is valid for any provider."""
    steps: list[str] = []
    for at in range(len(messages) - 2, -1, -2):
        reply, results = messages[at : at + 2]
        if not reply.calls:
            break
        only_results = [block for block in results.content if block["type"] == "tool_result"]
        both = (reply, Message("user", only_results))
        step = "\n".join(text for message in both for text in _texts(message, int(characters)))
        if steps and len(step) > characters:
            break
        steps.append(clip(step, int(characters)))
        characters -= len(step)
        if characters < 200:
            break
    return "\n\n".join(reversed(steps))


def _texts(message: Message, tool_characters: int) -> Iterator[str]:
    for block in message.content:
        if block["type"] == "text":
            yield f"[{message.role}]\n{block['text']}"
        elif block["type"] in ("tool_use", "tool_result"):
            yield clip(_tool_text(block), tool_characters)
        elif block["type"] in ("image", "document"):
            yield f"[{message.role}'s {block['type']}]"


def _tool_text(block: Block) -> str:
    if block["type"] == "tool_use":
        return f"[call] {block['name']} {json.dumps(block['input'], ensure_ascii=False)}"
    return f"[{'error' if block.get('is_error') else 'result'}] {text_of(block['content'])}"

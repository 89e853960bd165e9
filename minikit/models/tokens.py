"""Estimates of size, made without a tokenizer. They lean high, since too low overflows."""

from typing import Any

from typedefs import Block, Message, Request

BYTES_PER_TOKEN = 3  # English prose has about four; code, JSON and Chinese about three
IMAGE_TOKENS = 2_500  # providers scale large images down, so the file's size says little
PDF_BYTES_PER_TOKEN = 30
FRAMING_TOKENS = 8  # around each message, block and tool


def estimate_tokens(request: Request) -> int:
    tools = sum(
        FRAMING_TOKENS + _tokens([tool.name, tool.description, tool.input_schema])
        for tool in request.tools
    )
    return _tokens(request.system) + tools + sum(map(estimate_message, request.messages))


class Estimator:
    """`estimate_tokens` for requests that extend one another: it counts only what is new."""

    def __init__(self) -> None:
        self._counted = Request("", [])
        self._tokens = 0

    def __call__(self, request: Request) -> int:
        old = self._counted
        done = len(old.messages)
        if (old.system, old.tools, old.messages) == (
            request.system,
            request.tools,
            request.messages[:done],
        ):
            self._tokens += sum(map(estimate_message, request.messages[done:]))
        else:
            self._tokens = estimate_tokens(request)
        self._counted = request
        return self._tokens


def estimate_message(message: Message) -> int:
    return FRAMING_TOKENS + _tokens(message.reasoning) + sum(map(_block_tokens, message.content))


def _block_tokens(block: Block) -> int:
    match block:
        case {"type": "text", "text": text} | {"type": "thinking", "thinking": text}:
            return FRAMING_TOKENS + _tokens(text)
        case {"type": "image"}:
            return IMAGE_TOKENS
        case {"type": "document", "source": {"type": "base64", "data": str(data)}}:
            return IMAGE_TOKENS + len(data) // PDF_BYTES_PER_TOKEN
        case {"type": "tool_result", "content": list(blocks)}:
            return 2 * FRAMING_TOKENS + sum(map(_block_tokens, blocks))
    return FRAMING_TOKENS + _tokens(block)


def _tokens(value: Any) -> int:
    text = str(value)
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return -(-size // BYTES_PER_TOKEN)

"""Turns the SDK's tools and results into ours, and a command's words into a prompt's arguments."""

import base64
import json
import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast, get_args

import mcp_types as types

from minikit.common import images
from minikit.common.text import clip
from minikit.mcp.handles import HOOKS_KEY, HookTool
from typedefs import (
    ASKS_KEY,
    CALLBACKS_KEY,
    DIFF_KEY,
    KIND_KEY,
    STATE_KEY,
    SUBJECT_KEY,
    Block,
    Json,
    SetupError,
    Tool,
    ToolKind,
    ToolResult,
    as_object,
    text_block,
    text_of,
)

MAX_DIFF_CHARACTERS = 200_000


@dataclass(frozen=True)
class Prompt:
    name: str
    description: str
    arguments: dict[str, bool]  # whether each is required

    @property
    def hint(self) -> str:
        pairs = self.arguments.items()
        return " ".join(f"<{name}>" if is_required else f"[{name}]" for name, is_required in pairs)

    def values_in(self, text: str) -> dict[str, str]:
        """Words go to the arguments in order, and the last takes the rest. NAME=VALUE names one."""
        named, unnamed = {}, []
        for word in _words(text):
            name, equals, value = word.partition("=")
            if equals and name in self.arguments:
                named[name] = value
            else:
                unnamed.append(word)
        free = [name for name in self.arguments if name not in named]
        if len(unnamed) > len(free) > 0:
            unnamed[len(free) - 1 :] = [" ".join(unnamed[len(free) - 1 :])]
        values = named | dict(zip(free, unnamed, strict=False))
        is_short = any(needed and name not in values for name, needed in self.arguments.items())
        if is_short or len(unnamed) > len(free):
            raise SetupError(f"The prompt {self.name} takes {self.hint or 'no arguments'}.")
        return values


def _words(text: str) -> list[str]:
    """Only double quotes group words, so that prose may have apostrophes and backslashes."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.quotes, lexer.escape, lexer.commenters = True, '"', "", ""
    try:
        return list(lexer)
    except ValueError:  # a quote that is never closed
        return text.split()


def mend_tool_list(reply: Json) -> None:
    """The SDK would refuse a whole list for one schema that does not say it is of an object."""
    listed = reply.get("tools")
    for item in listed if isinstance(listed, list) else []:
        if isinstance(item, dict):
            schema = item.get("inputSchema")
            item["inputSchema"] = (schema if isinstance(schema, dict) else {}) | {"type": "object"}
            item.pop("outputSchema", None)  # unused, so its faults need not matter


def tool(listed: types.Tool) -> Tool:
    meta = listed.meta or {}
    if HOOKS_KEY in meta:
        return HookTool(listed.name, "", {}, events=_names(meta[HOOKS_KEY]))
    kind = meta.get(KIND_KEY)
    is_marked = bool(listed.annotations and listed.annotations.read_only_hint)
    return Tool(
        listed.name,
        listed.description or "",
        listed.input_schema,
        read_only=is_marked and kind != "edit",
        callbacks=_names(meta.get(CALLBACKS_KEY)),
        kind=cast(ToolKind, kind) if kind in get_args(ToolKind) else "other",
        subject=str(meta.get(SUBJECT_KEY) or ""),
        asks=meta.get(ASKS_KEY) is True,
    )


def result(reply: types.CallToolResult) -> ToolResult:
    content = [block(item) for item in reply.content]
    structured = reply.structured_content
    if structured is not None and not _repeats(structured, content):
        content.append(text_block(json.dumps(structured, ensure_ascii=False)))
    meta = reply.meta or {}
    diff = clip(str(meta.get(DIFF_KEY) or ""), MAX_DIFF_CHARACTERS)
    return ToolResult(content, reply.is_error, as_object(meta.get(STATE_KEY)), diff=diff)


def prompt(listed: types.Prompt) -> Prompt:
    arguments = {each.name: bool(each.required) for each in listed.arguments or []}
    return Prompt(listed.name, listed.description or listed.title or "", arguments)


def prompt_text(reply: types.GetPromptResult) -> str:
    """Its messages as one. They keep their roles as labels unless all are the user's."""
    is_dialogue = any(message.role != "user" for message in reply.messages)
    texts = []
    for message in reply.messages:
        text = text_of([block(message.content)]) or "[image left out]"
        texts.append(f"{message.role}: {text}" if is_dialogue else text)
    return "\n\n".join(texts)


def resource_summary(listed: types.Resource | types.ResourceTemplate) -> str:
    return " ".join(f"({listed.title or listed.name}) {listed.description or ''}".split())


def resource_text(content: types.TextResourceContents | types.BlobResourceContents) -> str:
    """A server that returns bytes sends a blob. Raises ValueError if that holds no text."""
    if isinstance(content, types.TextResourceContents):
        return content.text
    try:
        return base64.b64decode(content.blob, validate=True).decode("utf-8-sig")
    except ValueError:
        raise ValueError("its reply is a blob that is not UTF-8 text in base64") from None


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return tuple(map(str, value)) if isinstance(value, list) else ()


def _repeats(structured: Any, content: list[Block]) -> bool:
    """Most servers send the same thing both ways, but some keep the text for a summary."""
    is_wrapper = isinstance(structured, dict) and list(structured) in (["result"], ["content"])
    if content and is_wrapper:
        return True
    for part in content:
        with suppress(ValueError, RecursionError):
            if json.loads(part.get("text", "")) == structured:
                return True
    return False


def block(
    item: types.ContentBlock | types.TextResourceContents | types.BlobResourceContents,
) -> Block:
    part = item.resource if isinstance(item, types.EmbeddedResource) else item
    if isinstance(part, types.TextContent | types.TextResourceContents):
        return text_block(part.text)
    if isinstance(part, types.ResourceLink):
        return text_block(f"[{part.name}]({part.uri})")
    if isinstance(part, types.BlobResourceContents) and _may_be_text(part.mime_type):
        with suppress(ValueError):
            return text_block(resource_text(part))
    data = part.blob if isinstance(part, types.BlobResourceContents) else part.data
    if (part.mime_type or "").startswith("image/"):
        with suppress(ValueError):
            return images.blocks(base64.b64decode(data))[0]
    return text_block(f"[{part.mime_type or 'binary'} content left out]")


def _may_be_text(mime_type: str | None) -> bool:
    return mime_type is None or mime_type.startswith("text/") or "json" in mime_type

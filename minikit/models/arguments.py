"""Reads the arguments of tool calls, as models really write them."""

import json
import re
from typing import Any

from minikit.models.encoding import is_blank, to_json
from minikit.models.schemas import accepted_types, parameters_of
from typedefs import Json, Tool


def parse_arguments(text: str, tool: Tool | None) -> Json:
    """Raises ValueError for anything but a JSON object. Broken JSON is never guessed at."""
    value = {} if is_blank(text) else _loads(text)
    if isinstance(value, str):  # encoded twice
        value = _loads(value)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"found a {type(value).__name__}")
    for name, item in value.items():
        if tool and isinstance(item, str) and item.lstrip().startswith(("[", "{")):
            value[name] = _decoded(item, name, tool, {"array", "object"})
    return value


def _loads(text: str) -> Any:
    try:
        # Not strict, so that a real line break may stand inside a string: its meaning is plain.
        # The second pass removes what could not be stored or sent on, such as lone surrogates.
        return json.loads(to_json(json.loads(text, strict=False)))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _decoded(text: str, name: str, tool: Tool, types: set[str]) -> Any:
    """The JSON in `text`, if the parameter wants one of `types` and takes no string."""
    schema = tool.input_schema
    wanted = accepted_types(parameters_of(schema).get(name), schema)
    if "string" in wanted or not wanted & types:
        return text
    try:
        return _loads(text)
    except ValueError:
        return text


def calls_in_text(text: str, tools: dict[str, Tool]) -> list[tuple[str, str]]:
    """Names and arguments, if the text is calls to known tools and nothing else.

    Small models print calls when their server fails to parse them. With any prose around it, a call
    may be an example, so it does not count.
    """
    text = text.strip()
    if fenced := re.fullmatch(r"```\w*\n(.*)```", text, re.DOTALL):
        text = fenced[1].strip()
    if not text.startswith(("{", "<tool_call>", "<function=")):
        return []
    pieces = [piece.strip() for piece in re.split(r"</?tool_call>", text) if not is_blank(piece)]
    calls = [_json_call(piece, tools) or _xml_call(piece, tools) for piece in pieces]
    return [call for call in calls if call] if all(calls) else []


def _json_call(text: str, tools: dict[str, Tool]) -> tuple[str, str] | None:
    try:
        value = _loads(text)
    except ValueError:
        return None
    match value:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            if name in tools and value.keys() <= {"name", "arguments", "parameters", "type", "id"}:
                return name, to_json(given)
    return None


def _xml_call(text: str, tools: dict[str, Tool]) -> tuple[str, str] | None:
    call = re.fullmatch(r"<function=([\w-]+)>(.*)</function>", text, re.DOTALL)
    if not call or call[1] not in tools:
        return None
    parameter = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
    if not is_blank(parameter.sub("", call[2])):
        return None
    typed = {"array", "object", "integer", "number", "boolean"}
    pairs = parameter.findall(call[2])
    return call[1], to_json({k: _decoded(v, k, tools[call[1]], typed) for k, v in pairs})

"""Builds the tools' JSON Schemas, and checks a model's arguments against them."""

import json
import re
from contextlib import suppress
from typing import Any

from minikit.tools.workspace import ToolError
from typedefs import Json

STRING: Json = {"type": "string"}
NONEMPTY: Json = {"type": "string", "minLength": 1}
BOOLEAN: Json = {"type": "boolean"}
NATURAL: Json = {"type": "integer", "minimum": 0}
POSITIVE: Json = {"type": "integer", "minimum": 1}
STRINGS: Json = {"type": "array", "items": STRING}

_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


def parameters(required: Json, optional: Json | None = None) -> Json:
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required)}


def one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def check(arguments: Json, schema: Json) -> Json:
    """The arguments with harmless slips put right, or a ToolError that names every other one."""
    problems: list[str] = []
    checked = _check_object(arguments, schema, "", problems)
    if problems:
        raise ToolError("\n".join(problems[:20]))
    return checked


def _check_object(value: Json, schema: Json, prefix: str, problems: list[str]) -> Json:
    properties = schema["properties"]
    checked = {}
    for name, item in value.items():
        if name not in properties:
            known = ", ".join(properties)
            problems.append(f"Unknown parameter `{prefix}{name}`. The parameters are: {known}.")
        elif item is not None:
            checked[name] = _check_value(item, properties[name], prefix + name, problems)
    for name in schema["required"]:
        if name not in checked:
            expected = _expected(properties[name])
            problems.append(f"Missing parameter `{prefix}{name}`: expected {expected}.")
    return checked


def _check_value(given: Any, schema: Json, name: str, problems: list[str]) -> Any:
    value = _forgive(given, schema["type"])
    if not _fits(value, schema):
        shown = json.dumps(given, ensure_ascii=False)
        shown = shown if len(shown) <= 80 else f"{shown[:80]}..."
        problems.append(f"Wrong parameter `{name}`: expected {_expected(schema)}, got {shown}.")
    elif isinstance(value, dict):
        return _check_object(value, schema, f"{name}.", problems)
    elif isinstance(value, list):
        return [
            _check_value(item, schema["items"], f"{name}[{index}]", problems)
            for index, item in enumerate(value)
        ]
    return value


def _forgive(value: Any, kind: str) -> Any:
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    if kind == "integer" and re.fullmatch(r"-?\d{1,18}", value.strip()):
        return int(value)
    if kind == "boolean":
        return {"true": True, "false": False}.get(value.strip().lower(), value)
    if kind in ("array", "object"):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _fits(value: Any, schema: Json) -> bool:
    # Not isinstance, to which True is an integer.
    if type(value) is not _TYPES[schema["type"]]:
        return False
    if "enum" in schema:
        return value in schema["enum"]
    if "minimum" in schema:
        return bool(value >= schema["minimum"])
    return bool(value) or not _must_be_filled(schema)


def _must_be_filled(schema: Json) -> bool:
    return "minLength" in schema or "minItems" in schema


def _expected(schema: Json) -> str:
    kind = schema["type"]
    if "enum" in schema:
        return "one of " + ", ".join(schema["enum"])
    if "minimum" in schema:
        return f"an integer of at least {schema['minimum']}"
    if _must_be_filled(schema):
        return f"a non-empty {kind}"
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"

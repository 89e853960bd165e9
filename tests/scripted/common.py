"""Checks and helpers that the APIs share."""

import base64
import binascii
import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

from scripted.steps import Json, Say, Seen

# A stream as its content and its ending. Faults and pauses come between the two.
Stream = tuple[list[str], list[str]]

IMAGE_MAGIC = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}


class Rejected(Exception):
    """The real service would answer 400, with about this message."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Rejected(message)


def only_fields(value: Json, allowed: str, where: str) -> None:
    for name in value.keys() - set(allowed.split()):
        raise Rejected(f"{where}.{name}: Extra inputs are not permitted")


def check_name(name: str, where: str) -> None:
    pattern = "^[a-zA-Z0-9_-]{1,64}$"
    require(re.fullmatch(pattern, name), f"{where}: String should match pattern '{pattern}'")


def check_arguments(text: str, where: str) -> None:
    try:
        require(isinstance(json.loads(text), dict), f"{where}: arguments must be a JSON object")
    except ValueError:
        raise Rejected(f"{where}: Failed to parse tool call arguments as JSON") from None


def check_image(media_type: str, data: str) -> None:
    require(media_type in IMAGE_MAGIC, f"Unsupported image media type: {media_type}")
    try:
        decoded = base64.b64decode(data, validate=True)
    except (binascii.Error, ValueError):
        raise Rejected("Invalid base64 data in image") from None
    require(decoded.startswith(IMAGE_MAGIC[media_type]), "Could not process image")


def check_image_url(url: str) -> None:
    if match := re.fullmatch(r"data:([^;]*);base64,(.*)", url, re.DOTALL):
        check_image(*match.groups())
    else:
        require(url.startswith(("http://", "https://")), "Invalid image URL")


def subschemas(schema: Any) -> Iterator[Json]:
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items"), *schema.get("properties", {}).values()]
    for union in ("anyOf", "oneOf", "allOf", "any_of"):
        children += schema.get(union, [])
    for child in children:
        yield from subschemas(child)


def check_openai_schema(name: str, schema: Json) -> None:
    problem = f"Invalid schema for function '{name}': "
    flat = not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}
    require(
        schema.get("type") == "object" and flat,
        problem + "schema must have type 'object' and not have "
        "'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level.",
    )
    require("properties" in schema, problem + "object schema missing properties.")
    for part in subschemas(schema):
        has_items = part.get("type") != "array" or "items" in part
        require(has_items, problem + "array schema missing items.")


def sign(*parts: object) -> str:
    """A signature that needs no memory, so that one server accepts what another issued."""
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
    return base64.b64encode(digest[:18]).decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def halves(text: str) -> list[str]:
    middle = len(text) // 2
    return [piece for piece in (text[:middle], text[middle:]) if piece]


def sse(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def usage_of(say: Say, seen: Seen) -> dict[str, int]:
    said = say.text + say.thinking + "".join(call.arguments for call in say.calls)
    return {
        "input_tokens": seen.size // 4,
        "output_tokens": len(said) // 4 + 1,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        **(say.usage or {}),
    }


def total_input(usage: dict[str, int]) -> int:
    return sum(count for name, count in usage.items() if name.endswith("input_tokens"))

"""JSON that every server can read, whatever Python's strings and floats held."""

import json
from typing import Any


def to_json(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:  # NaN or infinity, which JSON does not have
        return to_json(json.loads(json.dumps(value), parse_constant=str))
    return well_formed(text)


def well_formed(text: str) -> str:
    """Joins surrogates that are a pair, and replaces those that are alone."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_blank(text: str) -> bool:
    return not text or text.isspace()

"""Checks one setting's value, whether it came as text or already typed. Faults are ValueErrors."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path

Check = Callable[[object], object]


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def name(value: object) -> str:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("text that is not empty")
    return str(value).strip()


def names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    try:
        return tuple(name(item) for item in items)
    except ValueError:
        raise ValueError("texts that are not empty") from None


def schema(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else name(value)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return word in ("true", "1", "yes", "on")


def amount(value: object) -> float:
    number = _number(value)
    if not number >= 0:
        raise ValueError("a number, 0 or more")
    return number


def positive_amount(value: object) -> float:
    number = _number(value)
    if not number > 0:
        raise ValueError("a number above 0")
    return number


def count(value: object) -> int:
    number = _number(value)
    if not (number >= 0 and number.is_integer()):
        raise ValueError("a whole number, 0 or more")
    return int(number)


def positive_count(value: object) -> int:
    number = _number(value)
    if not (number > 0 and number.is_integer()):
        raise ValueError("a whole number above 0")
    return int(number)


def one_of(choices: Iterable[str]) -> Check:
    def check(value: object) -> str:
        if value not in tuple(choices):
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return check


def _number(value: object) -> float:
    """NaN for anything that is not a finite number, so that every comparison fails."""
    try:
        number = float(str(value))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan

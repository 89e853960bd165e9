"""Checks outside data against annotated types with pydantic, and says in words what is wrong.

Models are plain dataclasses, so that declaring one does not import pydantic. The first check does.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, dataclass_transform

from minikit.common.text import did_you_mean

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, TypeAdapter

# What each of pydantic's errors asks for. A Check words its own.
WANTED = {
    "missing": "given",
    "string_type": "text, in quotes",
    "list_type": "a list, in brackets",
    "dict_type": "an object, in braces",
    "dataclass_type": "an object, in braces",
}


class Fault(ValueError):
    """Where a value is wrong and what it must be. Any value but a choice may be a secret."""

    def __init__(self, keys: tuple[str | int, ...], wanted: str, value: object) -> None:
        self.keys, self.wanted, self.hint = keys, wanted, ""
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        self.place = place[1:] or "it"
        text = f"{self.place} must be {wanted}"
        if wanted.startswith("one of ") and isinstance(value, str):
            self.hint = did_you_mean(value, wanted.removeprefix("one of ").split(", "))
            text += f", not {value[:30]!r}"
        super().__init__(text)


def checked(kind: Any, value: object) -> Any:
    """`value` as a `kind`, which is a model or any annotation. Raises the first Fault."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
        wanted = WANTED.get(error["type"], error["msg"].removeprefix("Input should be "))
        raise Fault(error["loc"], wanted, error["input"]) from None


def load() -> None:
    """Do now the imports that the first check would do."""
    checked(Text, "")


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def place_of(keys: Iterable[str], path: Path, text: str) -> str:
    """PATH:LINE of a nested key in JSON or TOML, or the path alone if the key is not found."""
    end = 0
    for key in keys:
        written = re.compile(rf"(?<![\w-]){re.escape(key)}[\"']?[ \t]*[:=\].]")
        if not (found := written.search(text, end)):
            return str(path)
        end = found.end()
    line = text.count("\n", 0, end) + 1
    return f"{path}:{line}"


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
class JsonObject:
    """A subclass is a dataclass for a JSON object or TOML table, less unknown keys and nulls."""

    def __init_subclass__(cls) -> None:
        # Each further method would be compiled at start-up, for some thirty classes.
        dataclass(kw_only=True, eq=False, repr=False)(cls)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: "GetCoreSchemaHandler") -> Any:
        keys = keys_of(source)

        def known(value: object) -> object:
            if not isinstance(value, dict):
                return value
            return {key: value[key] for key in keys if value.get(key) is not None}

        return Check(before=known).__get_pydantic_core_schema__(source, handler)


def keys_of(model: Any) -> dict[str, Any]:
    """Each key as the JSON spells it, with its type."""
    return {member.metadata.get("alias", member.name): member.type for member in fields(model)}


@dataclass(frozen=True, eq=False)
class Check:
    """Goes in `Annotated`, beside the type that it refines."""

    wanted: str = ""  # ends the sentence "It must be ...", whatever the fault
    before: Callable[[Any], object] | None = None  # converts the value first
    limits: dict[str, Any] = field(default_factory=dict)  # as pydantic's core schema names them

    def __get_pydantic_core_schema__(self, source: Any, handler: "GetCoreSchemaHandler") -> Any:
        from pydantic_core import core_schema

        schema: Any = {**handler(source), **self.limits}
        if self.before:
            schema = core_schema.no_info_before_validator_function(self.before, schema)
        if not self.wanted:
            return schema
        return core_schema.custom_error_schema(schema, "rule", custom_error_message=self.wanted)


def one_of(choices: Iterable[str]) -> Check:
    return Check(f"one of {', '.join(choices)}", limits={"type": "literal", "expected": [*choices]})


def listed(value: object) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _trimmed(value: object) -> str | None:
    return (str(value).strip() or None) if isinstance(value, str | Path) else None


def _number(value: object) -> float:
    """By way of text, so that "1e6" is a whole number and `true` is no number."""
    number = float(str(value))
    return int(number) if number.is_integer() else number


# A setting's value comes as text from a flag or a variable, and typed from Python or TOML.
Text = Annotated[str, Check("text")]
Name = Annotated[str, Check("text that is not empty", _trimmed)]
Names = Annotated[tuple[Name, ...], Check("texts that are not empty", listed)]
Switch = Annotated[bool, Check("true or false", lambda value: str(value).strip())]
Count = Annotated[int, Check("a whole number, 0 or more", _number, {"ge": 0})]
PositiveCount = Annotated[int, Check("a whole number above 0", _number, {"gt": 0})]
FINITE = {"allow_inf_nan": False}
Amount = Annotated[float, Check("a number, 0 or more", _number, FINITE | {"ge": 0})]
PositiveAmount = Annotated[float, Check("a number above 0", _number, FINITE | {"gt": 0})]

# These forgive, as the files and programs that were written for Claude Code need.
OnlyTrue = Annotated[bool, Check(before=lambda value: value is True)]
AnyText = Annotated[str, Check(before=str)]
EMPTY_IS_OBJECT = Check(before=lambda value: value or {})

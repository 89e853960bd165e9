"""Checks outside data against annotated types with pydantic, and says in words what is wrong.

It gives schemas straight to pydantic_core, which loads in a quarter of the time that TypeAdapter
takes. Models are plain dataclasses, so nothing loads before the first check.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, dataclass_transform, get_args, get_origin

from minikit.common.text import did_you_mean

# What each of pydantic's errors asks for. A Check words its own.
WANTED = {
    "missing": "given",
    "string_type": "text, in quotes",
    "list_type": "a list, in brackets",
    "dict_type": "an object, in braces",
}


class Fault(ValueError):
    """Where a value is wrong and what it must be. Only a choice is quoted, as it is no secret."""

    def __init__(self, keys: tuple[str | int, ...], wanted: str, value: object) -> None:
        self.keys, self.wanted, self.hint = keys, wanted, ""
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        self.place = place[1:] or "it"
        text = f"{self.place} must be {wanted}"
        if wanted.startswith("one of ") and isinstance(value, str):
            self.hint = did_you_mean(value, wanted.removeprefix("one of ").split(", "))
            text += f", not {value[:30]!r}"
        super().__init__(text)


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
class JsonObject:
    """A subclass is a dataclass for a JSON object or TOML table, less unknown keys and nulls."""

    def __init_subclass__(cls) -> None:
        # Each method that `dataclass` made would be compiled at the start, for every subclass.
        dataclass(init=False, eq=False, repr=False)(cls)

    def __init__(self: Any, **values: object) -> None:
        for member in fields(self):
            if member.default_factory is not MISSING:
                setattr(self, member.name, member.default_factory())
        vars(self).update(values)


@dataclass(eq=False, repr=False)
class Check:
    """Goes in `Annotated`, beside the type that it refines."""

    wanted: str = ""  # ends the sentence "It must be ...", whatever the fault
    before: Callable[[Any], object] | None = None  # converts the value first
    limits: dict[str, Any] = field(default_factory=dict)  # as pydantic's core schema names them


def checked(kind: Any, value: object, *keys: str) -> Any:
    """Returns `value` as a `kind`, or raises the first Fault. `keys` say where the value lies."""
    from pydantic_core import ValidationError

    try:
        return _validator(kind)(value)
    except ValidationError as errors:
        error = errors.errors(include_url=False)[0]
        wanted = WANTED.get(error["type"], error["msg"].removeprefix("Input should be "))
        raise Fault((*keys, *error["loc"]), wanted, error["input"]) from None


def load() -> None:
    """Does now the imports that the first check would do."""
    checked(Text, "")


@cache
def _validator(kind: Any) -> Callable[[object], Any]:
    from pydantic_core import SchemaValidator

    return SchemaValidator(_schema(kind)).validate_python


def _schema(kind: Any) -> Any:
    from pydantic_core import core_schema as core

    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        schema = _schema(parts[0])
        for check in (part for part in parts[1:] if isinstance(part, Check)):
            schema |= check.limits
            if check.before:
                schema = core.no_info_before_validator_function(check.before, schema)
            if check.wanted:
                schema = core.custom_error_schema(schema, "rule", custom_error_message=check.wanted)
        return schema
    if origin in (Union, UnionType):
        schema = core.union_schema([_schema(part) for part in parts if part is not NoneType])
        return core.nullable_schema(schema) if NoneType in parts else schema
    if origin is Literal:
        return core.literal_schema(list(parts))
    if origin is list:
        return core.list_schema(_schema(parts[0]))
    if origin is tuple:
        return core.tuple_variable_schema(_schema(parts[0]))
    if origin is dict:
        return core.dict_schema(_schema(parts[0]), _schema(parts[1]))
    if is_dataclass(kind) and isinstance(kind, type):
        members = {
            member.name: core.typed_dict_field(
                _schema(member.type),
                required=member.default is MISSING and member.default_factory is MISSING,
                validation_alias=member.metadata.get("alias"),
            )
            for member in fields(kind)
        }
        table = core.no_info_before_validator_function(_no_nulls, core.typed_dict_schema(members))
        return core.no_info_after_validator_function(lambda values: kind(**values), table)
    return {"type": kind.__name__.lower()}  # for Any, str, bool, int and float


def _no_nulls(table: object) -> object:
    if not isinstance(table, dict):
        return table
    return {key: value for key, value in table.items() if value is not None}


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

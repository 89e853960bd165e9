"""A row of the table of tools: its schema, its check, how it is run, and the forms of replies."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from minikit.common.images import ImageError
from minikit.common.text import escape_reminder_end, valid_unicode
from minikit.prompts import prompt
from minikit.tools.call import Call, ToolError
from typedefs import Json, Tool, ToolKind, ToolResult

STRING: Json = {"type": "string"}
NONEMPTY: Json = {"type": "string", "minLength": 1}
BOOLEAN: Json = {"type": "boolean"}
NATURAL: Json = {"type": "integer", "minimum": 0}
POSITIVE: Json = {"type": "integer", "minimum": 1}
STRINGS: Json = {"type": "array", "items": STRING}

_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}
BASH_CALLBACK = "bash_callback"
AGENT_CALLBACK = "agent_callback"
PLAN_CALLBACK = "plan_callback"
QUESTION_CALLBACK = "question_callback"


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
    if "maxItems" in schema and len(cast(list[Any], value)) > schema["maxItems"]:
        return False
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
    if "maxItems" in schema:
        return f"an array of {schema['minItems']} to {schema['maxItems']} items"
    if _must_be_filled(schema):
        return f"a non-empty {kind}"
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


@dataclass(frozen=True)
class Entry:
    """`function` takes a Call and the arguments by name. Unless it is async, it gets a thread."""

    name: str
    function: Callable[..., str | ToolResult | Awaitable[str]]
    schema: Json
    kind: ToolKind
    subject: str = ""
    read_only: bool = False
    callback: str | None = None
    menu: str = ""  # the agents or skills, for a description that lists them
    details: Json = field(default_factory=dict)  # other values in its description

    def describe(self) -> Tool:
        callbacks = (self.callback,) if self.callback else ()
        description = prompt(f"tools/{self.name}", menu=self.menu, **self.details)
        return Tool(
            self.name, description, self.schema, self.read_only, callbacks, self.kind, self.subject
        )

    def describe_briefly(self, optional: tuple[str, ...]) -> Tool:
        """With only these of its optional parameters. A call may still give the others."""
        kept = (*self.schema["required"], *optional)
        schema = {**self.schema, "properties": {n: self.schema["properties"][n] for n in kept}}
        description = prompt(f"compact/{self.name}")
        return replace(self.describe(), description=description, input_schema=schema)

    async def run(self, call: Call, arguments: Json) -> ToolResult:
        try:
            reply = await self._invoke(call, check(arguments, self.schema))
            return ToolResult.of(valid_unicode(reply)) if isinstance(reply, str) else reply
        except (ToolError, ImageError) as error:
            problem = str(error)
        except OSError as error:
            problem = f"{self.name} failed: {error.strerror or error}"
            problem += f": {error.filename}" if error.filename else "."
        except Exception as error:  # a fault in one tool must not end the conversation
            problem = f"{self.name} failed: {type(error).__name__}: {error}"
        finally:
            call.abandoned = True
        return ToolResult.error(valid_unicode(problem))

    async def _invoke(self, call: Call, arguments: Json) -> str | ToolResult:
        if inspect.iscoroutinefunction(self.function):
            return cast(str, await self.function(call, **arguments))
        result = await call.workspace.boundary.to_thread(self.function, call, **arguments)
        return cast(str | ToolResult, result)


def callback(kind: str, **fields: object) -> str:
    return json.dumps({"kind": kind, **fields}, ensure_ascii=False)


def agent_callback(
    subagent_type: str,
    description: str,
    tools: list[str] | None,
    system_content: list[str],
    user_content: list[str | Json],
    **more: object,
) -> str:
    return callback(
        AGENT_CALLBACK,
        subagent_type=subagent_type,
        callback_description=description,
        tools=tools,
        system_content=system_content,
        user_content=user_content,
        **more,
    )


def reminder(name: str, /, **values: object) -> str:
    """Its first line is a title, which the user is shown too."""
    text = escape_reminder_end(prompt(f"reminders/{name}", **values))
    return f"<system-reminder>\n{text}\n</system-reminder>"

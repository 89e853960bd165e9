"""Serves plain Python functions as tools, with each schema taken from a signature."""

import asyncio
import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Annotated, Any, get_type_hints

from minikit.common.secrets import safe_message, secrets_in_variables, without_url_details
from minikit.common.tasks import call_either, in_daemon_thread
from minikit.prompts import prompt
from typedefs import EndRun, Json, SetupError, Tool, ToolResult, text_block

Function = Callable[..., Any]

CLEANUP_SECONDS = 2.0  # how long a run that is stopping waits for a cancelled async function


class ToolsOnly:
    """A server with no resources. A subclass sets `tools`, and answers the calls to them."""

    tools: Sequence[Tool] = ()

    async def list_tools(self) -> list[Tool]:
        return list(self.tools)

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        raise NotImplementedError

    async def list_resources(self) -> list[str]:
        return []

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        return []


class FunctionServer(ToolsOnly):
    def __init__(self, functions: Iterable[Function]) -> None:
        if callable(functions):
            raise SetupError("tools takes a list of functions, as in tools=[add].")
        self._functions: dict[str, _FunctionTool] = {}
        for tool in map(_FunctionTool, functions):
            if tool.name in self._functions:
                raise SetupError(f"Two tools are named {tool.name}. Rename one of the functions.")
            self._functions[tool.name] = tool
        self.tools = [tool.description for tool in self._functions.values()]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        return await self._functions[name].call(arguments)


class _FunctionTool:
    def __init__(self, function: Function) -> None:
        from pydantic import ConfigDict, Field, PydanticUserError, create_model

        self.name: str = getattr(function, "__name__", "")
        if not callable(function) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", self.name):
            raise SetupError(f"{function!r} cannot be a tool. Give a function made with def.")
        self._function = function
        try:
            self._parameters = list(inspect.signature(function).parameters.values())
            hints = get_type_hints(function, include_extras=True)
            # Under aliases, since pydantic keeps some names, such as `json`, for itself.
            fields: Json = {
                f"p{at}": (
                    Annotated[hints.get(p.name, Any), Field(alias=p.name)],
                    ... if p.default is p.empty else p.default,
                )
                for at, p in enumerate(self._parameters)
            }
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._model.model_json_schema()
        except (NameError, TypeError, ValueError, PydanticUserError) as error:
            reason = str(error).partition("\n")[0]
            raise SetupError(f"The tool {self.name} needs types that fit JSON: {reason}") from error
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self._parameters):
            raise SetupError(f"The tool {self.name} takes *args or **kwargs. Name each parameter.")
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        read_only = getattr(function, "read_only", False) is True
        self.description = Tool(self.name, inspect.getdoc(function) or self.name, schema, read_only)

    async def call(self, arguments: Json) -> ToolResult:
        from pydantic import ValidationError

        try:
            values = [value for _, value in self._model.model_validate(arguments)]
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return ToolResult.error(prompt("loop/wrong_arguments", faults="; ".join(faults)))
        # In a task of its own, so that a function which catches its cancellation cannot undo ours.
        task = asyncio.create_task(self._result(values))
        try:
            return await asyncio.shield(task)
        finally:
            if task.cancel():
                await asyncio.wait([task], timeout=CLEANUP_SECONDS)

    async def _result(self, values: list[Any]) -> ToolResult:
        try:
            value = await call_either(self._bound(values), in_thread=in_daemon_thread)
            if isinstance(value, EndRun):
                return ToolResult([text_block(value.text)], ends_run=True)
            return value if isinstance(value, ToolResult) else ToolResult.of(_as_text(value))
        except (Exception, BaseExceptionGroup, SystemExit, asyncio.CancelledError) as error:
            secrets = secrets_in_variables(os.environ)  # which is where a function finds its own
            reason = safe_message(without_url_details(str(error)), secrets)
            return ToolResult.error(f"{type(error).__name__}: {reason}")

    def _bound(self, values: list[Any]) -> Function:
        pairs = list(zip(self._parameters, values, strict=True))
        positional = [value for p, value in pairs if p.kind == p.POSITIONAL_ONLY]
        named = {p.name: value for p, value in pairs if p.kind != p.POSITIONAL_ONLY}
        return partial(self._function, *positional, **named)


def _as_text(value: Any) -> str:
    from pydantic_core import to_json

    return value if isinstance(value, str) else to_json(value, fallback=str).decode()

"""A row of the table of tools, and how one is run: check, call, turn any failure into a result."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import cast

from minikit.common.images import ImageError
from minikit.common.text import valid_unicode
from minikit.prompts import prompt
from minikit.tools.schema import check
from minikit.tools.workspace import Call, ToolError
from typedefs import Json, Tool, ToolKind, ToolResult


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

    def describe(self) -> Tool:
        callbacks = (self.callback,) if self.callback else ()
        description = prompt(f"tools/{self.name}", menu=self.menu)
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
        return cast(str | ToolResult, await asyncio.to_thread(self.function, call, **arguments))

"""The Search tool, as a `typedefs.Server`."""

import asyncio
import os
import sqlite3
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from minikit.common.text import clip, valid_unicode
from minikit.prompts import prompt
from minikit.servers.search.engine import Engine
from minikit.servers.search.passages import MAX_CHARACTERS, MAX_LINES, Passage
from minikit.tools.entry import NONEMPTY, POSITIVE, STRING, check, parameters
from minikit.tools.workspace import Hidden, ToolError, printable, require_valid_path
from typedefs import (
    HIDDEN_KEY,
    Emit,
    Event,
    Json,
    Notice,
    Progress,
    SetupError,
    Tool,
    ToolResult,
    text_block,
)

SEARCH = parameters({"query": NONEMPTY}, {"path": STRING, "limit": POSITIVE})
DEFAULT_LIMIT = 5
MAX_LIMIT = 20


def report_on_stderr(event: Event) -> None:
    if isinstance(event, Notice):
        print(event.text, file=sys.stderr)
    elif isinstance(event, Progress):
        end = "\r" if sys.stderr.isatty() and event.done < event.total else "\n"
        print(f"{event.label}: {event.done:,} of {event.total:,}", end=end, file=sys.stderr)


class SearchServer:
    """It does no work until the first query, which brings the rules on what is hidden."""

    def __init__(self, cwd: Path, environ: Mapping[str, str], emit: Emit) -> None:
        self.emit = emit
        self._loop: asyncio.AbstractEventLoop | None = None
        self._engine = Engine(cwd, environ, self._emit_from_thread)

    async def list_tools(self) -> list[Tool]:
        description = prompt("search/Search", default=DEFAULT_LIMIT, most=MAX_LIMIT)
        return [Tool("Search", description, SEARCH, read_only=True, kind="search", subject="query")]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        """Each passage is a block of its own, whose first line is `path:first-last`."""
        if name != "Search":
            return ToolResult.error(valid_unicode(f"Unknown tool {name}. The only one is Search."))
        self._loop = asyncio.get_running_loop()
        hidden = tuple(meta.get(HIDDEN_KEY) or ())
        try:
            found = await asyncio.to_thread(self._search, hidden, **check(arguments, SEARCH))
        except ToolError as error:
            return ToolResult.error(valid_unicode(str(error)))
        except (OSError, sqlite3.Error) as error:
            return ToolResult.error(valid_unicode(f"Search failed: {error}. Use Grep instead."))
        if not found:
            return ToolResult.of(prompt("search/nothing"))
        return ToolResult([text_block(_shown(passage)) for passage in found])

    def _search(
        self, hidden: Sequence[str], query: str, path: str = ".", limit: int = DEFAULT_LIMIT
    ) -> list[Passage]:
        require_valid_path(path)
        root = self._engine.root
        target = Path(os.path.realpath(root / path))
        if not target.is_relative_to(root):
            raise ToolError("`path` must be inside the project.")
        if Hidden(hidden).covers(target):
            raise ToolError("A permission rule hides that path.")
        if not target.exists():
            raise ToolError(
                f"There is no {printable(path)}. Leave `path` out to search everything."
            )
        top = printable("/".join(target.relative_to(root).parts))
        return self._engine.search(valid_unicode(query), top, min(limit, MAX_LIMIT), hidden)

    def _emit_from_thread(self, event: Event) -> None:
        if self._loop:
            with suppress(RuntimeError):  # a download can outlast the loop
                self._loop.call_soon_threadsafe(self.emit, event)

    async def list_resources(self) -> list[str]:
        return []

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        raise ValueError(f"Unknown resource: {uri[:100]}")

    async def aclose(self) -> None:
        await asyncio.to_thread(self._engine.close)


def _shown(passage: Passage) -> str:
    text = clip(passage.text, MAX_CHARACTERS + MAX_LINES)  # only a single line can be longer
    return f"{printable(passage.path)}:{passage.first}-{passage.last}\n{text}\n"


def make_server(
    cwd: Path, environ: Mapping[str, str], confined: bool, emit: Emit = report_on_stderr
) -> SearchServer:
    if confined:
        raise SetupError(
            "A confined agent cannot use search: its index would be a copy of the project that "
            "other users' commands could read. Leave search out; Grep and Glob still work."
        )
    return SearchServer(cwd, environ, emit)

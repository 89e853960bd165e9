"""The Search tool: a `typedefs.Server`, and the engine that keeps its index current and ranks."""

import asyncio
import hashlib
import json
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.common.checkout import has_extra
from minikit.common.paths import home
from minikit.common.text import clip, valid_unicode
from minikit.prompts import prompt
from minikit.servers.search.files import EVERYTHING, Files
from minikit.servers.search.index import (
    FORMAT,
    Index,
    connect,
    discard,
    discard_orphans,
    match_words,
    ranked,
)
from minikit.servers.search.passages import MAX_CHARACTERS, MAX_LINES, Passage
from minikit.tools.call import Hidden, ToolError, printable, require_valid_path
from minikit.tools.schemas import NONEMPTY, POSITIVE, STRING, check, parameters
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

if TYPE_CHECKING:
    from minikit.servers.search.embeddings import Embeddings

SWITCH = "MINI_AGENT_SEARCH_EMBEDDINGS"
_NOT_DAMAGE = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL")
SEARCH = parameters({"query": NONEMPTY}, {"path": STRING, "limit": POSITIVE})
DEFAULT_LIMIT = 5
MAX_LIMIT = 20


class Engine:
    """The search of one folder. Its methods block, and any thread may call them."""

    def __init__(self, root: Path, environ: Mapping[str, str], emit: Emit) -> None:
        self.root = root.resolve()
        self.embeddings: Embeddings | None = None
        cache = Path(environ.get("XDG_CACHE_HOME") or home(environ) / ".cache")
        self._folder = cache.resolve() / "mini-agent" / "search"
        self._environ = environ
        self._emit = emit
        self._wants_embeddings = environ.get(SWITCH) != "0" and has_extra("embeddings")
        self._index: Index | None = None
        self._hidden: Sequence[str] = ()  # the rules that the open index was made under
        self._lock = threading.Lock()
        self._stop = threading.Event()

    def _file(self, hidden: Sequence[str]) -> Path:
        """Each set of rules has its own index, so a denied file cannot even sway a score."""
        key = json.dumps([FORMAT, str(self.root), sorted(hidden)])
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.sqlite"

    def search(
        self, query: str, top: str = EVERYTHING, limit: int = 10, hidden: Sequence[str] = ()
    ) -> list[Passage]:
        with self._lock:
            try:
                return self._search(query, top, limit, hidden)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorname", "").startswith(_NOT_DAMAGE):
                    raise
                self._emit(Notice("The search index was damaged, and is being rebuilt."))
                discard(self._file(hidden))
                return self._search(query, top, limit, hidden)

    def _search(self, query: str, top: str, limit: int, hidden: Sequence[str]) -> list[Passage]:
        try:
            index = self._current_index(hidden)
            among = index.ids_under(top)
            matches = match_words(index.database, query, among)
            near = {}
            if self.embeddings:
                near = self.embeddings.similarities(query, among, matches.scores)
            found = {number: index.passage(number) for number in {*near, *matches.scores}}
        except BaseException:
            self._close_index()
            raise
        for number, passage in found.items():
            if passage is None and self.embeddings:
                self.embeddings.forget(number)
                near.pop(number, None)
        return [passage for number in ranked(matches, near) if (passage := found[number])][:limit]

    def _current_index(self, hidden: Sequence[str]) -> Index:
        if self._stop.is_set():
            raise ToolError("The search server is closed.")
        file = self._file(hidden)
        if hidden != self._hidden or not file.exists():
            self._close_index()
        if self._index is None:
            discard_orphans(self._folder)
            own = re.escape(str(self._folder))  # the project may be the home folder
            self._index = Index(connect(file), Files(self.root, Hidden([*hidden, own])), self._emit)
            self._index.record_root(self.root)
            self._hidden = hidden
        self._index.refresh(self._stop)
        if self._wants_embeddings and self.embeddings is None:
            from minikit.servers.search.embeddings import Embeddings

            self.embeddings = Embeddings(file, self._folder / "model", self._environ, self._emit)
        return self._index

    def _close_index(self) -> None:
        if self.embeddings:
            self.embeddings.close()
            self._wants_embeddings = not self.embeddings.has_failed  # one notice is enough
        if self._index:
            self._index.close()
        self._index = self.embeddings = None

    def close(self) -> None:
        self._stop.set()
        with self._lock:
            self._close_index()


def report_on_stderr(event: Event) -> None:
    if isinstance(event, Notice):
        print(event.text, file=sys.stderr)
    elif isinstance(event, Progress):
        end = "\r" if sys.stderr.isatty() and event.done < event.total else "\n"
        print(f"{event.label}: {event.done:,} of {event.total:,}", end=end, file=sys.stderr)


class SearchServer:
    """It does no work until the first query, which brings the rules on what is hidden."""

    def __init__(
        self, cwd: Path, environ: Mapping[str, str], confined: bool, emit: Emit = report_on_stderr
    ) -> None:
        if confined:
            raise SetupError(
                "A confined agent cannot use search: its index would be a copy of the project that "
                "other users' commands could read. Leave search out; Grep and Glob still work."
            )
        self._emit = emit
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
                self._loop.call_soon_threadsafe(self._emit, event)

    async def list_resources(self) -> list[str]:
        return []

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        raise ValueError(f"Unknown resource: {uri[:100]}")

    async def aclose(self) -> None:
        await asyncio.to_thread(self._engine.close)


def _shown(passage: Passage) -> str:
    text = clip(passage.text, MAX_CHARACTERS + MAX_LINES)  # only a single line can be longer
    return f"{printable(passage.path)}:{passage.first}-{passage.last}\n{text}\n"

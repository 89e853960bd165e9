"""Answers a query: brings the index up to date, rebuilds it if it is damaged, and ranks."""

import hashlib
import json
import re
import sqlite3
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.common.checkout import has_extra
from minikit.common.paths import home
from minikit.common.watcher import EVERYTHING
from minikit.servers.search.files import Files
from minikit.servers.search.index import FORMAT, Index, connect, discard, discard_orphans
from minikit.servers.search.passages import Passage
from minikit.servers.search.ranking import match_words, ranked
from minikit.tools.workspace import Hidden, ToolError
from typedefs import Emit, Notice

if TYPE_CHECKING:
    from minikit.servers.search.embeddings import Embeddings

SWITCH = "MINI_AGENT_SEARCH_EMBEDDINGS"
_NOT_DAMAGE = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL")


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

    def file(self, hidden: Sequence[str] = ()) -> Path:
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
                discard(self.file(hidden))
                return self._search(query, top, limit, hidden)

    def _search(self, query: str, top: str, limit: int, hidden: Sequence[str]) -> list[Passage]:
        try:
            index = self._current_index(hidden)
            among = index.ids_under(top)
            matches = match_words(index.database, query, among)
            near = (
                self.embeddings.similarities(query, among, matches.scores)
                if self.embeddings
                else {}
            )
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
        file = self.file(hidden)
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

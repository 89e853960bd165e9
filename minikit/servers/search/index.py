"""The index: a SQLite file of passages, kept in step with the project's files, and its ranking."""

import hashlib
import heapq
import math
import os
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from minikit.servers.search.files import EVERYTHING, Files
from minikit.servers.search.passages import (
    Passage,
    identifiers,
    indexed_words,
    passages,
    path_words,
)
from minikit.tools.call import ToolError
from typedefs import Emit, Progress

FORMAT = 1  # part of the file's name. Raise it when columns, passages or the model change.
FILES_PER_COMMIT = 200
LOCK_SECONDS = 30

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS project (root BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, stamp TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS passages (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path TEXT, first INT, last INT, title TEXT,
    digest BLOB, text TEXT
);
CREATE INDEX IF NOT EXISTS passages_by_path ON passages (path);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(title, path, body, tokenize = porter);
CREATE TABLE IF NOT EXISTS vectors (digest BLOB PRIMARY KEY, vector BLOB);
"""
# The path :top, and all that is in it. "0" is the character after "/".
_UNDER = "path = :top OR (path > :top || '/' AND path < :top || '0')"
CANDIDATES = 100
MAX_TERMS = 32
# Scoring takes time for each passage that matches, and a word in this many says little.
COMMON = 5000
TITLE_WEIGHT, PATH_WEIGHT = 4.0, 1.0  # where the body's is 1
WORDS_WEIGHT = 0.1  # of the best match by words, beside a cosine
# A query has an answer if some passage has this share of its words, or is this near in meaning.
MIN_COVERAGE = 0.34
MIN_SIMILARITY = 0.35

_STOP_WORDS = """a an and are as at be by can do does for from how i in into is it its me my of on
or our that the their there this to was we what when where which who why will with you your"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def connect(file: Path) -> sqlite3.Connection:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not file.exists():  # closing a file that SQLite has open would drop its locks
        os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
    database = sqlite3.connect(file, timeout=LOCK_SECONDS, check_same_thread=False)
    try:
        database.executescript(SCHEMA)
    except sqlite3.Error:
        database.close()
        raise
    return database


def discard(file: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{file}{suffix}").unlink(missing_ok=True)


def discard_orphans(folder: Path) -> None:
    """Delete the indexes of projects that no longer exist. One that cannot be read is left."""
    for file in folder.glob("*.sqlite"):
        with suppress(sqlite3.Error, OSError):
            # With `mode`, a file that another process has just deleted is not made again.
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", timeout=0, uri=True)) as other:
                roots = other.execute("SELECT root FROM project").fetchone()
            if roots and not os.path.isdir(roots[0]):
                discard(file)


class Index:
    """One thread at a time may use it. Other processes may use the same file."""

    def __init__(self, database: sqlite3.Connection, files: Files, emit: Emit) -> None:
        self.database = database
        self._files = files
        self._emit = emit

    def record_root(self, root: Path) -> None:
        """`discard_orphans` needs it, since the file's name is only a digest."""
        if not self.database.execute("SELECT root FROM project").fetchone():
            with self.database:
                self.database.execute("INSERT OR IGNORE INTO project VALUES (?)", (bytes(root),))

    def refresh(self, stop: threading.Event) -> None:
        """If this fails, close the index: it has forgotten which files changed."""
        found: dict[str, str] = {}
        known: dict[str, str] = {}
        for top in self._files.changed():
            for path, stamp in self._files.stamps(top):
                _check(stop)
                found[path] = stamp
            where = "1" if top == EVERYTHING else _UNDER
            known.update(self.database.execute(f"SELECT * FROM files WHERE {where}", {"top": top}))
        stale = [path for path, stamp in found.items() if not stamp or stamp != known.get(path)]
        stale += known.keys() - found.keys()
        shows_progress = len(stale) > FILES_PER_COMMIT
        for done in range(0, len(stale), FILES_PER_COMMIT):
            if shows_progress:
                self._emit(Progress("Indexing files", done, len(stale)))
            with self.database:
                self.database.execute("BEGIN IMMEDIATE")
                for path in stale[done : done + FILES_PER_COMMIT]:
                    _check(stop)
                    self._remove(path)
                    if path in found:
                        self._add(path, found[path])
        if shows_progress:
            self._emit(Progress("Indexing files", len(stale), len(stale)))

    def _remove(self, path: str) -> None:
        run = self.database.execute
        for row in run("SELECT id FROM passages WHERE path = ?", (path,)).fetchall():
            run("DELETE FROM words WHERE rowid = ?", row)
            run("DELETE FROM passages WHERE id = ?", row)
        run("DELETE FROM files WHERE path = ?", (path,))

    def _add(self, path: str, stamp: str) -> None:
        run = self.database.execute
        run("INSERT INTO files VALUES (?, ?)", (path, stamp))
        for passage in passages(path, self._files.text(path)):
            digest = hashlib.sha256(passage.text.strip().encode()).digest()[:16]
            row = (path, passage.first, passage.last, passage.title, digest, passage.text)
            number = run("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
            words = indexed_words(passage.title), path_words(path), indexed_words(passage.text)
            run(
                "INSERT INTO words (rowid, title, path, body) VALUES (?, ?, ?, ?)", (number, *words)
            )

    def ids_under(self, top: str) -> set[int] | None:
        """None stands for all."""
        if top == EVERYTHING:
            return None
        rows = self.database.execute(f"SELECT id FROM passages WHERE {_UNDER}", {"top": top})
        return {number for (number,) in rows}

    def passage(self, number: int) -> Passage | None:
        query = "SELECT path, first, last, title, text FROM passages WHERE id = ?"
        row = self.database.execute(query, (number,)).fetchone()
        return Passage(*row) if row else None

    def close(self) -> None:
        self._files.close()
        self.database.close()


def _check(stop: threading.Event) -> None:
    if stop.is_set():
        raise ToolError("The search server is closing.")


class Matches(NamedTuple):
    scores: dict[int, float]  # by passage, where the best has 1
    coverage: float  # the largest share of the query that one passage has. Rare words count more.


def match_words(database: sqlite3.Connection, query: str, among: set[int] | None) -> Matches:
    names = identifiers(query)
    words = list(dict.fromkeys(word for parts in names for word in parts))
    words = ([word for word in words if word not in STOP_WORDS] or words)[:MAX_TERMS]
    wholes = ["".join(parts) for parts in names if len(parts) > 1][:MAX_TERMS]
    holders = {term: _holders(database, term) for term in (*words, *wholes)}
    rare = [term for term, found in holders.items() if 0 < len(found) < COMMON]
    common = [term for term, found in holders.items() if len(found) == COMMON]
    scores = _scores(database, " OR ".join(map(_quoted, rare)), among)
    scores = scores or _scores(database, " AND ".join(map(_quoted, common)), among)
    if not scores:
        return Matches({}, 0)

    (total,) = database.execute("SELECT count(*) FROM passages").fetchone()
    rarity = {word: math.log(1 + total / max(len(holders[word]), 1)) for word in words}
    best = max(scores.values())
    covered = max(
        sum(rarity[word] for word in words if word in common or number in holders[word])
        for number in scores
    )
    return Matches({n: score / best for n, score in scores.items()}, covered / sum(rarity.values()))


def _quoted(term: str) -> str:
    """A term has only letters and digits, so in quotes it is never FTS5's syntax."""
    return f'"{term}"'


def _holders(database: sqlite3.Connection, term: str) -> set[int]:
    query = "SELECT rowid FROM words WHERE words MATCH ? LIMIT ?"
    return {number for (number,) in database.execute(query, (_quoted(term), COMMON))}


def _scores(database: sqlite3.Connection, terms: str, among: set[int] | None) -> dict[int, float]:
    if not terms:
        return {}
    query = "SELECT -bm25(words, ?, ?, 1), rowid FROM words WHERE words MATCH ?"
    rows = database.execute(query, (TITLE_WEIGHT, PATH_WEIGHT, terms))
    best = heapq.nlargest(CANDIDATES, (row for row in rows if among is None or row[1] in among))
    return {number: score for score, number in best}


def ranked(matches: Matches, similarities: dict[int, float]) -> list[int]:
    """The best first, or none if nothing is relevant."""
    nearest = heapq.nlargest(10, similarities.values()) or [0.0]
    if matches.coverage < MIN_COVERAGE and nearest[0] < MIN_SIMILARITY:
        return []
    scores = {n: cosine for n, cosine in similarities.items() if cosine >= MIN_SIMILARITY}
    for number, score in matches.scores.items():
        # A passage that was just edited has no vector yet, and must not sink for that.
        scores[number] = similarities.get(number, nearest[-1]) + WORDS_WEIGHT * score
    return sorted(scores, key=lambda number: -scores[number])

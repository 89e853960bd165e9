"""Ranks passages by their words and, where there are embeddings, by their meaning too."""

import heapq
import math
import sqlite3
from dataclasses import dataclass

from minikit.servers.search.passages import identifiers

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


@dataclass(frozen=True)
class Matches:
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

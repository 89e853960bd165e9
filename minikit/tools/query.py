"""What Grep asks of a search engine. Ripgrep and the Python engine both answer it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class Query:
    pattern: str
    ignore_case: bool
    multiline: bool
    only_matching: bool
    before: int
    after: int


class Line(NamedTuple):
    path: str
    number: int
    text: str
    matched: bool  # False for a line of context


class Engine(Protocol):
    """Paths are relative to the scope's root, in any order, and not yet through `Scope.select`."""

    def matching_files(self, query: Query) -> list[str]: ...

    def counts(self, query: Query) -> dict[str, int]:
        """Matching lines per file; for a multiline query, matches."""

    def lines(self, query: Query, paths: list[str], limit: int) -> list[Line]:
        """The first `limit` lines of output or more for each file, in the order given."""

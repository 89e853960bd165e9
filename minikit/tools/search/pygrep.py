"""Searches in Python, giving ripgrep's results where it is absent or rejects the pattern.

The results differ in three ways. This gives up on a pattern that backtracks too long, its `.`
matches a byte that is not valid UTF-8, and with `multiline` it counts empty matches differently.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import regex

from minikit.common.encoding import SAMPLE_BYTES, marked_text
from minikit.tools.call import ToolError
from minikit.tools.files import disk
from minikit.tools.search.ripgrep import Line, Query
from minikit.tools.search.scope import Scope

# `regex`, unlike `re`, can be stopped when a pattern backtracks without end.
MAX_MATCH_SECONDS = 2.0


class _Binary(Exception):
    pass


class PythonGrep:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def matching_files(self, query: Query) -> list[str]:
        return list(self._counts(query, most=1))

    def counts(self, query: Query) -> dict[str, int]:
        return self._counts(query, most=None)

    def lines(self, query: Query, paths: list[str], limit: int) -> list[Line]:
        pattern = _compile(query)
        found: list[Line] = []
        for path in paths:
            with suppress(OSError, _Binary):
                lines = self._spanning_lines if query.multiline else self._single_lines
                found += islice(_with_context(lines(query, pattern, path), query), limit)
        return found

    def _counts(self, query: Query, most: int | None) -> dict[str, int]:
        pattern = _compile(query)
        counts = {}
        for path in self._scope.select(list(self._scope.walk())):
            with suppress(OSError, _Binary):
                if count := sum(1 for _ in islice(self._matches(query, pattern, path), most)):
                    counts[path] = count
        return counts

    def _matches(self, query: Query, pattern: regex.Pattern[str], path: str) -> Iterator[object]:
        if query.multiline:
            yield from _find(pattern, self._whole(path))
            return
        # Most blocks hold no match, and one search of a block is far quicker than one per line.
        # That is sound unless the pattern can tell the edge of a line from a newline.
        may_skip = not regex.search(r"\\[AZzG]|\(\?<?!|\(\?[a-z]*-|[*+?}]\+|\(\?>", query.pattern)
        for block in self._blocks(path):
            block = block.replace("\r\n", "\n")
            if not may_skip or _may_match(pattern, block):
                lines = self._scope.call.checked(_split(block))
                yield from (line for line in lines if any(_find(pattern, line)))

    def _single_lines(self, query: Query, pattern: regex.Pattern[str], path: str) -> Iterator[Line]:
        lines = (line for block in self._blocks(path) for line in _split(block))
        for number, line in enumerate(self._scope.call.checked(lines), 1):
            if query.only_matching:
                yield from (Line(path, number, match[0], True) for match in _find(pattern, line))
            else:
                yield Line(path, number, line, any(_find(pattern, line)))

    def _spanning_lines(
        self, query: Query, pattern: regex.Pattern[str], path: str
    ) -> Iterator[Line]:
        text = self._whole(path)
        covered: set[int] = set()
        first, position = 1, 0
        for match in _find(pattern, text):
            first += text.count("\n", position, match.start())
            position = match.start()
            parts = list(enumerate(_split(match[0]), first))
            covered.update(number for number, _ in parts)
            if query.only_matching:
                yield from (Line(path, number, part, True) for number, part in parts)
        if not query.only_matching:
            for number, line in enumerate(_split(text), 1):
                yield Line(path, number, line, number in covered)

    def _whole(self, path: str) -> str:
        return "".join(self._blocks(path))

    def _blocks(self, path: str) -> Iterator[str]:
        """Runs of whole lines. As for ripgrep, a NUL makes a file binary unless it was named."""
        with open(f"{self._scope.root}/{path}", "rb") as file, marked_text(file) as text:
            while block := text.read(SAMPLE_BYTES):
                self._scope.call.checkpoint()
                block += text.readline(disk.MAX_FILE_BYTES)
                if "\0" in block and not self._scope.file:
                    raise _Binary
                yield block


def _compile(query: Query) -> regex.Pattern[str]:
    flags = regex.MULTILINE
    flags |= regex.IGNORECASE if query.ignore_case else 0
    flags |= regex.DOTALL if query.multiline else 0
    try:
        return regex.compile(query.pattern, flags)
    except regex.error as error:
        raise ToolError(
            f"`pattern` is not a valid regular expression: {error}. "
            "Put a backslash before ( ) [ ] { } . * + ? to match them literally."
        ) from error


def _find(pattern: regex.Pattern[str], text: str) -> Iterator[regex.Match[str]]:
    try:
        yield from pattern.finditer(text, timeout=MAX_MATCH_SECONDS, concurrent=True)
    except TimeoutError as error:
        raise ToolError(
            "`pattern` takes too long to match. Avoid nested or overlapping repeats."
        ) from error


def _may_match(pattern: regex.Pattern[str], block: str) -> bool:
    try:
        return pattern.search(block, timeout=0.05, concurrent=True) is not None
    except TimeoutError:
        return True  # a pattern that is slow across lines may be quick within each


def _split(text: str) -> list[str]:
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]


def _with_context(lines: Iterator[Line], query: Query) -> Iterator[Line]:
    waiting: deque[Line] = deque(maxlen=query.before)
    owed = 0
    for line in lines:
        if line.matched:
            yield from waiting
            waiting.clear()
            owed = query.after
            if line.text or not query.only_matching:
                yield line
        elif owed:
            owed -= 1
            yield line
        else:
            waiting.append(line)

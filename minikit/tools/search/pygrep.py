"""Searches in Python, giving ripgrep's results where it is absent or rejects the pattern.

The results differ in three ways. This gives up on a pattern that backtracks too long, its `.`
matches a byte that is not valid UTF-8, and with `multiline` it counts empty matches differently.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice

import regex

from minikit.common.encoding import Encoding, marked_encoding
from minikit.tools.call import ToolError
from minikit.tools.files import disk
from minikit.tools.search.ripgrep import Line, Query
from minikit.tools.search.scope import Scope

BLOCK_CHARS = 65_536
# `regex`, unlike `re`, can be stopped when a pattern backtracks without end.
MAX_MATCH_SECONDS = 2.0


class _Binary(Exception):
    """As for ripgrep, a NUL makes a file binary unless it was named."""


def counts(scope: Scope, query: Query, most: int | None) -> dict[str, int]:
    pattern = _compile(query)
    by_line = query._replace(only_matching=False)
    found = {}
    for path in scope.select(list(scope.walk())):
        with suppress(OSError, _Binary):
            if count := sum(1 for _ in islice(_matches(scope, by_line, pattern, path), most)):
                found[path] = count
    return found


def lines(scope: Scope, query: Query, paths: list[str], limit: int) -> list[Line]:
    pattern = _compile(query)
    found: list[Line] = []
    for path in paths:
        with suppress(OSError, _Binary):
            parts = (
                Line(path, number, part, matched=True)
                for first, text in _matches(scope, query, pattern, path)
                for number, part in enumerate(_split(text), first)
            )
            if query.only_matching:
                found += islice((part for part in parts if part.text), limit)
            else:
                numbers = (number for number, _ in groupby(part.number for part in parts))
                found += _with_context(scope, query, path, set(islice(numbers, limit)))
    return found


def _matches(
    scope: Scope, query: Query, pattern: regex.Pattern[str], path: str
) -> Iterator[tuple[int, str]]:
    """Each match's line number and text. A line gives only its first, unless all are shown."""
    number = 1
    if query.multiline:
        text, position = "".join(blocks(scope, path)), 0
        for match in _find(pattern, text):
            number += text.count("\n", position, match.start())
            position = match.start()
            yield number, match[0]
        return
    # Most blocks hold no match, and one search of a block is far quicker than one per line.
    # That is sound unless the pattern can tell the edge of a line from a newline.
    may_skip = not regex.search(r"\\[AZzG]|\(\?<?!|\(\?[a-z]*-|[*+?}]\+|\(\?>", query.pattern)
    for block in blocks(scope, path):
        if not may_skip or _may_match(pattern, block.replace("\r\n", "\n")):
            for own_number, line in enumerate(scope.call.checked(_split(block)), number):
                for match in islice(_find(pattern, line), None if query.only_matching else 1):
                    yield own_number, match[0]
        number += block.count("\n")


def _with_context(scope: Scope, query: Query, path: str, matched: set[int]) -> Iterator[Line]:
    around = range(-query.before, query.after + 1)
    shown = {number + distance for number in matched for distance in around}
    every = (line for block in blocks(scope, path) for line in _split(block))
    for number, text in enumerate(islice(every, max(shown, default=0)), 1):
        if number in shown:
            yield Line(path, number, text, number in matched)


def blocks(scope: Scope, path: str) -> Iterator[str]:
    """Runs of whole lines, read as ripgrep does: as UTF-8, unless there is a byte-order mark."""
    with open(f"{scope.root}/{path}", "rb") as file:
        encoding = marked_encoding(file.peek(4)) or Encoding()
        file.seek(len(encoding.mark))
        text = io.TextIOWrapper(file, encoding.codec, errors="replace", newline="\n")
        while block := text.read(BLOCK_CHARS):
            scope.call.checkpoint()
            block += text.readline(disk.MAX_FILE_BYTES)
            if "\0" in block and not scope.file:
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

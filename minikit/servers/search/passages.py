"""Cuts a file into passages along its structure, and text into the words that are indexed."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

MAX_LINES = 60
MAX_CHARACTERS = 3000

DOCUMENTS = {".md", ".markdown", ".mdx", ".rst", ".txt", ".adoc"}
# A query may name the language, which a file itself seldom does.
LANGUAGES = {
    ".py": "python",
    ".js": "javascript",
    ".jsx": "javascript",
    ".ts": "typescript",
    ".tsx": "typescript",
    ".rs": "rust",
    ".rb": "ruby",
    ".kt": "kotlin",
    ".sh": "shell",
    ".md": "markdown",
}

_MODIFIER = r"export|default|async|pub(?:\(\w+\))?|public|private|protected|static|abstract|final"
_KEYWORD = r"def|class|function|func|fn|fun|struct|enum|trait|impl|interface|module|type"
_DEFINITION = re.compile(
    rf"\s*(?:(?:{_MODIFIER}) )*(?:{_KEYWORD}) (?:\([^)]*\) )?(\w+)"
    r"|(?:export )?const (\w+) = (?:async )?(?:\(|function)"
    # A function or method in the manner of C or Java.
    r"|\s*(?:[\w<>\[\]:,*&]+ ){0,6}\*?(?!(?:if|for|while|switch|catch)\b)(\w+)\([^;]*\{$"
)
_PREAMBLE = ("@", "#", "//", "/*", "*")  # decorators and comments belong to what follows them
_HEADING = re.compile(r"(#{1,6}) +(\S.*)")
_UNDERLINE = re.compile(r"(={3,}|-{3,}|~{4,})\s*")

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character is a word
_IDENTIFIER = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_JOINT = re.compile(
    r"_+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=\D)(?=\d)|(?<=\d)(?=\D)"
)


class Passage(NamedTuple):
    path: str
    first: int  # lines count from 1, and `last` is included
    last: int
    title: str  # the names of the definitions, or the headings, that it lies under
    text: str


class _Start(NamedTuple):
    """Where a definition or a section begins."""

    line: int
    depth: int
    name: str


def passages(path: str, text: str) -> Iterator[Passage]:
    lines = text.replace("\r\n", "\n").split("\n")
    is_document = os.path.splitext(path)[1].lower() in DOCUMENTS
    spans = _sections(lines) if is_document else _units(lines, 0, len(lines), _definitions(lines))
    for begin, end, title in spans:
        for first, stop in _pieces(lines, begin, end):
            filled = [number for number in range(first, stop) if lines[number].strip()]
            if filled:
                body = "\n".join(lines[filled[0] : filled[-1] + 1])
                yield Passage(path, filled[0] + 1, filled[-1] + 1, title, body)


def _sections(lines: list[str]) -> Iterator[tuple[int, int, str]]:
    trail: list[_Start] = []
    starts = [_Start(0, 0, ""), *_headings(lines), _Start(len(lines), 0, "")]
    for start, following in pairwise(starts):
        trail = [*(outer for outer in trail if outer.depth < start.depth), start]
        yield start.line, following.line, " ".join(heading.name for heading in trail).strip()


def _headings(lines: list[str]) -> Iterator[_Start]:
    in_code = False
    for number, (line, below) in enumerate(pairwise([*lines, ""])):
        if line.lstrip().startswith("```"):
            in_code = not in_code
        elif in_code:
            continue
        elif heading := _HEADING.match(line):
            yield _Start(number, len(heading[1]), heading[2])
        elif line.strip() and _UNDERLINE.fullmatch(below):
            yield _Start(number, "=-~".index(below[0]) + 1, line)


def _definitions(lines: list[str]) -> list[_Start]:
    starts = []
    for number, line in enumerate(lines):
        if found := _DEFINITION.match(line[:200]):
            first = number
            while first and lines[first - 1].lstrip().startswith(_PREAMBLE):
                first -= 1
            depth = len(line) - len(line.lstrip())
            starts.append(_Start(first, depth, found[1] or found[2] or found[3]))
    return starts


def _units(
    lines: list[str], begin: int, end: int, starts: list[_Start], title: str = ""
) -> Iterator[tuple[int, int, str]]:
    """Cuts at the outermost definitions. One that is too long is cut at those inside it."""
    depth = min((start.depth for start in starts), default=0)
    outermost = [start for start in starts if start.depth == depth]
    deeper = [start for start in starts if start.depth > depth]
    for start, following in pairwise([_Start(begin, 0, ""), *outermost, _Start(end, 0, "")]):
        name = f"{title} {start.name}".strip()
        if deeper and not _fits(lines[start.line : following.line]):
            inner = [other for other in deeper if start.line <= other.line < following.line]
            yield from _units(lines, start.line, following.line, inner, name)
        else:
            yield start.line, following.line, name


def _fits(lines: list[str]) -> bool:
    return len(lines) <= MAX_LINES and sum(map(len, lines)) <= MAX_CHARACTERS


def _pieces(lines: list[str], begin: int, end: int) -> Iterator[tuple[int, int]]:
    """Cuts what is still too long, at a blank line if there is one."""
    while begin < end:
        stop = min(end, begin + MAX_LINES)
        while stop > begin + 1 and not _fits(lines[begin:stop]):
            stop -= 1
        if stop < end:
            stop = next((n for n in range(stop, begin + 2, -1) if not lines[n].strip()), stop)
        yield begin, stop
        begin = stop


def identifiers(text: str) -> list[tuple[str, ...]]:
    """The words of each identifier: `parseHTTPReply` has parse, http and reply."""
    return [parts for name in _IDENTIFIER.findall(text) if (parts := _parts(name))]


@lru_cache(maxsize=50_000)
def _parts(name: str) -> tuple[str, ...]:
    return tuple(part.lower() for part in _JOINT.split(name) if part)


def indexed_words(text: str) -> str:
    """An identifier of several words is also kept whole, so that its exact name ranks first."""
    found = identifiers(text)
    wholes = ["".join(parts) for parts in found if len(parts) > 1]
    return " ".join([word for parts in found for word in parts] + wholes)


def path_words(path: str) -> str:
    return indexed_words(f"{path} {LANGUAGES.get(os.path.splitext(path)[1], '')}")

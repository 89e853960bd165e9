"""Patterns for paths: expands braces, and matches a path against thousands of them quickly.

Compiling a regular expression costs as much as trying it a thousand times. So each is compiled
only when a path has the plain text that it needs.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache

from typedefs import SetupError

MAX_ALTERNATIVES = 1000
AND_UNDER = "(?:/.*)?"  # ends an expression that also covers all that is in a folder
WILD = "\0"
_REPEAT = r"[*+?]|\{[\d,]*\}"
_TOKEN = rf"(?s)[\w/]+|\\.|\[\^?\]?(?:\\.|[^\]])*\]|\(\?>|\)(?:{_REPEAT})|{_REPEAT}|."


def expand_braces(glob: str) -> list[str]:
    """As bash does, except that a space after a comma is also taken for a slip."""
    if "{" not in glob:
        return [glob]
    import bracex

    tidy = re.sub(r",\s+(?=[^{]*\})", ",", glob)
    try:
        globs = bracex.expand(tidy, keep_escapes=True, limit=MAX_ALTERNATIVES)
    except (bracex.ExpansionLimitException, RecursionError):
        raise SetupError(f"The braces in {glob} have too many alternatives. Use *.") from None
    return [each for each in globs if each]


def unwrapped(expression: str) -> str:
    """The expression without what a glob's translation puts around it."""
    wrapped = re.fullmatch(r"\^?\(\?s:(.*)\)(?:\\Z|\\z|\$)", expression, re.DOTALL)
    if not wrapped:
        return expression
    inner = wrapped[1].removesuffix(AND_UNDER).removesuffix("[/]*?")
    return inner.replace("[/]+", "/").replace("(?=[/])", "/")


def outline(expression: str) -> str:
    """The text that every match must have, with WILD for the rest."""
    text, is_needed = "", True
    outer: list[tuple[str, bool]] = []  # the same two, for each group that is open
    for token in re.findall(_TOKEN, unwrapped(expression)):
        if token[0] == "(":
            outer.append((text, is_needed))
            text, is_needed = "", token == "(?>"  # wcmatch puts the middle of *a* in such a group
        elif token[0] == ")" and outer:
            inner = text if is_needed and token == ")" else WILD
            text, is_needed = outer.pop()
            text += inner
        elif token[0] in "|)" or (token[0] == "\\" and token[-1] in "xuUN0123456789"):
            is_needed = False
        elif token[0] in "*+?{":
            text = text[:-1] + WILD
        elif token[0] in ".[^$" or (token[0] == "\\" and token[-1].isalnum()):
            text += WILD
        else:
            text += token.removeprefix("\\")
    has_flags = re.search(r"\(\?[a-z]*[ix]", expression)
    return text if is_needed and not outer and not has_flags else WILD


class Pattern:
    """A regular expression for a whole path."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self.outline = outline(expression)
        # Every match has each of these within one of its names. The last in the path comes first.
        self.words = re.findall(f"[^/{WILD}]+", self.outline)[::-1]

    @cached_property
    def compiled(self) -> re.Pattern[str]:
        return re.compile(self.expression, re.DOTALL)

    @cached_property
    def in_any_case(self) -> re.Pattern[str]:
        return re.compile(self.expression, re.DOTALL | re.IGNORECASE)


class Patterns:
    """Each is filed under its rarest word, and tried only on the paths that have that word."""

    def __init__(self, expressions: Iterable[str]) -> None:
        self.all = [Pattern(expression) for expression in expressions]
        uses = Counter(word for pattern in self.all for word in pattern.words)
        self._by_word: dict[str, list[Pattern]] = {}
        for pattern in self.all:
            rarest = min(pattern.words, key=uses.__getitem__, default="")
            self._by_word.setdefault(rarest, []).append(pattern)
        self._lengths = set(map(len, self._by_word))
        self._suggested_by = lru_cache(maxsize=4096)(self._look_up)

    def matches(self, path: str) -> bool:
        likely = (pattern for name in path.split("/") for pattern in self._suggested_by(name))
        return any(pattern.compiled.fullmatch(path) for pattern in likely)

    def covers(self, path: str) -> bool:
        """Whether one matches the path, or all that would be in it if it were a folder."""
        return self.matches(path) or self.matches(f"{path}/")

    def _look_up(self, name: str) -> list[Pattern]:
        pieces = {name[at : at + n] for n in self._lengths for at in range(len(name) - n + 1)}
        return [
            pattern for word in self._by_word.keys() & pieces for pattern in self._by_word[word]
        ]


@lru_cache(maxsize=8)
def patterns_of(expressions: tuple[str, ...]) -> Patterns:
    """The same rules come with every call, so their index is kept."""
    return Patterns(expressions)

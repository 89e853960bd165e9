"""Glob patterns over relative paths, for tool arguments and ignore files alike."""

import re
from collections.abc import Callable, Iterable, Sequence

from minikit.tools.workspace import ToolError

# A pattern for a file's own name that ripgrep and wcmatch are known to read alike.
_PLAIN_NAME = r"(?!.*\*\*)[\w.*-]*(\{[\w.*-]+(,[\w.*-]+)+\})?[\w.*-]*"
# Each wildcard multiplies the ways to match, and `re` cannot be stopped while it tries them.
MAX_UNTIMED_WILDCARDS = 3
MAX_MATCH_SECONDS = 1.0

Matcher = Callable[[str], object]


def compile_globs(*patterns: str) -> Matcher:
    """A test of whether any pattern matches a whole path."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    try:
        expressions, _ = glob.translate(patterns, flags=flags)
    except Exception as error:  # wcmatch does not export the error for too many braces
        raise ToolError(f"The glob cannot be used: {error}") from error
    expression = "|".join(expressions) or "(?!)"
    for pattern in patterns:
        if len(re.findall(r"\*+", pattern)) > MAX_UNTIMED_WILDCARDS:
            return _timed(expression, pattern)
    return re.compile(expression).match


def _timed(expression: str, pattern: str) -> Matcher:
    import regex

    compiled = regex.compile(expression)

    def matches(path: str) -> object:
        try:
            return compiled.match(path, timeout=MAX_MATCH_SECONDS, concurrent=True)
        except TimeoutError as error:
            raise ToolError(f"The glob {pattern} takes too long to match. Use fewer *.") from error

    return matches


def matching(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The paths that match any pattern. Comparing plain leading folders first saves much time."""
    starts = tuple(re.sub(r"(?s)[^/]*([*?\[{\\].*)?$", "", glob, count=1) for glob in patterns)
    likely = (path for path in paths if path.startswith(starts))
    if list(patterns) in ([f"{starts[0]}**"], [f"{starts[0]}**/*"]):
        return list(likely)
    return list(filter(compile_globs(*patterns), likely))


def at_any_depth(pattern: str) -> str:
    """As in .gitignore: a pattern without a slash names a file in any folder."""
    return pattern.removeprefix("./").lstrip("/") if "/" in pattern else f"**/{pattern}"


def plain_name(pattern: str) -> str | None:
    """What the pattern asks of a file's own name, if ripgrep can be left to check that."""
    name = pattern.rpartition("/")[2]
    return name if name and re.fullmatch(_PLAIN_NAME, name) else None

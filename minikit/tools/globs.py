"""Glob patterns over relative paths, for tool arguments and ignore files alike."""

import re
from collections.abc import Sequence

from minikit.tools.workspace import ToolError

# A pattern for a file's own name that ripgrep and wcmatch are known to read alike.
_PLAIN_NAME = r"(?!.*\*\*)[\w.*-]*(\{[\w.*-]+(,[\w.*-]+)+\})?[\w.*-]*"


def compile_globs(*patterns: str) -> re.Pattern[str]:
    """One expression that matches a whole path if any pattern does."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    try:
        expressions, _ = glob.translate(patterns, flags=flags)
    except Exception as error:  # wcmatch does not export the error for too many braces
        raise ToolError(f"The glob cannot be used: {error}") from error
    return re.compile("|".join(expressions) or "(?!)")


def matching(paths: list[str], patterns: Sequence[str]) -> list[str]:
    """The paths that match any pattern. Comparing plain leading folders first saves much time."""
    starts = tuple(re.sub(r"(?s)[^/]*([*?\[{\\].*)?$", "", glob, count=1) for glob in patterns)
    paths = [path for path in paths if path.startswith(starts)]
    if list(patterns) in ([f"{starts[0]}**"], [f"{starts[0]}**/*"]):
        return paths
    return list(filter(compile_globs(*patterns).match, paths))


def at_any_depth(pattern: str) -> str:
    """As in .gitignore: a pattern without a slash names a file in any folder."""
    return pattern.removeprefix("./").lstrip("/") if "/" in pattern else f"**/{pattern}"


def plain_name(pattern: str) -> str | None:
    """What the pattern asks of a file's own name, if ripgrep can be left to check that."""
    name = pattern.rpartition("/")[2]
    return name if name and re.fullmatch(_PLAIN_NAME, name) else None

"""Finds the files that a Glob pattern means, or the reason why it finds none."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from minikit.tools.search.ripgrep import Declined, Ripgrep
from minikit.tools.search.scope import Scope, matching
from minikit.tools.workspace import Call

MAX_SKIPPED_ENTRIES = 10_000  # how far to look for a reason


def readings(pattern: str) -> list[str]:
    """Brackets are a set of characters, and also part of a name such as `app/[lang]`."""
    return list(dict.fromkeys([pattern, re.sub(r"(?<!\\)\[", r"\\[", pattern)]))


def files(scope: Scope) -> list[str]:
    try:
        return scope.select(Ripgrep(scope).files())
    except Declined:
        return scope.select(list(scope.walk()))


def named_folder(call: Call, root: Path, pattern: str) -> tuple[Path, str]:
    """The real folder that a pattern starts by naming, ignored or not, and the rest of it.

    It never leaves `root`, which is all that the permission check saw.
    """
    folder = root
    while "/" in pattern:
        name, _, rest = pattern.partition("/")
        if not os.path.isdir(folder / name) or call.hidden.covers(folder / name):
            break
        inner = (folder / name).resolve()
        if not inner.is_relative_to(root):
            break
        folder, pattern = inner, rest
    return folder, pattern


def reason_for_none(scope: Scope, pattern: str) -> str:
    """Names a file that would have matched, or a link on the way to one."""
    entries = dict(islice(_unfiltered(scope), MAX_SKIPPED_ENTRIES))
    parts = pattern.split("/")
    ways = ["/".join(parts[:end]) for end in range(1, len(parts)) if parts[end - 1] != "**"]
    links = [path for path, entry in entries.items() if entry.is_symlink()]
    for path in matching(links, ways) if ways else []:
        if os.path.isdir(entries[path]) and not scope.call.hidden.covers(scope.root / path):
            return f" {scope.show(path)} is a link, which was not followed. Give it as `path`."
    for path in matching(entries, readings(pattern)):
        if os.path.isfile(entries[path]) and not scope.call.hidden.covers(scope.root / path):
            kind = "Links" if entries[path].is_symlink() else "Ignored files"
            return f" {kind} are skipped, such as {scope.show(path)}."
    return ""


def _unfiltered(scope: Scope) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """What is under the root, ignored or not, nearest first."""
    folders = [""]
    for folder in scope.call.checked(folders):
        try:
            with os.scandir(scope.root / folder) as entries:
                for entry in entries:
                    yield folder + entry.name, entry
                    if entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                        folders.append(f"{folder}{entry.name}/")
        except OSError:
            continue

"""The tools that list files: Glob and LS."""

import heapq
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from minikit.tools.call import Call, ToolError, printable
from minikit.tools.schemas import NONEMPTY, STRING, STRINGS, parameters
from minikit.tools.search.ripgrep import Declined, Ripgrep
from minikit.tools.search.scope import Scope, at_any_depth, is_dir, matching

MAX_FILES = 200
MAX_TREE_ENTRIES = 200
MAX_TOP_ENTRIES = 500
MAX_FOLDERS_OPENED = 100

GLOB = parameters({"pattern": NONEMPTY}, {"path": STRING})
LS = parameters({}, {"path": STRING, "ignore": STRINGS})
MAX_SKIPPED_ENTRIES = 10_000  # how far to look for a reason


def glob(call: Call, pattern: str, path: str = ".") -> str:
    pattern = pattern.removeprefix(f"{call.workspace.resolve(path)}/").removeprefix("./")
    # Only `path` says where a search goes, so that it is all that a permission check must read.
    if pattern.startswith(("/", "~/", "../")):
        raise ToolError("`pattern` must be relative to `path`. Give the folder as `path`.")
    scope = _folder(Scope.of(call, path, include=[readings(pattern)]))
    paths, rest = files(scope), pattern
    if not paths:
        folder, rest = named_folder(call, scope.root, pattern)
        if rest != pattern:
            scope = replace(scope, root=folder, include=[readings(rest)])
            paths = files(scope)
    if not paths:
        hint = "" if "/" in pattern else f" To look in every folder, use **/{pattern}."
        return f"No files match.{reason_for_none(scope, rest) or hint}"
    rows = [scope.show(path) for path in _newest(scope, paths)]
    if len(paths) > len(rows):
        rows.append(f"[{len(paths) - len(rows)} older files left out. Narrow the pattern.]")
    return "\n".join(rows)


def _newest(scope: Scope, paths: list[str]) -> list[str]:
    root = os.open(scope.root, os.O_RDONLY)

    def age(path: str) -> tuple[int, str]:
        try:
            return -os.stat(path, dir_fd=root).st_mtime_ns, path
        except OSError:
            return 0, path

    try:
        return heapq.nsmallest(MAX_FILES, paths, key=age)
    finally:
        os.close(root)


def ls(call: Call, path: str = ".", ignore: Sequence[str] = ()) -> str:
    """Opens folders level by level while they fit, so that a big one cannot hide the rest."""
    exclude = [at_any_depth(glob.rstrip("/")) for glob in ignore]
    scope = _folder(Scope.of(call, path, exclude=exclude))
    rows: dict[str, str] = {}
    footer = []
    pending = deque([("", scope.inherited_rules())])
    for _ in range(MAX_FOLDERS_OPENED):
        if not pending:
            break
        folder, inherited = pending.popleft()
        found, rules = scope.scan(folder, inherited)
        entries = {os.path.join(folder, entry.name): entry for entry in found}
        paths = sorted(scope.select(list(entries)))
        if folder and paths and len(rows) + len(paths) > MAX_TREE_ENTRIES:
            rows[folder] += f" [{len(paths)} entries left out]"
            continue
        if len(paths) > MAX_TOP_ENTRIES:
            footer = [f"[{len(paths) - MAX_TOP_ENTRIES} more entries left out. Use Glob.]"]
        for child in paths[:MAX_TOP_ENTRIES]:
            rows[child] = "  " * (child.count("/") + 1) + _label(entries[child])
            if is_dir(entries[child]):
                pending.append((child, rules))
    for folder, _rules in pending:
        rows[folder] += " [not opened]"
    tree = [rows[child] for child in sorted(rows, key=lambda child: child.split("/"))]
    return "\n".join([f"{scope.show('')}/", *(tree or ["[Empty, or all ignored.]"]), *footer])


def _label(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return printable(f"{entry.name} -> {os.readlink(entry)}")
    return printable(entry.name) + ("/" if is_dir(entry) else "")


def _folder(scope: Scope) -> Scope:
    if scope.file:
        raise ToolError(f"`path` must be a folder, and {scope.show(scope.file)} is a file.")
    return scope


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

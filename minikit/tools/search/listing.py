"""The tools that list files: Glob and LS."""

import heapq
import os
import re
from collections import deque
from collections.abc import Sequence

from minikit.tools.call import Call, ToolError, printable
from minikit.tools.search import ripgrep
from minikit.tools.search.scope import Scope, at_any_depth, is_dir

MAX_FILES = 200
MAX_TREE_ENTRIES = 200
MAX_TOP_ENTRIES = 500
MAX_FOLDERS_OPENED = 100


def glob(call: Call, pattern: str, path: str = ".") -> str:
    pattern = pattern.removeprefix(f"{call.resolve(path)}/").removeprefix("./")
    # Only `path` says where a search goes, so that it is all that a permission check must read.
    if pattern.startswith(("/", "~/", "../")):
        raise ToolError("`pattern` must be relative to `path`. Give the folder as `path`.")
    scope = _folder(call, path)
    paths = _files(scope, pattern)
    if not paths and "/" in pattern:
        scope, rest = _into_named_folder(scope, pattern)
        paths = _files(scope, rest) if rest != pattern else []
    if not paths:
        hint = "" if "/" in pattern else f" To look in every folder, use **/{pattern}."
        return (
            f"No files match.{hint} Ignored folders and links are skipped unless given as `path`."
        )
    rows = [scope.show(path) for path in _newest(scope, paths)]
    if len(paths) > len(rows):
        rows.append(f"[{len(paths) - len(rows)} older files left out. Narrow the pattern.]")
    return "\n".join(rows)


def _files(scope: Scope, pattern: str) -> list[str]:
    # Brackets are a set of characters, and also part of a name such as `app/[lang]`.
    readings = {pattern, re.sub(r"(?<!\\)\[", r"\\[", pattern)}
    scope = scope._replace(include=[sorted(readings)])
    try:
        return scope.select(ripgrep.files(scope))
    except ripgrep.Declined:
        return scope.select(list(scope.walk()))


def _into_named_folder(scope: Scope, pattern: str) -> tuple[Scope, str]:
    """The real folder that a pattern starts by naming, ignored or not, and the rest of it."""
    folder = scope.root
    while "/" in pattern:
        name, _, rest = pattern.partition("/")
        if not os.path.isdir(folder / name) or scope.call.hidden.covers(folder / name):
            break
        inner = (folder / name).resolve()
        if not inner.is_relative_to(scope.root):  # the permission check saw only the root
            break
        folder, pattern = inner, rest
    return scope._replace(root=folder), pattern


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
    """Folders are opened level by level while they fit, so that a big one cannot hide the rest."""
    exclude = [at_any_depth(glob.rstrip("/")) for glob in ignore]
    scope = _folder(call, path)._replace(exclude=exclude)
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


def _folder(call: Call, path: str) -> Scope:
    scope = Scope.of(call, path)
    if scope.file:
        raise ToolError(f"`path` must be a folder, and {scope.show(scope.file)} is a file.")
    return scope

"""Shows recorded changes as a unified diff, in git's form."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from difflib import unified_diff
from pathlib import Path

from minikit.host.undo.records import Change, Record
from minikit.host.undo.store import Store
from minikit.host.undo.versions import Version, same

MAX_LINES = 20_000  # of a changed file; difflib's time can grow with the square of this


def net_changes(records: Iterable[Record]) -> list[Change]:
    """Changes to one file are joined, unless someone else changed it between them."""
    by_path: dict[str, list[Change]] = {}
    for change in (change for record in records for change in record.changes):
        if change.doubt:
            continue
        earlier = by_path.setdefault(change.path, [])
        if earlier and same(earlier[-1].after, change.before):
            change = change._replace(before=earlier.pop().before)
        earlier.append(change)
    joined = (change for path in sorted(by_path) for change in by_path[path])
    return [change for change in joined if not same(change.before, change.after)]


def render(changes: Iterable[Change], store: Store, cwd: Path) -> str:
    return "".join(line for change in changes for line in _file_diff(change, store, cwd))


def _file_diff(change: Change, store: Store, cwd: Path) -> Iterator[str]:
    before, after = change.before, change.after
    if before and after and (before.id, before.git_mode) == (after.id, after.git_mode):
        return
    name = os.path.relpath(change.path, cwd)
    old_name, new_name = _quoted(f"a/{name}"), _quoted(f"b/{name}")
    yield f"diff --git {old_name} {new_name}\n"
    if before and after and before.git_mode != after.git_mode:
        yield f"old mode {before.git_mode}\nnew mode {after.git_mode}\n"
    elif after and not before:
        old_name = "/dev/null"
        yield f"new file mode {after.git_mode}\n"
    elif before and not after:
        new_name = "/dev/null"
        yield f"deleted file mode {before.git_mode}\n"
    if before and after and before.id == after.id:
        return

    old, new = _lines(before, store), _lines(after, store)
    if old is None or new is None or min(len(old), len(new)) > MAX_LINES:
        yield f"Binary or large files {old_name} and {new_name} differ\n"
        return
    for line in unified_diff(old, new, old_name, new_name):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(version: Version | None, store: Store) -> list[str] | None:
    if version is None:
        return []
    data = store.read(version.id) if version.was_read else None
    if data is None or b"\0" in data:
        return None
    return [line.decode("utf-8", "backslashreplace") for line in io.BytesIO(data)]


def _quoted(name: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0]))

    safe = re.sub('[\0-\x1f\x7f-\x9f"\\\\\udc80-\udcff]', escaped, name)
    return name if safe == name else f'"{safe}"'

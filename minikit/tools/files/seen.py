"""Remembers which files a conversation has seen, and finds what has changed in them since.

In the state, `read:<path>` is the fingerprint of the file as the model last read or wrote it, and
`told:<path>` that of a later version which a reminder has already announced.
`encoding:<path>` is the encoding that the model named for it.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from minikit.common.encoding import decode, with_lf
from minikit.tools.call import Call, ToolError, printable
from minikit.tools.files import disk

MAX_SNAPSHOTS = 128
MAX_SNAPSHOT_BYTES = 200_000
MAX_DIFF_CHARS = 4_000
MAX_REPORT_CHARS = 16_000
GONE = "gone"


def fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def remember(call: Call, path: Path, data: bytes | None, codec: str) -> None:
    """Note that the model knows this version. `data` is None for a file too large to hold."""
    name = printable(str(path))
    call.memory.set(f"read:{name}", _keep(call, path, data))
    call.memory.set(f"told:{name}", None)
    call.memory.set(f"encoding:{name}", codec or None)


def chosen_codec(call: Call, path: Path) -> str:
    """The encoding that the model named when it last read or wrote the file, if it named one."""
    return call.memory.get(f"encoding:{printable(str(path))}") or ""


def was_read(call: Call, path: Path) -> bool:
    return call.memory.get(f"read:{printable(str(path))}") is not None


def require_current(call: Call, path: Path, data: bytes) -> None:
    known = call.memory.get(f"read:{printable(str(path))}")
    shown = call.workspace.show(path)
    if known is None:
        raise ToolError(
            f"{shown} exists and has not been read. Read it first, to see what it holds."
        )
    if known != fingerprint(data):
        raise ToolError(f"{shown} has changed since you read it. Read it again first.")


def changes(call: Call) -> dict[str, str]:
    """What happened to each file that has changed since it was last read or announced."""
    found = {}
    room = MAX_REPORT_CHARS
    for key in call.memory.keys_with("read:"):
        name = key.removeprefix("read:")
        if call.hidden and call.hidden.covers(call.workspace.resolve(name)):
            continue
        read = call.memory.get(key)
        before = call.memory.get(f"told:{name}") or read
        old = call.workspace.snapshots.get(before)
        now, new = _look(call, name)
        if now == before:
            continue
        call.memory.set(f"told:{name}", None if now == read else now)
        shown = call.workspace.show(Path(name))
        diff = _diff(old, new)
        if now == GONE:
            found[shown] = "deleted, or no longer readable."
        elif diff and len(diff) <= min(room, MAX_DIFF_CHARS):
            room -= len(diff)
            found[shown] = f"changed:\n{diff}"
        else:
            found[shown] = "changed, read it again."
    return found


def _look(call: Call, name: str) -> tuple[str, bytes | None]:
    path = call.workspace.resolve(name)
    # A link put in the file's place may lead to something that the model was never allowed.
    if printable(str(path)) != name:
        return "link", None
    try:
        data = disk.read_whole(path)
        return _keep(call, path, data), data
    except (OSError, ToolError):
        return GONE, None


def _keep(call: Call, path: Path, data: bytes | None) -> str:
    if data is None:
        status = path.stat()
        return f"{status.st_size}@{status.st_mtime_ns}"
    mark = fingerprint(data)
    snapshots = call.workspace.snapshots
    if len(data) <= MAX_SNAPSHOT_BYTES:
        snapshots[mark] = data
        with suppress(KeyError):  # another thread may have dropped it already
            snapshots.move_to_end(mark)
        if len(snapshots) > MAX_SNAPSHOTS:
            snapshots.popitem(last=False)
    return mark


def _diff(old: bytes | None, new: bytes | None) -> str:
    if old is None or new is None or len(new) > MAX_SNAPSHOT_BYTES:
        return ""
    before, after = decode(old), decode(new)
    if before is None or after is None:
        return ""
    from minikit.common import diffs

    return diffs.between(with_lf(before[0]), with_lf(after[0]))

"""Puts files back as they were before a run, unless someone has changed them since."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from minikit.host.undo import versions
from minikit.host.undo.records import Change, Record
from minikit.host.undo.store import Store
from minikit.host.undo.versions import Version

CHANGED_SINCE = "it has changed since the turn"
NO_COPY = "no copy of it is kept: it was too large or unreadable, or the copy has expired"
IN_THE_WAY = "a folder or a link is now in its way"


def restore(record: Record, store: Store) -> Iterator[tuple[str, str]]:
    """Each path that needed restoring, with why it was left, or "" if it was restored."""
    # What was added goes first: it may stand where a file or a folder has to come back.
    yield from _restore_each([c for c in record.changes if c.before is None], store)
    for folder in reversed(record.new_folders):
        if not versions.is_behind_link(folder):
            with suppress(OSError):  # it holds something else by now
                os.rmdir(folder)
    yield from _restore_each([c for c in record.changes if c.before is not None], store)


def _restore_each(changes: list[Change], store: Store) -> Iterator[tuple[str, str]]:
    for change in changes:
        try:
            if change.doubt:
                yield change.path, change.doubt
            elif not versions.is_current(change.path, change.before):
                yield change.path, _restore(change, store)
        except OSError as error:
            yield change.path, f"it could not be written: {error.strerror}"


def _restore(change: Change, store: Store) -> str:
    path, before = Path(change.path), change.before
    if not versions.is_current(change.path, change.after):
        return CHANGED_SINCE
    if before is None:
        path.unlink()
        return ""
    data = store.read(before.id) if before.was_read else None
    if data is None or versions.blob_id(data, before.id) != before.id:
        return NO_COPY
    if versions.is_behind_link(change.path):
        return IN_THE_WAY
    if change.after is None and os.path.lexists(path):
        try:
            path.rmdir()
        except OSError:
            return IN_THE_WAY
    path.parent.mkdir(parents=True, exist_ok=True)
    _write(path, before, data)
    return ""


def _write(path: Path, version: Version, data: bytes) -> None:
    status = versions.status_of(str(path))
    if status and status.st_nlink > 1 and status.st_ino == version.inode:
        is_plain = stat.S_ISREG(status.st_mode) and stat.S_ISREG(version.mode)
        if is_plain:  # a rename would part it from its other names
            path.chmod(stat.S_IMODE(version.mode))
            path.write_bytes(data)
            return
    draft = path.with_name(f".mini-agent-{os.urandom(6).hex()}.tmp")
    try:
        if stat.S_ISLNK(version.mode):
            os.symlink(data, draft)
        else:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            if status:
                with suppress(PermissionError):
                    os.chown(draft, status.st_uid, status.st_gid)
            draft.chmod(stat.S_IMODE(version.mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

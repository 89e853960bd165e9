"""Reads undo data of format 1, which came from two snapshots of each run."""

import json
import stat
from contextlib import suppress
from typing import Any

from minikit.workspace.undo.records import Record, as_left_by_kill
from minikit.workspace.undo.snapshot import Snapshot, Snapshotter
from minikit.workspace.undo.store import Store
from minikit.workspace.undo.versions import Change, Version, version_at

ONLY_COPY = "it may hold the only copy of something that the turn destroyed"


def read_old_record(recording: str, snapshotter: Snapshotter) -> Record | None:
    """Returns None if the store does not have the recording, or it is damaged."""
    ended = snapshotter.store.blobs / f"{recording}.run"
    killed = ended.with_suffix(".open")
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        if ended.exists():
            return _ended(json.loads(ended.read_bytes()))
        lines = [json.loads(line) for line in killed.read_bytes().split(b"\n")[:-1]]
        return _killed(lines, killed.stat().st_mtime_ns, snapshotter)
    return None


def in_new_format(step: list[Any], store: Store) -> list[Any]:
    """A step of a killed undo. In format 1 it had other versions, and did not name its source."""
    path, old, new, *rest = step
    if len(rest) > 4:
        return step
    before = _version(old)
    return [path, before, _version(new), *rest, store.path_of(before) if before else ""]


def _version(fields: Any) -> Version | None:
    if not fields:
        return None
    name, mode, inode, _ = fields
    return Version(mode, name[1:], inode) if name[0] == "?" else Version(mode, "", inode, name)


def _ended(stored: dict[str, Any]) -> Record:
    changes = _new_folders(stored["new_folders"])
    for path, old, new, in_git, doubt in stored["changes"]:
        before, after = _version(old), _version(new)
        if stored.get("lost") and after and path not in stored["only_edited"]:
            doubt = doubt or ONLY_COPY
        changes.append(Change(path, before, after, doubt, "" if in_git else "Edit", in_git))
    return Record(changes, not stored["was_killed"], stored["moved_head"], not stored["in_git"])


def _killed(lines: list[Any], killed_at: int, snapshotter: Snapshotter) -> Record:
    """The first line is the first snapshot. A later list is a file that was copied."""
    first, copied = lines[0], [line for line in lines[1:] if isinstance(line, list)]
    files = {path: old for path, fields in first["files"].items() if (old := _version(fields))}
    snapshot = Snapshot(files, first["repositories"], ignored=set(first["unseen"]))
    found = snapshotter.changes_between(snapshot, snapshotter.take())
    changes = {change.path: change for change in found if change.path not in snapshot.ignored}
    for path, fields, _ in copied:
        changes[path] = Change(path, _version(fields), None, tool="Edit")
    found = [as_left_by_kill(change, killed_at) for change in changes.values()]
    found += _new_folders([folder for _, _, folders in copied for folder in folders])
    return Record([change for change in found if not change.is_untouched()])


def _new_folders(folders: list[str]) -> list[Change]:
    now = {folder: version_at(folder) for folder in folders}
    return [Change(path, None, new) for path, new in now.items() if new and stat.S_ISDIR(new.mode)]

"""Decides what undo puts back, what it removes and what it leaves. It changes nothing.

The invariant: a file stays whenever it may be the only copy of something that undo cannot restore.
"""

import os
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from minikit.host.undo.history import Turn
from minikit.host.undo.records import Change, Record, Store, blob_id, folders_of, is_current, same

CHANGED_SINCE = "it has changed since the turn"
NO_COPY = "its earlier contents are gone: too large or unreadable, pruned from git, or expired"
IN_THE_WAY = "a folder or a link is now in its way"
UNREADABLE = "it cannot be read, so no copy of it could be kept"
ONLY_COPY = "it may hold the only copy of something that undo cannot restore"

EMPTY = {blob_id(b""), blob_id(b"", like="0" * 64)}


@dataclass
class Plan:
    """By absolute path."""

    changes: list[Change]  # to take back
    left: dict[str, str]  # for each path, why
    lost: list[str]  # what the turn destroyed beyond its changes
    new_folders: list[str]


def plan_undo(records: list[Record], turn: Turn, store: Store) -> Plan:
    changes = [
        change
        for change in _joined(change for record in records for change in record.changes)
        if change.doubt or not is_current(change.path, change.before)
    ]
    left = {change.path: why for change in changes if (why := _obstacle(change, store))}
    lost = sorted({path for record in records for path in record.lost or []})
    has_loss = bool(lost) or any(not _has_copy(change, store) for change in changes)
    unwatched = len(records) < len(turn.recordings) or any(r.lost is None for r in records)
    by_others = {path for record in records for path in record.not_only_edited()}
    from_edits = {change.path for change in changes if _is_edit(change, by_others, turn.written)}

    # Each file that stays can be in the way of another, so this goes on until nothing is added.
    while True:
        going = {c.path for c in changes if c.before is None and c.path not in left}
        is_partial = unwatched or any(c.before and c.path in left for c in changes)
        more = {}
        for change in (change for change in changes if change.path not in left):
            is_at_risk = has_loss or (is_partial and change.before is None)
            if is_at_risk and change.path not in from_edits and _has_contents(change):
                more[change.path] = ONLY_COPY
            elif change.after is None and _is_blocked(change.path, going):
                more[change.path] = IN_THE_WAY
        if not more:
            break
        left |= more

    new_folders = sorted({folder for record in records for folder in record.new_folders})
    return Plan([change for change in changes if change.path not in left], left, lost, new_folders)


def _joined(changes: Iterable[Change]) -> list[Change]:
    """One for each file, though a turn may have several runs."""
    by_path: dict[str, Change] = {}
    for change in changes:
        if earlier := by_path.get(change.path):
            between = "" if same(earlier.after, change.before) else CHANGED_SINCE
            doubt = earlier.doubt or change.doubt or between
            change = change._replace(before=earlier.before, doubt=doubt)
        by_path[change.path] = change
    return [by_path[path] for path in sorted(by_path)]


def _obstacle(change: Change, store: Store) -> str:
    if change.doubt:
        return change.doubt
    if not is_current(change.path, change.after):
        return CHANGED_SINCE
    if not _has_copy(change, store):
        return NO_COPY
    if _has_contents(change) and not os.access(change.path, os.R_OK):
        return UNREADABLE
    return ""


def _has_copy(change: Change, store: Store) -> bool:
    if (before := change.before) is None:
        return True
    data = store.read(before.id) if before.was_read else None
    return data is not None and blob_id(data, before.id) == before.id


def _has_contents(change: Change) -> bool:
    after = change.after
    return after is not None and stat.S_ISREG(after.mode) and after.id not in EMPTY


def _is_edit(change: Change, by_others: Collection[str], written: Collection[str]) -> bool:
    """Whether all that is new in the file came from the edit tools, and so is in the transcript."""
    if change.after and change.after.id in written:
        return True
    return change.path not in by_others


def _is_blocked(path: str, going: Collection[str]) -> bool:
    """Whether a deleted file has no place to come back to, even when `going` have gone."""
    folders = folders_of(path)
    if any(folder in going for folder in folders):
        return False
    nearest = next(filter(os.path.lexists, folders))
    if os.path.realpath(nearest) != nearest or not os.path.isdir(nearest):
        return True
    return os.path.lexists(path) and not _will_be_empty(path, going)


def _will_be_empty(folder: str, going: Collection[str]) -> bool:
    if os.path.islink(folder) or not os.path.isdir(folder):
        return False
    paths = (os.path.join(folder, name) for name in os.listdir(folder))
    return all(path in going or _will_be_empty(path, going) for path in paths)

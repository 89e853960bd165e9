"""Follows one run from its first change to its end, and works out what it changed.

While the run lasts, `<id>.open` holds its first snapshot and a line for each file given to an edit
tool, and its modification time is the run's last sign of life. At the end `<id>.run` replaces it.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from minikit.host.git import GitError
from minikit.host.undo.records import Change, Record, stored_version
from minikit.host.undo.snapshot import Camera, Snapshot
from minikit.host.undo.versions import CLOCK_TICK_NS, Version, same

WAS_IGNORED = "git ignored it before the turn, so it may have been there already"
WAS_MOVED = "it is older than the turn, so it may have been moved here and be the only copy"
IS_REPOSITORY = "it is a git repository"
AFTER_KILL = "it changed after the last step that the killed run recorded"


class Recording:
    """Its methods block, `beat` aside."""

    def __init__(self, run_id: str, camera: Camera, before: Snapshot) -> None:
        self.id = run_id
        self.camera = camera
        self.before = before
        self.latest = before.files  # the newest state known of each file that git sees
        self._edited: dict[str, Version | None] = {}  # as each was before its first edit
        self._new_folders: set[str] = set()

    def save(self) -> None:
        self.camera.store.write(f"{self.id}.open", json.dumps(vars(self.before)).encode() + b"\n")

    @classmethod
    def load(cls, run_id: str, camera: Camera, data: bytes) -> Self:
        first, *edits = map(json.loads, data.split(b"\n")[:-1])  # less a torn last line
        first["files"] = {path: Version(*fields) for path, fields in first["files"].items()}
        recording = cls(run_id, camera, Snapshot(**first))
        for path, version, folders in edits:
            recording._edited.setdefault(path, stored_version(version))
            recording._new_folders.update(folders)
        return recording

    def beat(self) -> None:
        self.camera.store.touch(f"{self.id}.open")

    def before_edit(self, file: Path) -> None:
        try:
            path = os.path.realpath(file)
            if path in self._edited:
                return
            os.lstat(path)
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            return  # the tool will fail too, and say why
        version = self._edited.setdefault(path, self.camera.one(path))
        folders = [folder for folder in _folders_of(path) if not os.path.lexists(folder)]
        self._new_folders.update(folders)
        line = json.dumps([path, version, folders]) + "\n"
        self.camera.store.append(f"{self.id}.open", line.encode())

    def finish(self, killed_at: int | None = None) -> Record:
        try:
            after = self.camera.second(self.before)
        except GitError:  # the run broke the repository; the files known before can still be seen
            after = Snapshot(0)
        changes = sorted(self._changes(after), key=lambda change: change.path)
        if killed_at is not None:
            changes = [
                change._replace(doubt=AFTER_KILL) if _changed_at(change) > killed_at else change
                for change in changes
            ]
        self.camera.secure((change.path, change.before) for change in changes)
        record = Record(
            changes,
            sorted(self._new_folders),
            in_git=bool(after.repositories),
            moved_head=after.reflog_size > self.before.reflog_size,
            was_killed=killed_at is not None,
        )
        self.camera.store.write(f"{self.id}.run", record.encode())
        (self.camera.store.folder / f"{self.id}.open").unlink(missing_ok=True)
        self.latest = after.files
        return record

    def _changes(self, after: Snapshot) -> Iterator[Change]:
        # A file that git no longer lists may only have become ignored, so each is looked at.
        altered = []
        for path, old in self.before.files.items():
            new = after.files.get(path) or self._look(path, old)
            if new is not old and not same(old, new):
                altered.append(Change(path, old, new, in_git=True))
        yield from altered

        appeared = after.files.keys() - self.before.files.keys()
        if appeared:
            touched = [*appeared, *(change.path for change in altered)]
            new_rules = any(path.endswith("/.gitignore") for path in touched)
            yield from self._additions({path: after.files[path] for path in appeared}, new_rules)

        for path in self._edited.keys() - self.before.files.keys() - appeared:
            original = self._edited[path]
            if not same(original, new := self._look(path, original)):
                yield Change(path, original, new, in_git=False)

        for path in set(after.repositories) - set(self.before.repositories):
            yield Change(path, None, Version("?", stat.S_IFDIR, 0, 0), True, IS_REPOSITORY)

    def _additions(self, files: dict[str, Version], new_rules: bool) -> Iterator[Change]:
        unseen = set(self.before.unseen)
        old_folders = unseen.union(self.before.folders)
        old_blobs = {version.id for version in self.before.files.values() if version.was_read}
        for path, new in files.items():
            folders = _folders_of(path)
            if path in unseen or (new_rules and not unseen.isdisjoint(folders)):
                if path not in self._edited:
                    yield Change(path, None, new, True, WAS_IGNORED)
                elif not same(self._edited[path], new):
                    yield Change(path, self._edited[path], new, in_git=True)
                continue
            is_unique = new.id not in old_blobs and self._is_older(path)
            yield Change(path, None, new, True, WAS_MOVED if is_unique else "")
            for folder in folders:
                if folder in old_folders:
                    break
                self._new_folders.add(folder)

    def _look(self, path: str, old: Version | None) -> Version | None:
        with suppress(PermissionError):
            return self.camera.one(path, old)
        return old

    def _is_older(self, path: str) -> bool:
        with suppress(OSError):
            return os.lstat(path).st_mtime_ns < self.before.taken_at - CLOCK_TICK_NS
        return False


def record_of(run_id: str, camera: Camera) -> Record | None:
    """None if it is lost. The record of a run that was killed is finished first."""
    store = camera.store
    try:
        if data := store.read(f"{run_id}.run"):
            return Record.decode(data)
        if data := store.read(f"{run_id}.open"):
            killed_at = (store.folder / f"{run_id}.open").stat().st_mtime_ns
            return Recording.load(run_id, camera, data).finish(killed_at)
    except (ValueError, TypeError, KeyError):
        pass  # damaged, as by a power cut
    return None


def _folders_of(path: str) -> list[str]:
    """The nearest first."""
    return [str(folder) for folder in Path(path).parents]


def _changed_at(change: Change) -> int:
    """For a file that is gone, the nearest folder gives a time that is no earlier."""
    nearest = next(filter(os.path.lexists, [change.path, *_folders_of(change.path)]))
    return os.lstat(nearest).st_ctime_ns

"""Follows one run from its first change to its end, and works out what it changed.

While the run lasts, `<id>.open` holds its first snapshot and a line for each further file that is
copied or watched, and its modification time is the run's last sign of life. At the end `<id>.run`
replaces it.
"""

import json
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Self

from minikit.common.git import GitError
from minikit.host.undo import watch
from minikit.host.undo.records import (
    CLOCK_TICK_NS,
    MAX_FILE_BYTES,
    STASH,
    Change,
    Record,
    Version,
    folders_of,
    same,
    status_of,
    stored_version,
)
from minikit.host.undo.snapshot import MAX_COPIED_BYTES, Snapshot, Snapshotter

# Ignored files such as .env are copied before the first command, whether or not it names them.
MAX_LONE_FILES = 200
MAX_LONE_FILE_BYTES = 100_000

WAS_IGNORED = "git ignored it before the turn, so it may have been there already"
WAS_MOVED = "it is older than the turn, so it may have been moved here and be the only copy"
IS_REPOSITORY = "it is a git repository"
AFTER_KILL = "it changed after the last step that the killed run recorded"


class Recording:
    """Its methods block, `beat` aside."""

    def __init__(self, run_id: str, snapshotter: Snapshotter, before: Snapshot) -> None:
        self.id = run_id
        self.snapshotter = snapshotter
        self.before = before
        self.latest = before.files  # the newest state known of each file that git sees
        self._folders, self._unseen = set(before.folders), set(before.unseen)
        self._copied: dict[str, Version | None] = {}  # as each was when a call first named it
        self._room = MAX_COPIED_BYTES  # for copies of the files that commands name
        self._new_folders: set[str] = set()
        self._named: set[str] = set()
        self._absent: set[str] = set()  # when first named, so all that is there is the run's own
        self._has_run_command = False
        self._watched: dict[str, str] = {}  # the marks of files that have no copy
        self._is_watching = True  # false for a run that was recorded by an earlier release
        self._editing: list[str] = []  # the files of the last call, if that was an edit
        self._edit_results: dict[str, Version | None] = {}  # of files that nothing else changed
        self._lock = threading.Lock()  # sub-agents make calls side by side

    def save(self) -> None:
        first = vars(self.before) | {"is_watching": True}
        self.snapshotter.store.write(f"{self.id}.open", json.dumps(first).encode() + b"\n")
        for root in self.before.repositories[1:]:
            if os.path.isfile(link := f"{root}/.git"):  # a submodule is not one without it
                self._copy(link)

    @classmethod
    def load(cls, run_id: str, snapshotter: Snapshotter, data: bytes) -> Self:
        first, *lines = map(json.loads, data.split(b"\n")[:-1])  # less a torn last line
        first["files"] = {path: Version(*fields) for path, fields in first["files"].items()}
        is_watching = first.pop("is_watching", False)
        recording = cls(run_id, snapshotter, Snapshot(**first))
        recording._is_watching = is_watching
        for line in lines:
            if isinstance(line, dict):
                recording._watched |= line
            else:
                path, version, folders = line
                recording._copied.setdefault(path, stored_version(version))
                recording._new_folders.update(folders)
        return recording

    def discard(self) -> None:
        """Remove what `save` wrote."""
        (self.snapshotter.store.folder / f"{self.id}.open").unlink(missing_ok=True)

    def beat(self) -> None:
        self.snapshotter.store.touch(f"{self.id}.open")

    # --- Before each call ---

    def before_edit(self, files: Iterable[Path]) -> None:
        with self._lock:
            self._end_edit()
            for file in files:
                self._begin_edit(file)

    def _begin_edit(self, file: Path) -> None:
        try:
            path = os.path.realpath(file)
            status_of(path)
        except (OSError, ValueError):
            return  # the tool will fail too, and say why
        self._copy(path)
        expected = self._edit_results.pop(path, self._original(path))
        if same(expected, self._look(path, expected)):
            self._editing.append(path)

    def before_command(self, named: Iterable[str]) -> None:
        """Ignored files are copied, if there is room. Others that git does not see are watched."""
        with self._lock:
            self._end_edit()
            if not self._has_run_command:
                self._has_run_command = True
                self._guard_ignored_files()
            uncopied = []
            for path in named:
                if path in self._named or path in self._folders or self._is_known(path):
                    continue
                self._named.add(path)
                if not os.path.lexists(path):
                    self._absent.add(path)
                elif self._may_copy(path):
                    self._copy(path)
                else:
                    uncopied.append(path)
            self._watch(watch.marks_for(uncopied))

    def _guard_ignored_files(self) -> None:
        """A script can change files that no call names."""
        sizes = {}
        for path in set(self.before.lone).difference(self.before.caches):
            with suppress(OSError):
                sizes[path] = os.path.getsize(path)
        small = [path for path, size in sizes.items() if size <= MAX_LONE_FILE_BYTES]
        small.sort(key=lambda path: (path.count("/"), sizes[path], path))
        for path in small[:MAX_LONE_FILES]:
            self._copy(path)
        self._watch(watch.marks_of_files(self._unseen.difference(self.before.caches)))

    def _end_edit(self) -> None:
        self._edit_results |= {path: self._look(path, None) for path in self._editing}
        self._editing = []

    def _copy(self, path: str) -> None:
        if path not in self._copied and not path.startswith(self.snapshotter.excluded):
            version = self._copied[path] = self.snapshotter.one(path)
            folders = [folder for folder in folders_of(path) if not os.path.lexists(folder)]
            self._new_folders.update(folders)
            self._log([path, version, folders])
            if path in self._watched and watch.is_intact(path, self._watched[path]):
                self._watched[path] = watch.COPIED
                self._log({path: watch.COPIED})

    def _may_copy(self, path: str) -> bool:
        if not self._was_unseen(path) or not os.path.isfile(path):
            return False
        size = os.path.getsize(path)
        if size > min(self._room, MAX_FILE_BYTES):
            return False
        self._room -= size
        return True

    def _watch(self, marks: dict[str, str]) -> None:
        """The first mark of a file's contents is the one that counts."""
        fresh = {
            path: mark
            for path, mark in marks.items()
            if self._watched.get(path, watch.EXISTS) == watch.EXISTS
            and not self._is_known(path)
            and self._absent.isdisjoint([path, *folders_of(path)])
        }
        if fresh:
            self._watched |= fresh
            self._log(fresh)

    def _log(self, line: object) -> None:
        self.snapshotter.store.append(f"{self.id}.open", json.dumps(line).encode() + b"\n")

    # --- What was there before ---

    def _was_unseen(self, path: str) -> bool:
        """Whether it is in the repository, where it may have been without git's seeing it."""
        return not self._unseen.isdisjoint([path, *folders_of(path)])

    def _was_listed(self, path: str) -> bool:
        """Whether the first snapshot shows what was there, be that nothing."""
        in_repository = not self._folders.isdisjoint(folders_of(path))
        return in_repository and not self._was_unseen(path)

    def _is_known(self, path: str) -> bool:
        is_ours = path.startswith(self.snapshotter.excluded)
        return is_ours or path in self._copied or self._was_listed(path)

    def _original(self, path: str) -> Version | None:
        return self.before.files.get(path) if self._was_listed(path) else self._copied.get(path)

    # --- At the end ---

    def finish(self, killed_at: int | None = None) -> Record:
        self._end_edit()
        try:
            after = self.snapshotter.second(self.before)
        except GitError:  # the run broke the repository; the files known before can still be seen
            after = Snapshot(0)
        changes = sorted(self._changes(after), key=lambda change: change.path)
        if killed_at is not None:
            changes = [
                change._replace(doubt=AFTER_KILL) if _changed_at(change) > killed_at else change
                for change in changes
            ]
        self.snapshotter.secure((change.path, change.before) for change in changes)
        record = Record(
            changes,
            sorted(self._new_folders),
            in_git=bool(after.repositories),
            moved_head=after.reflog_size > self.before.reflog_size,
            was_killed=killed_at is not None,
            lost=self._lost(after) if self._is_watching else None,
            only_edited=[
                change.path
                for change in changes
                if change.after and same(change.after, self._edit_results.get(change.path))
            ],
        )
        self.snapshotter.store.write(f"{self.id}.run", record.encode())
        self.discard()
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
        yield from self._additions({path: after.files[path] for path in appeared})

        for path in self._copied.keys() - self.before.files.keys() - appeared:
            original = self._copied[path]
            if not same(original, new := self._look(path, original)):
                yield Change(path, original, new, in_git=False)

        for path in set(after.repositories) - set(self.before.repositories):
            yield Change(path, None, Version("?", stat.S_IFDIR, 0, 0), True, IS_REPOSITORY)

    def _additions(self, files: dict[str, Version]) -> Iterator[Change]:
        originals = [*self.before.files.values(), *map(self._original, self._copied)]
        old_blobs = {version.id for version in originals if version and version.was_read}
        for path, new in files.items():
            if not self._was_unseen(path):
                is_unique = new.id not in old_blobs and self._is_older(path)
                yield Change(path, None, new, True, WAS_MOVED if is_unique else "")
                self._new_folders.update(takewhile(self._is_new_folder, folders_of(path)))
            elif path not in self._copied:
                yield Change(path, None, new, True, WAS_IGNORED)
            elif not same(self._copied[path], new):
                yield Change(path, self._copied[path], new, in_git=True)

    def _is_new_folder(self, folder: str) -> bool:
        return folder not in self._folders

    def _lost(self, after: Snapshot) -> list[str]:
        """What is gone or overwritten, and has no copy."""
        unseen = (path for path in self._unseen if not self._copied.get(path))
        marks = dict.fromkeys(unseen, watch.EXISTS) | self._watched
        caches = set(self.before.caches)
        lost = {
            _outermost_gone(path)
            for path, mark in marks.items()
            if not path.startswith(self.snapshotter.excluded)
            and not watch.is_intact(path, mark)
            and caches.isdisjoint([path, *folders_of(path)])
        }
        if set(self.before.stashes) - set(after.stashes):
            lost.add(STASH)
        return sorted(lost)

    def _look(self, path: str, old: Version | None) -> Version | None:
        with suppress(PermissionError):
            return self.snapshotter.one(path, old)
        return old

    def _is_older(self, path: str) -> bool:
        with suppress(OSError):
            return os.lstat(path).st_mtime_ns < self.before.taken_at - CLOCK_TICK_NS
        return False


def record_of(run_id: str, snapshotter: Snapshotter) -> Record | None:
    """None if it is lost. The record of a run that was killed is finished first."""
    store = snapshotter.store
    try:
        if data := store.read(f"{run_id}.run"):
            return Record.decode(data)
        if data := store.read(f"{run_id}.open"):
            killed_at = (store.folder / f"{run_id}.open").stat().st_mtime_ns
            return Recording.load(run_id, snapshotter, data).finish(killed_at)
    except (ValueError, TypeError, KeyError):
        pass  # damaged, as by a power cut
    return None


def _outermost_gone(path: str) -> str:
    gone = takewhile(lambda folder: not os.path.lexists(folder), folders_of(path))
    return [path, *gone][-1]


def _changed_at(change: Change) -> int:
    """For a file that is gone, the nearest folder gives a time that is no earlier."""
    nearest = next(filter(os.path.lexists, [change.path, *folders_of(change.path)]))
    return os.lstat(nearest).st_ctime_ns

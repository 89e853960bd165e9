"""Takes a run's first snapshot while the model thinks, where a snapshot is slow.

The user may save a file before the run's first change, and undo must not take that back. So the
folders are watched, and the snapshot counts only if nothing has happened in any of them.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from minikit.common.paths import git_folder, repository_root
from minikit.host.undo.recording import Recording
from minikit.host.undo.records import changed_before
from minikit.host.undo.snapshot import Snapshotter

LARGE_INDEX_BYTES = 200_000  # some 2,000 files, whose snapshot takes 50 ms


def is_worthwhile(cwd: Path) -> bool:
    with suppress(OSError, ValueError):
        if root := repository_root(cwd):
            return (git_folder(root) / "index").stat().st_size > LARGE_INDEX_BYTES
    return False


def _has_changed(folder: str, since: int) -> bool:
    with suppress(OSError):
        return not changed_before(os.lstat(folder), since)
    return True


class HeadStart:
    """Its methods block."""

    def __init__(self, cwd: Path) -> None:
        from minikit.common.watcher import EVERYTHING, Watcher  # ctypes stays off the usual path

        self.recording: Recording | None = None
        self._watcher = Watcher()
        self._watcher.watch(str(cwd), EVERYTHING)
        self._watched = {str(cwd)}

    def take(self, begin: Callable[[Snapshotter], Recording | None], taker: Snapshotter) -> None:
        with suppress(Exception):  # it will come again, and be reported, at the first change
            self.recording = begin(replace(taker, on_folder=self._watch))
        if self.recording:
            self.recording.snapshotter = taker
            before = self.recording.before
            for folder in set(before.folders) - self._watched:  # these were listed unwatched
                self._watch(folder)
                if _has_changed(folder, since=before.taken_at):
                    self._watcher.close()  # so that `claim` cannot tell

    def claim(self) -> Recording | None:
        """The recording, if its snapshot is still true."""
        if self._watcher.changes():
            self.discard()
            return None
        self._watcher.close()
        return self.recording

    def discard(self) -> None:
        self._watcher.close()
        if self.recording:
            self.recording.discard()

    def _watch(self, folder: str) -> None:
        if folder not in self._watched:
            self._watched.add(folder)
            self._watcher.watch(folder, folder)

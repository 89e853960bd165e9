"""Keeps the state of each path just before the agent changes it, and notes what became of it.

A file that is removed or renamed over is kept by a hard link, and one that is written in place by
a copy. One that is only moved needs neither. A change is open until its writer is done with the
path. Whatever happens to the path after that is somebody else's work.
"""

import os
import re
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from minikit.common.boundary import Boundary
from minikit.common.figures import megabytes
from minikit.common.paths import folders_of
from minikit.workspace.undo.records import UNDER_WAY, Log
from minikit.workspace.undo.store import Store, copy_file, link_file
from minikit.workspace.undo.versions import Change, Version, begins_with, is_real, status_of

Kind = Literal["mkdir", "symlink", "write", "remove", "replace", "move", "link", "mode", "read"]
SURE_TICKS = 2  # the kernel's rounding can add one
# Git rewrites these without changing what they say, so undo needs to see how a turn left them.
GIT_POINTERS = r"\.git/(.*/)?(?<!logs/)(index|HEAD|refs/heads/.*)$"
GIT_LOCKS = ("/index.lock", "/HEAD.lock")  # git takes one before it changes what is checked out
SHARED_MAPPING = r"(?m)^\S+ ...s [^/\n]*(/.*)"


class Step(NamedTuple):
    """What is about to happen to one path."""

    kind: Kind  # the two ends of a rename are "move" and "replace"
    path: str
    source: str = ""  # of a "replace"


class TooLargeError(Exception):
    def __init__(self, path: str, size: int) -> None:
        super().__init__(
            f"Undo would have to copy {path} first, and {megabytes(size)} is more than the "
            "setting max_undo_copy_mb allows."
        )
        self.path = path


class Journal:
    """Its methods block, and each holds `lock`. So whoever holds that has stopped all changes."""

    def __init__(self, cwd: Path, store: Store, boundary: Boundary, max_copy_bytes: float) -> None:
        self.cwd = cwd
        self.store = store
        self.lock = threading.RLock()
        self.log: Log | None = None
        self.inside = boundary.worker()  # a confined agent's paths are opened only through this
        self.max_copy_bytes = max_copy_bytes
        self.approved: set[str] = set()  # files to copy, however large they are
        self.processes: Callable[[], Collection[int]] = tuple  # those of the sandbox's commands
        self.open: dict[str, int] = {}  # the thread that last changed each; 0 for a file tool
        self.touched: set[str] = set()  # the paths changed since a snapshot last reset this
        self._numbers: dict[str, int] = {}  # the number of each path's latest change
        self._ticks: dict[str, int] = {}  # each open change's thread had used these at first
        self._originals: dict[tuple[int, int], str] = {}  # the inodes that have no copy yet
        self._hard_links: dict[int, set[str]] = {}  # the paths of each inode that has several
        self._has_all_links = False  # whether the project has been searched for those

    def begin(self, held: dict[str, int] | None = None) -> None:
        """Starts another recording. A file that a command holds open is kept in it at once."""
        with self.lock:
            self.settle()
            held = self.close() | (held or {})
            self.current_log()
            for path, thread in held.items():
                with suppress(TooLargeError):  # nothing can stop a write to an open file
                    self.keep([Step("write", path)], thread)

    def current_log(self) -> Log:
        with self.lock:
            self.log = self.log or self.inside(Log, self.store)
            return self.log

    def close(self) -> dict[str, int]:
        """Ends the recording, and returns the changes that were still open."""
        with self.lock:
            held = self.open
            if self.log:
                with suppress(OSError):
                    self.inside(self._look_at, held)
                self.log.close()
            self.log, self._has_all_links = None, False
            self.open, self._numbers, self._originals, self._hard_links = {}, {}, {}, {}
            return held

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Commands wait meanwhile, and what they do afterwards goes in a new recording."""
        with self.lock:
            self.settle()
            held = self.close()
            try:
                yield
            finally:
                if self.processes():
                    with suppress(OSError):
                        self.begin(held)

    # --- Before a change ---

    def keep(self, steps: Iterable[Step], thread: int = 0, tool: str = "") -> None:
        """If this raises OSError or TooLargeError, the steps must not be taken."""
        with self.lock:
            self.current_log()
            self.inside(self._keep, steps, thread, tool)

    def begin_edit(self, tool: str, files: Iterable[Path], paths: list[str]) -> None:
        """Adds to `paths` those that the edit may change, for `end_edit`, even if it raises."""
        for file in files:
            try:
                path = os.path.realpath(file)
                status_of(path)
            except (OSError, ValueError):
                continue  # the tool will fail too, and say why
            steps = [Step("mkdir", f) for f in folders_of(path) if not os.path.lexists(f)]
            steps.append(Step("write", path))
            paths += [step.path for step in steps]
            self.keep(steps, tool=tool)

    def _keep(self, steps: Iterable[Step], thread: int, tool: str) -> None:
        for kind, path, _ in steps:
            status = status_of(path)
            self._open(path, status, thread, tool)
            if path.endswith(GIT_LOCKS):
                self._note_head(os.path.dirname(path))
            if status is None:
                continue
            if kind in ("write", "mode") and status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                for other, same in self._other_names(status):
                    self._open(other, same, thread, tool)
            if kind in ("write", "remove", "replace"):
                self._keep_bytes(path, status, may_link=kind != "write")

    def _note_head(self, folder: str) -> None:
        from minikit.workspace.undo.repositories import commit_of  # not needed at the start

        assert self.log
        if folder not in (heads := self.log.record.heads):
            self.log.set(heads=heads | {folder: commit_of(folder)})

    def _other_names(self, status: os.stat_result) -> list[tuple[str, os.stat_result]]:
        """A write to a file changes it under each of its hard links."""
        if (status.st_dev, status.st_ino) in self._originals and not self._has_all_links:
            self._has_all_links = True
            for folder, inner, names in os.walk(self.cwd):
                inner[:] = [name for name in inner if Path(folder, name) != self.store.folder]
                for other in (f"{folder}/{name}" for name in names):
                    with suppress(OSError):
                        self._version(other, os.lstat(other))
        found = ((other, status_of(other)) for other in self._hard_links.get(status.st_ino, ()))
        return [(other, it) for other, it in found if it and os.path.samestat(it, status)]

    def _open(self, path: str, status: os.stat_result | None, thread: int, tool: str) -> None:
        assert self.log
        if path not in self.open:
            now, number = self._version(path, status), self._numbers.get(path)
            last = None if number is None else self.log.record.changes[number]
            if number is not None and last and Change(path, last.after, now).is_untouched():
                tool = last.tool if tool else ""
                self.log.update(number, last._replace(after=now, doubt=UNDER_WAY, tool=tool))
            else:
                before = now
                if status and now and not stat.S_ISDIR(now.mode):
                    name = f"{self.log.id}/{len(self.log.record.changes)}"
                    before = now._replace(kept=self._name_for(status, name))
                self._numbers[path] = self.log.add(Change(path, before, now, UNDER_WAY, tool))
        self.open[path] = thread
        self._ticks.pop(path, None)
        self.touched.add(path)

    def _name_for(self, status: os.stat_result, fresh: str) -> str:
        """The names of one file share what is kept of it, and so come back as one file."""
        inode = (status.st_dev, status.st_ino)
        if status.st_nlink == 1 or inode not in self._originals:
            self._originals[inode] = fresh
        return self._originals[inode]

    def _keep_bytes(self, path: str, status: os.stat_result, may_link: bool) -> None:
        inode = (status.st_dev, status.st_ino)
        if inode not in self._originals:
            return  # it has been copied already, or this recording made it
        kept = f"{self.store.recordings}/{self._originals[inode]}"
        if may_link and (link_file(path, kept) or os.path.lexists(kept)):
            return
        if status.st_size > self.max_copy_bytes and path not in self.approved:
            raise TooLargeError(path, status.st_size)
        copy_file(path, kept)
        del self._originals[inode]

    def _version(self, path: str, status: os.stat_result | None) -> Version | None:
        if status and status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            self._hard_links.setdefault(status.st_ino, set()).add(path)
        return Version.of(status) if status else None

    # --- After it ---

    def settle(self) -> None:
        """Closes the changes that commands are done with."""
        with self.lock, suppress(OSError):  # a change that stays open is read as after a kill
            threads = {path: thread for path, thread in self.open.items() if thread}
            if threads and self.log:
                self.log.show_life()
                busy = set(self._in_last_call(threads))
                self._close(threads.keys() - busy.union(*map(_open_for_writing, self.processes())))

    def _in_last_call(self, threads: dict[str, int]) -> Iterator[str]:
        """A thread has finished its call once it sleeps, or has run its own code for a while.

        The clock cannot tell that, since a thread may wait long for a processor or a disk.
        """
        ticks = {thread: _user_ticks(thread) for thread in set(threads.values())}
        for path, thread in threads.items():
            now = ticks[thread]
            if now is not None and now - self._ticks.setdefault(path, now) < SURE_TICKS:
                yield path

    def end_edit(self, paths: Collection[str], has_failed: bool) -> None:
        """A tool that failed has changed nothing, whatever else happened to its file meanwhile."""
        with self.lock, suppress(OSError):
            self._close([path for path in paths if self.open.get(path) == 0], not has_failed)

    def _close(self, paths: Collection[str], has_changed: bool = True) -> None:
        if paths:
            self.inside(self._look_at, paths, has_changed)
        for path in paths:
            del self.open[path]
            self._ticks.pop(path, None)

    def _look_at(self, paths: Iterable[str], has_changed: bool = True) -> None:
        assert self.log
        is_real_folder = cache(is_real)
        for path in paths:
            number = self._numbers[path]
            change = self.log.record.changes[number]
            after = change.after
            with suppress(PermissionError):  # its folder has been closed to us
                if has_changed:
                    after = self._version(path, status_of(path))
            after = after if after and is_real_folder(os.path.dirname(path)) else None
            if after and not stat.S_ISDIR(after.mode) and re.search(GIT_POINTERS, path):
                after = after._replace(kept=f"{self.log.id}/{number}.after")
                with suppress(OSError):
                    copy_file(path, self.store.path_of(after))
            self.log.update(number, change._replace(after=after, doubt=""))

    def look_at_open_changes(self) -> Log:
        """Brings the log up to date. Those that commands are not done with stay open."""
        with self.lock:
            self.settle()
            log = self.current_log()
            self.inside(self._look_at, self.open)
            self.inside(self._drop_needless_copies, log)
            return log

    def _drop_needless_copies(self, log: Log) -> None:
        """Opening a file for writing need not change it, and a removal can fail."""
        for number, change in enumerate(log.record.changes):
            path, before, after = change.path, change.before, change.after
            if not (before and after and before.kept and change.is_untouched()):
                continue
            kept, status = self.store.path_of(before), status_of(path)
            is_quiet = path not in self.open and change.is_current()
            if not (status and is_quiet and os.path.isfile(kept)):
                continue
            if os.path.samefile(path, kept) or begins_with(path, kept):
                os.unlink(kept)
                self._originals[status.st_dev, status.st_ino] = before.kept
            else:  # `cp -p` can leave other bytes with the same size and time
                log.update(number, change._replace(after=after._replace(inode=0)))


# --- What /proc tells of the processes that may be using a file ---


def database_of(path: str) -> str:
    """SQLite keeps parts of a database beside it. Any other file stands for itself."""
    return re.sub(r"-(wal|shm|journal)$", "", path)


def files_in_use() -> set[str]:
    """The files that are open for writing or mapped as shared, as `database_of` names them."""
    found: set[str] = set()
    for process in filter(str.isdigit, _entries("/proc")):
        found.update(_open_for_writing(int(process)))
        with suppress(OSError):
            maps = os.fsdecode(Path(f"/proc/{process}/maps").read_bytes())
            found.update(re.findall(SHARED_MAPPING, maps))
    return set(map(database_of, found))


def _open_for_writing(process: int) -> Iterator[str]:
    for number in _entries(folder := f"/proc/{process}/fd"):
        with suppress(OSError):
            if os.lstat(f"{folder}/{number}").st_mode & stat.S_IWUSR:
                yield os.readlink(f"{folder}/{number}")


def _user_ticks(thread: int) -> int | None:
    """The time that a thread has spent outside the kernel, unless it sleeps or has ended."""
    with suppress(OSError):
        fields = Path(f"/proc/{thread}/task/{thread}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] in (b"R", b"D"):
            return int(fields[11])
    return None


def _entries(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []

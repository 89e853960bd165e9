"""What undo stores: the states of files, the records of runs, and the folder that holds them."""

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from minikit.common.paths import state_folder
from typedefs import Changes

MAX_FILE_BYTES = 20_000_000
CLOCK_TICK_NS = 20_000_000  # file times come from a coarse clock
SECOND_NS = 1_000_000_000

STASH = "an entry of git's stash"  # among what is lost, the one thing that is not a path

FORMAT = 1
DAY_SECONDS = 24 * 3600
KEPT_DAYS = 30
KEPT_BYTES = 2_000_000_000


# --- The state of one file ---


class Version(NamedTuple):
    """A file or a link. Where a version is expected, None means that there is neither."""

    id: str  # git's name for its bytes; for a file that was not read, "?" and its size and time
    mode: int
    inode: int
    stamp: int  # while `stamp_of` gives this, it has not changed; 0 if that cannot be relied on

    @property
    def was_read(self) -> bool:
        return not self.id.startswith("?")

    @property
    def git_mode(self) -> str:
        if stat.S_ISLNK(self.mode):
            return "120000"
        return "100755" if self.mode & stat.S_IXUSR else "100644"


def same(one: Version | None, other: Version | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.id == other.id and one.mode == other.mode


def status_of(path: str) -> os.stat_result | None:
    """None unless it is a file or a link."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode) else None


def stamp(inode: int, size: int, modified_at: int, changed_at: int) -> int:
    return hash((inode & 0xFFFFFFFF, size, modified_at, changed_at))  # git keeps 32 bits of it


def stamp_of(status: os.stat_result) -> int:
    return stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def changed_before(status: os.stat_result, moment: int) -> bool:
    """Whether that is certain, though the file system's clock may count only whole seconds."""
    tick = CLOCK_TICK_NS if status.st_ctime_ns % SECOND_NS else 2 * SECOND_NS
    return status.st_ctime_ns + tick < moment


def version_of(status: os.stat_result, blob: str | None, seen_at: int) -> Version:
    """`seen_at` is a time from before `status` was taken."""
    # A second change within one tick of the file system's clock would leave the same times.
    is_settled = changed_before(status, seen_at)
    name = blob or f"?{status.st_size}@{status.st_mtime_ns}"
    return Version(name, status.st_mode, status.st_ino, stamp_of(status) if is_settled else 0)


def contents(path: str, status: os.stat_result) -> bytes | None:
    """A file's bytes or a link's target. None if it is too large or cannot be read."""
    if status.st_size > MAX_FILE_BYTES:
        return None
    try:
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(os.fsencode(path))
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def blob_id(data: bytes, like: str = "") -> str:
    """A repository names its blobs by SHA-1 or by SHA-256. `like` is a name of the wanted kind."""
    digest = hashlib.new("sha256" if len(like) == 64 else "sha1", usedforsecurity=False)
    digest.update(b"blob %d\0" % len(data))
    digest.update(data)
    return digest.hexdigest()


def is_current(path: str, version: Version | None) -> bool:
    """Whether the file is in just that state now."""
    status = None if is_behind_link(path) else status_of(path)
    if status is None or version is None:
        return status is None and version is None
    data = contents(path, status) if version.was_read else None
    blob = None if data is None else blob_id(data, version.id)
    return same(version, version_of(status, blob, time.time_ns()))


def folders_of(path: str) -> list[str]:
    """The nearest first."""
    folders = []
    while (folder := os.path.dirname(path)) != path:
        folders.append(path := folder)
    return folders


def is_behind_link(path: str) -> bool:
    """Paths are recorded with their folders resolved, so a link on the way has come since."""
    folder = os.path.dirname(path)
    return os.path.realpath(folder) != folder


# --- What one run changed ---


class Change(NamedTuple):
    path: str  # absolute
    before: Version | None
    after: Version | None
    in_git: bool  # whether git sees the file
    doubt: str = ""  # why it would not be safe to take back


@dataclass
class Record:
    changes: list[Change] = field(default_factory=list)
    new_folders: list[str] = field(default_factory=list)
    in_git: bool = False
    moved_head: bool = False
    was_killed: bool = False
    # What it destroyed that is not among its changes. None in records from before this was watched.
    lost: list[str] | None = None
    only_edited: list[str] = field(default_factory=list)  # changed by nothing but the edit tools

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        record = cls(**json.loads(data))
        record.changes = [
            Change(path, stored_version(before), stored_version(after), in_git, doubt)
            for path, before, after, in_git, doubt in record.changes
        ]
        return record

    def not_only_edited(self) -> set[str]:
        return {change.path for change in self.changes}.difference(self.only_edited)

    def by_gits_view(self, cwd: Path) -> Changes:
        view = Changes(available=self.in_git)
        for path, before, after, in_git, _ in self.changes:
            if not in_git:
                continue
            if before is None:
                view.added.append(os.path.relpath(path, cwd))
            elif after is None:
                view.deleted.append(os.path.relpath(path, cwd))
            elif (before.id, before.git_mode) != (after.id, after.git_mode):
                view.modified.append(os.path.relpath(path, cwd))
        return view


def stored_version(fields: Any) -> Version | None:
    return Version(*fields) if fields else None


# --- The private folder ---


class Store:
    """Agents share it without locks: each file appears whole, and a name has one meaning."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.folder = state_folder(environ) / "undo" / f"v{FORMAT}"
        self._kept = self.folder.with_name("kept")

    def make_folder(self, folder: Path) -> None:
        for each in (self.folder.parent.parent, self.folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)

    def new_kept_folder(self) -> Path:
        """A name for the folder of the files that one undo takes away."""
        self.make_folder(self._kept)
        return self._kept / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"

    def journal_path(self, cwd: Path) -> Path:
        return self.folder.with_name("journals") / hashlib.sha256(bytes(cwd)).hexdigest()[:32]

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, data: bytes) -> None:
        self.make_folder(self.folder)
        draft = self.folder / f"{os.urandom(8).hex()}.draft"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            draft.replace(self.folder / name)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    def append(self, name: str, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(self.folder / name, flags, 0o600), "wb") as file:
            file.write(data)

    def touch(self, name: str) -> bool:
        """Whether it is there. If so, it counts as new again."""
        try:
            os.utime(self.folder / name)
        except OSError:
            return False
        return True

    def keep(self, blob: str, data: bytes) -> None:
        if not self.touch(blob):
            self.write(blob, data)

    def prune(self) -> None:
        """Once a day, remove what is old, and then the oldest of what is too much."""
        now = time.time()
        with suppress(FileNotFoundError):
            if now - (self.folder / "pruned").stat().st_mtime < DAY_SECONDS:
                return
        self.write("pruned", b"")
        found = []
        for path in (*self.folder.iterdir(), *self._kept.glob("*")):
            with suppress(FileNotFoundError):
                found.append((now - path.lstat().st_mtime, _size_of(path), path))
        total = 0
        for age, size, path in sorted(found):
            total += size
            if age > KEPT_DAYS * DAY_SECONDS or (total > KEPT_BYTES and age > DAY_SECONDS):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")))

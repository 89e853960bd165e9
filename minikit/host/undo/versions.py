"""Names the state of one file, so that two states can be compared."""

import hashlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 20_000_000
CLOCK_TICK_NS = 20_000_000  # file times come from a coarse clock
SECOND_NS = 1_000_000_000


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


def version_of(status: os.stat_result, blob: str | None, seen_at: int) -> Version:
    """`seen_at` is a time from before `status` was taken."""
    # A second change within one tick of the file system's clock would leave the same times.
    tick = CLOCK_TICK_NS if status.st_ctime_ns % SECOND_NS else 2 * SECOND_NS
    is_settled = status.st_ctime_ns + tick < seen_at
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
    return [str(folder) for folder in Path(path).parents]


def is_behind_link(path: str) -> bool:
    """Paths are recorded with their folders resolved, so a link on the way has come since."""
    folder = os.path.dirname(path)
    return os.path.realpath(folder) != folder

"""The state of one path, and a change from one state to another."""

import hashlib
import os
import stat
from typing import NamedTuple, Self

MAX_BLOB_BYTES = 20_000_000


class Version(NamedTuple):
    """A file, link, pipe or folder. Where a version is expected, None means that there is none."""

    mode: int
    mark: str = ""  # its size and its time; a folder has none
    inode: int = 0
    blob: str = ""  # git's name for its bytes, if they were read
    kept: str = ""  # the name that it has in the store, once something is about to destroy it

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        if stat.S_ISDIR(status.st_mode):
            return cls(status.st_mode)
        return cls(status.st_mode, f"{status.st_size}@{status.st_mtime_ns}", status.st_ino)

    @property
    def size(self) -> int:
        return int(self.mark.partition("@")[0] or 0)

    @property
    def git_mode(self) -> str:
        if stat.S_ISLNK(self.mode):
            return "120000"
        return "100755" if self.mode & stat.S_IXUSR else "100644"


class Change(NamedTuple):
    path: str  # absolute, with no link in its folders
    before: Version | None
    after: Version | None
    doubt: str = ""  # why it would not be safe to take back
    tool: str = ""  # the file tool that made it, unless a command had a part in it
    is_source: bool = False  # git does not ignore it, and it is no cache

    @property
    def old_file(self) -> Version | None:
        return None if is_folder(self.before) else self.before

    @property
    def new_file(self) -> Version | None:
        return None if is_folder(self.after) else self.after

    def is_untouched(self) -> bool:
        """Without blobs, the inode tells apart two files that have the same size and time."""
        before, after = self.before, self.after
        if before and after and not (before.blob and after.blob) and before.inode != after.inode:
            return False
        return same(before, after)

    def shows_in_git(self) -> bool:
        old, new = self.old_file, self.new_file
        return not same_bytes(old, new) or (old and old.git_mode) != (new and new.git_mode)

    def is_current(self) -> bool:
        """Whether the path is still as the change left it."""
        return is_current(self.path, self.after)


def is_folder(version: Version | None) -> bool:
    return version is not None and stat.S_ISDIR(version.mode)


def same_bytes(one: Version | None, other: Version | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.blob == other.blob if one.blob and other.blob else one.mark == other.mark


def same(one: Version | None, other: Version | None) -> bool:
    return same_bytes(one, other) and (one and one.mode) == (other and other.mode)


def status_of(path: str) -> os.stat_result | None:
    """A socket or a device counts as missing, since it cannot be brought back."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    kinds = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
    return status if stat.S_IFMT(status.st_mode) in kinds else None


def version_at(path: str, like: Version | None = None) -> Version | None:
    """What is at the path now. Its bytes are read only if those of `like` were."""
    status = status_of(path)
    if status is None or not is_real(os.path.dirname(path)):
        return None
    data = contents(path) if like and like.blob else None
    blob = blob_id(data, like.blob) if like and data is not None else ""
    return Version.of(status)._replace(blob=blob)


def is_current(path: str, version: Version | None) -> bool:
    return same(version, version_at(path, version))


def contents(path: str) -> bytes | None:
    """A file's bytes or a link's target. Anything else, or too large a file, gives None."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(os.fsencode(path))
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BLOB_BYTES:
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def begins_with(path: str, other: str) -> bool:
    """Whether both are plain files, and the first starts with all the bytes of the second."""
    try:
        if not all(stat.S_ISREG(os.lstat(each).st_mode) for each in (path, other)):
            return False
        with open(path, "rb") as whole, open(other, "rb") as start:
            return all(whole.read(len(part)) == part for part in iter(start.read1, b""))
    except OSError:
        return False


def blob_id(data: bytes, like: str = "") -> str:
    """A repository names its blobs by SHA-1 or by SHA-256. `like` is a name of the wanted kind."""
    digest = hashlib.new("sha256" if len(like) == 64 else "sha1", usedforsecurity=False)
    digest.update(b"blob %d\0" % len(data))
    digest.update(data)
    return digest.hexdigest()


def is_real(folder: str) -> bool:
    """Paths are recorded with their folders resolved, so a link on the way has come since."""
    return os.path.realpath(folder) == folder

"""What /proc tells of the processes that may be using a file."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SHARED_MAPPING = re.compile(r"(?m)^\S+ ...s [^/\n]*(/.*)")
DATABASE_PART = re.compile(r"-(wal|shm|journal)$")


def database_of(path: str) -> str:
    """SQLite keeps parts of a database beside it. Any other file stands for itself."""
    return DATABASE_PART.sub("", path)


def files_in_use() -> set[str]:
    """Those that are open for writing or mapped as shared, as `database_of` names them."""
    found: set[str] = set()
    for process in filter(str.isdigit, _entries("/proc")):
        found.update(open_for_writing(int(process)))
        with suppress(OSError):
            maps = os.fsdecode(Path(f"/proc/{process}/maps").read_bytes())
            found.update(SHARED_MAPPING.findall(maps))
    return set(map(database_of, found))


def open_for_writing(process: int) -> Iterator[str]:
    for number in _entries(folder := f"/proc/{process}/fd"):
        with suppress(OSError):
            if os.lstat(f"{folder}/{number}").st_mode & stat.S_IWUSR:
                yield os.readlink(f"{folder}/{number}")


def user_ticks(thread: int) -> int | None:
    """The time that it has spent outside the kernel. None if it is asleep, or has ended."""
    with suppress(OSError):
        fields = Path(f"/proc/{thread}/task/{thread}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] in (b"R", b"D"):
            return int(fields[11])
    return None


def _entries(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []

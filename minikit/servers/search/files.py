"""The project's files that may be searched, and which of them have changed."""

import ctypes
import errno
import os
import stat
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from minikit.common.encoding import decode
from minikit.common.paths import common_folder, git_folder, repository_root
from minikit.tools.call import Hidden
from minikit.tools.search.scope import Rules

EVERYTHING = ""  # the path of the top folder, which must be among those watched

# From <sys/inotify.h>: modify, attrib, close after writing, moved from, moved to, create and
# delete. The close is the only sign of a write through a memory map.
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
_FOLDER_AND_NO_LINK = 0x1000000 | 0x2000000
_OVERFLOW, _WATCH_ENDED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")
MAX_FILE_BYTES = 1024**2
# A file this new could change again without its times changing.
SETTLING_NANOSECONDS = 2 * 10**9


class Watcher:
    """Linux's inotify. It queues an event before the write returns, so none can be missed.

    Libraries deliver events through a thread, a moment later, which gives no such promise.
    """

    def __init__(self) -> None:
        self._folders: dict[int, str] = {}
        self._descriptor = -1
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None, use_errno=True)
            self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, absolute: str, folder: str) -> None:
        """`folder` is the name by which `changes` is to call it."""
        if self._descriptor < 0:
            return
        mask = _CHANGES | _FOLDER_AND_NO_LINK
        number = self._libc.inotify_add_watch(self._descriptor, os.fsencode(absolute), mask)
        if number >= 0:
            self._folders[number] = folder
        elif ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
            self.close()

    def changes(self) -> set[str]:
        """The paths touched since the last call. When it cannot tell, that is EVERYTHING."""
        if self._descriptor < 0:
            return {EVERYTHING}
        paths = set()
        for number, mask, name in self._events():
            if mask & _OVERFLOW:
                paths.add(EVERYTHING)
            elif mask & _WATCH_ENDED:
                self._folders.pop(number, None)
            elif name and number in self._folders:
                paths.add(os.path.join(self._folders[number], name))
        return paths if EVERYTHING in self._folders.values() else {EVERYTHING}

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with suppress(BlockingIOError):
            while data := os.read(self._descriptor, 65536):
                offset = 0
                while offset < len(data):
                    number, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    yield number, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class Files:
    """Paths are relative to the root. Nothing ignored, hidden or behind a link is listed."""

    def __init__(self, root: Path, hidden: Hidden) -> None:
        self._root = root
        self._hidden = hidden
        self._watcher = Watcher()
        self._rules: dict[str, Rules] = {}  # for each folder that is searched
        self._outer_rules: list[int] = []

    def changed(self) -> list[str]:
        """The files and folders to look at again, each folder before what is in it."""
        paths = {
            os.path.dirname(path) if os.path.basename(path) in (".gitignore", ".git") else path
            for path in self._watcher.changes()
        }
        before, self._outer_rules = self._outer_rules, self._times_of_outer_rules()
        return [EVERYTHING] if EVERYTHING in paths or before != self._outer_rules else sorted(paths)

    def _times_of_outer_rules(self) -> list[int]:
        """Some ignore files lie in no watched folder, so their times are compared."""
        files = [folder / ".gitignore" for folder in self._root.parents]
        times = []
        with suppress(OSError, ValueError):
            if top := repository_root(self._root):
                files.append(common_folder(git_folder(top)) / "info/exclude")
        for file in files:
            with suppress(OSError):
                times.append(file.stat().st_ctime_ns)
        return times

    def stamps(self, top: str) -> Iterator[tuple[str, str]]:
        """Each file at or under `top`, with a stamp of its state. An empty one proves nothing."""
        if top in self._rules:
            inside = os.path.join(top, "")
            kept = (path for path in self._rules if path != top and not path.startswith(inside))
            self._rules = {path: self._rules[path] for path in kept}
        outer = (
            self._rules.get(os.path.dirname(top)) if top else Rules.above(self._root, self._root)
        )
        pending = [(top, outer)] if outer else []
        while pending:
            path, rules = pending.pop()
            absolute = os.path.join(self._root, path) if path else str(self._root)
            with suppress(OSError, UnicodeEncodeError):
                path.encode()  # SQLite holds only valid Unicode
                status = os.lstat(absolute)
                is_folder = stat.S_ISDIR(status.st_mode)
                if path and rules.ignores(absolute, is_folder):
                    continue
                if is_folder and not self._hidden.covers(absolute):
                    self._watcher.watch(absolute, path)  # first, so that no change falls between
                    inner = self._rules[path] = rules.enter(absolute)
                    pending += [(os.path.join(path, name), inner) for name in os.listdir(absolute)]
                elif _is_searchable(status) and not self._hidden.covers_file(absolute):
                    yield path, _stamp(status)

    def text(self, path: str) -> str:
        """Empty if it is binary or gone. Opening step by step follows no link swapped in since."""
        with suppress(OSError), ExitStack() as opened:
            descriptor = None
            for name in (str(self._root), *path.split("/")):
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                descriptor = os.open(name, flags, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
            if descriptor is not None and _is_searchable(status := os.fstat(descriptor)):
                decoded = decode(os.read(descriptor, status.st_size))
                return decoded[0].encode(errors="replace").decode() if decoded else ""
        return ""

    def close(self) -> None:
        self._watcher.close()


def _is_searchable(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES


def _stamp(status: os.stat_result) -> str:
    if time.time_ns() - status.st_ctime_ns < SETTLING_NANOSECONDS:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

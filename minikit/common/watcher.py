"""Tells which entries of some folders have changed."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

EVERYTHING = ""  # the path of the top folder, which must be among those watched

# From <sys/inotify.h>: modify, attrib, close after writing, moved from, moved to, create and
# delete. The close is the only sign of a write through a memory map.
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
_FOLDER_AND_NO_LINK = 0x1000000 | 0x2000000
_OVERFLOW, _WATCH_ENDED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")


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

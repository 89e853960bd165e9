"""The system calls that change files, and what a stopped one is about to do."""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from minikit.common.kernel import IS_ARM
from minikit.common.paths import MAX_LINKS
from minikit.workspace.sandbox.layout import Layout
from minikit.workspace.undo.journal import Kind, Step

# Each call has its numbers on x86_64 and on aarch64, what it does, and a letter for each argument:
#   d  a folder's descriptor    p  a path    f  flags    -  any other
# A `d` with no path is the file itself.
CALLS: dict[str, tuple[int, int | None, Kind, str]] = {
    "open": (2, None, "write", "pf"),
    "openat": (257, 56, "write", "dpf"),
    "openat2": (437, 437, "write", "dpf"),
    "creat": (85, None, "write", "p"),
    "truncate": (76, 45, "write", "p"),
    "mknod": (133, None, "write", "p"),
    "mknodat": (259, 33, "write", "dp"),
    "unlink": (87, None, "remove", "p"),
    "unlinkat": (263, 35, "remove", "dp"),
    "rmdir": (84, None, "remove", "p"),
    "rename": (82, None, "move", "pp"),
    "renameat": (264, 38, "move", "dpdp"),
    "renameat2": (316, 276, "move", "dpdpf"),
    "mkdir": (83, None, "mkdir", "p"),
    "mkdirat": (258, 34, "mkdir", "dp"),
    "symlink": (88, None, "symlink", "-p"),
    "symlinkat": (266, 36, "symlink", "-dp"),
    "link": (86, None, "link", "pp"),
    "linkat": (265, 37, "link", "dpdpf"),
    "chmod": (90, None, "mode", "p"),
    "fchmod": (91, 52, "mode", "d"),
    "fchmodat": (268, 53, "mode", "dp"),
    "fchmodat2": (452, 452, "mode", "dp-f"),
    "setxattr": (188, 5, "mode", "p"),  # an ACL sets the mode too
    "fsetxattr": (190, 7, "mode", "d"),
    "utime": (132, None, "mode", "p"),
    "utimes": (235, None, "mode", "p"),
    "utimensat": (280, 88, "mode", "dp-f"),
}
CONNECT, BIND, KILL = (203, 200, 129) if IS_ARM else (42, 49, 62)
LEAVING: dict[Kind, Kind] = {"move": "remove", "replace": "remove", "link": "write"}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW = -100, 0x100, 0x400
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
PATH_BYTES, ADDRESS_BYTES = 4096, 128
ONE, NO_FLAGS, SPAN = ctypes.c_long(1), ctypes.c_long(0), struct.Struct("PN")

Place = tuple[int | None, int | None]  # the arguments with a folder's descriptor and with a name


class Form(NamedTuple):
    """It gives the positions of one call's arguments."""

    name: str
    kind: Kind
    flags: int | None
    paths: list[Place]


def _form(name: str, kind: Kind, letters: str) -> Form:
    paths = [
        (at.start() if at[0][0] == "d" else None, at.end() - 1 if at[0][-1] == "p" else None)
        for at in re.finditer("dp|d|p", letters)
    ]
    return Form(name, kind, letters.index("f") if "f" in letters else None, paths)


FORMS = {
    number: _form(name, kind, letters)
    for name, (on_x86, on_arm, kind, letters) in CALLS.items()
    if (number := on_arm if IS_ARM else on_x86)
}


class Reader:
    """Reads stopped calls, one at a time, and resolves their paths as their processes see them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._matters = layout.watches
        self._read_memory = ctypes.PyDLL(None, use_errno=True).process_vm_readv
        self._buffer = ctypes.create_string_buffer(PATH_BYTES)
        self._span = SPAN.pack(ctypes.addressof(self._buffer), PATH_BYTES)
        # Folders with no link in their paths. Clear it whenever one may have become a link.
        self.real_folders: set[str] = set()

    def steps(self, thread: int, number: int, arguments: Sequence[int]) -> list[Step]:
        """Lists the steps on watched paths. A call that plainly must fail has none."""
        name, kind, at, places = FORMS[number]
        flags = 0 if at is None else arguments[at]
        if name == "openat2":
            flags = int.from_bytes(self._read(thread, flags).raw[:8], "little")
        if is_open := name.startswith("open"):
            follows = not flags & os.O_NOFOLLOW
        elif kind == "link":
            follows = bool(flags & AT_SYMLINK_FOLLOW)
        else:
            follows = kind in ("write", "mode") and not flags & AT_SYMLINK_NOFOLLOW
        path = self._path(thread, arguments, places[0], follows)
        if is_open and not flags & WRITING:
            is_file = self._layout.hides(path) and stat.S_ISREG(_mode_of(path))
            return [Step("read", path)] if is_file and not flags & os.O_PATH else []
        self._layout.notice(path)
        if len(places) == 1:
            if kind == "symlink":
                self.real_folders.clear()
            works = self._matters(path) and _can_work(kind, path, flags if is_open else None)
            return [Step(kind, path)] if works else []

        target = self._path(thread, arguments, places[1], False)
        self._layout.notice(target)
        if flags & RENAME_EXCHANGE or not stat.S_ISREG(_mode_of(f"/proc/{thread}/root{path}")):
            self.real_folders.clear()
        if not self._matters(path) and not self._matters(target):
            return []
        steps = _link(path, target) if kind == "link" else _move(path, target, flags)
        if not self._layout.covers(target):  # under that name it could be changed unseen
            steps = self._leaving(steps)
        return [step for step in steps if self._matters(step.path)]

    def _leaving(self, steps: Iterator[Step]) -> Iterator[Step]:
        """A file that moves out lives on, so a hard link would not keep it. A write has it copied.

        With mounts, such a rename fails, and the program copies the file itself.
        """
        for kind, path, _ in steps:
            if kind == "move" and not self._layout.has_mounts and stat.S_ISREG(_mode_of(path)):
                yield Step("write", path)
            yield Step(LEAVING[kind], path)

    def address(self, thread: int, arguments: Sequence[int]) -> bytes:
        """Reads the address that was given to `connect` or `bind`."""
        return self._read(thread, arguments[1]).raw[: min(arguments[2] & 0xFFFF, ADDRESS_BYTES)]

    def real_path(self, thread: int, name: str) -> str:
        start = "" if name.startswith("/") else os.readlink(f"/proc/{thread}/cwd").rstrip("/")
        return self._resolve(thread, start, name, follows=True)

    def _read(self, thread: int, address: int) -> "ctypes.Array[ctypes.c_char]":
        """It stops short at the end of the process's memory."""
        theirs = SPAN.pack(address, PATH_BYTES)
        if self._read_memory(thread, self._span, ONE, theirs, ONE, NO_FLAGS) < 0:
            raise OSError(ctypes.get_errno(), "the command's memory cannot be read")
        return self._buffer

    def _path(self, thread: int, arguments: Sequence[int], place: Place, follows: bool) -> str:
        at, named = place
        address = 0 if named is None else arguments[named]
        name = os.fsdecode(self._read(thread, address).value) if address else ""
        start = ""
        if not name.startswith("/"):
            descriptor = AT_FDCWD if at is None else ctypes.c_int(arguments[at]).value
            try:
                link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
                start = os.readlink(f"/proc/{thread}/{link}").rstrip("/")
            except FileNotFoundError:
                raise OSError(errno.EBADF, "no such descriptor") from None
        elif (folder := name.rpartition("/")[0]) in self.real_folders:
            start, name = folder, name[len(folder) + 1 :]
        return self._resolve(thread, start, name, follows)

    def _resolve(self, thread: int, path: str, name: str, follows: bool) -> str:
        """We have another /tmp and another /proc, so links are read through the thread's root."""
        parts, links = name.split("/")[::-1], 0
        while parts and links < MAX_LINKS:
            part = parts.pop()
            if part in ("", ".", ".."):
                path = path.rpartition("/")[0] if part == ".." else path
                continue
            inner = f"{path}/{part}"
            if inner in ("/proc/self", "/proc/thread-self"):
                path = "/proc/self"
            elif inner in self.real_folders or not (follows or any(parts)):
                path = inner
            elif target := self._target(thread, inner, is_folder=any(parts)):
                parts += target.split("/")[::-1]
                path, links = "" if target.startswith("/") else path, links + 1
            else:
                path = inner
        return self._layout.home.mounted_copy.in_copy(path)

    def _target(self, thread: int, path: str, is_folder: bool) -> str:
        """Where the link leads. It is empty if the path is no link."""
        own = path.removeprefix("/proc/self/")
        try:
            return os.readlink(f"/proc/{thread}/{f'root{path}' if own == path else own}")
        except OSError as error:
            if is_folder and error.errno == errno.EINVAL and own == path:
                self.real_folders.add(path)
            return ""


def status_field(thread: int, name: bytes) -> int:
    """Reads a number from its status in /proc. It is 0 if the thread has gone."""
    with suppress(OSError), open(f"/proc/{thread}/status", "rb") as file:
        return int(file.read().split(b"\n%s:" % name)[1].split()[0])
    return 0


def _mode_of(path: str) -> int:
    """0 if there is nothing there that we can see."""
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


def _can_work(kind: Kind, path: str, open_flags: int | None) -> bool:
    mode = _mode_of(path)
    if kind in ("remove", "mode"):
        return bool(mode)
    if mode:
        is_exclusive = open_flags and open_flags & os.O_CREAT and open_flags & os.O_EXCL
        is_writing = open_flags is None or open_flags & WRITING
        return kind == "write" and stat.S_ISREG(mode) and bool(is_writing) and not is_exclusive
    may_create = open_flags is None or open_flags & os.O_CREAT
    return bool(may_create)


def _link(source: str, target: str) -> Iterator[Step]:
    if not _mode_of(target):
        if _mode_of(source):
            yield Step("link", source)
        yield Step("replace", target, source)


def _move(source: str, target: str, flags: int) -> Iterator[Step]:
    if flags & RENAME_NOREPLACE and _mode_of(target):
        return
    for old, new in [(source, target), (target, source)][: 2 if flags & RENAME_EXCHANGE else 1]:
        for name in _tree(old):
            yield Step("move", old + name)
            yield Step("replace", new + name, old + name)


def _tree(top: str, name: str = "") -> Iterator[str]:
    """What is to be added to `top` to name it, and each thing in it."""
    if mode := _mode_of(top + name):
        yield name
        for entry in os.listdir(top + name) if stat.S_ISDIR(mode) else ():
            yield from _tree(top, f"{name}/{entry}")

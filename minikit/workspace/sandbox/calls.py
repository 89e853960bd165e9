"""The filters that refuse or stop system calls, and what a stopped call is about to do."""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from minikit.common.kernel import IS_ARM
from minikit.common.paths import MAX_LINKS
from minikit.workspace.sandbox.backends import UNIX_SOCKET_ABI, Backend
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
    """It is 0 if there is nothing there that we can see."""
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
    """Names `top` and each thing in it, by what must be added to the path of `top`."""
    if mode := _mode_of(top + name):
        yield name
        for entry in os.listdir(top + name) if stat.S_ISDIR(mode) else ():
            yield from _tree(top, f"{name}/{entry}")


# --- The filters, for what neither mounts nor Landlock can do ---

NATIVE = 0xC00000B7 if IS_ARM else 0xC000003E
SOCKET, SOCKETPAIR, IOCTL = (198, 199, 29) if IS_ARM else (41, 53, 16)
SENDTO, SENDMSG, SENDMMSG = (206, 211, 269) if IS_ARM else (44, 46, 307)
PTRACE, PROCESS_VM_WRITEV = (117, 271) if IS_ARM else (101, 311)
ADD_KEY, REQUEST_KEY, KEYCTL = (217, 218, 219) if IS_ARM else (248, 249, 250)
PIDFD_SEND_SIGNAL, IO_URING_SETUP = 424, 425
FIRST_X32_NUMBER = 0x40000000

LOAD, AND, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT, SECOND_ARGUMENT, THIRD_ARGUMENT = 0, 4, 16, 24, 32
ALLOW, NOTIFY, FAIL, KILL_PROCESS = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000

AF_UNIX, AF_INET, AF_INET6, AF_NETLINK, NETLINK_ROUTE = 1, 2, 10, 16, 0
SOCK_STREAM, SOCK_SEQPACKET, SOCK_TYPE_MASK = 1, 5, 0xF
IPPROTO_TCP, MSG_FASTOPEN = 6, 0x20000000
TIOCSTI, TIOCLINUX = 0x5412, 0x541C

Program = list[bytes]


@cache
def refusing_filter(backend: Backend, has_listener: bool) -> bytes:
    """It refuses what neither the back end nor the listener can confine.

    A listener can judge the sockets that reach others only by `connect`.
    """
    inet, unix = backend.has_namespaces, backend.abi >= UNIX_SOCKET_ABI
    allow, deny = _step(RETURN, ALLOW), _step(RETURN, FAIL | errno.EPERM)
    absent = _step(RETURN, FAIL | errno.ENOSYS)
    no_network = _step(RETURN, FAIL | errno.ENETUNREACH)
    tcp = _switch(THIRD_ARGUMENT, {0: allow, IPPROTO_TCP: allow}, no_network)
    only_tcp = _switch(SECOND_ARGUMENT, {SOCK_STREAM: tcp}, no_network, SOCK_TYPE_MASK)
    internet = allow if inet else only_tcp if has_listener else no_network
    # A datagram socket can be pointed at any other, even if it is one of a pair.
    only_streams = _switch(
        SECOND_ARGUMENT, {SOCK_STREAM: allow, SOCK_SEQPACKET: allow}, deny, SOCK_TYPE_MASK
    )
    families = {
        AF_UNIX: allow if unix else only_streams if has_listener else deny,
        AF_INET: internet,
        AF_INET6: internet,
        AF_NETLINK: _switch(THIRD_ARGUMENT, {NETLINK_ROUTE: allow}, deny),  # to list interfaces
    }

    def sending(flags_at: int) -> Program:
        """Fast open connects without a call to `connect`."""
        return allow if inet else _if_any_bit(flags_at, MSG_FASTOPEN, deny, allow)

    rules = {
        SOCKET: _switch(FIRST_ARGUMENT, families, deny),
        SOCKETPAIR: _switch(FIRST_ARGUMENT, {AF_UNIX: allow if unix else only_streams}, deny),
        SENDTO: sending(3),
        SENDMSG: sending(2),
        SENDMMSG: sending(3),
        PIDFD_SEND_SIGNAL: allow if backend.confines_signals else absent,  # `kill` remains
        IOCTL: _switch(SECOND_ARGUMENT, {TIOCSTI: deny, TIOCLINUX: deny}, allow),  # fake typing
        # Without Landlock, one command could take over another that has more rights.
        PTRACE: allow if backend.abi else deny,
        PROCESS_VM_WRITEV: allow if backend.abi else deny,
        ADD_KEY: absent,
        REQUEST_KEY: absent,
        KEYCTL: absent,
        IO_URING_SETUP: absent,  # it can make sockets unseen by this filter
    }
    others = _step(IF_AT_LEAST, FIRST_X32_NUMBER, skip_if_not=1) + absent + allow
    native = _switch(NUMBER, rules, others)
    foreign = _step(RETURN, KILL_PROCESS)
    return b"".join(_switch(ARCHITECTURE, {NATIVE: native}, foreign))


@cache
def listening_filter(backend: Backend, hides_files: bool) -> bytes:
    """It stops each call that changes a file, and the others that the back end cannot judge.

    The first filter has checked the architecture.
    """
    allow, notify = _step(RETURN, ALLOW), _step(RETURN, NOTIFY)
    rules = {
        CONNECT: allow if backend.has_namespaces and backend.abi >= UNIX_SOCKET_ABI else notify,
        BIND: allow if backend.has_namespaces else notify,
        KILL: allow if backend.confines_signals else _switch(SECOND_ARGUMENT, {0: allow}, notify),
    }
    for number, (name, _, at, _) in FORMS.items():
        rules[number] = notify
        if at and name in ("open", "openat") and not hides_files:
            rules[number] = _if_any_bit(at, WRITING, notify, allow)
    return b"".join(_switch(NUMBER, rules, allow))


def _if_any_bit(argument: int, bits: int, then: Program, otherwise: Program) -> Program:
    loading = _step(LOAD, FIRST_ARGUMENT + 8 * argument)
    return loading + _step(IF_ANY_BIT, bits, skip_if_not=len(then)) + then + otherwise


def _step(operation: int, value: int, skip_if_not: int = 0) -> Program:
    return [struct.pack("HBBI", operation, 0, skip_if_not, value)]


def _switch(field: int, cases: dict[int, Program], otherwise: Program, mask: int = 0) -> Program:
    """Every branch must end by returning."""
    program = _step(LOAD, field) + (_step(AND, mask) if mask else [])
    for value, branch in cases.items():
        program += _step(IF_EQUAL, value, skip_if_not=len(branch)) + branch
    return program + otherwise

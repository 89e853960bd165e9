"""Judges connections and signals, where neither a namespace nor Landlock can."""

import ctypes
import errno
import os
import socket
import stat
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from minikit.common.paths import is_within
from minikit.workspace.sandbox.guard import Bounds
from minikit.workspace.sandbox.view import entry_of_tmp

LIBC = ctypes.CDLL(None, use_errno=True)
PIDFD_GETFD = ctypes.c_long(438)


def sockets_of(processes: Collection[int]) -> set[int]:
    """The inodes of those that they hold."""
    found = set()
    for process in processes:
        with suppress(OSError), os.scandir(f"/proc/{process}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    if (target := os.readlink(descriptor)).startswith("socket:["):
                        found.add(int(target[8:-1]))
    return found


def path_in(address: bytes) -> str:
    """Empty unless it is the address of a Unix socket that is a file."""
    is_unix = _family(address) == socket.AF_UNIX
    return os.fsdecode(address[2:].partition(b"\0")[0]) if is_unix else ""


class Sockets:
    """Its methods block. They raise the error that the command is to get."""

    def __init__(
        self,
        processes: Callable[[], Collection[int]],
        may_use_port: Callable[[int, bool], bool],
        claims: Callable[[str], bool],
    ) -> None:
        """`may_use_port` is given a port of this machine, and whether it is plan mode."""
        self._processes = processes
        self._may_use_port = may_use_port
        self._claims = claims

    def connect(self, bounds: Bounds, thread: int, number: int, address: bytes, path: str) -> bool:
        """We connect its socket ourselves, so that it cannot change the address once checked.

        False if we may not take the socket, as in a container. The call must then go on.
        """
        self._check(bounds, thread, address, path)
        with ExitStack() as held:

            def hold(descriptor: int) -> int:
                held.callback(os.close, descriptor)
                return descriptor

            try:
                process = hold(os.pidfd_open(_process_of(thread)))
                taken = hold(_checked(LIBC.syscall(PIDFD_GETFD, process, number, 0)))
            except OSError as error:
                if error.errno == errno.EBADF or bounds.is_confined:
                    raise
                return False
            if path:
                file = hold(os.open(f"/proc/{thread}/root", os.O_PATH))
                for name in path.split("/")[1:]:
                    file = hold(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=file))
                if stat.S_ISLNK(os.fstat(file).st_mode):
                    raise OSError(errno.ELOOP, path)
                address = address[:2] + b"/proc/self/fd/%d\0" % file
            _checked(LIBC.connect(taken, address, len(address)))
        return True

    def _check(self, bounds: Bounds, thread: int, address: bytes, path: str) -> None:
        family = _family(address)
        if path:
            os.lstat(f"/proc/{thread}/root{path}")
            entry = None if bounds.has_mounts else entry_of_tmp(path)
            is_own = entry and entry not in bounds.lent and self._claims(entry)
            if not is_own and not is_within(path, bounds.sockets):
                raise OSError(errno.EACCES, path)
        elif bounds.has_mounts:
            return  # all other addresses are those of the sandbox's own network
        elif family == socket.AF_UNIX:
            if _abstract_sockets(address[2:]).isdisjoint(sockets_of(self._processes())):
                raise OSError(errno.ECONNREFUSED, "no command listens there")
        elif family in (socket.AF_INET, socket.AF_INET6):
            packed = address[4:8] if family == socket.AF_INET else address[8:24]
            host = ip_address(packed)
            host = (isinstance(host, IPv6Address) and host.ipv4_mapped) or host
            if not host.is_loopback and not host.is_unspecified:
                raise OSError(errno.ENETUNREACH, "other hosts are reached through the proxy")
            if not self._may_use_port(int.from_bytes(address[2:4]), bounds.is_dry_run):
                raise OSError(errno.ECONNREFUSED, "no allowed server listens there")

    def check_signal(self, target: int) -> None:
        """`target` is as `kill` takes it: a process, a group, or 0 for the caller's own group."""
        own = self._processes()
        groups = set()
        for process in own if target < 0 else ():
            with suppress(OSError):
                groups.add(-os.getpgid(process))
        # A child that has exited is not among them, and programs signal those too.
        if target and target not in {*own, *groups} and _parent_of(target) not in own:
            if target != -1:
                os.kill(target, 0)
            raise OSError(errno.EPERM, "it is not one of the agent's")


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _status(thread: int, field: bytes) -> int:
    return int(Path(f"/proc/{thread}/status").read_bytes().split(b"\n%s:" % field)[1].split()[0])


def _process_of(thread: int) -> int:
    return _status(thread, b"Tgid")


def _parent_of(process: int) -> int | None:
    with suppress(OSError):
        return _status(process, b"PPid")
    return None


def _abstract_sockets(name: bytes) -> set[int]:
    """The inodes of those with this name."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    return {int(row[6]) for row in rows if row[7:] == [name.replace(b"\0", b"@")]}

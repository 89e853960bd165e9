"""Answers the system calls that the sandbox's filter has stopped: go on, or fail.

A call goes on only after the guard has passed it and the journal has kept what it will change. If
the agent dies, the kernel fails every such call.
"""

import ctypes
import errno
import fcntl
import os
import select
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from minikit.common import kernel
from minikit.workspace.network.sockets import sockets_of
from minikit.workspace.sandbox.calls import BIND, CONNECT, KILL, Reader, status_field
from minikit.workspace.sandbox.guard import Guard, Refusal
from minikit.workspace.sandbox.layout import Layout, entry_of_tmp
from minikit.workspace.undo.journal import Journal, Step, TooLargeError

RECEIVE, SEND, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
GO_ON, WAKE_ON_SAME_CORE = 1, 1
REQUEST, RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
# Open changes are looked at after so much quiet, and in any case this often.
QUIET_MS, SETTLE_SECONDS = 20, 1
MAX_REFUSALS = 3  # that are named after one command


class Listener:
    """A sandbox has one. Commands with one layout share a filter, and so a thread here."""

    def __init__(
        self,
        journal: Journal,
        ask: Callable[[str], bool],
        may_use_port: Callable[[int, bool], bool],
    ) -> None:
        """Both functions block. The second is given a port, and whether it is a dry run."""
        self._may_use_port = may_use_port
        self._journal = journal
        self._ask = ask
        self._guards: set[Guard] = set()
        self._answers: dict[str, bool] = {}  # by the question
        self._refusals: list[str] = []

    def listen(self, layout: Layout, descriptor: int) -> None:
        """Answers until the last process that has this filter has ended."""
        threading.Thread(target=self._serve, args=(descriptor, layout), daemon=True).start()

    def before_command(self) -> None:
        """An answer holds for one command."""
        self._answers = {}
        for guard in list(self._guards):
            guard.look_again()

    def take_refusals(self) -> list[str]:
        taken, self._refusals = self._refusals, []
        return taken

    def _serve(self, descriptor: int, layout: Layout) -> None:
        guard = Guard(layout, self._journal.inside)
        reader = Reader(layout)
        with suppress(OSError):  # it needs Linux 6.6
            fcntl.ioctl(descriptor, SET_FLAGS, WAKE_ON_SAME_CORE)
        self._guards.add(guard)
        try:
            for request in self._requests(descriptor, reader):
                self._answer(descriptor, request, reader, guard)
        finally:
            self._guards.discard(guard)
            os.close(descriptor)

    def _requests(self, descriptor: int, reader: Reader) -> Iterator[tuple[int, ...]]:
        waiting, journal = select.poll(), self._journal
        waiting.register(descriptor, select.POLLIN)
        timeout, settled_at = QUIET_MS, time.monotonic()
        while True:
            events = waiting.poll(timeout if journal.open or reader.real_folders else None)
            if not events or time.monotonic() - settled_at > SETTLE_SECONDS:
                reader.real_folders.clear()  # we do not hear of the user's changes
                journal.settle()
                settled_at = time.monotonic()
            timeout = QUIET_MS if events else min(2 * timeout, 1000 * SETTLE_SECONDS)
            if events and not events[0][1] & select.POLLIN:
                return
            if events:
                try:
                    request = fcntl.ioctl(descriptor, RECEIVE, bytes(REQUEST.size))
                except (FileNotFoundError, InterruptedError):  # a signal has taken the call back
                    continue
                yield REQUEST.unpack(request)

    def _answer(
        self, descriptor: int, request: tuple[int, ...], reader: Reader, guard: Guard
    ) -> None:
        key, thread, _, number = request[:4]
        steps: list[Step] = []
        try:
            if number in (CONNECT, BIND):
                return self._use_socket(descriptor, request, reader, guard.layout)
            if number == KILL:
                self._check_signal(ctypes.c_int(request[6]).value)
                return _send(descriptor, key, 0)
            seen = reader.steps(thread, number, request[6:])
            for step in seen:
                for refusal in guard.objections(step, thread):
                    self._put_to_user(refusal)
            steps = [s for s in seen if s.kind != "read" and guard.layout.covers(s.path)]
            while steps and guard.layout.is_recorded:
                try:
                    with self._journal.lock:  # so that the change is not settled before it is made
                        self._journal.keep(steps, thread)
                        return _send(descriptor, key, 0)
                except TooLargeError as large:
                    self._put_to_user(Refusal(str(large), question=large.path))
                    self._journal.approved.add(large.path)
            _send(descriptor, key, 0)
        except Refusal as refusal:
            self._refuse(refusal.reason)
            _send(descriptor, key, errno.EACCES)
        except Exception as error:  # whatever it is, the call must not go on, nor wait for ever
            code = getattr(error, "errno", None) or errno.EIO
            if steps and code not in (errno.ENAMETOOLONG, errno.ELOOP):
                self._refuse(f"Undo could not keep {steps[0].path}: {error}.")
            _send(descriptor, key, code)

    def _put_to_user(self, refusal: Refusal) -> None:
        """Raises it, unless the user lifts it."""
        if refusal.question and refusal.question not in self._answers:
            self._answers[refusal.question] = self._ask(refusal.reason)
        if not self._answers.get(refusal.question):
            raise refusal

    def _refuse(self, reason: str) -> None:
        if reason and reason not in self._refusals and len(self._refusals) < MAX_REFUSALS:
            self._refusals.append(reason)

    # --- Connections and signals, where neither a namespace nor Landlock judges them ---

    def _use_socket(
        self, descriptor: int, request: tuple[int, ...], reader: Reader, layout: Layout
    ) -> None:
        """A connection gets a thread, since it may wait for a busy server or for the user."""
        key, thread = request[:2]
        address = reader.address(thread, request[6:])
        name = os.fsdecode(address[2:].partition(b"\0")[0])
        path = reader.real_path(thread, name) if name and _family(address) == socket.AF_UNIX else ""
        if request[3] == BIND:
            if entry_of_tmp(path):
                layout.home.claims(path)
            _send(descriptor, key, 0)
            return
        number, own = ctypes.c_int(request[6]).value, os.dup(descriptor)

        def connect() -> None:
            try:
                self._check_address(layout, thread, address, path)
                _send(own, key, 0, _connect_for(thread, number, address, path, layout.is_confined))
            except Exception as error:
                _send(own, key, getattr(error, "errno", None) or errno.EINVAL)
            finally:
                os.close(own)

        threading.Thread(target=connect, daemon=True).start()

    def _check_address(self, layout: Layout, thread: int, address: bytes, path: str) -> None:
        """It raises the error that the command is to get."""
        family = _family(address)
        if path:
            os.lstat(f"/proc/{thread}/root{path}")
            if not layout.may_use_socket(path):
                raise OSError(errno.EACCES, path)
        elif layout.has_mounts:
            return  # all other addresses are those of the sandbox's own network
        elif family == socket.AF_UNIX:
            if _abstract_sockets(address[2:]).isdisjoint(sockets_of(self._journal.processes())):
                raise OSError(errno.ECONNREFUSED, "no command listens there")
        elif family in (socket.AF_INET, socket.AF_INET6):
            packed = address[4:8] if family == socket.AF_INET else address[8:24]
            host = ip_address(packed)
            host = (isinstance(host, IPv6Address) and host.ipv4_mapped) or host
            if not host.is_loopback and not host.is_unspecified:
                raise OSError(errno.ENETUNREACH, "other hosts are reached through the proxy")
            if not self._may_use_port(int.from_bytes(address[2:4]), layout.is_dry_run):
                raise OSError(errno.ECONNREFUSED, "no allowed server listens there")

    def _check_signal(self, target: int) -> None:
        """`target` is as `kill` takes it: a process, a group, or 0 for the caller's own group."""
        own = self._journal.processes()
        groups = set()
        for process in own if target < 0 else ():
            with suppress(OSError):
                groups.add(-os.getpgid(process))
        # A child that has exited is not among them, and programs signal those too.
        if target and target not in {*own, *groups} and status_field(target, b"PPid") not in own:
            if target != -1:
                os.kill(target, 0)
            raise OSError(errno.EPERM, "it is not one of the agent's")


def _connect_for(thread: int, number: int, address: bytes, path: str, is_needed: bool) -> bool:
    """We connect its socket ourselves, so that it cannot change the address once checked.

    False if we may not take the socket, as in a container. The call must then go on.
    """
    with ExitStack() as held:

        def hold(descriptor: int) -> int:
            held.callback(os.close, descriptor)
            return descriptor

        try:
            process = hold(os.pidfd_open(status_field(thread, b"Tgid")))
            taken = hold(kernel.call("pidfd_getfd", process, number, 0))
        except OSError as error:
            if error.errno == errno.EBADF or is_needed:
                raise
            return False
        if path:
            file = hold(os.open(f"/proc/{thread}/root", os.O_PATH))
            for name in path.split("/")[1:]:
                file = hold(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=file))
            if stat.S_ISLNK(os.fstat(file).st_mode):
                raise OSError(errno.ELOOP, path)
            address = address[:2] + b"/proc/self/fd/%d\0" % file
        kernel.call("connect", taken, address, len(address))
    return True


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _abstract_sockets(name: bytes) -> set[int]:
    """The inodes of the abstract sockets with this name."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    return {int(row[6]) for row in rows if row[7:] == [name.replace(b"\0", b"@")]}


def _send(descriptor: int, key: int, error: int, is_done: bool = False) -> None:
    flags = 0 if error or is_done else GO_ON
    with suppress(FileNotFoundError):  # the caller has been killed
        fcntl.ioctl(descriptor, SEND, RESPONSE.pack(key, 0, -error, flags))

"""Answers the system calls that the sandbox's filter has stopped: go on, or fail.

A call goes on only after the guard has passed it and the journal has kept what it will change. If
the agent dies, the kernel fails every such call.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from minikit.workspace.sandbox.calls import BIND, CONNECT, KILL, Reader
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.guard import Bounds, Guard, Refusal
from minikit.workspace.sandbox.sockets import Sockets, path_in
from minikit.workspace.sandbox.view import entry_of_tmp
from minikit.workspace.undo.journal import Journal, Step, TooLargeError

RECEIVE, SEND, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
GO_ON, WAKE_ON_SAME_CORE = 1, 1
REQUEST, RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
# Open changes are looked at after so much quiet, and in any case this often.
QUIET_MS, SETTLE_SECONDS = 20, 1
MAX_REFUSALS = 3  # that are named after one command


class Listener:
    """One for a sandbox. Commands that are confined alike share a filter, and so a thread here."""

    def __init__(
        self,
        journal: Journal,
        named: NamedPaths,
        environ: Mapping[str, str],
        ask: Callable[[str], bool],
        may_use_port: Callable[[int, bool], bool],
        claims: Callable[[str], bool],
    ) -> None:
        """`ask` blocks until the user has answered, and is false if there is nobody."""
        self.noticed: set[str] = set()  # see Bounds; it is for whoever clears it
        self._claims = claims
        self._sockets = Sockets(journal.processes, may_use_port, claims)
        self._journal = journal
        self._named = named
        self._environ = environ
        self._ask = ask
        self._guards: set[Guard] = set()
        self._answers: dict[str, bool] = {}  # by the question
        self._refusals: list[str] = []

    def listen(self, bounds: Bounds, descriptor: int) -> None:
        """Until the last process that has this filter has ended."""
        threading.Thread(target=self._serve, args=(descriptor, bounds), daemon=True).start()

    def before_command(self) -> None:
        """An answer holds for one command."""
        self._answers = {}
        for guard in list(self._guards):
            guard.look_again()

    def take_refusals(self) -> list[str]:
        taken, self._refusals = self._refusals, []
        return taken

    def _serve(self, descriptor: int, bounds: Bounds) -> None:
        guard = Guard(bounds, self._named, self._environ, self._journal.inside, self._claims)
        reader = Reader(bounds, self.noticed)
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
                return self._use_socket(descriptor, request, reader, guard.bounds)
            if number == KILL:
                self._sockets.check_signal(ctypes.c_int(request[6]).value)
                return _send(descriptor, key, 0)
            seen = reader.steps(thread, number, request[6:])
            for step in seen:
                for refusal in guard.objections(step, thread):
                    self._put_to_user(refusal)
            steps = [s for s in seen if s.kind != "read" and guard.bounds.covers(s.path)]
            while steps and guard.bounds.is_recorded:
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

    def _use_socket(
        self, descriptor: int, request: tuple[int, ...], reader: Reader, bounds: Bounds
    ) -> None:
        """A connection gets a thread, since it may wait for a busy server or for the user."""
        key, thread = request[:2]
        address = reader.address(thread, request[6:])
        path = reader.real_path(thread, name) if (name := path_in(address)) else ""
        if request[3] == BIND:
            if entry_of_tmp(path):
                self._claims(path)
            _send(descriptor, key, 0)
            return
        number, own = ctypes.c_int(request[6]).value, os.dup(descriptor)

        def connect() -> None:
            try:
                is_done = self._sockets.connect(bounds, thread, number, address, path)
                _send(own, key, 0, is_done)
            except Exception as error:
                _send(own, key, getattr(error, "errno", None) or errno.EINVAL)
            finally:
                os.close(own)

        threading.Thread(target=connect, daemon=True).start()

    def _put_to_user(self, refusal: Refusal) -> None:
        """Raises it, unless the user lifts it."""
        if refusal.question and refusal.question not in self._answers:
            self._answers[refusal.question] = self._ask(refusal.reason)
        if not self._answers.get(refusal.question):
            raise refusal

    def _refuse(self, reason: str) -> None:
        if reason and reason not in self._refusals and len(self._refusals) < MAX_REFUSALS:
            self._refusals.append(reason)


def _send(descriptor: int, key: int, error: int, is_done: bool = False) -> None:
    flags = 0 if error or is_done else GO_ON
    with suppress(FileNotFoundError):  # the caller has been killed
        fcntl.ioctl(descriptor, SEND, RESPONSE.pack(key, 0, -error, flags))

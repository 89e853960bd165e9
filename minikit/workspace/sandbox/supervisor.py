"""The first process in the sandbox. It starts each command, and ends them all when the agent goes.

It keeps the capabilities that mounting needs. Commands are started by threads that have given
them up: see spawner.py.

Its stdin is a socket to the agent. A request is (number, verb, argument), and its answer is
(number, value), with any descriptor that it made. When a command exits, its code is sent under
the negative of its number.
"""

# `signal`, `socket` and `typing` would add megabytes.
import _signal  # type: ignore[import-not-found]  # noqa: PLC2701
import _socket  # noqa: PLC2701
import marshal
import os
import select
import struct
import sys

from minikit.common import kernel
from minikit.common.watchdog import ProcessTree
from minikit.workspace.sandbox import mounts
from minikit.workspace.sandbox.spawner import Spawner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MESSAGE_BYTES = 65536


class Supervisor:
    def __init__(self, channel: _socket.socket, setup: "dict[str, Any]") -> None:
        self._channel = channel
        self._abi: int = setup["abi"]
        self._store: bytes = setup["store"]  # empty where there are no namespaces
        self.overlays: list[bytes] = []
        self._pids: dict[int, int] = {}  # of every command so far, by its number
        self._running: dict[int, int] = {}  # numbers, by pid
        self._trial_network: int | None = None
        self._resident: Spawner | None = None  # that of the last ordinary command

    def serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # which process 1 never gets
        while True:
            ready = select.select([self._channel.fileno(), woken], [], [])[0]
            if woken in ready:
                os.read(woken, MESSAGE_BYTES)
                self._reap()
            if self._channel.fileno() in ready:
                data, descriptors = receive(self._channel)
                if not data:
                    return
                self._handle(*marshal.loads(data), descriptors)  # type: ignore[call-arg]

    def _handle(self, number: int, verb: str, argument: "Any", descriptors: list[int]) -> None:
        try:
            if verb == "run":
                self._run(number, argument, *descriptors)
            elif verb == "socket":
                descriptors.append(_socket.socket(argument).detach())
                self.answer(number, None, descriptors[0])
            else:
                self.end(argument)
                self.answer(number, None)
        except OSError as error:
            self.answer(number, str(error))
        for descriptor in descriptors:
            os.close(descriptor)

    def answer(self, number: int, value: "Any", descriptor: int | None = None) -> None:
        rights = []
        if descriptor is not None:
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        self._channel.sendmsg([marshal.dumps((number, value))], rights)

    def end(self, numbers: list[int] | None) -> None:
        """Ends these commands, or with None all our descendants, which orphans also are."""
        if numbers is None:
            ProcessTree({os.getpid(): False}).end()
        else:
            pids = [self._pids[number] for number in numbers if number in self._pids]
            ProcessTree({pid: pid not in self._running for pid in pids}).end()
        self._reap()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid in self._running:
                self.answer(-self._running.pop(pid), os.waitstatus_to_exitcode(status))

    def _run(self, number: int, is_dry_run: bool, plan_file: int, output: int) -> None:
        plan = marshal.loads(os.read(plan_file, os.fstat(plan_file).st_size))
        for overlay in self.overlays:
            mounts.refresh(overlay)
        # Without mounts, Landlock's rules list the files of the moment, so they cannot be kept.
        is_kept = self._store and not is_dry_run
        rules = plan["rules"]
        spawner = self._resident_for(rules) if is_kept else self._new_spawner(rules, is_dry_run)
        try:
            pid = spawner.spawn(plan, output)
            self._pids[number], self._running[pid] = pid, number
            self.answer(number, pid, spawner.listener)
            if spawner.listener:  # only the agent may hold it, so that its death fails the calls
                os.close(spawner.listener)
                spawner.listener = None
        finally:
            if not is_kept:
                spawner.close()

    def _resident_for(self, rules: "dict[str, Any]") -> Spawner:
        if self._resident and not self._resident.fits(rules):
            self._resident.close()
            self._resident = None
        self._resident = self._resident or self._new_spawner(rules, is_dry_run=False)
        return self._resident

    def _new_spawner(self, rules: "dict[str, Any]", is_dry_run: bool) -> Spawner:
        if is_dry_run and self._store and self._trial_network is None:
            self._trial_network = _spare_network()
        spawner = Spawner()
        try:
            network = self._trial_network if is_dry_run else None
            spawner.confine(rules, self._abi, self._store, network)
        except OSError:
            spawner.close()
            raise
        return spawner


def _spare_network() -> int:
    """A second loopback, on which neither the proxy nor forwarded ports are."""
    own = os.open("/proc/self/ns/net", os.O_RDONLY)
    try:
        kernel.enter_empty_network()
        return os.open("/proc/self/ns/net", os.O_RDONLY)
    finally:
        kernel.call("setns", own, kernel.CLONE_NEWNET)
        os.close(own)


def receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    data, extras, _, _ = channel.recvmsg(MESSAGE_BYTES, 256, _socket.MSG_CMSG_CLOEXEC)
    packed = b"".join(content for _, kind, content in extras if kind == _socket.SCM_RIGHTS)
    return data, list(memoryview(packed).cast("i"))


def _become_first_process() -> None:
    kernel.enter_namespaces(kernel.CLONE_NEWNS | kernel.CLONE_NEWIPC | kernel.CLONE_NEWPID)
    if child := os.fork():
        os.close(0)  # so that the agent sees the socket close when the child dies
        os.waitpid(child, 0)
        os._exit(0)
    kernel.enter_empty_network()
    kernel.keep_mounts_private()
    mounts.mount_new(b"proc", b"/proc")


def _start() -> Supervisor:
    setup = marshal.loads(os.read(0, MESSAGE_BYTES))
    if setup["own_namespaces"]:
        _become_first_process()
    channel = _socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    overlaid = []
    if setup["store"]:
        kernel.set_option(kernel.PR_SET_PDEATHSIG, _signal.SIGKILL)
        overlaid = mounts.prepare_store(setup["store"], setup["overlays"])
    kernel.set_option(kernel.PR_SET_CHILD_SUBREAPER, 1)
    kernel.set_option(kernel.PR_SET_DUMPABLE, 0)
    kernel.set_option(kernel.PR_SET_NO_NEW_PRIVS, 1)  # so that exec gives nothing back
    if not setup["store"]:
        kernel.confine_signals(setup["abi"])
    supervisor = Supervisor(channel, setup)
    supervisor.overlays = [
        pair[1] for pair, is_made in zip(setup["overlays"], overlaid, strict=True) if is_made
    ]
    supervisor.answer(0, overlaid)
    return supervisor


def main() -> None:
    try:
        supervisor = _start()
    except OSError as error:
        sys.exit(str(error))
    try:
        supervisor.serve()
    finally:
        ProcessTree({os.getpid(): False}).end()
    os._exit(0)

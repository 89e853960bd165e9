"""The first process in the sandbox. It starts each command, and ends them all when the agent goes.

Its stdin is a socket to the agent. A request is (number, verb, argument), and its answer is
(number, value), with any descriptor that it made. A string for a value is an error. When a command
exits, its code is sent under the negative of its number.
"""

# `queue`, `signal`, `socket`, `threading` and `typing` would add megabytes.
import _queue  # noqa: PLC2701
import _signal  # type: ignore[import-not-found]  # noqa: PLC2701
import _socket  # noqa: PLC2701
import _thread  # noqa: PLC2701
import marshal
import os
import select
import struct
import sys
from io import FileIO

from minikit.common import kernel
from minikit.common.watchdog import ProcessTree
from minikit.workspace.sandbox import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MESSAGE_BYTES = 65536


class Spawner:
    """A thread that confines itself once, and then starts commands.

    Mounts, capabilities and Landlock belong to a thread, and its children inherit them. So no
    command costs a fork of Python, and no second process stays in memory. Commands cannot reach
    into the thread, because the supervisor is not dumpable.
    """

    def __init__(self) -> None:
        self._tasks: _queue.SimpleQueue[Callable[[], Any] | None] = _queue.SimpleQueue()
        self._outcomes: _queue.SimpleQueue[Any] = _queue.SimpleQueue()
        self._made_for: object = None
        self._mount_table: FileIO | None = None
        _thread.start_new_thread(self._serve, ())

    def in_thread(self, task: "Callable[..., Any]", *arguments: object) -> "Any":
        """The caller waits while the thread works, so the two never run at once."""
        self._tasks.put(lambda: task(*arguments))
        if isinstance(outcome := self._outcomes.get(), Exception):
            raise OSError(str(outcome))
        return outcome

    def confine(self, rules: "dict[str, Any]", abi: int, store: bytes) -> list[int]:
        """It runs in the thread, and returns the listener if the rules have one."""
        if store:
            inodes = _inodes(rules)
            mounts.arrange(rules["layers"], rules["pinned"], store)
            self._mount_table = FileIO("/proc/thread-self/mountinfo")
            self._made_for = (rules, inodes, self._mount_table.readall())
        kernel.drop_capabilities()
        if abi:
            kernel.confine_files(abi, rules["allowed"], rules["judges_reading"])
        kernel.apply_seccomp(rules["refusing"])
        return [kernel.make_listener(rules["listening"])] if rules["listening"] else []

    def fits(self, rules: "dict[str, Any]") -> bool:
        """A mount goes, or moves, when somebody outside replaces or renames what it covers."""
        assert self._mount_table
        self._mount_table.seek(0)
        return self._made_for == (rules, _inodes(rules), self._mount_table.readall())

    def close(self) -> None:
        """Its commands live on."""
        if self._mount_table:
            self._mount_table.close()
        self._tasks.put(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            try:
                self._outcomes.put(task())
            except Exception as error:
                self._outcomes.put(error)


def _inodes(rules: "dict[str, Any]") -> list[int | None]:
    found: list[int | None] = []
    for _, _, target in rules["layers"]:
        try:
            found.append(os.lstat(target).st_ino)
        except OSError:
            found.append(None)
    return found


class Supervisor:
    """It keeps the capabilities that mounting needs. Its spawners give them up."""

    def __init__(self, abi: int, store: bytes, overlays: dict[bytes, bytes]) -> None:
        """`store` is empty where there are no namespaces."""
        self._abi = abi
        self._store = store
        self._channel = _socket.socket(fileno=os.dup(0))
        self._pids: dict[int, int] = {}  # of every command so far, by its number
        self._running: dict[int, int] = {}  # numbers, by pid
        self._spare_network: int | None = None
        self._spawner: Spawner | None = None  # the last command's, if it can be used again
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        kernel.set_option(kernel.PR_SET_PDEATHSIG, _signal.SIGKILL if store else 0)
        self._overlays = mounts.prepare_store(store, overlays) if store else []
        kernel.set_option(kernel.PR_SET_CHILD_SUBREAPER, 1)
        kernel.set_option(kernel.PR_SET_DUMPABLE, 0)
        kernel.set_option(kernel.PR_SET_NO_NEW_PRIVS, 1)  # so that exec gives nothing back
        if not store:
            kernel.confine_signals(abi)

    def serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # which process 1 never gets
        self._answer(0, self._overlays)
        while True:
            ready = select.select([self._channel.fileno(), woken], [], [])[0]
            if woken in ready:
                os.read(woken, MESSAGE_BYTES)
                self._reap()
            if self._channel.fileno() in ready and not self._handle_request():
                return

    def _handle_request(self) -> bool:
        """Returns False if the agent has gone."""
        data, extras, _, _ = self._channel.recvmsg(MESSAGE_BYTES, 256, _socket.MSG_CMSG_CLOEXEC)
        if not data:
            return False
        number, verb, argument = marshal.loads(data)
        given = [each for _, _, packed in extras for each in memoryview(packed).cast("i")]
        made: list[
            int
        ] = []  # only the agent may hold a listener, so that its death fails the calls
        try:
            value = None
            if verb == "run":
                value = self._run(number, given, made)
            elif verb == "socket":
                made.append(_socket.socket(*argument).detach())
            else:
                self._end(argument)
            self._answer(number, value, *made)
        except OSError as error:
            self._answer(number, str(error))
        for descriptor in (*given, *made):
            os.close(descriptor)
        return True

    def _answer(self, number: int, value: "Any", *descriptors: int) -> None:
        rights = [
            (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", d)) for d in descriptors
        ]
        self._channel.sendmsg([marshal.dumps((number, value))], rights)

    def _end(self, number: int | None) -> None:
        """Ends that command, or with None all our descendants, which orphans also are."""
        if number is None:
            ProcessTree({os.getpid(): False}).end()
        elif pid := self._pids.get(number):
            ProcessTree({pid: pid not in self._running}).end()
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
                self._answer(-self._running.pop(pid), os.waitstatus_to_exitcode(status))

    def _run(self, number: int, given: list[int], made: list[int]) -> int:
        """Returns the command's pid, and adds any new listener to `made`."""
        plan, *streams = given
        rules, cwd, command = marshal.loads(os.read(plan, os.fstat(plan).st_size))
        for overlay in self._overlays:
            mounts.refresh(overlay)
        spawner, self._spawner = self._spawner, None
        if spawner and not spawner.fits(rules):
            spawner.close()
            spawner = None
        try:
            if spawner is None:
                spawner = Spawner()
                if self._store and rules["is_dry_run"]:
                    spawner.in_thread(self._enter_spare_network)
                made += spawner.in_thread(spawner.confine, rules, self._abi, self._store)
            pid: int = spawner.in_thread(kernel.spawn, cwd, *command, *streams)
            self._pids[number], self._running[pid] = pid, number
            # Without mounts, Landlock's rules list the files of the moment, so they cannot be kept.
            if self._store and not rules["is_dry_run"]:
                self._spawner = spawner
            return pid
        finally:
            if spawner and not self._spawner:
                spawner.close()

    def _enter_spare_network(self) -> None:
        """It is a second loopback, on which neither the proxy nor forwarded ports are."""
        if self._spare_network is None:
            kernel.enter_empty_network()
            self._spare_network = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        kernel.call("setns", self._spare_network, kernel.CLONE_NEWNET)


def _become_first_process() -> None:
    """Does what bubblewrap would do. Only a child can be in the new list of processes."""
    kernel.enter_namespaces(kernel.CLONE_NEWNS | kernel.CLONE_NEWIPC | kernel.CLONE_NEWPID)
    if child := os.fork():
        os.close(0)  # so that the agent sees the socket close when the child dies
        os.waitpid(child, 0)
        os._exit(0)
    kernel.enter_empty_network()
    kernel.keep_mounts_private()
    mounts.mount_new(b"proc", b"/proc")


def main() -> None:
    try:
        own_namespaces, *setup = marshal.loads(os.read(0, MESSAGE_BYTES))
        if own_namespaces:
            _become_first_process()
        supervisor = Supervisor(*setup)
    except OSError as error:
        sys.exit(str(error))
    try:
        supervisor.serve()
    finally:
        ProcessTree({os.getpid(): False}).end()
    os._exit(0)

"""The first process in the sandbox. It starts each command, and ends them all when the agent goes.

It keeps the capabilities that mounting needs. Each command is a fork that gives them up, and
cannot get them back through its parent, which is not dumpable.

Its stdin is a socket to the agent. A request is (number, verb, argument), and its answer is
(number, value). When a command exits, its code is sent under the negative of its number.
"""

# `signal`, `socket` and `typing` would add megabytes.
import _signal  # type: ignore[import-not-found]  # noqa: PLC2701
import _socket  # noqa: PLC2701
import marshal
import os
import select
import struct
import sys

from minikit.host.shell.lifeline import Family
from minikit.host.shell.sandbox import kernel, mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MESSAGE_BYTES = 65536
TERMINALS = [b"/dev/ptmx", b"/dev/pts"]


class Supervisor:
    def __init__(self, channel: _socket.socket, setup: "dict[str, Any]") -> None:
        self._channel = channel
        self._abi: int = setup["abi"]
        self._store: bytes = setup["store"]  # empty where there are no namespaces
        self._pids: dict[int, int] = {}  # of every command so far, by its number
        self._running: dict[int, int] = {}  # numbers, by pid
        self._trial_network: int | None = None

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
            Family({os.getpid(): False}).end()
        else:
            pids = [self._pids[number] for number in numbers if number in self._pids]
            Family({pid: pid not in self._running for pid in pids}).end()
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

    def _run(self, number: int, is_trial: bool, plan_file: int, output: int) -> None:
        if is_trial and self._store and self._trial_network is None:
            self._trial_network = _spare_network()
        if pid := os.fork():
            self._pids[number], self._running[pid] = pid, number
            return
        try:
            os.setsid()  # with no controlling terminal, nothing can prompt on /dev/tty
            plan = marshal.loads(os.read(plan_file, os.fstat(plan_file).st_size))
            if is_trial and self._store:
                kernel.call("setns", self._trial_network, kernel.CLONE_NEWNET)
            self._confine(plan)
            os.dup2(output, 1)
            os.dup2(output, 2)
            for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
                _signal.signal(ignored_by_python, _signal.SIG_DFL)
            self.answer(number, os.getpid())
            os.execve(plan["program"], plan["argv"], plan["environ"])
        except Exception as error:
            self.answer(number, str(error))  # unheard if it was the exec that failed
            os.write(2, os.fsencode(f"{error}\n"))
        finally:
            os._exit(127)

    def _confine(self, plan: "dict[str, Any]") -> None:
        if self._store:
            mounts.arrange(plan["layers"], plan["pinned"], self._store)
        os.chdir(plan["cwd"])  # only now, so as to land on the new mount
        kernel.drop_capabilities()
        if self._abi:
            kernel.confine_files(self._abi, _allowed(plan), bool(plan["unreadable"]))


def _allowed(plan: "dict[str, Any]") -> list[tuple[bytes, int]]:
    """Landlock's rules. The plan has exceptions to them only where there are no mounts."""
    hidden, kept = plan["unreadable"], plan["unwritable"]
    allowed = [(device, kernel.ON_FILES) for device in mounts.DEVICES + TERMINALS]
    allowed += [(path, kernel.IN_FOLDERS & ~kernel.RESOLVE_UNIX) for path in plan["shared"]]
    for folder in plan["writable"]:
        allowed += [(path, kernel.IN_FOLDERS) for path in kernel.all_but(hidden + kept, folder)]
    for folder in [b"/", *plan["readable"]] if hidden else []:
        allowed += [(path, kernel.READ_FILE) for path in kernel.all_but(hidden, folder)]
    return allowed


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
    kernel.enter_namespaces()
    if child := os.fork():
        os.close(0)  # so that the agent sees the socket close when the child dies
        os.waitpid(child, 0)
        os._exit(0)
    kernel.enter_empty_network()
    mounts.enter_mount_namespace()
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
        overlaid = mounts.prepare_store(setup["store"], setup["caches"])
    kernel.set_option(kernel.PR_SET_CHILD_SUBREAPER, 1)
    kernel.set_option(kernel.PR_SET_DUMPABLE, 0)
    kernel.set_option(kernel.PR_SET_NO_NEW_PRIVS, 1)  # so that exec gives nothing back
    if not setup["store"]:
        kernel.confine_signals(setup["abi"])
    kernel.apply_seccomp(setup["seccomp"])
    supervisor = Supervisor(channel, setup)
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
        Family({os.getpid(): False}).end()
    os._exit(0)

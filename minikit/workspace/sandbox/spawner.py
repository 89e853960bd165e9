"""A thread of the supervisor that confines itself once, and then starts commands.

Mounts, capabilities and Landlock belong to a thread, and its children inherit them. So no command
costs a fork of Python, and no second process stays in memory. Commands cannot reach into the
thread, because the supervisor is not dumpable.
"""

# `threading` and `typing` would add megabytes.
import _thread  # noqa: PLC2701
import os

from minikit.common import kernel
from minikit.workspace.sandbox import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

TERMINALS = [b"/dev/ptmx", b"/dev/pts"]


class Spawner:
    """The caller waits while the thread works, so the two never run at once."""

    def __init__(self) -> None:
        self._asked, self._done = _thread.allocate_lock(), _thread.allocate_lock()
        self._asked.acquire()
        self._done.acquire()
        self._task: Callable[[], Any] | None = None
        self._outcome: Any = None
        self._made_for: object = None
        self._mount_table: int | None = None
        self._mounts = b""
        self.listener: int | None = None  # until it has been sent to the agent
        _thread.start_new_thread(self._serve, ())

    def confine(self, rules: "dict[str, Any]", abi: int, store: bytes, network: int | None) -> None:
        self._made_for = (rules, _identities(rules))
        self._in_thread(lambda: self._confine(rules, abi, store, network))

    def fits(self, rules: "dict[str, Any]") -> bool:
        """A mount goes, or moves, when somebody outside replaces or renames what it covers."""
        return self._made_for == (rules, _identities(rules)) and self._mounts == self._read_mounts()

    def spawn(self, plan: "dict[str, Any]", output: int) -> int:
        def start() -> int:
            os.chdir(plan["cwd"])
            return kernel.spawn(plan["program"], plan["argv"], plan["environ"], output)

        pid: int = self._in_thread(start)
        return pid

    def close(self) -> None:
        """Its commands live on."""
        for descriptor in filter(None, (self._mount_table, self.listener)):
            os.close(descriptor)
        self._task = None
        self._asked.release()

    def _in_thread(self, task: "Callable[[], Any]") -> "Any":
        self._task = task
        self._asked.release()
        self._done.acquire()
        if isinstance(self._outcome, Exception):
            raise OSError(str(self._outcome))
        return self._outcome

    def _serve(self) -> None:
        while self._asked.acquire() and self._task:
            try:
                self._outcome = self._task()
            except Exception as error:
                self._outcome = error
            self._done.release()

    def _confine(
        self, rules: "dict[str, Any]", abi: int, store: bytes, network: int | None
    ) -> None:
        if network is not None:
            kernel.call("setns", network, kernel.CLONE_NEWNET)
        if store:
            mounts.arrange(rules["layers"], rules["pinned"], store)
            self._mount_table = os.open("/proc/thread-self/mountinfo", os.O_RDONLY)
            self._mounts = self._read_mounts()
        kernel.drop_capabilities()
        if abi:
            kernel.confine_files(abi, _allowed(rules), bool(rules["unreadable"]))
        refusing, listening = rules["filters"]
        kernel.apply_seccomp(refusing)
        if listening:
            self.listener = kernel.make_listener(listening)

    def _read_mounts(self) -> bytes:
        assert self._mount_table is not None
        text = b""
        while more := os.pread(self._mount_table, 65536, len(text)):
            text += more
        return text


def _identities(rules: "dict[str, Any]") -> list[int | None]:
    found: list[int | None] = []
    for _, _, target in rules.get("layers", ()):
        try:
            found.append(os.lstat(target).st_ino)
        except OSError:
            found.append(None)
    return found


def _allowed(rules: "dict[str, Any]") -> list[tuple[bytes, int]]:
    """Landlock's rules. They have exceptions only where there are no mounts."""
    hidden, kept = rules["unreadable"], rules["unwritable"]
    allowed = [(device, kernel.ON_FILES) for device in mounts.DEVICES + TERMINALS]
    allowed += [(path, kernel.IN_FOLDERS & ~kernel.RESOLVE_UNIX) for path in rules["shared"]]
    for folder in rules["writable"]:
        allowed += [(path, kernel.IN_FOLDERS) for path in kernel.all_but(hidden + kept, folder)]
    for folder in [b"/", *rules["readable"]] if hidden else []:
        allowed += [(path, kernel.READ_FILE) for path in kernel.all_but(hidden, folder)]
    return allowed

"""The ways to make a sandbox, and the agent's end of the supervisor that each one starts."""

import asyncio
import itertools
import marshal
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from minikit.common import kernel
from minikit.common.files import remove_tree
from minikit.common.processes import Helper
from minikit.common.watchdog import SIGKILL, ProcessTree
from minikit.workspace.sandbox.confinement import SandboxError

ANSWER_SECONDS = 20  # an answer takes milliseconds, unless the supervisor is stuck
EXIT_SECONDS = 2
DIED = "the sandbox died"
NO_NAMESPACES = (
    "User namespaces are off here, so commands share your /tmp and your ports, and cannot install "
    "into your toolchains."
)
NO_LISTENER = (
    "Here the sandbox cannot watch what commands change, so /undo covers only the files that git "
    "lists, and git asks before it writes."
)
NEITHER = "Here the sandbox has no namespaces and no listener, so commands ask and have no network."

# The Landlock ABIs that first judge renames across folders, truncation, signals and sockets.
RENAME_ABI, TRUNCATE_ABI, SIGNAL_ABI, UNIX_SOCKET_ABI = 2, 3, 6, 9

# bubblewrap only makes the namespaces. The supervisor does the mounts, as on the other back end.
# No --die-with-parent, which watches one thread: the supervisor ends when its socket closes.
BWRAP_OPTIONS = [
    *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--as-pid-1", "--cap-add", "ALL"),
    *("--dev-bind", "/", "/", "--proc", "/proc"),
]


class Backend(NamedTuple):
    abi: int  # of Landlock; 0 to do without
    bwrap: str | None = None
    own_namespaces: bool = False  # made by the supervisor, where there is no bubblewrap to do it

    @property
    def name(self) -> str:
        return "bubblewrap" if self.bwrap else "landlock"

    @property
    def has_namespaces(self) -> bool:
        return bool(self.bwrap) or self.own_namespaces

    @property
    def confines_signals(self) -> bool:
        return self.has_namespaces or self.abi >= SIGNAL_ABI

    def shortcomings(self, has_listener: bool) -> str:
        """Tells the user what it lacks. The full sandbox lacks nothing."""
        if has_listener:
            return "" if self.has_namespaces else NO_NAMESPACES
        return NO_LISTENER if self.has_namespaces else NEITHER


def candidates(choice: str | None, search_path: str) -> list[Backend]:
    """The best comes first. Only running one shows whether it works."""
    if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
        return []
    abi = landlock_abi()
    found = []
    if bwrap := shutil.which("bwrap", path=f"/usr/bin:{search_path}".rstrip(":")):
        found.append(Backend(abi if abi >= RENAME_ABI else 0, os.path.realpath(bwrap)))
    if abi:
        found.append(Backend(abi, own_namespaces=True))
    if abi >= TRUNCATE_ABI:  # before that, with no read-only mount, any file could be emptied
        found.append(Backend(abi))
    return [backend for backend in found if choice in (None, backend.name)]


def landlock_abi() -> int:
    try:
        return kernel.call("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


class Command:
    """A process in the sandbox."""

    def __init__(self, end: Callable[[], Awaitable[None]], listen: Callable[[int], None]) -> None:
        self.end = end
        self.listen = listen  # takes the listener, if the command is the first with its filter
        self.pid: int | None = None  # as the sandbox sees it
        self.returncode: int | None = None
        self._exited = asyncio.Event()

    def set_exit(self, code: int) -> None:
        self.returncode = code
        self._exited.set()

    async def wait(self) -> int | None:
        await self._exited.wait()
        return self.returncode


class Connection:
    """See supervisor.py for the messages."""

    def __init__(self, backend: Backend) -> None:
        self.is_alive = False
        self.pid = 0  # of the supervisor, as we see it
        self.backend = backend
        self.store = ""  # with namespaces, the folder that holds the devices and the shared memory
        self.overlaid: set[str] = set()  # the toolchains whose overlays could be made
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._commands: dict[int, Command] = {}

    async def open(self, supervisor: Helper, tmp: Path, overlays: Mapping[str, str]) -> None:
        """Close it even if this fails."""
        backend = self.backend
        if backend.has_namespaces:
            self.store = tempfile.mkdtemp(prefix="mini-agent-sandbox-", dir=tmp)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.is_alive = True
        folders = {os.fsencode(path): os.fsencode(folder) for path, folder in overlays.items()}
        setup = (backend.own_namespaces, backend.abi, os.fsencode(self.store), folders)
        self._channel.send(marshal.dumps(setup))
        wrapper = [backend.bwrap, *BWRAP_OPTIONS, "--"] if backend.bwrap else []
        with _file_in_memory() as errors:
            with theirs:
                self._process = supervisor.start(theirs.fileno(), errors.fileno(), wrapper)
            asyncio.get_running_loop().add_reader(self._channel, self._receive)
            try:
                made = await self._answer(0)
            except SandboxError as error:
                await self.close()
                said = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
                raise SandboxError(said or str(error)) from None
        self.overlaid = {path for path, folder in overlays.items() if os.fsencode(folder) in made}

    async def run(
        self,
        rules: dict[str, object],
        argv: Sequence[str],
        environ: Mapping[str, str],
        streams: Sequence[int],  # its output, and perhaps its input
        listen: Callable[[int], None],
    ) -> Command:
        """Returns once the command is confined, in $PWD. Only the command gets these variables."""
        program = shutil.which(argv[0], path=environ.get("PATH", os.defpath))
        if program is None:
            raise FileNotFoundError(f"{argv[0]} is not on PATH")
        variables = [os.fsencode(f"{name}={text}") for name, text in environ.items()]
        words = (os.fsencode(program), list(map(os.fsencode, argv)), variables)
        plan = marshal.dumps((rules, os.fsencode(environ["PWD"]), words))
        number = next(self._numbers)
        self._commands[number] = command = Command(partial(self.end, number), listen)
        with _file_in_memory() as file:  # a message could not hold a long command
            file.write(plan)
            file.seek(0)
            self._send(number, "run", None, file.fileno(), *streams)
        try:
            command.pid = await self._answer(number)
        except asyncio.CancelledError:
            await command.end()
            raise
        return command

    async def make_socket(self, family: int, kind: int, protocol: int) -> socket.socket:
        """It is in the sandbox's network."""
        try:
            made: socket.socket = await self._ask("socket", (int(family), int(kind), protocol))
        except SandboxError as error:
            raise OSError(str(error)) from None
        return made

    async def end(self, number: int | None = None) -> None:
        """Ends that command, or else every process in the sandbox."""
        with suppress(SandboxError):
            await self._ask("end", number)

    async def close(self) -> None:
        self._disconnect()
        if self._process:
            await asyncio.to_thread(_wait_or_kill, self._process)
        if self.store:
            await asyncio.to_thread(remove_tree, self.store)

    async def _ask(self, verb: str, argument: Any) -> Any:
        number = next(self._numbers)
        self._send(number, verb, argument)
        return await self._answer(number)

    def _send(self, number: int, verb: str, argument: Any, *descriptors: int) -> None:
        try:
            socket.send_fds(self._channel, [marshal.dumps((number, verb, argument))], descriptors)
        except OSError:
            self._lose()
            raise SandboxError(DIED) from None

    async def _answer(self, number: int) -> Any:
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                value = await answer
        except TimeoutError:
            self._lose()
            raise SandboxError("the sandbox did not answer") from None
        finally:
            del self._answers[number]
        if isinstance(value, str):
            raise SandboxError(value)
        return value

    def _receive(self) -> None:
        try:
            flags = socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT
            data, extras, _, _ = self._channel.recvmsg(65536, 256, flags)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lose()
            return
        number, value = marshal.loads(data)
        for _, kind, content in extras:
            first = struct.unpack_from("i", content)[0]
            if kind == socket.SCM_RIGHTS and number in self._commands:
                self._commands[number].listen(first)
            elif kind == socket.SCM_RIGHTS:
                value = socket.socket(fileno=first)
            elif number == 0:
                self.pid = first
        if number < 0:
            self._commands[-number].set_exit(value)
        elif (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(value)

    def _lose(self) -> None:
        if self.is_alive and not self.backend.has_namespaces:  # no kernel ends them for us
            commands = self._commands.values()
            ProcessTree({c.pid: c.returncode is not None for c in commands if c.pid}).kill()
        self._disconnect()

    def _disconnect(self) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        asyncio.get_running_loop().remove_reader(self._channel)
        self._channel.close()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(DIED)
        for command in self._commands.values():
            if command.returncode is None:
                command.set_exit(-SIGKILL)


def _file_in_memory() -> IO[bytes]:
    return open(os.memfd_create("mini-agent"), "w+b")


def _wait_or_kill(process: subprocess.Popen[bytes]) -> None:
    """It kills the whole group, since bubblewrap's child waits for ever for a dead parent."""
    try:
        process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, SIGKILL)
        process.wait()

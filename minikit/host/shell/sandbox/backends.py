"""The ways to confine a command: which this machine may have, and how each is launched."""

import asyncio
import marshal
import os
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from minikit.host.shell.sandbox.folders import Folders
from minikit.host.shell.sandbox.seccomp import ARCHITECTURES, build_filter
from typedefs import SetupError

VARIABLE = "MINI_AGENT_SANDBOX_BACKEND"
CHOICES = ("bubblewrap", "landlock", "none")

# The Landlock ABIs that first allow renames across folders, stop truncation, and judge sockets.
RENAME_ABI, TRUNCATE_ABI, UNIX_SOCKET_ABI = 2, 3, 9


def _launcher() -> list[str]:
    """Fixed before any command runs, since the project may hold our venv or our source."""
    source = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
    return [os.path.realpath(sys.executable), "-I", "-S", "-c", source]


@dataclass(frozen=True)
class Backend:
    abi: int  # of Landlock; 0 to do without
    bwrap: str | None = None
    own_namespaces: bool = False  # made by the launcher, where there is no bubblewrap to do it
    launcher: list[str] = field(default_factory=_launcher, repr=False)

    @property
    def name(self) -> str:
        return "bubblewrap" if self.bwrap else "landlock"

    def command_line(self, folders: Folders) -> list[str]:
        if self.bwrap is None:
            return self.launcher
        return [self.bwrap, *_bwrap_options(folders), "--", *self.launcher]

    def plan(
        self, argv: Sequence[str], cwd: Path, environ: Mapping[str, str], folders: Folders
    ) -> bytes:
        """What the launcher reads. The environment goes this way so as to reach only `argv`."""
        seccomp = build_filter(
            os.uname().machine,
            inet=bool(self.bwrap) or self.own_namespaces,
            unix=self.abi >= UNIX_SOCKET_ABI,
            tracing=self.abi > 0,  # or bubblewrap's own, unfiltered process could be taken over
        )
        plan = {
            "argv": [os.fsencode(word) for word in argv],
            "cwd": bytes(cwd),
            "environ": {os.fsencode(name): os.fsencode(text) for name, text in environ.items()},
            "writable": [bytes(path) for path in folders.writable],
            "protected": [bytes(path) for path in folders.protected],
            "masked": [bytes(path) for path in folders.masked],
            "has_mounts": bool(self.bwrap) or self.own_namespaces,
            "own_namespaces": self.own_namespaces,
            "protect_devices": bool(self.bwrap) and os.geteuid() == 0,
            "abi": self.abi,
            "seccomp": seccomp,
        }
        return marshal.dumps(plan)


def _bwrap_options(folders: Folders) -> list[str]:
    # No --die-with-parent, which would end `server &`, and no --new-session: the command has one
    # already, and is ended by it.
    options = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--cap-drop", "ALL"]
    if os.geteuid() == 0:  # the launcher gives up the first before the command starts
        options += ["--cap-add", "CAP_SYS_ADMIN", "--cap-add", "CAP_DAC_OVERRIDE"]
    root = Path("/")
    options += ["--bind" if root in folders.writable else "--ro-bind", "/", "/"]
    options += ["--dev", "/dev", "--proc", "/proc", "--remount-ro", "/proc"]
    for folder in folders.masked:
        options += ["--tmpfs", str(folder)]
    for folder in folders.writable:
        if folder != root:
            options += ["--bind", str(folder), str(folder)]
    for path in folders.protected:
        options += ["--ro-bind", str(path), str(path)]
    return options


async def hand_over(plan: bytes, channel: socket.socket) -> bool:
    """Whether the launcher at the other end has confined itself."""
    loop = asyncio.get_running_loop()
    channel.setblocking(False)
    try:
        await loop.sock_sendall(channel, plan)
        channel.shutdown(socket.SHUT_WR)
        return bool(await loop.sock_recv(channel, 1))
    except OSError:
        return False


def forced_choice(environ: Mapping[str, str]) -> str | None:
    choice = environ.get(VARIABLE) or None
    if choice not in (None, *CHOICES):
        raise SetupError(f"{VARIABLE} is {choice!r}. Unset it, or use one of {', '.join(CHOICES)}.")
    return choice


def candidates(choice: str | None, search_path: str, project: Path) -> list[Backend]:
    """Best first. Only running one shows whether it works."""
    if sys.platform != "linux" or os.uname().machine not in ARCHITECTURES:
        return []
    abi = landlock_abi()
    found = []
    if bwrap := _find_bwrap(search_path, project):
        found.append(Backend(abi if abi >= RENAME_ABI else 0, bwrap))
    if abi:
        found.append(Backend(abi, own_namespaces=True))
    if abi >= TRUNCATE_ABI:  # before that, with no read-only mount, any file could be emptied
        found.append(Backend(abi))
    return [backend for backend in found if choice in (None, backend.name)]


def landlock_abi() -> int:
    from minikit.host.shell.sandbox.launcher import call  # ctypes stays off the start-up path

    try:
        return call("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


def _find_bwrap(search_path: str, project: Path) -> str | None:
    """Never in the project, where a confined command could have put it."""
    for folder in filter(os.path.isabs, ["/usr/bin", *search_path.split(os.pathsep)]):
        program = shutil.which("bwrap", path=folder)
        if program and (folder == "/usr/bin" or project not in Path(program).parents):
            return os.path.realpath(program)
    return None

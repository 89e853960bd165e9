"""The ways to make a sandbox: which this machine may have, and how each is launched."""

import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from minikit.common.processes import Helper
from minikit.workspace.sandbox.seccomp import ARCHITECTURES, build_filter, build_listening_filter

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


def _supervisor() -> Helper:
    own = ("mounts", "spawner", "supervisor")
    return Helper(
        "minikit.common.watchdog",
        "minikit.common.kernel",
        *(f"minikit.workspace.sandbox.{name}" for name in own),
    )


@dataclass(frozen=True)
class Backend:
    abi: int  # of Landlock; 0 to do without
    bwrap: str | None = None
    own_namespaces: bool = False  # made by the supervisor, where there is no bubblewrap to do it
    supervisor: Helper = field(default_factory=_supervisor, repr=False)

    @property
    def name(self) -> str:
        return "bubblewrap" if self.bwrap else "landlock"

    @property
    def has_namespaces(self) -> bool:
        return bool(self.bwrap) or self.own_namespaces

    @property
    def wrapper(self) -> list[str]:
        """What goes before the supervisor's command line."""
        return [self.bwrap, *BWRAP_OPTIONS, "--"] if self.bwrap else []

    def shortcomings(self, has_listener: bool) -> str:
        """For the user. Empty for the full sandbox."""
        if has_listener:
            return "" if self.has_namespaces else NO_NAMESPACES
        return NO_LISTENER if self.has_namespaces else NEITHER

    def filters(self, has_listener: bool, hides_files: bool) -> tuple[bytes, bytes]:
        """One that refuses calls, and one that stops them for the listener, if there is one."""
        machine, has_unix = os.uname().machine, self.abi >= UNIX_SOCKET_ABI
        has_signals = self.has_namespaces or self.abi >= SIGNAL_ABI
        refusing = build_filter(
            machine,
            inet=self.has_namespaces,
            unix=has_unix,
            tracing=self.abi > 0,  # or one command could take over another with more rights
            signals=has_signals,
            has_listener=has_listener,
        )
        if not has_listener:
            return refusing, b""
        connects = not (self.has_namespaces and has_unix)
        return refusing, build_listening_filter(
            machine,
            reads=hides_files,
            connects=connects,
            binds=not self.has_namespaces,
            signals=not has_signals,
        )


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
    from minikit.common.kernel import call  # ctypes stays off the start-up path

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

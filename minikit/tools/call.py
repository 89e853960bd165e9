"""What a tool works with: the project, one conversation's memory, and the paths it may see.

The memory travels in `_meta["mini-agent/state"]`. For requests without that key, the server keeps
one memory of its own. Besides the entries in files/seen.py, it holds:

    todos, todos_age      the list, and the prompts since it was last written or shown
    instructions          fingerprints of the instruction files given
    instruction_problems  the warnings given about those
    warnings              the other warnings given about project files
    git                   a fingerprint of the last Git reminder
    plan_mode             whether the model was last told that it is on
    began                 the date, and whether the folder was a repository, so that the system
                          prompt never changes
"""

import os
import re
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.paths import home
from minikit.common.patterns import patterns_of
from typedefs import Json

if TYPE_CHECKING:
    from minikit.tools.project.instructions import RuleFile

MAX_CALL_SECONDS = 60

T = TypeVar("T")


class Hidden:
    """The real paths that the user's rules keep from the model, with all that is under them."""

    def __init__(self, expressions: Iterable[str] = ()) -> None:
        self._patterns = patterns_of(tuple(expressions))
        self._folders: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._patterns.all)

    def covers(self, path: Path | str) -> bool:
        """Whether a path of any kind is hidden, or is a link to what is."""
        if not self:
            return False
        real = os.path.realpath(path)
        covers = self._covers_folder if os.path.isdir(real) else self.covers_file
        return covers(str(path)) or covers(real)

    def covers_file(self, path: str) -> bool:
        """For the many results of a search: this does not touch the disk."""
        return self._patterns.matches(path) or self._covers_folder(os.path.dirname(path))

    def _covers_folder(self, folder: str) -> bool:
        if folder not in self._folders:
            parent = os.path.dirname(folder)
            self._folders[folder] = self._patterns.covers(folder) or (
                parent != folder and self._covers_folder(parent)
            )
        return self._folders[folder]


class ToolError(Exception):
    """A failure for the model to read. The message says what to do instead."""


@dataclass
class Workspace:
    """What all of one server's conversations share."""

    cwd: Path
    environ: Mapping[str, str]
    finish: bool = False  # whether only the host's Finish tool ends the run
    compact: bool = False  # for a small window: few tools, and few words
    boundary: Boundary = UNBOUNDED  # all work on files is done behind it
    plan_mode: bool = False
    # For the user, about files that were skipped. The next prompt hook takes them.
    warnings: list[str] = field(default_factory=list)
    # The rules that wait for a matching file, as of the last prompt. None until they are read.
    scoped_rules: list["RuleFile"] | None = None
    # (conversation, file) for the instructions that a file tool has brought in since the last
    # prompt. Calls that run side by side do not see each other's state.
    just_given: set[tuple[str, str]] = field(default_factory=set)
    # What the latest new conversation's system prompt said, until a hook can store it.
    beginning: Json | None = None
    # Held from the check that a file is unchanged until its new bytes are in place.
    edit_lock: threading.Lock = field(default_factory=threading.Lock)
    # Recent file contents by fingerprint, oldest first. They serve only to make diffs.
    snapshots: OrderedDict[str, bytes] = field(default_factory=OrderedDict)

    @property
    def home(self) -> Path:
        return home(self.environ)

    def resolve(self, name: str) -> Path:
        """The real path, with links followed, of a name that the model gave."""
        require_valid_path(name)
        if name == "~" or name.startswith("~/"):
            name = f"{self.home}{name[1:]}"
        path = os.path.realpath(self.cwd / name)
        unescaped = re.sub(r"\\x([0-9a-f]{2})", _unescape, path)
        # An escaped spelling must not reach what a permission check of the name would not see:
        # neither the far side of a link, nor a file whose name can be spelt plainly.
        if (
            unescaped != path
            and not os.path.lexists(path)
            and printable(os.fsdecode(os.fsencode(unescaped))) == path
            and os.path.exists(unescaped)
            and os.path.realpath(unescaped) == unescaped
        ):
            return Path(unescaped)
        return Path(path)

    def show(self, path: Path) -> str:
        """How to spell a path for the model: relative inside the project."""
        return printable(str(path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path))


def require_valid_path(name: str) -> None:
    if "\0" in name:
        raise ToolError("A path cannot hold a NUL character.")
    try:
        os.fsencode(name)
    except UnicodeEncodeError as error:
        letter, encoding = name[error.start], sys.getfilesystemencoding()
        cure = "" if encoding == "utf-8" else ", or have the user restart with PYTHONUTF8=1"
        raise ToolError(
            f"File names here are in {encoding}, which cannot hold {letter!r} "
            f"(U+{ord(letter):04X}). Use another name{cure}."
        ) from error


def printable(name: str) -> str:
    r"""A file name on one line of valid Unicode. Other bytes become \xNN, which `resolve` takes."""
    return re.sub("[\x01-\x1f\udc80-\udcff]", lambda odd: f"\\x{ord(odd[0]) & 0xFF:02x}", name)


def _unescape(escape: re.Match[str]) -> str:
    return os.fsdecode(bytes.fromhex(escape[1]))


@dataclass
class Memory:
    """One conversation's state. `stored` is never changed; in `changes`, None removes an entry."""

    stored: Mapping[str, Any]
    changes: Json = field(default_factory=dict)

    def get(self, key: str) -> Any:
        return self.changes.get(key, self.stored.get(key))

    def set(self, key: str, value: object) -> None:
        if value != self.get(key):
            self.changes[key] = value

    def keys_with(self, prefix: str) -> list[str]:
        entries = {**self.stored, **self.changes}
        return [key for key in entries if key.startswith(prefix) and entries[key] is not None]


@dataclass
class Call:
    """One request to the server."""

    workspace: Workspace
    memory: Memory
    hidden: Hidden = field(default_factory=Hidden)
    abandoned: bool = False  # set from the event loop, since a thread cannot be cancelled
    started: float = field(default_factory=time.monotonic)
    ignored: dict[Path, str] = field(default_factory=dict)  # set-up files passed over, and why

    def require_visible(self, path: Path) -> None:
        """Comes before any look at the path, so that the answer does not say whether it exists."""
        if self.hidden.covers(path):
            raise ToolError("A permission rule hides that path.")

    def checkpoint(self) -> None:
        """Long work calls this often, so that it ends when nobody is waiting for it."""
        if self.abandoned or time.monotonic() - self.started > MAX_CALL_SECONDS:
            raise ToolError(f"Stopped after {MAX_CALL_SECONDS} seconds. Ask for less at a time.")

    def checked(self, items: Iterable[T]) -> Iterator[T]:
        """The items, with a checkpoint before each."""
        for item in items:
            self.checkpoint()
            yield item

"""Works out, just before a command, which paths it may write and which it may not read."""

import os
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.common.fence import OPEN, Fence
from minikit.common.paths import common_folder, git_folder, repository_root
from minikit.host.shell.git_guard import Mounts, always_unwritable
from minikit.host.shell.sandbox.confinement import Confinement
from minikit.host.shell.sandbox.folders import PROTECTED, credential_stores, own_folders_in
from minikit.host.shell.sandbox.matches import SETTLED_NANOSECONDS, Denials

FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which is never ahead of the times that files get


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def parents(path: str) -> list[str]:
    """Without the root."""
    return [path[:at] for at, letter in enumerate(path) if letter == "/" and at]


def outermost(paths: Collection[str]) -> list[str]:
    every = set(paths)
    return ["/"] if "/" in every else sorted(p for p in every if every.isdisjoint(parents(p)))


@dataclass(frozen=True)
class Layout:
    """Every path has real parents. Those that are kept from the command exist."""

    writable: list[str]  # none is inside another
    opened: list[str]  # git's folders, writable for this command alone
    protected: set[str]  # the project's set-up, read-only where there are mounts
    unwritable: set[str]  # by a rule
    unreadable: set[str]  # by a rule
    hidden: set[str]  # credentials and masked folders; a writable folder in one shows through
    needed: set[str]  # what must stay in sight if it lies under /tmp
    absent: list[str]  # set-up files that the command is not to create
    absent_denied: list[str]  # nor these, which an Edit rule names
    began: int  # in nanoseconds
    is_trial: bool
    is_fenced: bool = False  # the agent is confined, so no path of the project's is believed

    def may_write(self, path: str) -> bool:
        kept = self.protected | self.unwritable | self.unreadable
        return is_within(path, self.writable) and not is_within(path, kept)


class LayoutBuilder:
    """Makes layouts, and remembers what is slow to find out. Paths are strings, for speed."""

    def __init__(
        self, cwd: Path, environ: Mapping[str, str], masked: Sequence[Path], fence: Fence = OPEN
    ) -> None:
        self._fence = fence
        self._cwd = cwd
        self._environ = environ
        self._hidden = [str(path) for path in (*masked, *credential_stores(environ))]
        self._resolved: dict[Path, str] = {}  # once each, so that moving a link gains nothing
        self._own: dict[tuple[str, ...], list[str]] = {}  # likewise
        self._of_git: dict[Path, tuple[list[Path], list[tuple[int, int] | None], list[Path]]] = {}
        self._reading, self._writing = Denials(), Denials()
        self._needed = {os.path.realpath(cwd), str(cwd), sys.prefix, sys.base_prefix}
        for value in environ.values():
            named = [part for part in value.split(os.pathsep) if part.startswith("/")]
            self._needed.update(named, map(os.path.realpath, named))

    def build(self, confinement: Confinement, scratch: Path, git: Mounts) -> Layout:
        folders = [self._resolve(path) for path in confinement.writable]
        # A command could swap an inner folder for a link to anywhere, so only the outer is named.
        searched = outermost(folders)
        opened = [os.path.realpath(path) for path in git.writable]
        if self._fence.is_closed:  # a `.git` can name any folder, such as another user's
            opened = [path for path in opened if path == f"{self._cwd}/.git"]
        named = [f"{folder}/{name}" for folder in folders for name in PROTECTED]
        present = [path for path in named if os.path.lexists(path)]
        of_git = [*git.unwritable, *self._fence.call(self._git_folders, confinement.writable)]
        real = map(os.path.realpath, {*present, *map(str, of_git)})
        protected = {*present, *filter(os.path.exists, {*real, *self._own_in(tuple(folders))})}
        if self._fence.is_closed:
            protected = {path for path in protected if is_within(path, folders)}
        no_edits = (
            set(map(str, confinement.unwritable)),
            confinement.unwritable_patterns,
            searched,
        )
        return Layout(
            writable=outermost([*folders, str(scratch)]),
            opened=opened,
            protected=protected - set(opened),
            unwritable=self._writing.find(*no_edits),
            unreadable=self._reading.find(
                set(map(str, confinement.unreadable)), confinement.unreadable_patterns, searched
            ),
            hidden={os.path.realpath(path) for path in self._hidden if os.access(path, os.F_OK)},
            needed=self._needed | protected | set(map(str, confinement.writable)),
            absent=[path for path in named if path not in present and not path.endswith("/.git")],
            absent_denied=self._writing.absent(*no_edits),
            began=time.clock_gettime_ns(FILE_CLOCK),
            is_trial=confinement.is_trial,
            is_fenced=self._fence.is_closed,
        )

    def _resolve(self, path: Path) -> str:
        if path not in self._resolved:
            self._resolved[path] = os.path.realpath(path, strict=True)
        return self._resolved[path]

    def _own_in(self, folders: tuple[str, ...]) -> list[str]:
        if folders not in self._own:
            self._own[folders] = list(map(str, own_folders_in(map(Path, folders), self._environ)))
        return self._own[folders]

    def _git_folders(self, writable: Sequence[Path]) -> list[Path]:
        found: list[Path] = []
        for folder in writable:
            with suppress(OSError, ValueError):  # `.git` is a file that names no folder
                if root := repository_root(folder):
                    found += self._of_repository(root)
        return found

    def _of_repository(self, root: Path) -> list[Path]:
        """Worked out again only when a path on which it depends has changed."""
        if (known := self._of_git.get(root)) and list(map(_version, known[0])) == known[1]:
            return known[2]
        settled = time.time_ns() - SETTLED_NANOSECONDS
        watched: list[Path] = []
        own = git_folder(root)
        found = [own, common_folder(own), *always_unwritable(root, self._environ, watched)]
        watched = list(set(watched))
        versions = list(map(_version, watched))
        if watched and all(version[1] < settled for version in versions if version):
            self._of_git[root] = (watched, versions, found)
        return found


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns

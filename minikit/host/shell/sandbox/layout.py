"""Works out, just before a command, which paths it may write and which it may not read."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.common.fence import OPEN, Fence
from minikit.common.paths import (
    common_folder,
    folders_of,
    git_folder,
    home,
    is_git_folder,
    is_within,
    repository_root,
)
from minikit.host.shell.sandbox.confinement import Confinement
from minikit.host.shell.sandbox.folders import SET_UP, credential_stores, own_folders_in
from minikit.host.shell.sandbox.matches import Denials
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.guard import Bounds


def outermost(paths: Collection[str]) -> list[str]:
    every = set(paths)
    return ["/"] if "/" in every else sorted(p for p in every if every.isdisjoint(folders_of(p)))


@dataclass(frozen=True)
class Layout:
    """Every path has real parents. Those that are kept from the command exist."""

    writable: list[str]  # none is inside another
    bounds: Bounds | None  # what the listener lets it change in those, if there is one
    protected: set[str]  # set-up that no listener guards, read-only where there are mounts
    unwritable: set[str]  # by a rule
    unreadable: set[str]  # by a rule
    hidden: set[str]  # credentials and masked folders; a writable folder in one shows through
    needed: set[str]  # what must stay in sight if it lies under /tmp
    is_trial: bool
    is_fenced: bool = False  # the agent is confined, so no path of the project's is believed

    def may_write(self, path: str) -> bool:
        kept = self.protected | self.unwritable | self.unreadable
        return is_within(path, self.writable) and not is_within(path, kept)


class LayoutBuilder:
    """Makes layouts, and remembers what is slow to find out. Paths are strings, for speed."""

    def __init__(
        self,
        cwd: Path,
        environ: Mapping[str, str],
        masked: Sequence[Path],
        named: NamedPaths,
        fence: Fence = OPEN,
    ) -> None:
        self._named = named
        self._fence = fence
        self._cwd = cwd
        self._environ = environ
        self._hidden = [str(path) for path in (*masked, *credential_stores(environ))]
        self._resolved: dict[Path, str] = {}  # once each, so that moving a link gains nothing
        self._own: dict[tuple[str, ...], list[str]] = {}  # likewise
        self._reading, self._writing = Denials(), Denials()
        self._needed = {os.path.realpath(cwd), str(cwd), sys.prefix, sys.base_prefix}
        for value in environ.values():
            paths = [part for part in value.split(os.pathsep) if part.startswith("/")]
            self._needed.update(paths, map(os.path.realpath, paths))

    def build(self, confinement: Confinement, scratch: Path, has_listener: bool) -> Layout:
        folders = [self._resolve(path) for path in confinement.writable]
        # A command could swap an inner folder for a link to anywhere, so only the outer is named.
        searched = outermost(folders)
        roots = self._repositories(folders)
        git_folders = self._fence.call(self._git_folders, roots)
        set_up = {f"{folder}/{name}" for folder in folders for name in SET_UP}
        set_up |= {real for real in map(os.path.realpath, set_up) if is_within(real, folders)}
        protected = set(own := self._own_in(tuple(folders)))
        bounds, for_git = None, []
        if has_listener and not confinement.is_trial:
            # A checkout needs the whole working tree, but a home is too much to hand over.
            user = os.path.realpath(home(self._environ))
            trees = [root for root in roots if not is_within(user, [root])]
            if not self._fence.is_closed:
                for_git = [*trees, *filter(is_git_folder, map(os.path.realpath, git_folders))]
            bounds = Bounds(
                folders=tuple(folders),
                for_git=(*(tree for tree in trees if tree not in folders), *sorted(set_up)),
                git_folders=tuple(git_folders),
                closed=(*own, *map(str, confinement.unwritable)),
                denied=confinement.unwritable_patterns,
                scratch=str(scratch),
                is_recorded=confinement.is_recorded,
            )
        else:
            named = (self._fence.call(self._named.of, root) for root in roots)
            protected.update(set_up, git_folders, *named)
        if self._fence.is_closed:
            protected = {path for path in protected if is_within(path, folders)}
        unwritable, unreadable = (
            set(map(str, paths)) for paths in (confinement.unwritable, confinement.unreadable)
        )
        return Layout(
            writable=outermost([*folders, *for_git, str(scratch)]),
            bounds=bounds,
            protected=set(filter(os.path.lexists, protected)),
            unwritable=self._writing.find(unwritable, confinement.unwritable_patterns, searched),
            unreadable=self._reading.find(unreadable, confinement.unreadable_patterns, searched),
            hidden={os.path.realpath(path) for path in self._hidden if os.access(path, os.F_OK)},
            needed=self._needed.union(protected, git_folders, map(str, confinement.writable)),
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

    def _repositories(self, folders: list[str]) -> list[str]:
        """The tops of those that are at these folders, or around the project."""
        roots = [folder for folder in folders if os.path.lexists(f"{folder}/.git")]
        if folders and not self._fence.is_closed and (root := repository_root(Path(folders[0]))):
            roots.append(str(root))
        return list(dict.fromkeys(roots))

    def _git_folders(self, roots: list[str]) -> list[str]:
        found = {f"{root}/.git" for root in roots}
        for root in roots:
            with suppress(OSError, ValueError):  # `.git` is a file that names no folder
                own = git_folder(Path(root))
                named = map(os.path.realpath, (own, common_folder(own)))
                found.update(filter(is_git_folder, named))
        if self._fence.is_closed:  # a `.git` can name any folder, such as another user's
            return [path for path in sorted(found) if is_within(os.path.realpath(path), roots)]
        return sorted(found)

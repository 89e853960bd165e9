"""Works out, just before a command, which paths it may write and which it may not read."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from minikit.common.boundary import Boundary
from minikit.common.git import Git, GitError
from minikit.common.paths import (
    common_folder,
    folders_of,
    git_folder,
    is_git_folder,
    is_within,
    outermost,
    repository_root,
    tokens_folder,
)
from minikit.workspace.sandbox.confinement import SET_UP, Confinement, own_folders_in
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.guard import Bounds
from minikit.workspace.sandbox.home import PrivateHome
from minikit.workspace.sandbox.matches import Denials
from minikit.workspace.sandbox.toolchains import SHARED_MEMORY, TMP, credential_stores
from minikit.workspace.sandbox.view import View


@dataclass(frozen=True)
class Layout:
    """Every path has real parents. Those that are kept from the command exist."""

    view: View
    writable: list[str]  # none is inside another
    bounds: Bounds | None  # what the listener holds it to, if there is one
    protected: set[str]  # set-up that no listener guards, read-only where there are mounts
    unwritable: set[str]  # by a rule
    unreadable: set[str]  # by a rule
    is_dry_run: bool
    is_confined: bool  # the agent is confined, so no path of the project's is believed

    def may_write(self, path: str) -> bool:
        kept = self.protected | self.unwritable | self.unreadable
        return is_within(path, self.writable) and not is_within(path, kept)


@dataclass(frozen=True)
class Repositories:
    """Those that are at the writable folders, or around the project."""

    roots: list[str]
    git_folders: list[str]
    beyond: list[str]  # what git needs of them, outside those folders too


class LayoutBuilder:
    """Makes layouts, and remembers what is slow to find out. Paths are strings, for speed."""

    def __init__(
        self,
        home: PrivateHome,
        scratch: Path,
        environ: Mapping[str, str],
        masked: Sequence[Path],
        named: NamedPaths,
        boundary: Boundary,
    ) -> None:
        self._home = home
        self._scratch = str(scratch)
        self._named = named
        self._boundary = boundary
        self._environ = environ
        self._masked = [os.path.realpath(path) for path in (*masked, tokens_folder(environ))]
        if home.alias and not home.mounted_copy:
            self._masked.append(home.alias.original)
        self._credentials = [*map(str, credential_stores(environ)), *home.toolchains.env_files]
        self._resolved: dict[Path, str] = {}  # once each, so that moving a link gains nothing
        self._own: dict[tuple[str, ...], list[str]] = {}  # likewise
        self._reading, self._writing = Denials(), Denials()
        self._view_of = lru_cache(4)(View.of)
        self._tracked_among = lru_cache(4)(self._ask_git)

    def view(self, confinement: Confinement, has_listener: bool) -> View:
        """For the gate, which has applied the deny rules itself."""
        folders = [self._resolve(path) for path in confinement.writable]
        return self._view(confinement, folders, self._repositories(folders), has_listener, set())

    def build(self, confinement: Confinement, has_listener: bool) -> Layout:
        folders = [self._resolve(path) for path in confinement.writable]
        # A command could swap an inner folder for a link to anywhere, so only the outer is named.
        searched = outermost(folders)
        repositories = self._repositories(folders)
        unwritable, unreadable = (
            set(map(str, paths)) for paths in (confinement.unwritable, confinement.unreadable)
        )
        unwritable = self._writing.find(unwritable, confinement.unwritable_patterns, searched)
        unreadable = self._reading.find(unreadable, confinement.unreadable_patterns, searched)
        view = self._view(confinement, folders, repositories, has_listener, unreadable)

        protected, bounds = set(self._own_in(tuple(folders))), None
        if has_listener:
            bounds = self._bounds(confinement, folders, repositories, view, unreadable)
            bounds = replace(bounds, closed=(*protected, *sorted(unwritable), *bounds.closed))
        if not has_listener or confinement.is_dry_run:
            named = (self._boundary.call(self._named.of, root) for root in repositories.roots)
            protected.update(_set_up_in(folders), repositories.git_folders, *named)
        if self._boundary.is_enforced:
            protected = {path for path in protected if is_within(path, folders)}
        return Layout(
            view=view,
            writable=list(view.writable),
            bounds=bounds,
            protected=set(filter(os.path.lexists, protected)),
            unwritable=unwritable,
            unreadable=unreadable,
            is_dry_run=confinement.is_dry_run,
            is_confined=self._boundary.is_enforced,
        )

    def _view(
        self,
        confinement: Confinement,
        folders: list[str],
        repositories: Repositories,
        has_listener: bool,
        unreadable: set[str],
    ) -> View:
        for_git = repositories.beyond if has_listener and not confinement.is_dry_run else []
        writable = outermost([*folders, *for_git, self._scratch])
        shown = (*map(str, confinement.shown), *repositories.beyond)
        existing = (path for path in self._credentials if os.access(path, os.F_OK))
        closed = [*self._masked, *(p for p in unreadable if not is_within(p, writable))]
        return self._view_of(
            self._home,
            tuple(writable),
            tuple(filter(os.path.exists, shown)),
            tuple(map(os.path.realpath, existing)),
            tuple(filter(os.path.lexists, sorted(closed))),
        )

    def _bounds(
        self,
        confinement: Confinement,
        folders: list[str],
        repositories: Repositories,
        view: View,
        unreadable: set[str],
    ) -> Bounds:
        home, is_dry_run = self._home, confinement.is_dry_run
        private = (self._scratch, home.pythons, *home.private.values())
        tracked = self._tracked(repositories.roots, unreadable)
        places = dict.fromkeys(tracked, False)
        if not home.has_mounts:  # Landlock can hide nothing in a folder where files are made
            places = dict.fromkeys(view.lent, False) | view.places
            places |= dict.fromkeys((*private, *home.clean_settings), True)
            places |= dict.fromkeys(unreadable, False)
            open_folders = (*view.writable, TMP)
            places = {p: seen for p, seen in places.items() if is_within(p, open_folders)}
            places.pop(TMP, None)
        beyond = [path for path in repositories.beyond if path not in repositories.git_folders]
        for_git = [*(tree for tree in beyond if tree not in folders), *_set_up_in(folders)]
        mounted = (*home.mounted, home.tmp, TMP, SHARED_MEMORY) if home.has_mounts else ()
        return Bounds(
            folders=() if is_dry_run else tuple(folders),
            for_git=() if is_dry_run else tuple(for_git),
            git_folders=() if is_dry_run else tuple(repositories.git_folders),
            closed=tuple(map(str, confinement.unwritable)),
            denied=confinement.unwritable_patterns,
            private=private,
            is_recorded=confinement.is_recorded,
            has_mounts=home.has_mounts,
            is_dry_run=is_dry_run,
            is_confined=self._boundary.is_enforced,
            sockets=(*private, *mounted, *(() if is_dry_run and not mounted else view.writable)),
            lent=tuple(sorted(view.lent)),
            places={} if all(places.values()) else places,
            tracked=tuple(tracked),
            alias=home.mounted_copy,
            noticed=home.worth_telling,
        )

    def _resolve(self, path: Path) -> str:
        if path not in self._resolved:
            self._resolved[path] = os.path.realpath(path, strict=True)
        return self._resolved[path]

    def _own_in(self, folders: tuple[str, ...]) -> list[str]:
        if folders not in self._own:
            self._own[folders] = list(map(str, own_folders_in(map(Path, folders), self._environ)))
        return self._own[folders]

    # --- What git needs ---

    def _repositories(self, folders: list[str]) -> Repositories:
        roots = [folder for folder in folders if os.path.lexists(f"{folder}/.git")]
        if self._boundary.is_enforced:
            return Repositories(roots, self._boundary.call(self._git_folders, roots), [])
        if folders and (root := repository_root(Path(folders[0]))):
            roots = list(dict.fromkeys([*roots, str(root)]))
        git_folders = self._git_folders(roots)
        # A checkout needs the whole working tree, but a home is too much to hand over.
        user = os.path.realpath(self._home.toolchains.home)
        trees = [root for root in roots if not is_within(user, [root])]
        stores = filter(is_git_folder, map(os.path.realpath, git_folders))
        return Repositories(roots, git_folders, [*trees, *stores])

    def _git_folders(self, roots: list[str]) -> list[str]:
        found = {f"{root}/.git" for root in roots}
        for root in roots:
            with suppress(OSError, ValueError):  # `.git` is a file that names no folder
                own = git_folder(Path(root))
                named = map(os.path.realpath, (own, common_folder(own)))
                found.update(filter(is_git_folder, named))
        if self._boundary.is_enforced:  # a `.git` can name any folder, such as another user's
            return [path for path in sorted(found) if is_within(os.path.realpath(path), roots)]
        return sorted(found)

    def _tracked(self, roots: list[str], paths: set[str]) -> list[str]:
        """Those that git tracks, or in which it tracks something."""
        found: set[str] = set()
        for root in roots:
            inside = frozenset(path for path in paths if is_within(path, [root]))
            with suppress(OSError, ValueError, GitError):
                if inside and (git := self._boundary.call(Git.at, Path(root), self._named.environ)):
                    version = (git.folder / "index").stat().st_ctime_ns
                    found |= self._tracked_among(root, inside, version)
        return sorted(found)

    def _ask_git(self, root: str, paths: frozenset[str], version: int) -> frozenset[str]:
        git = self._boundary.call(Git.at, Path(root), self._named.environ)
        listing = os.fsdecode(self._boundary.call(git.run, "ls-files", "-z")) if git else ""
        files = [f"{root}/{name}" for name in listing.split("\0")]
        folders = {os.path.dirname(file) for file in files}
        return paths.intersection([*files, *folders, *(f for p in folders for f in folders_of(p))])


def _set_up_in(folders: list[str]) -> list[str]:
    set_up = {f"{folder}/{name}" for folder in folders for name in SET_UP}
    set_up |= {real for real in map(os.path.realpath, set_up) if is_within(real, folders)}
    return sorted(set_up)

"""Works out, just before a command, which of the real files it may see and which it may write."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from minikit.common import paths
from minikit.common.boundary import Boundary
from minikit.common.git import Git, GitError
from minikit.common.paths import folders_of, is_git_folder, is_within, outermost
from minikit.workspace.sandbox.confinement import SET_UP, Confinement, own_folders_in
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.home import PrivateHome
from minikit.workspace.sandbox.matches import Denials
from minikit.workspace.sandbox.toolchains import (
    SHARED_MEMORY,
    SYSTEM,
    TMP,
    USERS_IN_SYSTEM,
    credential_stores,
)


def is_shown(path: str, places: Mapping[str, bool]) -> bool:
    """The innermost of the places that it is in decides."""
    return next((places[top] for top in (path, *folders_of(path)) if top in places), True)


def entry_of_tmp(path: str) -> str | None:
    return "/".join(path.split("/")[:3]) if path.startswith(f"{TMP}/") else None


class View:
    """The files that commands can see. The mounts, Landlock and the gate all go by this."""

    def __init__(
        self,
        home: PrivateHome,
        writable: Sequence[str],
        shown: Iterable[str],
        credentials: Iterable[str],
        closed: Sequence[str],
    ) -> None:
        """Credentials can be shown by name. What is `closed` shows only its writable folders."""
        tops = [f"/{name}" for name in os.listdir("/") if name not in SYSTEM]
        roots = [root for root in home.private if root[1:] not in ("", *SYSTEM)]
        places = {
            path: False
            for path in (*tops, *USERS_IN_SYSTEM, *roots, TMP)
            if os.path.isdir(path) and not os.path.islink(path) and not is_within(path, writable)
        }
        places |= dict.fromkeys(writable, True)

        def show(paths: Iterable[str]) -> None:
            """Each by its real path, and also by the name of a link that leads there."""
            for path in sorted({name for p in paths for name in (p, os.path.realpath(p))}):
                if not is_shown(path, places) and not is_within(path, closed):
                    places[path] = True

        show([*home.programs, *home.stores, *map(home.real, home.toolchains.repositories)])
        places |= dict.fromkeys([*credentials, *closed], False) | dict.fromkeys(writable, True)
        show(map(home.real, shown))

        self.home = home
        self.writable = writable  # none is inside another
        self.places = places  # whether each is shown, with all that is in it
        self.hidden = [path for path, seen in places.items() if not seen]
        self.read_only = [path for path, seen in places.items() if seen and path not in writable]
        # These are the writable folders, by every path that commands have for them.
        self.projects = list(filter(None, (*writable, home.mounted_copy.original)))
        # An entry of the real /tmp that holds something for commands is not private.
        self.lent = set(filter(None, map(entry_of_tmp, [*roots, *self.projects, *self.read_only])))

    def placeholders(self, paths: Iterable[str]) -> list[str]:
        """Lists what mounting these will leave in the private folders, the innermost first."""
        home, made = self.home, set[str]()
        for path in {name for p in paths for name in (home.real(p), os.path.realpath(p))}:
            in_tmp = home.tmp + path.removeprefix(TMP) if entry_of_tmp(path) else None
            if private := home.counterpart(path) or in_tmp:
                made.update(p for p in (private, *folders_of(private)) if not os.path.lexists(p))
        return sorted(made, reverse=True)

    def shows(self, path: str) -> bool:
        return is_shown(path, self.places)

    def is_in_own_tmp(self, path: str) -> bool:
        """Whether it is in the part of /tmp that commands have to themselves."""
        entry = entry_of_tmp(path)
        return entry is not None and entry not in self.lent and not self.shows(entry)

    def is_unguarded(self, path: str) -> bool:
        """Whether commands can make anything at this real path, such as a repository with hooks."""
        is_claimed = self.own_file(path, is_written=False) == path
        return is_claimed or is_within(path, [str(self.home.folder), *self.home.own_folders])

    def is_private(self, path: str) -> bool:
        """Whether it is in the part of the home where the commands' writes are their own."""
        path = self.home.mounted_copy.in_copy(path)
        return not is_within(path, self.writable) and self.home.counterpart(path) is not None

    def own_file(self, path: str, is_written: bool) -> str | None:
        """Where the host finds the agent's own file of that name. None if it means the user's."""
        home = self.home
        if self.is_in_own_tmp(path) and not home.has_mounts:
            return path if (home.claims if is_written else home.may_claim)(path) else None
        if self.is_in_own_tmp(path) or (path == TMP and home.has_mounts and not self.shows(TMP)):
            private = home.tmp + path.removeprefix(TMP)
            return private if os.path.lexists(private) or not os.path.lexists(path) else None
        is_missing = self.is_private(path) and not os.path.lexists(path)
        return home.find(path) if is_missing and not is_written else None

    def is_own(self, path: str, is_written: bool) -> bool:
        """Whether file tools may use the file that the host has at this real path."""
        home = self.home
        is_kept = is_within(path, [home.tmp if is_written else str(home.folder)])
        return is_kept or self.own_file(path, is_written) == path

    def takes_write(self, path: str) -> bool:
        """Whether a write there can stay in the sandbox: it is scratch space, or a tool's own."""
        path = self.home.mounted_copy.in_copy(path)
        if self.is_in_own_tmp(path):
            return self.home.has_mounts or self.home.may_claim(path)
        user = self.home.user
        if self.is_private(path) and path.startswith(f"{user}/.") and os.path.dirname(path) != user:
            return self.shows(path) or not os.path.lexists(path)
        return is_within(path, ["/dev", "/proc", self.home.tmp, *self.writable]) or path == TMP

    def withholds(self, path: str) -> bool:
        """Whether the user has something at this real path, of which commands have nothing."""
        home, path = self.home, self.home.mounted_copy.in_copy(path)
        if self.shows(path) or path == TMP or not os.path.lexists(path):
            return False
        if self.is_in_own_tmp(path):
            return self.own_file(path, is_written=False) is None
        if is_within(path, [*home.private.values(), home.pythons, home.tmp]):
            return False
        # A file that commands have of their own will do, such as the copy of a tool's settings.
        private = home.find(path) or ""
        return os.path.islink(private) or not os.path.isfile(private)


class Project(NamedTuple):
    """The writable folders, and the repositories that are at them or around the first."""

    folders: list[str]
    roots: list[str]
    git_folders: list[str]
    for_git: list[str]  # what git needs of the repositories, outside those folders too


class Finder:
    """Finds what a layout is made of, and remembers what is slow. Paths are strings, for speed."""

    def __init__(
        self,
        home: PrivateHome,
        environ: Mapping[str, str],
        masked: Sequence[str],
        named: NamedPaths,
        boundary: Boundary,
    ) -> None:
        self.home = home
        self.named = named
        self.boundary = boundary
        self.reading, self.writing = Denials(), Denials()
        # These two look only once, so that moving a link gains nothing.
        self.own_in = cache(lambda folders: own_folders_in(map(Path, folders), environ))
        self._resolve = cache(lambda path: os.path.realpath(path, strict=True))
        self._masked = list(map(os.path.realpath, [*masked, str(paths.tokens_folder(environ))]))
        self._credentials = [*map(str, credential_stores(environ)), *home.toolchains.env_files]
        self._view_of = lru_cache(4)(View)
        self._tracked_among = lru_cache(4)(self._ask_git)

    def project(self, confinement: Confinement) -> Project:
        folders = [self._resolve(path) for path in confinement.writable]
        roots = [folder for folder in folders if os.path.lexists(f"{folder}/.git")]
        if self.boundary.is_enforced:  # a `.git` can name any folder, such as another user's
            named = self.boundary.call(_git_folders, roots)
            inside = [path for path in named if is_within(os.path.realpath(path), roots)]
            return Project(folders, roots, inside, [])
        if folders and (root := paths.repository_root(Path(folders[0]))):
            roots = list(dict.fromkeys([*roots, str(root)]))
        git_folders = _git_folders(roots)
        # A checkout needs the whole working tree, but a home is too much to hand over.
        trees = [root for root in roots if not is_within(self.home.user, [root])]
        stores = filter(is_git_folder, map(os.path.realpath, git_folders))
        return Project(folders, roots, git_folders, [*trees, *stores])

    def view(
        self, confinement: Confinement, project: Project, has_listener: bool, unreadable: set[str]
    ) -> View:
        for_git = project.for_git if has_listener and not confinement.is_dry_run else []
        writable = outermost([*project.folders, *for_git, self.home.scratch])
        shown = (*map(str, confinement.shown), *project.for_git)
        existing = (path for path in self._credentials if os.access(path, os.F_OK))
        closed = [*self._masked, *(p for p in unreadable if not is_within(p, writable))]
        return self._view_of(
            self.home,
            tuple(writable),
            tuple(filter(os.path.exists, shown)),
            tuple(map(os.path.realpath, existing)),
            tuple(filter(os.path.lexists, sorted(closed))),
        )

    def tracked(self, roots: list[str], among: set[str]) -> list[str]:
        """Picks the paths that git tracks, or in which it tracks something."""
        found: set[str] = set()
        for root in roots:
            if inside := frozenset(path for path in among if is_within(path, [root])):
                with suppress(OSError, ValueError, GitError):
                    index = self.boundary.call(paths.git_folder, Path(root)) / "index"
                    found |= self._tracked_among(root, inside, index.stat().st_ctime_ns)
        return sorted(found)

    def _ask_git(self, root: str, among: frozenset[str], version: int) -> frozenset[str]:
        git = self.boundary.call(Git.at, Path(root), self.named.environ)
        listing = os.fsdecode(self.boundary.call(git.run, "ls-files", "-z")) if git else ""
        files = [f"{root}/{name}" for name in listing.split("\0") if name]
        folders = {os.path.dirname(file) for file in files}
        return among.intersection([*files, *folders, *(f for p in folders for f in folders_of(p))])


class Layout:
    """What one command is held to, by the mounts, by Landlock and by the listener.

    Every path has real parents. Those that the kernel keeps from the command exist.
    """

    def __init__(self, finder: Finder, confinement: Confinement, has_listener: bool) -> None:
        self.home = home = finder.home
        self.named = finder.named
        self.has_mounts = home.has_mounts  # without, the listener also guards /tmp, modes and ports
        self.has_listener = has_listener
        self.is_dry_run = confinement.is_dry_run
        self.is_recorded = confinement.is_recorded
        self.is_confined = finder.boundary.is_enforced  # then no path of the project's is believed

        project = finder.project(confinement)
        # A command could swap an inner folder for a link to anywhere, so only the outer is named.
        tops = outermost(project.folders)
        no_reading, no_writing = confinement.unreadable_patterns, confinement.unwritable_patterns
        self.unreadable = finder.reading.find(confinement.unreadable, no_reading, tops)
        self.unwritable = finder.writing.find(confinement.unwritable, no_writing, tops)
        self.unwritable_patterns = no_writing
        self.view = finder.view(confinement, project, has_listener, self.unreadable)
        self.shown = list(map(str, confinement.shown))

        own = list(map(str, finder.own_in(tuple(project.folders))))
        set_up, protected = _set_up_in(project.folders), set(own)
        if not has_listener or self.is_dry_run:
            named = (finder.boundary.call(finder.named.of, root) for root in project.roots)
            protected.update(set_up, project.git_folders, *named)
        if self.is_confined:
            protected = {path for path in protected if is_within(path, project.folders)}
        self.protected = set(filter(os.path.lexists, protected))  # read-only, with mounts

        # The rest is for the listener. Git may read the denied files that it tracks.
        self.closed = [*own, *sorted(self.unwritable), *map(str, confinement.unwritable)]
        self.tracked = finder.tracked(project.roots, self.unreadable) if has_listener else []
        self.places = self._places_for_listener()
        if self.is_dry_run:  # no change lasts, so none is guarded or recorded
            project, set_up = Project([], [], [], []), []
        self.folders, self.git_folders = project.folders, project.git_folders
        others = [p for p in project.for_git if p not in (*self.folders, *self.git_folders)]
        self.for_git = [*others, *set_up]  # only git may change these
        self.trees = [*self.folders, *self.for_git]
        self._covered = tuple(f"{path.rstrip('/')}/" for path in (*self.trees, *self.git_folders))
        self._private = tuple(f"{path}/" for path in home.own_folders)

    def _places_for_listener(self) -> dict[str, bool]:
        """Picks those of the view's places that no mount and no Landlock rule can hide."""
        home, view = self.home, self.view
        places = dict.fromkeys(self.tracked, False)
        if not self.has_mounts:  # Landlock can hide nothing in a folder where files are made
            places = dict.fromkeys(view.lent, False) | view.places
            places |= dict.fromkeys((*home.own_folders, *home.clean_settings), True)
            places |= dict.fromkeys(self.unreadable, False)
            places = {p: seen for p, seen in places.items() if is_within(p, (*view.writable, TMP))}
            places.pop(TMP, None)
        return {} if all(places.values()) else places

    def may_write(self, path: str) -> bool:
        kept = self.protected | self.unwritable | self.unreadable
        return is_within(path, self.view.writable) and not is_within(path, kept)

    def may_use_socket(self, path: str) -> bool:
        home, view = self.home, self.view
        if self.has_mounts:
            others = [*home.mounted, home.tmp, TMP, SHARED_MEMORY, *view.writable]
        elif (entry := entry_of_tmp(path)) and entry not in view.lent and home.claims(entry):
            return True
        else:
            others = [] if self.is_dry_run else [*view.writable]
        return is_within(path, (*home.own_folders, *others))

    def covers(self, path: str) -> bool:
        """Whether changes to it are guarded and recorded."""
        inside = f"{path}/"
        return inside.startswith(self._covered) and not inside.startswith(self._private)

    def hides(self, path: str) -> bool:
        """Whether it is for the listener to hide it."""
        return bool(self.places) and not is_shown(path, self.places)

    def watches(self, path: str) -> bool:
        if self.has_mounts:
            return self.covers(path) or self.hides(path)
        return not f"{path}/".startswith(self._private)

    def notice(self, path: str) -> None:
        """Notes a write outside the project, if the user may want to hear of it."""
        if not self.covers(path) and self.home.worth_telling.search(path):
            self.home.noticed.add(path)


def _git_folders(roots: list[str]) -> list[str]:
    found = {f"{root}/.git" for root in roots}
    for root in roots:
        with suppress(OSError, ValueError):  # `.git` is a file that names no folder
            own = paths.git_folder(Path(root))
            named = map(os.path.realpath, {own, paths.common_folder(own)})
            found.update(filter(is_git_folder, set(named) - found))
    return sorted(found)


def _set_up_in(folders: list[str]) -> list[str]:
    set_up = {f"{folder}/{name}" for folder in folders for name in SET_UP}
    set_up |= {real for real in map(os.path.realpath, set_up) if is_within(real, folders)}
    return sorted(set_up)

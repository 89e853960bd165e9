"""Which of the real files commands can see. The mounts, Landlock and the gate all go by this."""

import os
from collections.abc import Iterable, Mapping, Sequence

from minikit.common.paths import folders_of, is_within
from minikit.workspace.sandbox.home import PrivateHome
from minikit.workspace.sandbox.toolchains import SYSTEM, TMP, USERS_IN_SYSTEM


def is_shown(path: str, places: Mapping[str, bool]) -> bool:
    """The innermost of the places that it is in decides."""
    return next((places[top] for top in (path, *folders_of(path)) if top in places), True)


def entry_of_tmp(path: str) -> str | None:
    return "/".join(path.split("/")[:3]) if path.startswith(f"{TMP}/") else None


class View:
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
        """What mounting these will leave in the private folders, the innermost first."""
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

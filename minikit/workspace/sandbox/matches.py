"""Finds the files that deny rules cover, since the kernel takes paths and not patterns."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from minikit.common.files import files_under, version_of
from minikit.common.paths import folders_of, is_within
from minikit.common.patterns import WILD, patterns_of

MAX_FOLDERS_OUTSIDE = 500  # searched for one pattern, nearest first, outside the writable ones


class Listing(NamedTuple):
    version: tuple[int, int] | None  # None if it is to be read again
    folders: list[str]  # those that may hold a match
    matches: list[str]


class Matcher:
    """After the first search, only folders that have changed are read again."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns_of(tuple(patterns))
        parts = [pattern.outline.partition(WILD) for pattern in self._patterns.all]
        self._beginnings = tuple({fixed for fixed, _, _ in parts})
        self._above = {folder for fixed in self._beginnings for folder in folders_of(fixed)}
        self._starts = {os.path.dirname(fixed) if wild else fixed for fixed, wild, _ in parts}
        self._listings: dict[str, Listing] = {}

    def find(self, writable: Sequence[str]) -> set[str]:
        """A folder that matches stands for all that is in it."""
        found = {path for folder in writable for path in self._search(folder, None)}
        for start in self._starts:
            if start.strip("/") and not is_within(start, writable) and os.path.exists(start):
                found.update(self._search(start, MAX_FOLDERS_OUTSIDE))
        return found

    def _may_hold_match(self, folder: str) -> bool:
        return folder in self._above or f"{folder}/".startswith(self._beginnings)

    def _search(self, top: str, limit: int | None) -> Iterator[str]:
        if self._patterns.covers(top):
            yield top
            return
        folders = [top]  # it grows as they are read
        for folder in islice(folders, limit):
            with suppress(OSError):
                listing = self._list(folder)
                folders += listing.folders
                yield from listing.matches

    def _list(self, folder: str) -> Listing:
        version, known = version_of(os.stat(folder)), self._listings.get(folder)
        if known and version and known.version == version:
            return known
        listing = Listing(version, [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                if self._patterns.covers(entry.path):
                    listing.matches.append(entry.path)
                elif entry.is_dir(follow_symlinks=False) and not folder.endswith("/.git"):
                    listing.folders.extend(filter(self._may_hold_match, [entry.path]))
        self._listings[folder] = listing
        return listing


def _other_names(paths: set[str], writable: Sequence[str]) -> set[str]:
    """The hard links, in the writable folders, to these files and those in these folders."""
    linked = {key for path in paths for _, key in _linked_files(path)}
    if not linked:
        return set()
    return {name for folder in writable for name, key in _linked_files(folder) if key in linked}


def _linked_files(top: str) -> Iterator[tuple[str, tuple[int, int]]]:
    for path in files_under([top]) if os.path.isdir(top) else [top]:
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_nlink > 1:
                yield path, (status.st_dev, status.st_ino)


class Denials:
    """What the rules of one kind, Read or Edit, cover just now."""

    def __init__(self) -> None:
        self._matcher_for = lru_cache(1)(Matcher)
        self._searched_for: object = None
        self._links: set[str] = set()

    def find(self, paths: Iterable[Path], patterns: tuple[str, ...], tops: list[str]) -> set[str]:
        """Real paths, and the symbolic links that match and lead to them. `tops` are writable."""
        matches = self._matcher_for(patterns).find(tops) if patterns else ()
        named = set(filter(os.path.lexists, (*map(str, paths), *matches)))
        real = set(filter(os.path.exists, map(os.path.realpath, named)))
        # No command can add a hard link across a mount, so the slow search is seldom needed.
        state = ({(path, os.stat(path).st_nlink) for path in real}, tops)
        if state != self._searched_for or not all(map(os.path.exists, self._links)):
            self._searched_for, self._links = state, _other_names(real, tops)
        links = {
            os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            for path in filter(os.path.islink, named)
        }
        return real | self._links | links

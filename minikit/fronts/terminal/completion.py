"""The menu under the line: /commands and their arguments, @paths, and paths in a !command."""

import asyncio
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from minikit.common.tasks import in_daemon_thread
from minikit.fronts.files import FileIndex, is_typable
from minikit.fronts.wording import cut, cut_start, one_line, paint

MAX_PATHS = 50
MENU_ROWS = 8


class Completion(NamedTuple):
    text: str  # it takes the place of the last word
    hint: str = ""
    about: str = ""


class Menu:
    def __init__(self, files: FileIndex, on_change: Callable[[], None]) -> None:
        self.commands: dict[str, tuple[str, str]] = {}  # each one's hint and description
        self.arguments: Callable[[str], list[str]] = lambda name: []
        self.offers: list[Completion] = []
        self.word = ""  # that they would replace
        self._files = files
        self._on_change = on_change  # called when there may be more to offer
        self._indexing: asyncio.Future[None] | None = None
        self._line = ""
        self._at = 0
        self._was_moved = False

    @property
    def selected(self) -> Completion:
        return self.offers[self._at]

    @property
    def takes_enter(self) -> bool:
        """Not if the word is whole already or not yet begun, nor in a !command."""
        if not self.offers or self._was_moved:
            return bool(self.offers)
        is_whole = any(offer.text.rstrip(" /") == self.word.rstrip("/") for offer in self.offers)
        return bool(self.word) and not (is_whole or self._line.lstrip().startswith("!"))

    def index_files(self, folders: Sequence[Path]) -> None:
        if self._indexing is None or self._indexing.done():
            self._indexing = in_daemon_thread(lambda: self._files.build(folders))
            self._indexing.add_done_callback(lambda _: self.refresh())

    def follow(self, line: str, is_asked: bool = False) -> None:
        """Offers what could end `line`. Paths in a !command come only when Tab asks."""
        self._line, self._at, self._was_moved = line, 0, False
        self.word = re.split(r"(?a)(?<!\\)\s|(?<=[^\0-\x7f])(?=@)", line[-1000:])[-1]
        self.offers = self._offers(line.lstrip(), self.word, is_asked)

    def refresh(self) -> None:
        if not self._was_moved:
            self.follow(self._line)
            self._on_change()

    def close(self) -> None:
        self.follow("")

    def move(self, step: int) -> None:
        self._at, self._was_moved = (self._at + step) % len(self.offers), True

    def lines(self, width: int) -> list[str]:
        names = [f"{offer.text}{offer.hint}".rstrip() for offer in self.offers]
        column = min(max(map(len, names), default=0), width // 2)
        top, lines = max(self._at - MENU_ROWS + 1, 0), []
        for at, offer in enumerate(self.offers[top : top + MENU_ROWS], top):
            name = cut_start(names[at], width - 2)
            if offer.about:
                name = cut(names[at], column).ljust(column + 2)
            about = paint(one_line(offer.about, width - column - 4), "dim")
            lines.append((paint(f"▸ {name}", "cyan") if at == self._at else f"  {name}") + about)
        return lines

    def _offers(self, line: str, word: str, is_asked: bool) -> list[Completion]:
        if line.startswith("!"):
            return [Completion(_typed(path)) for path in self._listed(word)] if is_asked else []
        if word.startswith("@"):
            found = self._files.search(word[1:].replace("\\ ", " "), MAX_PATHS)
            paths = dict.fromkeys(self._listed(word[1:]) + found)
            return [Completion(f"@{_typed(path)}") for path in paths]
        if word.startswith("/") and line == word:
            names = [name for name in self.commands if name.startswith(word[1:])]
            return [Completion(f"/{name} ", *self.commands[name]) for name in names]
        if command := re.fullmatch(r"/(\S+) +\S*", line):
            arguments = self.arguments(command[1])
            return [Completion(each) for each in arguments if each.startswith(word)]
        return []

    def _listed(self, start: str) -> list[str]:
        """Paths that start so, which the index may lack: ignored ones, or outside the project."""
        folder, slash, prefix = start.replace("\\ ", " ").rpartition("/")
        place, paths = self._files.cwd / os.path.expanduser(folder + slash), []
        with suppress(OSError, ValueError), os.scandir(place) as found:
            for entry in found:
                is_hidden = entry.name.startswith(".") and not prefix
                if entry.name.startswith(prefix) and is_typable(entry.name) and not is_hidden:
                    paths.append(folder + slash + entry.name + "/" * entry.is_dir())
        return sorted(paths)[:MAX_PATHS]


def _typed(path: str) -> str:
    return path.replace(" ", "\\ ") + ("" if path.endswith("/") else " ")

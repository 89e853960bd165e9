"""What Tab offers: /commands, @paths, and paths in a !command."""

import os
import re
from contextlib import suppress


class Completer:
    def __init__(self) -> None:
        self.commands: list[str] = []  # without their slashes
        self._matches: list[str] = []

    def complete(self, text: str, index: int) -> str | None:
        """readline's way of asking. `text` is what follows the last space, even an escaped one."""
        import readline

        if index == 0:
            line = readline.get_line_buffer()[: readline.get_endidx()]
            word = re.split(r"(?<!\\) ", line)[-1]
            self._matches = [match[len(word) - len(text) :] for match in self._offers(line, word)]
        return self._matches[index] if index < len(self._matches) else None

    def _offers(self, line: str, word: str) -> list[str]:
        if word.startswith("@"):
            return [f"@{path}" for path in _paths(word[1:])]
        if word.startswith("/") and line.lstrip() == word:
            names = [f"/{name} " for name in self.commands if name.startswith(word[1:])]
            return names or _paths(word)
        return _paths(word) if line.lstrip().startswith("!") else []


def _paths(start: str) -> list[str]:
    folder, slash, prefix = start.replace("\\ ", " ").rpartition("/")
    paths = []
    with (
        suppress(OSError, ValueError),
        os.scandir(os.path.expanduser(folder + slash or ".")) as found,
    ):
        for entry in found:
            is_hidden = entry.name.startswith(".") and not prefix
            if entry.name.startswith(prefix) and entry.name.isprintable() and not is_hidden:
                path = (folder + slash + entry.name).replace(" ", "\\ ")
                paths.append(path + ("/" if entry.is_dir() else " "))
    return sorted(paths)

"""Finds a project's files and folders from a few letters, to complete an @path."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from minikit.common.files import files_under
from minikit.common.git import Git, with_trusted_path
from minikit.common.paths import is_cache, repository_root
from minikit.fronts.early_line import is_text

MAX_WALKED = 100_000  # files, outside a repository


def is_typable(name: str) -> bool:
    return name.isprintable() or all(map(is_text, name))


class FileIndex:
    """Empty until `build` has run. A search may go on meanwhile, and sees the last list."""

    def __init__(self, cwd: Path, environ: Mapping[str, str]) -> None:
        self.cwd = cwd
        self._environ = environ
        # Each path, then the path and its last part in lower case. The shortest come first.
        self._entries: list[tuple[str, str, str]] = []

    def build(self, added: Sequence[Path] = ()) -> None:
        """It blocks, so give it a thread. It takes no git from the `added` folders either."""
        writable = [repository_root(self.cwd) or self.cwd, *added]
        files = self._known_to_git(with_trusted_path(self._environ, writable)) or self._walked()
        paths: set[str] = set()
        for path in filter(is_typable, files):
            while path and path not in paths:
                paths.add(path)
                path = path[: path.rfind("/", 0, -1) + 1]  # its folder, with the slash
        self._entries = [
            (path, path.lower(), path.lower().rstrip("/").rpartition("/")[2])
            for path in sorted(sorted(paths), key=len)
        ]

    def search(self, query: str, limit: int) -> list[str]:
        """The best first: by the name's start, the name, the path, and last by letters in order."""
        query, entries = query.lower(), self._entries
        in_order = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, query)))
        matches = chain(
            (path for path, _, name in entries if name.startswith(query)),
            (path for path, _, name in entries if query in name),
            (path for path, lower, _ in entries if query in lower),
            (path for path, lower, _ in entries if in_order.match(lower)),
        )
        found: dict[str, None] = {}
        for path in matches:
            found[path] = None
            if len(found) == limit:
                break
        return list(found)

    def _known_to_git(self, environ: Mapping[str, str]) -> list[str]:
        if not (git := Git.around(self.cwd, environ)):
            return []
        listed = git.text("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        here = "".join(f"{part}/" for part in self.cwd.relative_to(git.root).parts)
        return [
            path.removeprefix(here) for path in listed.split("\0")[:-1] if path.startswith(here)
        ]

    def _walked(self) -> list[str]:
        top = os.path.join(self.cwd, "")
        found = files_under([top], lambda path: os.path.basename(path)[0] == "." or is_cache(path))
        return [path.removeprefix(top) for path in islice(found, MAX_WALKED)]

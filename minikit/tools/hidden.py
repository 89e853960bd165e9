"""The files that the user's rules keep from the model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path


class Hidden:
    """Paths are real ones. Whatever is in a hidden folder is hidden too."""

    def __init__(self, expressions: Iterable[str] = ()) -> None:
        self._patterns = [re.compile(expression, re.DOTALL) for expression in expressions]
        self._folders: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def covers(self, path: Path | str) -> bool:
        """Whether a path of any kind is hidden, or is a link to what is."""
        if not self:
            return False
        real = os.path.realpath(path)
        covers = self._covers_folder if os.path.isdir(real) else self.covers_file
        return covers(str(path)) or covers(real)

    def covers_file(self, path: str) -> bool:
        """For the many results of a search: this does not touch the disk."""
        return self._matches(path) or self._covers_folder(os.path.dirname(path))

    def _covers_folder(self, folder: str) -> bool:
        if folder not in self._folders:
            parent = os.path.dirname(folder)
            self._folders[folder] = (
                self._matches(folder)
                or self._matches(f"{folder}/")  # a rule for all that is in it
                or (parent != folder and self._covers_folder(parent))
            )
        return self._folders[folder]

    def _matches(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern in self._patterns)

"""What the user has entered, as a JSON string a line, so that an entry can have many lines."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from minikit.common.secrets import SHORTEST_IN_A_MESSAGE, Secrets

KEPT_ENTRIES = 1000
MAX_CHARACTERS = 20_000  # a longer entry lasts only for the session


class History:
    """It appends, so sessions side by side lose nothing. It never fails: it is only a comfort."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._latest = ""
        self._secrets = Secrets(())

    def keep_out(self, secrets: Iterable[str]) -> None:
        self._secrets = Secrets(secrets, SHORTEST_IN_A_MESSAGE)

    def load(self) -> list[str]:
        entries = []
        with suppress(OSError):
            lines = self._path.read_bytes().splitlines(keepends=True)
            for line in lines[-KEPT_ENTRIES:]:
                with suppress(ValueError):
                    entries.append(str(json.loads(line)))
            if len(lines) > 2 * KEPT_ENTRIES:
                self._path.write_bytes(b"".join(lines[-KEPT_ENTRIES:]))
        self._latest = entries[-1] if entries else ""
        return entries

    def add(self, text: str) -> bool:
        """Whether it is news."""
        if not text.strip() or text == self._latest:
            return False
        self._latest = text
        if len(text) <= MAX_CHARACTERS and self._secrets.hide(text) == text:
            with suppress(OSError):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                with open(descriptor, "w") as file:
                    file.write(json.dumps(text) + "\n")
        return True

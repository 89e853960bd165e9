"""The private folder that holds copies of files and the records of runs."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from minikit.host.settings import state_folder

FORMAT = 1
DAY_SECONDS = 24 * 3600
KEPT_DAYS = 30
KEPT_BYTES = 2_000_000_000


class Store:
    """Agents share it without locks: each file appears whole, and a name has one meaning."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.folder = state_folder(environ) / "undo" / f"v{FORMAT}"

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, data: bytes) -> None:
        for folder in (self.folder.parent.parent, self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder / f"{os.urandom(8).hex()}.draft"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            draft.replace(self.folder / name)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    def append(self, name: str, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(self.folder / name, flags, 0o600), "wb") as file:
            file.write(data)

    def touch(self, name: str) -> bool:
        """Whether it is there. If so, it counts as new again."""
        try:
            os.utime(self.folder / name)
        except OSError:
            return False
        return True

    def keep(self, blob: str, data: bytes) -> None:
        if not self.touch(blob):
            self.write(blob, data)

    def prune(self) -> None:
        """Once a day, remove what is old, and then the oldest of what is too much."""
        now = time.time()
        with suppress(FileNotFoundError):
            if now - (self.folder / "pruned").stat().st_mtime < DAY_SECONDS:
                return
        self.write("pruned", b"")
        found = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                found.append((now - entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = 0
        for age, size, path in sorted(found):
            total += size
            if age > KEPT_DAYS * DAY_SECONDS or (total > KEPT_BYTES and age > DAY_SECONDS):
                Path(path).unlink(missing_ok=True)

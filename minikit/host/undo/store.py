"""The private folder that holds copies of files and the records of runs."""

import hashlib
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from minikit.common.paths import state_folder

FORMAT = 1
DAY_SECONDS = 24 * 3600
KEPT_DAYS = 30
KEPT_BYTES = 2_000_000_000


class Store:
    """Agents share it without locks: each file appears whole, and a name has one meaning."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.folder = state_folder(environ) / "undo" / f"v{FORMAT}"
        self._kept = self.folder.with_name("kept")

    def make_folder(self, folder: Path) -> None:
        for each in (self.folder.parent.parent, self.folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)

    def new_kept_folder(self) -> Path:
        """A name for the folder of the files that one undo takes away."""
        self.make_folder(self._kept)
        return self._kept / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"

    def journal_path(self, cwd: Path) -> Path:
        return self.folder.with_name("journals") / hashlib.sha256(bytes(cwd)).hexdigest()[:32]

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, data: bytes) -> None:
        self.make_folder(self.folder)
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
        for path in (*self.folder.iterdir(), *self._kept.glob("*")):
            with suppress(FileNotFoundError):
                found.append((now - path.lstat().st_mtime, _size_of(path), path))
        total = 0
        for age, size, path in sorted(found):
            total += size
            if age > KEPT_DAYS * DAY_SECONDS or (total > KEPT_BYTES and age > DAY_SECONDS):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")))

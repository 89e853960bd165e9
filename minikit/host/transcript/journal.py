"""An append-only JSONL file with one writer."""

import fcntl
import json
import os
from pathlib import Path
from typing import BinaryIO

from minikit.common.secrets import Secrets
from typedefs import Json, SetupError


class WriteError(SetupError):
    """The transcript could not be written, so the run must not go on."""


class Journal:
    """Nothing is created until `open` or the first `append`."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.path = path
        self.secrets = secrets
        self._file: BinaryIO | None = None
        self._mid_line = False  # whether the file may end in a fragment

    def open(self) -> None:
        """Become the only writer. The lock ends with the process, however that ends."""
        try:
            _make_private_folders(self.path.parent)
            descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise self._failure(error) from error
        file = os.fdopen(descriptor, "ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise SetupError(
                f"{self.path} is in use by another agent. End that one, or add --fork-session."
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        size = os.fstat(descriptor).st_size
        self._mid_line = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        self._file = file

    def append(self, lines: list[Json]) -> None:
        if self._file is None:
            self.open()
        assert self._file
        data = b"\n" * self._mid_line + b"".join(map(self._encode, lines))
        self._mid_line = True
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise self._failure(error) from error
        self._mid_line = False

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _encode(self, line: Json) -> bytes:
        # Compact, because some readers of the format match raw bytes.
        text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
        return self.secrets.hide(text).encode("utf-8", "backslashreplace") + b"\n"

    def _failure(self, error: OSError) -> WriteError:
        return WriteError(
            f"Cannot write the transcript {self.path}: {error.strerror}. Make room or mend its "
            "permissions (CLAUDE_CONFIG_DIR moves the folder), then resume."
        )


def _make_private_folders(folder: Path) -> None:
    if not folder.is_dir():
        _make_private_folders(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)

"""A holder of a transcript offers it with a file beside it. Another asks by removing that file."""

from contextlib import suppress
from pathlib import Path


class HandoverOffer:
    def __init__(self, transcript: Path) -> None:
        self._path = transcript.with_name(f"{transcript.name}.offer")
        self._is_made = False

    def make(self) -> None:
        """Does nothing if it has been made already, or if the folder cannot be written."""
        if not self._is_made:
            with suppress(OSError):
                self._path.touch(0o600)
                self._is_made = True

    @property
    def is_taken(self) -> bool:
        return self._is_made and not self._path.exists()

    def withdraw(self) -> None:
        self._is_made = False
        self.take()

    def take(self) -> bool:
        """Whether there was one."""
        try:
            self._path.unlink()
        except OSError:
            return False
        return True

"""A job's folder: its copy of the user's files, its patch, and its passing between attempts.

All of it blocks. An attempt whose worker is frozen or cut off still has files open, and its
commands still run. So the next one puts fresh copies in their places, under the same names. What
the old one then writes goes to files that nobody reads.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from minikit.common.files import remove_tree
from minikit.common.git import GitError, with_trusted_path
from minikit.workspace.copies import Copy, copy_tree, prefix_of
from typedefs import Outcome, SetupError, Spending


class JobFolder:
    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self.path = path
        self.files = path / "project"
        self.transcripts = path / "transcripts"
        self._environ = environ

    @property
    def _copy(self) -> Copy:
        environ = with_trusted_path(self._environ, [Path(self.original or self.files)])
        return Copy(self.files, self.path / "start.git", environ)

    @property
    def original(self) -> str | None:
        """The folder that was copied, if the release that made the job noted it."""
        with suppress(FileNotFoundError):
            return os.fsdecode((self.path / "original").read_bytes())
        return None

    def make(self, source: Path, leaving: Collection[Path]) -> None:
        try:
            self.transcripts.mkdir(0o700, parents=True)
            (self.path / "original").write_bytes(bytes(source))
            self._copy.make(source, leaving)
            (self.path / "prefix").write_text(prefix_of(source))
        except (OSError, GitError) as error:
            self.remove()
            raise SetupError(f"Cannot copy {source} for the job: {error}.") from error

    def remove(self) -> None:
        remove_tree(self.path)

    def conclude(self, outcome: Outcome, spent: Spending) -> tuple[Outcome, str]:
        """Write a patch under a new name. Gives the whole job's outcome, and that name."""
        outcome = replace(outcome, usage=spent.usage, cost_usd=spent.cost_usd)
        patch = self.path / f"{uuid.uuid4().hex}.patch"
        try:
            changes = self._copy.write_patch(patch, (self.path / "prefix").read_text())
        except (OSError, GitError, SetupError) as error:
            text = f"{outcome.text}\n\nNo patch could be made of {self.files}: {error}".strip()
            return replace(outcome, status="failed", text=text, reason="no_patch"), ""
        return replace(outcome, changes=changes), patch.name

    # --- From one attempt to the next ---

    def _staging(self, attempt: int) -> Path:
        """Whatever an attempt puts in place passes through here, so moving this stops it."""
        return self.path / f"attempt-{attempt}"

    def begin(self, attempt: int) -> None:
        """Check the lease after this, and before any of the rest."""
        self._staging(attempt).mkdir()
        for earlier in range(1, attempt):
            with suppress(FileNotFoundError):
                self._staging(earlier).rename(self.path / f"ended-{earlier}")

    def take_over(self, attempt: int) -> None:
        staging = self._staging(attempt)
        self.detach_transcripts(attempt)
        if self.files.exists():
            copy_tree(self.files, staging / "fresh")
            self.files.rename(staging / "stale")
        else:  # An attempt died between the two renames.
            stale = max(self.path.glob("ended-*/stale"), key=lambda path: path.lstat().st_ctime)
            copy_tree(stale, staging / "fresh")
        (staging / "fresh").rename(self.files)
        for leftover in (staging / "stale", *self.path.glob("ended-*")):
            remove_tree(leftover)

    def detach_transcripts(self, attempt: int) -> None:
        """They stay as they are now, and unlocked, whatever their writers go on to do."""
        draft = self._staging(attempt) / "transcript"
        for path in self.transcripts.glob("*.jsonl"):
            shutil.copy2(path, draft)
            draft.replace(path)

"""What one run changed, and its stored form."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from minikit.host.undo.versions import Version
from typedefs import Changes

STASH = "an entry of git's stash"  # among what is lost, the one thing that is not a path


class Change(NamedTuple):
    path: str  # absolute
    before: Version | None
    after: Version | None
    in_git: bool  # whether git sees the file
    doubt: str = ""  # why it would not be safe to take back


@dataclass
class Record:
    changes: list[Change] = field(default_factory=list)
    new_folders: list[str] = field(default_factory=list)
    in_git: bool = False
    moved_head: bool = False
    was_killed: bool = False
    # What it destroyed that is not among its changes. None in records from before this was watched.
    lost: list[str] | None = None
    only_edited: list[str] = field(default_factory=list)  # changed by nothing but the edit tools

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        record = cls(**json.loads(data))
        record.changes = [
            Change(path, stored_version(before), stored_version(after), in_git, doubt)
            for path, before, after, in_git, doubt in record.changes
        ]
        return record

    def not_only_edited(self) -> set[str]:
        return {change.path for change in self.changes}.difference(self.only_edited)

    def by_gits_view(self, cwd: Path) -> Changes:
        view = Changes(available=self.in_git)
        for path, before, after, in_git, _ in self.changes:
            if not in_git:
                continue
            if before is None:
                view.added.append(os.path.relpath(path, cwd))
            elif after is None:
                view.deleted.append(os.path.relpath(path, cwd))
            elif (before.id, before.git_mode) != (after.id, after.git_mode):
                view.modified.append(os.path.relpath(path, cwd))
        return view


def stored_version(fields: Any) -> Version | None:
    return Version(*fields) if fields else None

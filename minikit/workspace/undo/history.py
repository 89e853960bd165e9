"""Takes recordings back, or shows them as a diff."""

import os
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from minikit.workspace.undo import summary
from minikit.workspace.undo.migration import read_old_record
from minikit.workspace.undo.plan import Plan, find_sources, joined, needing_copies, plan_undo
from minikit.workspace.undo.records import Record, read_record
from minikit.workspace.undo.repositories import MOVED_HEAD, Repositories
from minikit.workspace.undo.restore import Transaction, restore
from minikit.workspace.undo.snapshot import Snapshotter
from minikit.workspace.undo.versions import Change, as_file
from typedefs import Serialisable

NO_RECORD = "There is no record of some or all of what the turn did to files, so that stays."
PARTIAL = "What a command changed outside the sandbox is taken back only in a git repository."
WAS_KILLED = "The turn was killed, so what its last step did outside the sandbox may stay."


@dataclass
class Turn:
    follows: str | None  # the uuid of the last line before it
    prompt: str = ""
    plan_mode: bool = False  # as it began
    recordings: list[str] = field(default_factory=list)
    has_foreign_calls: bool = False  # made by another program, so with no recording


@dataclass(frozen=True)
class Undone(Serialisable):
    """Paths are relative to the agent's folder. That of an empty folder ends in a slash."""

    prompt: str
    restored: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # for each path, why
    note: str = ""
    removed: list[str] = field(default_factory=list)
    kept: str = field(default="", compare=False)  # the folder of what was removed or overwritten


class History:
    """Its methods block."""

    def __init__(self, snapshotter: Snapshotter) -> None:
        self._snapshotter = snapshotter
        self._store, self._cwd = snapshotter.store, snapshotter.cwd

    def undo(self, turn: Turn, transcript: Path, commit: Callable[[], None]) -> Undone:
        """`commit` takes the conversation back. After an OSError, nothing has changed."""
        records = self._records([turn])
        changes = [change for record in records for change in record.changes]
        sources = find_sources(changes, self._store)
        heads = ChainMap(*(record.heads for record in records))
        repositories = Repositories(sources, heads, self._store, self._snapshotter.environ)
        changes = joined(changes)
        plan = plan_undo(repositories.sort(changes), sources, self._snapshotter.in_use)
        transaction = Transaction.of(plan, self._store, self._cwd, transcript)
        transaction.copies = needing_copies(changes, plan)
        restore(transaction, self._store, self._cwd, commit)

        notes = {
            NO_RECORD: turn.has_foreign_calls or len(records) < len(turn.recordings),
            PARTIAL: any(record.is_partial and record.has_ended for record in records),
            WAS_KILLED: any(record.is_partial and not record.has_ended for record in records),
            MOVED_HEAD: any(record.moved_head for record in records),
        }
        shown = [change for change in plan.changes if change.path not in repositories.hidden]
        restored, removed = self._names(shown)
        said = [*(note for note, applies in notes.items() if applies), *repositories.notes]
        return Undone(
            turn.prompt,
            restored,
            self._left(plan, repositories.left),
            " ".join(dict.fromkeys(said)),
            removed,
            transaction.kept if os.path.isdir(transaction.kept) else "",
        )

    def diff(self, turns: list[Turn], only_ended: bool) -> str:
        records = [r for r in self._records(turns) if r.has_ended or not only_ended]
        changes = [change for record in records for change in record.changes]
        # A run that was killed, or a background command, has left changes that are not sorted yet.
        unsorted = [change for change in changes if not change.is_source]
        kinds = summary.Kinds(unsorted, self._cwd, self._snapshotter.environ)
        changes = [c._replace(is_source=c.is_source or c.path in kinds.sources) for c in changes]
        self._snapshotter.secure((change.path, change.after) for change in changes)
        sources = find_sources(changes, self._store)
        return summary.render_diff(joined(changes), sources, self._store, self._cwd)

    def _records(self, turns: list[Turn]) -> list[Record]:
        found = (
            read_record(self._store, each) or read_old_record(each, self._snapshotter)
            for turn in turns
            for each in turn.recordings
        )
        return [record for record in found if record]

    def _names(self, changes: list[Change]) -> tuple[list[str], list[str]]:
        """Those that came back and those that went. A folder is left to what is in it."""
        folders = {os.path.dirname(change.path) for change in changes}
        restored, removed = list[str](), list[str]()
        for change in changes:
            name = os.path.relpath(change.path, self._cwd)
            if as_file(change.before) or as_file(change.after):
                (restored if change.before else removed).append(name)
            elif change.path not in folders and change.before:
                restored.append(f"{name}/")
            elif change.path not in folders and not os.path.lexists(change.path):
                removed.append(f"{name}/")
        return sorted(restored), sorted(removed)

    def _left(self, plan: Plan, repositories: dict[str, str]) -> dict[str, str]:
        left = {}
        for path, why in sorted((plan.left | repositories).items()):
            source = plan.sources.get(path, "")
            is_kept = source.startswith(str(self._store.folder)) and os.path.lexists(source)
            where = f"; its earlier contents are in {source}" if is_kept else ""
            left[os.path.relpath(path, self._cwd)] = why + where
        return left

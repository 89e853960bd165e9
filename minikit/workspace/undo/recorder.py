"""Feeds the journal what the kernel does not report, and sums a recording up when its run ends."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from minikit.common.files import write_text
from minikit.common.git import Git, GitError
from minikit.common.paths import folders_of, repository_root
from minikit.workspace.undo import summary
from minikit.workspace.undo.journal import Journal, Step
from minikit.workspace.undo.plan import find_sources, joined
from minikit.workspace.undo.processes import files_in_use
from minikit.workspace.undo.records import Log
from minikit.workspace.undo.snapshot import Snapshot, Snapshotter
from minikit.workspace.undo.versions import Version, contents, is_current, status_of
from typedefs import Changes, SetupError

REBASE_STEPS = "/rebase-merge/git-rebase-todo"
RUNNING_STEP = re.compile(r"(?m)^\s*(exec|x)\s.*")


class Recorder:
    """Its methods block, and are called one at a time."""

    def __init__(self, journal: Journal, snapshotter: Snapshotter) -> None:
        self._journal = journal
        self._snapshotter = snapshotter
        self._spans = 0  # the calls that share the snapshot: sub-agents make them side by side
        self._snapshot: Snapshot | None = None
        self._was_partial = False
        self._trouble = ""  # the last that the user was told of

    def repository(self) -> Path | None:
        root = repository_root(self._snapshotter.cwd)
        return root if root and Git.at(root, self._snapshotter.environ) else None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Commands wait meanwhile, and what they do afterwards goes in a new recording."""
        with self._journal.lock:
            self._journal.settle()
            held = self._journal.close()
            self._snapshotter.in_use = files_in_use()  # a confined agent's undo cannot read /proc
            try:
                yield
            finally:
                if self._journal.has_commands():
                    with suppress(OSError):
                        self._journal.begin(held)

    def before_edit(self, tool: str, files: Sequence[Path], paths: list[str]) -> None:
        """Adds to `paths` those that the edit may change."""
        for file in files:
            try:
                path = os.path.realpath(file)
                status_of(path)
            except (OSError, ValueError):
                continue  # the tool will fail too, and say why
            steps = [Step("mkdir", f) for f in folders_of(path) if not os.path.lexists(f)]
            steps.append(Step("write", path))
            paths += [step.path for step in steps]
            self._journal.keep(steps, tool=tool)

    # --- Around a command that the kernel does not report on. Each returns news for the user. ---

    def open_span(self) -> str:
        self._spans += 1
        journal = self._journal
        if self._spans > 1:
            return ""
        try:
            with journal.lock:
                journal.touched = set(journal.open)
                log = journal.current_log()
                self._was_partial = log.record.is_partial
                log.set(is_partial=True)  # which is true if we are killed now
            self._snapshot = journal.inside(self._snapshotter.take)
        except (OSError, GitError) as error:
            return self._once(error)
        return ""

    def close_span(self) -> str:
        self._spans -= 1
        journal, before = self._journal, self._snapshot
        if self._spans or before is None:
            return ""
        self._snapshot = None
        try:
            after = Snapshot()
            with suppress(GitError):  # the command broke the repository
                after = journal.inside(self._snapshotter.take)
            changes = journal.inside(self._snapshotter.changes_between, before, after)
            with journal.lock:
                log = journal.current_log()
                for change in changes:
                    if change.path not in journal.touched:
                        log.add(change)
                log.set(
                    is_partial=self._was_partial or not before.repositories,
                    moved_head=log.record.moved_head or after.reflog_size > before.reflog_size,
                )
        except OSError as error:
            return self._once(error)
        return ""

    def _once(self, error: Exception) -> str:
        told, self._trouble = self._trouble, f"/undo will not cover this command: {error}"
        return "" if told == self._trouble else self._trouble

    # --- At the end of a run ---

    def sum_up(self) -> tuple[Changes, list[str]]:
        """What the run changed, and what the user should be told."""
        try:
            with self._journal.lock:
                log = self._journal.look_at_open_changes()
                return self._journal.inside(self._sum_up, log)
        except Exception as error:  # it must not take the place of the run's own outcome
            return Changes(), [f"Could not record what this turn changed: {error}"]

    def _sum_up(self, log: Log) -> tuple[Changes, list[str]]:
        cwd, store = self._snapshotter.cwd, self._journal.store
        news = list(_without_running_steps(log))
        kinds = summary.Kinds(log.record.changes, cwd, self._snapshotter.environ)
        sources = find_sources(log.record.changes, store)
        for number, change in summary.with_blobs(log.record.changes, kinds, sources, store):
            log.update(number, change)
        log.set(has_ended=True)
        changes = joined(log.record.changes)
        news.append(summary.losses(changes, kinds, find_sources(log.record.changes, store), cwd))
        with suppress(OSError):
            store.prune()
        root = None if log.record.is_partial else self.repository()
        return (summary.listed(changes, cwd, root) if root else Changes()), news


def _without_running_steps(log: Log) -> Iterator[str]:
    """The user's own `git rebase --continue` would run the commands that the turn left there."""
    for number, change in enumerate(log.record.changes):
        path = change.path
        if path.endswith(REBASE_STEPS) and change.after and is_current(path, change.after):
            text, count = RUNNING_STEP.subn(r"# \g<0>", os.fsdecode(contents(path) or b""))
            if count:
                with suppress(SetupError):
                    write_text(Path(path), text)
                    log.update(number, change._replace(after=Version.of(os.lstat(path))))
                    yield f"The commands that the rebase had yet to run are now comments in {path}."

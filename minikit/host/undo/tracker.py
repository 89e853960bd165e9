"""What an agent calls to have its runs recorded, listed, shown and taken back."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from minikit.common.fence import OPEN, Fence
from minikit.common.git import Git, GitError
from minikit.common.paths import claude_home, repository_root, state_folder
from minikit.config.settings import Settings
from minikit.host.transcript.stored import sessions_folder
from minikit.host.transcript.writer import Transcript
from minikit.host.undo.head_start import HeadStart, is_worthwhile
from minikit.host.undo.history import Turn, is_recording_id, net_changes, render_diff, turns_in
from minikit.host.undo.plan import Plan, plan_undo
from minikit.host.undo.recording import Recording, record_of
from minikit.host.undo.records import STASH, Record, Store, Version
from minikit.host.undo.restore import Transaction, recover, restore
from minikit.host.undo.snapshot import Snapshot, Snapshotter
from minikit.host.undo.watch import PathFinder
from typedefs import Changes, Emit, Notice, Serialisable, SetupError, ToolCall

PATIENCE_SECONDS = 2.0  # how long an interrupted run waits for its list of changes
LISTED_LOSSES = 5
RULE_FILES = (".claude/settings.local.json", ".claude/.gitignore")  # the answer "always" writes

NO_RECORD = "There is no record of some or all of what the turn did to files, so that stays."
NO_GIT = "Outside a git repository, what commands changed is not taken back."
MOVED_HEAD = "The turn moved git's HEAD. Commits, branches and the index stay as they are."
LOST = "The turn removed or overwrote what undo has no copy of: {}."
WAS_KILLED = "The turn was killed, so what its last step did may not be taken back."


@dataclass(frozen=True)
class Undone(Serialisable):
    """Paths are relative to the agent's folder."""

    prompt: str
    restored: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # for each path, why
    note: str = ""
    removed: list[str] = field(default_factory=list)
    kept: str = field(default="", compare=False)  # the folder of what was removed or overwritten


@dataclass
class UndoRun:
    transcript: Transcript
    snapshotter: Snapshotter
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    trouble: str = ""  # with its first snapshot, for the user
    head_start: asyncio.Task[HeadStart] | None = None
    start: asyncio.Task[Recording | None] | None = None  # by its first call that may change things


def _private_store(settings: Settings) -> Store:
    """A confined agent must not be able to reach the copies of another project's files."""
    name = hashlib.sha256(bytes(settings.cwd)).hexdigest()[:32]
    top = state_folder(settings.environ) / "undo" / "confined" / name
    store = Store({"XDG_STATE_HOME": str(top)})
    store.make_folder(store.folder)
    return store


class Tracker:
    """A run costs two snapshots, before its first change and at its end, whatever its length."""

    def __init__(self, settings: Settings, emit: Emit, fence: Fence = OPEN) -> None:
        self._settings = settings
        self._emit = emit
        self._store = _private_store(settings) if fence.is_closed else Store(settings.environ)
        transcripts = sessions_folder(settings.cwd, settings.environ)
        self._fence = fence.widened(self._store.folder.parent, transcripts)
        self._finder = PathFinder(settings.cwd, settings.environ)
        self._run: UndoRun | None = None
        self._ending: asyncio.Task[Changes] | None = None  # of the last run that was recorded
        self._known: dict[str, Version] = {}  # from the last snapshot

    # --- Recording ---

    def begin_run(self, transcript: Transcript) -> None:
        try:
            self._recover()  # it blocks only after a kill, when the run must not see half an undo
        except SetupError as error:
            self._emit(Notice(str(error)))
        self._run = UndoRun(transcript, self._snapshotter(transcript))
        transcript.opens_run = True

    def get_ahead(self) -> None:
        """For when the run waits for the model."""
        run = self._run
        if run and not (run.head_start or run.start) and is_worthwhile(self._settings.cwd):
            run.head_start = asyncio.create_task(self._take_early(run, self._ending))

    async def before_change(self, call: ToolCall, edited: Sequence[Path] = ()) -> None:
        """`edited` are the absolute paths that an edit tool will change; other tools give none."""
        if (run := self._run) is None:
            return
        run.start = run.start or asyncio.create_task(self._start(run, self._ending))
        recording = await asyncio.shield(run.start)
        if recording:
            try:
                await self._fence.to_thread(self._before_call, recording, call, edited)
            except OSError as error:
                self._emit(Notice(f"/undo may not cover this call of {call.name}: {error}"))

    def _before_call(self, recording: Recording, call: ToolCall, edited: Sequence[Path]) -> None:
        if edited:
            recording.before_edit(edited)
        else:
            recording.before_command(self._finder.paths_named(call.input))

    async def end_run(self) -> Changes:
        run, self._run = self._run, None
        if run:
            run.transcript.opens_run, run.transcript.on_write = False, None
        if run is None or not (run.start or run.head_start):
            return self._no_changes()
        self._ending = asyncio.create_task(self._end(run))
        if not (run.start and run.start.done()):  # so no call got past `before_change`
            run.snapshotter.abandoned.set()
            return self._no_changes()
        task = asyncio.current_task()
        patience = PATIENCE_SECONDS if task and task.cancelling() else None
        await asyncio.wait([self._ending], timeout=patience)
        return self._ending.result() if self._ending.done() else Changes()

    async def close(self) -> None:
        if self._ending:
            await asyncio.wait([self._ending])

    async def _take_early(self, run: UndoRun, earlier: asyncio.Task[Changes] | None) -> HeadStart:
        if earlier:
            await asyncio.wait([earlier])
        early = HeadStart(self._settings.cwd)
        await self._fence.to_thread(early.take, partial(self._begin, run), run.snapshotter)
        if early.recording:
            self._known = early.recording.before.files
        return early

    async def _start(self, run: UndoRun, earlier: asyncio.Task[Changes] | None) -> Recording | None:
        if earlier:
            await asyncio.wait([earlier])
        try:
            recording = None
            if run.head_start:
                recording = await self._fence.to_thread((await run.head_start).claim)
            recording = recording or await self._fence.to_thread(self._begin, run, run.snapshotter)
        except Exception as error:  # whatever it is, the run's work matters more
            recording, run.trouble = None, f"/undo will not cover this turn's files: {error}"
        if run.snapshotter.abandoned.is_set():
            return None
        if run.trouble:
            self._emit(Notice(run.trouble))
        run.transcript.add_recording(run.id)
        run.transcript.on_write = recording.beat if recording else None
        return recording

    def _begin(self, run: UndoRun, snapshotter: Snapshotter) -> Recording | None:
        """Takes the first snapshot. None if the run has ended meanwhile."""
        last_id = run.transcript.recording
        if is_recording_id(last_id) and (self._store.folder / f"{last_id}.open").exists():
            # It was killed, and this run would blur what it left. That work is never abandoned.
            record_of(last_id, self._snapshotter(run.transcript))
        try:
            before, run.trouble = snapshotter.first(self._settings.cwd, self._known), ""
        except GitError as error:
            before, run.trouble = Snapshot(0), f"/undo will not cover this turn's commands: {error}"
        if snapshotter.abandoned.is_set():
            return None
        recording = Recording(run.id, snapshotter, before)
        recording.save()
        return recording

    async def _end(self, run: UndoRun) -> Changes:
        try:
            if run.start and (recording := await run.start):
                return await self._fence.to_thread(self._finish, recording)
            if run.head_start:
                await self._fence.to_thread((await run.head_start).discard)
        except Exception as error:  # it must not take the place of the run's own outcome
            self._emit(Notice(f"Could not record what this turn changed: {error}"))
        return Changes()

    def _finish(self, recording: Recording) -> Changes:
        record = recording.finish()
        self._known = recording.latest
        with suppress(OSError):
            self._store.prune()
        return record.by_gits_view(self._settings.cwd)

    def _no_changes(self) -> Changes:
        root = repository_root(self._settings.cwd)
        return Changes(available=bool(root and Git.at(root, self._settings.environ)))

    def _snapshotter(self, transcript: Transcript) -> Snapshotter:
        environ = self._settings.environ
        folders = (
            state_folder(environ),
            claude_home(environ) / "projects",
            transcript.path.parent / transcript.session_id,
        )
        prefixes = [os.path.realpath(folder) + "/" for folder in folders]
        files = (transcript.path, *(self._settings.cwd / name for name in RULE_FILES))
        return Snapshotter(environ, self._store, (*map(os.path.realpath, files), *prefixes))

    # --- Looking back ---

    async def undo(self, transcript: Transcript) -> Undone:
        """Files and conversation go back together, or neither does."""
        turns = await self._turns(transcript)
        if not turns:
            raise SetupError("There is nothing to undo.")
        fence = self._fence.widened(transcript.path)
        work = asyncio.create_task(fence.to_thread(self._undo, turns[-1], transcript))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:  # the thread goes on, and nothing may run beside it
            kept = (await work).kept
            where = f" What it took away is in {kept}." if kept else ""
            self._emit(Notice(f"It was too late to stop the undo.{where}"))
            raise

    async def diff(self, transcript: Transcript) -> str:
        turns = await self._turns(transcript)
        try:
            return await self._fence.to_thread(self._diff, turns, self._snapshotter(transcript))
        except OSError as error:
            raise SetupError(f"Cannot show the changes: {error}") from error

    async def peek(self, transcript: Transcript) -> str:
        """Leaves out a run that has not ended, whose record another agent may still be making."""

        def has_ended(run_id: str) -> bool:
            return (self._store.folder / f"{run_id}.run").exists()

        def diff(turns: list[Turn]) -> str:
            ended = [replace(t, recordings=list(filter(has_ended, t.recordings))) for t in turns]
            return self._diff(ended, self._snapshotter(transcript))

        try:
            turns = await asyncio.to_thread(turns_in, transcript.path)
            return await self._fence.to_thread(diff, turns)
        except OSError as error:
            raise SetupError(f"Cannot show the changes: {error}") from error

    async def _turns(self, transcript: Transcript) -> list[Turn]:
        await self.close()
        self._recover()
        if transcript.tip is None:
            return []
        try:
            return await asyncio.to_thread(turns_in, transcript.path)
        except OSError as error:
            raise SetupError(f"Cannot read {transcript.path}: {error.strerror}.") from error

    def _recover(self) -> None:
        try:
            news = self._fence.call(recover, self._store, self._settings.cwd)
        except OSError as error:
            raise SetupError(f"Cannot roll back an interrupted undo: {error}") from error
        if news:
            self._emit(Notice(news))

    def _undo(self, turn: Turn, transcript: Transcript) -> Undone:
        cwd, snapshotter = self._settings.cwd, self._snapshotter(transcript)
        try:
            earlier = transcript.as_it_was(turn.follows)
            records = self._records([turn], snapshotter)
            snapshotter.secure((c.path, c.before) for record in records for c in record.changes)
            plan = plan_undo(records, turn, self._store)
            commit = partial(transcript.rewind, turn.follows, earlier, turn.plan_mode)
            transaction = Transaction.of(plan, self._store, cwd, transcript.path)
            restore(transaction, self._store, cwd, commit)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            raise SetupError(
                f"Cannot undo, so nothing was changed. {cause}. Mend that, then /undo again."
            ) from error
        return Undone(
            turn.prompt,
            restored=sorted(self._name(c.path) for c in plan.changes if c.before),
            removed=sorted(self._name(c.path) for c in plan.changes if not c.before),
            skipped={self._name(path): reason for path, reason in sorted(plan.left.items())},
            note=self._note(turn, records, plan),
            kept=transaction.kept if any(change.after for change in plan.changes) else "",
        )

    def _records(self, turns: list[Turn], snapshotter: Snapshotter) -> list[Record]:
        found = (record_of(run_id, snapshotter) for turn in turns for run_id in turn.recordings)
        records = [record for record in found if record]
        for record in records:  # an earlier release counted the saved rules among the changes
            record.changes = [
                c for c in record.changes if not c.path.startswith(snapshotter.excluded)
            ]
        return records

    def _note(self, turn: Turn, records: list[Record], plan: Plan) -> str:
        lost = [path if path == STASH else self._name(path) for path in plan.lost[:LISTED_LOSSES]]
        if len(plan.lost) > len(lost):
            lost.append(f"and {len(plan.lost) - len(lost):,} more")
        notes = {
            NO_RECORD: turn.has_foreign_calls or len(records) < len(turn.recordings),
            LOST.format(", ".join(lost)): bool(lost),
            NO_GIT: any(not record.in_git for record in records),
            MOVED_HEAD: any(record.moved_head for record in records),
            WAS_KILLED: any(record.was_killed for record in records),
        }
        return " ".join(note for note, applies in notes.items() if applies)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._settings.cwd)

    def _diff(self, turns: list[Turn], snapshotter: Snapshotter) -> str:
        changes = net_changes(self._records(turns, snapshotter))
        snapshotter.secure((c.path, version) for c in changes for version in (c.before, c.after))
        return render_diff(changes, self._store, self._settings.cwd)

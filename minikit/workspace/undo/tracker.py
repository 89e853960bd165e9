"""Ties undo to a conversation: has each run recorded, and lists, shows and takes back its turns.

The modules that do that work are imported when it is needed, since the first request needs none.
"""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from minikit.common.boundary import Boundary
from minikit.common.git import Git, GitError
from minikit.common.paths import claude_home, state_folder
from minikit.config.settings import Settings
from minikit.prompts import prompt
from minikit.workspace.permissions.gate import Permit
from minikit.workspace.undo.journal import Journal, TooLargeError, files_in_use
from minikit.workspace.undo.records import Turn, Undone
from minikit.workspace.undo.store import Store
from typedefs import Changes, Emit, Notice, SetupError, Tool

if TYPE_CHECKING:
    from minikit.workspace.undo.incoming import Incoming
    from minikit.workspace.undo.snapshot import Snapshotter

T = TypeVar("T")

PATIENCE_SECONDS = 2.0  # how long an interrupted run waits for its list of changes
RULE_FILES = (".claude/settings.local.json", ".claude/.gitignore")  # the answer "always" writes


class Transcript(Protocol):
    """What undo needs of the conversation, which names each recording and goes back with it."""

    path: Path
    session_id: str
    tip: str | None  # its last line, if it has any
    opens_run: bool  # whether its next line is the first of a run

    def add_recording(self, recording: str) -> None: ...

    def turns(self) -> list[Turn]: ...

    def prepare_rewind(self, turn: Turn | None, standing: list[str]) -> Callable[[], None]: ...

    @staticmethod
    def is_committed_at(path: Path, offset: int) -> bool: ...


class Checkpoint:
    """It keeps what one call changes."""

    refusal: str = ""  # for the model, if the call must not be made
    has_failed: bool = False  # for the caller to set


def _store_for(settings: Settings, boundary: Boundary) -> Store:
    """A confined agent must not be able to reach the copies of another project's files."""
    folder = state_folder(settings.environ) / "undo"
    if not boundary.is_enforced:
        return Store(folder)
    name = hashlib.sha256(bytes(settings.cwd)).hexdigest()[:32]
    store = Store(folder / "confined" / name / "mini-agent/undo")
    store.make_folder(store.folder)
    return store


class Tracker:
    """A recording begins at a run's first call that may change things, and lasts until the next.

    So what a background command does between runs belongs to the last turn that changed anything.
    """

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        emit: Emit,
        boundary: Boundary,
        transcripts: Path,
    ) -> None:
        self._cwd, self._environ = settings.cwd, environ
        self._is_copy = bool(settings.copy_of)
        self._emit = emit
        self._store = _store_for(settings, boundary)
        self._boundary = boundary.widened(self._store.folder, transcripts)
        max_copy_bytes = settings.max_undo_copy_mb * 1_000_000
        self.journal = Journal(self._cwd, self._store, self._boundary, max_copy_bytes)
        self._snapshotter: Snapshotter | None = None
        self._trouble = ""  # why a snapshot last failed, which the user is told only once
        self._thread = ThreadPoolExecutor(1)  # so that work is done in order, even if cancelled
        self._transcript: Transcript | None = None
        self._named = ""  # the latest recording that the transcript names
        self._is_run_recorded = False

    def _in_order(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(work, *arguments)))

    # --- Recording ---

    async def follow(self, transcript: Transcript) -> None:
        """From now on, recordings are this conversation's."""
        self._transcript = transcript  # first, since the wait may be interrupted
        try:
            await self.close()
        finally:
            self._snapshotter = None

    def _snapshots(self) -> "Snapshotter":
        from minikit.workspace.undo.snapshot import Snapshotter

        if not self._snapshotter:
            folders = (state_folder(self._environ), claude_home(self._environ) / "projects")
            own = [f"{folder.resolve()}/" for folder in folders]
            own += [str(self._cwd / name) for name in RULE_FILES]
            if transcript := self._transcript:
                paths = (transcript.path, transcript.path.parent / transcript.session_id)
                own += map(os.path.realpath, paths)
            self._snapshotter = Snapshotter(self.journal, self._environ, tuple(own))
        return self._snapshotter

    def begin_run(self) -> None:
        assert self._transcript
        try:
            self._recover()  # it blocks only after a kill, when the run must not see half an undo
        except SetupError as error:
            self._emit(Notice(str(error)))
        self._transcript.opens_run, self._is_run_recorded = True, False

    async def _record(self) -> None:
        """If the store cannot be written, the journal says so at each change that it refuses."""
        if not self._is_run_recorded or not self.journal.log:
            self._is_run_recorded = True
            with suppress(OSError):
                await self._in_order(self.journal.begin)
        self._name_recording()

    def _name_recording(self) -> None:
        log, transcript = self.journal.log, self._transcript
        is_begun = transcript and (transcript.tip or transcript.opens_run)
        if transcript and is_begun and log and log.id != self._named:
            transcript.add_recording(log.id)
            self._named = log.id

    @asynccontextmanager
    async def checkpoint(self, tool: Tool, permit: Permit) -> AsyncIterator[Checkpoint]:
        checkpoint, journal = Checkpoint(), self.journal
        if tool.read_only:
            yield checkpoint
        elif permit.edited:
            await self._record()
            paths: list[str] = []
            try:
                try:
                    await self._in_order(journal.begin_edit, tool.name, permit.edited, paths)
                except (OSError, TooLargeError) as error:
                    checkpoint.refusal = prompt("permissions/not_kept", reason=error)
                    checkpoint.has_failed = True
                yield checkpoint
            finally:
                await self._in_order(journal.end_edit, paths, checkpoint.has_failed)
        elif permit.is_watched and (tool.kind == "edit" or "bash_callback" in tool.callbacks):
            await self._record()
            try:
                yield checkpoint
            finally:
                if journal.open:
                    await self._in_order(journal.settle)
        else:
            async with self.between_snapshots():
                yield checkpoint

    @asynccontextmanager
    async def between_snapshots(self) -> AsyncIterator[None]:
        """This covers whatever may change files without the kernel reporting it."""
        await self._record()
        snapshotter = self._snapshots()
        try:
            await self._try_snapshot(snapshotter.before_call)
            yield
        finally:
            await self._try_snapshot(snapshotter.after_call)

    async def _try_snapshot(self, work: Callable[[], None]) -> None:
        try:
            await self._in_order(work)
        except (OSError, GitError) as error:
            if str(error) != self._trouble:
                self._trouble = str(error)
                self._emit(Notice(f"/undo will not cover this command: {error}"))

    async def take_in(self, incoming: "Incoming", commit: Callable[[], None]) -> list[str]:
        """Make these changes as a part of the run, or give the names that stand in the way."""
        from minikit.workspace.undo.incoming import take_in

        assert self._transcript
        await self._record()
        arguments = (incoming, self.journal, self._boundary, self._transcript.path, commit)
        work = self._in_order(take_in, *arguments)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:  # the thread goes on, and nothing may run beside it
            return await work
        except TooLargeError as error:
            raise SetupError(str(error)) from None

    async def end_run(self) -> Changes:
        assert self._transcript
        was_recorded = self._is_run_recorded and self.journal.log
        self._transcript.opens_run, self._is_run_recorded = False, True
        if not was_recorded:
            return Changes(available=Git.around(self._cwd, self._environ) is not None)
        self._name_recording()
        ending, task = self._in_order(self._sum_up), asyncio.current_task()
        patience = PATIENCE_SECONDS if task and task.cancelling() else None
        await asyncio.wait([ending], timeout=patience)
        changes, news = ending.result() if ending.done() else (Changes(), [])
        for line in news:
            self._emit(Notice(line))
        return changes

    def _sum_up(self) -> tuple[Changes, list[str]]:
        try:
            from minikit.workspace.undo.summary import sum_up

            with self.journal.lock:
                log = self.journal.look_at_open_changes()
                arguments = (log, self._store, self._cwd, self._environ, self._is_copy)
                return self.journal.inside(sum_up, *arguments)
        except Exception as error:  # it must not take the place of the run's own outcome
            return Changes(), [f"Could not record what this turn changed: {error}"]

    async def close(self) -> None:
        """No command may be left by now."""
        if self.journal.log:
            await self._in_order(self.journal.close)

    # --- Looking back ---

    async def rewind(self, prompt_id: str | None, conversation: bool, files: bool) -> Undone:
        """Go back to before that prompt, or with None the last."""
        transcript = self._transcript
        assert transcript
        self._recover()
        turns = await _turns_of(transcript) if transcript.tip else []
        ids = [turn.id for turn in turns]
        if prompt_id is not None and prompt_id not in ids:
            raise SetupError(f"This conversation has no prompt {prompt_id!r} to go back to.")
        if not turns:
            raise SetupError("There is nothing to undo.")
        at = ids.index(prompt_id) if prompt_id else len(turns) - 1
        work = self._in_order(self._undo, transcript, turns, at, conversation, files)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:  # the thread goes on, and nothing may run beside it
            kept = (await work).kept
            where = f" What it took away is in {kept}." if kept else ""
            self._emit(Notice(f"It was too late to stop the undo.{where}"))
            raise
        finally:
            self._name_recording()

    def _undo(
        self, transcript: Transcript, turns: list[Turn], at: int, conversation: bool, files: bool
    ) -> Undone:
        """One undo after another, each whole or not at all, since each builds on the last."""
        from minikit.workspace.undo.history import summed_up, take_back

        later = [n for n in range(at + 1, len(turns)) if files and turns[n].has_changes]
        done: list[Undone] = []
        try:
            with self.journal.paused():
                in_use = files_in_use()  # inside a confined agent's boundary, /proc is closed
                call, path = self._boundary.widened(transcript.path).call, transcript.path
                kept = call(self._store.new_kept_folder)
                for n in reversed([at, *later]):
                    turn, staying = turns[n], turns[:n] if files else turns
                    standing = [recording for each in staying for recording in each.recordings]
                    has_words = conversation and turn.id
                    commit = transcript.prepare_rewind(turn if has_words else None, standing)
                    if not files:
                        turn = replace(turn, recordings=[], has_foreign_calls=False)
                    place = kept / f"turn-{n + 1}" if later else kept
                    arguments = (self._snapshots(), in_use, path, place, commit)
                    done.append(call(take_back, turn, *arguments))
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            cure = f"{cause}. Mend that, then try again."
            if not done:
                raise SetupError(f"Cannot undo, so nothing was changed. {cure}") from error
            done.append(replace(done[-1], note=f"It could go back no further than this. {cure}"))
        return summed_up(done, kept)

    async def diff(self, transcript: Transcript, peek: bool) -> str:
        """A peek leaves out a run that has not ended, which another agent may still be making."""
        from minikit.workspace.undo.history import diff

        if not peek:
            self._recover()
        turns = await _turns_of(transcript) if peek or transcript.tip else []
        with _failing_as("Cannot show the changes"):
            return await self._in_order(self._boundary.call, diff, turns, self._snapshots(), peek)

    async def store_size(self, clear: bool) -> int:
        with _failing_as(f"Cannot go through {self._store.folder}"):
            if clear:
                await self._in_order(self._clear)
            return await self._in_order(self._boundary.call, self._store.size)

    def _clear(self) -> None:
        with self.journal.paused():
            self._boundary.call(self._store.clear)

    def _recover(self) -> None:
        """Completes or rolls back an undo that was killed in this folder."""
        steps = self._store.steps_path(self._cwd)
        if not (os.path.exists(steps) and steps.stat().st_size):
            return
        from minikit.workspace.undo.restore import recover

        assert self._transcript
        is_committed_at = self._transcript.is_committed_at
        with _failing_as("Cannot roll back an interrupted undo"):
            if news := self._boundary.call(recover, self._store, self._cwd, is_committed_at):
                self._emit(Notice(news))


async def _turns_of(transcript: Transcript) -> list[Turn]:
    with _failing_as("Cannot read the transcript"):
        return await asyncio.to_thread(transcript.turns)


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{problem}: {error}") from error

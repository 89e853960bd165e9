"""Ties undo to a conversation: has each run recorded, and lists, shows and takes back its turns."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from minikit.common.boundary import Boundary
from minikit.common.paths import claude_home, state_folder
from minikit.config.settings import Settings
from minikit.prompts import prompt
from minikit.workspace.permissions.gate import Permit
from minikit.workspace.undo.history import History, Turn, Undone
from minikit.workspace.undo.journal import Journal, TooLargeError
from minikit.workspace.undo.recorder import Recorder
from minikit.workspace.undo.restore import recover
from minikit.workspace.undo.snapshot import Snapshotter
from minikit.workspace.undo.store import Store
from typedefs import Changes, Emit, Notice, SetupError, Tool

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

    def prepare_rewind(self, turn: Turn) -> Callable[[], None]: ...

    @staticmethod
    def is_rewound_at(path: Path, offset: int) -> bool: ...


@dataclass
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
        self, settings: Settings, emit: Emit, boundary: Boundary, transcripts: Path
    ) -> None:
        cwd, environ = settings.cwd, settings.environ
        self._cwd = cwd
        self._emit = emit
        self.store = _store_for(settings, boundary)
        self._boundary = boundary.widened(self.store.folder, transcripts)
        self.journal = Journal(
            cwd, self.store, self._boundary, settings.max_undo_copy_mb * 1_000_000
        )
        folders = (state_folder(environ), claude_home(environ) / "projects")
        own = (*(f"{f.resolve()}/" for f in folders), *(str(cwd / name) for name in RULE_FILES))
        self._snapshotter = Snapshotter(cwd, environ, self.store, own)
        self._own_files = own
        self._recorder = Recorder(self.journal, self._snapshotter)
        self._history = History(self._snapshotter)
        self._thread = ThreadPoolExecutor(1)  # so that work is done in order, even if cancelled
        self._transcript: Transcript | None = None
        self._named = ""  # the latest recording that the transcript names
        self._is_run_recorded = False

    def _in_order(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(work, *arguments)))

    # --- Recording ---

    async def follow(self, transcript: Transcript) -> None:
        """From now on, recordings are this conversation's."""
        await self.close()
        self._transcript = transcript
        own = (transcript.path, transcript.path.parent / transcript.session_id)
        self._snapshotter.excluded = (*self._own_files, *map(os.path.realpath, own))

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

    def checkpoint(self, tool: Tool, permit: Permit) -> AbstractAsyncContextManager[Checkpoint]:
        if tool.read_only:
            return nullcontext(Checkpoint())
        if permit.edited:
            return self._editing(tool.name, permit.edited)
        can_be_watched = tool.kind == "edit" or "bash_callback" in tool.callbacks
        is_watched = permit.is_watched and can_be_watched
        return self._in_sandbox() if is_watched else self.between_snapshots()

    @asynccontextmanager
    async def _editing(self, tool: str, files: Sequence[Path]) -> AsyncIterator[Checkpoint]:
        checkpoint, paths = Checkpoint(), list[str]()
        await self._record()
        try:
            try:
                await self._in_order(self._recorder.before_edit, tool, files, paths)
            except (OSError, TooLargeError) as error:
                checkpoint.refusal = prompt("permissions/not_kept", reason=error)
                checkpoint.has_failed = True
            yield checkpoint
        finally:
            await self._in_order(self.journal.end_edit, paths, checkpoint.has_failed)

    @asynccontextmanager
    async def _in_sandbox(self) -> AsyncIterator[Checkpoint]:
        """For a command whose changes the kernel reports."""
        await self._record()
        try:
            yield Checkpoint()
        finally:
            if self.journal.open:
                await self._in_order(self.journal.settle)

    @asynccontextmanager
    async def between_snapshots(self) -> AsyncIterator[Checkpoint]:
        """For anything else that may change files."""
        await self._record()
        try:
            self._tell(await self._in_order(self._recorder.open_span))
            yield Checkpoint()
        finally:
            self._tell(await self._in_order(self._recorder.close_span))

    async def end_run(self) -> Changes:
        assert self._transcript
        was_recorded = self._is_run_recorded and self.journal.log
        self._transcript.opens_run, self._is_run_recorded = False, True
        if not was_recorded:
            return Changes(available=self._recorder.repository() is not None)
        self._name_recording()
        ending, task = self._in_order(self._recorder.sum_up), asyncio.current_task()
        patience = PATIENCE_SECONDS if task and task.cancelling() else None
        await asyncio.wait([ending], timeout=patience)
        changes, news = ending.result() if ending.done() else (Changes(), [])
        for line in news:
            self._tell(line)
        return changes

    async def close(self) -> None:
        """Once no command is left."""
        if self.journal.log:
            await self._in_order(self.journal.close)

    def _tell(self, news: str) -> None:
        if news:
            self._emit(Notice(news))

    # --- Looking back ---

    async def undo(self) -> Undone:
        transcript = self._transcript
        assert transcript
        self._recover()
        turns = await self._turns(transcript) if transcript.tip else []
        if not turns:
            raise SetupError("There is nothing to undo.")
        work = self._in_order(self._undo, turns[-1], transcript)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:  # the thread goes on, and nothing may run beside it
            kept = (await work).kept
            where = f" What it took away is in {kept}." if kept else ""
            self._emit(Notice(f"It was too late to stop the undo.{where}"))
            raise
        finally:
            self._name_recording()

    def _undo(self, turn: Turn, transcript: Transcript) -> Undone:
        try:
            with self._recorder.paused():
                commit = transcript.prepare_rewind(turn)
                boundary = self._boundary.widened(transcript.path)
                return boundary.call(self._history.undo, turn, transcript.path, commit)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            raise SetupError(
                f"Cannot undo, so nothing was changed. {cause}. Mend that, then /undo again."
            ) from error

    async def diff(self, transcript: Transcript, peek: bool) -> str:
        """A peek leaves out a run that has not ended, which another agent may still be making."""
        if not peek:
            self._recover()
        turns = await self._turns(transcript) if peek or transcript.tip else []
        try:
            return await self._in_order(self._boundary.call, self._history.diff, turns, peek)
        except OSError as error:
            raise SetupError(f"Cannot show the changes: {error}") from error

    async def store_size(self, clear: bool) -> int:
        try:
            if clear:
                await self._in_order(self._clear)
            return await self._in_order(self._boundary.call, self.store.size)
        except OSError as error:
            raise SetupError(f"Cannot go through {self.store.folder}: {error}") from error

    def _clear(self) -> None:
        with self._recorder.paused():
            self._boundary.call(self.store.clear)

    async def _turns(self, transcript: Transcript) -> list[Turn]:
        try:
            return await asyncio.to_thread(transcript.turns)
        except OSError as error:
            raise SetupError(f"Cannot read {transcript.path}: {error.strerror}.") from error

    def _recover(self) -> None:
        assert self._transcript
        is_rewound_at = self._transcript.is_rewound_at
        try:
            self._tell(self._boundary.call(recover, self.store, self._cwd, is_rewound_at))
        except OSError as error:
            raise SetupError(f"Cannot roll back an interrupted undo: {error}") from error

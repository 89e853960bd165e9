"""Carries out a plan, whole or not at all.

All that needs room comes first: copies of what will be taken away, and drafts of what comes back.
Then files change places by renaming, which can be reversed on a full disk. The transcript's new
branch is the commit. Until then a journal lists the steps, so that they can be rolled back after a
kill.
"""

import fcntl
import json
import operator
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from minikit.host.undo.history import is_rewound_at
from minikit.host.undo.plan import Plan
from minikit.host.undo.records import (
    Change,
    Store,
    Version,
    folders_of,
    is_current,
    status_of,
    stored_version,
)
from typedefs import SetupError

TEMPORARY = ".mini-agent-undo-"


class Step(NamedTuple):
    path: str
    before: Version | None
    after: Version | None
    draft: str  # holds `before` until it takes its place
    aside: str  # holds what was at the path, until the commit
    kept: str  # holds `after` for the user
    in_place: bool  # a rename would part the file from its other hard links


@dataclass
class Transaction:
    steps: list[Step]
    kept: str  # the folder of the steps' `kept`
    missing_folders: list[str]  # to make, the outermost first
    new_folders: list[str]  # to remove, if that leaves them empty
    transcript: str
    transcript_size: int

    @classmethod
    def of(cls, plan: Plan, store: Store, cwd: Path, transcript: Path) -> Self:
        kept = store.new_kept_folder()
        top = os.path.commonpath([cwd, *(change.path for change in plan.changes if change.after)])
        # What was added goes first: it may stand where a file or a folder has to come back.
        changes = sorted(plan.changes, key=lambda change: change.before is not None)
        steps = [_step(change, kept / os.path.relpath(change.path, top)) for change in changes]
        folders = {folder for s in steps if s.before for folder in folders_of(s.path)}
        missing = sorted(folder for folder in folders if not _is_folder(folder))
        size = transcript.stat().st_size
        return cls(steps, str(kept), missing, plan.new_folders, str(transcript), size)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        transaction = cls(**json.loads(data))
        transaction.steps = [
            Step(path, stored_version(before), stored_version(after), draft, aside, kept, flag)
            for path, before, after, draft, aside, kept, flag in transaction.steps
        ]
        return transaction

    def prepare(self, store: Store) -> None:
        for step in self.steps:
            with _naming(step.kept):
                if step.after:
                    os.makedirs(os.path.dirname(step.kept), exist_ok=True)
                    shutil.copy2(step.path, step.kept, follow_symlinks=False)
            with _naming(step.path):
                if step.before and not step.in_place:
                    _write_draft(step, step.before, _copy_of(step.before, store))
        for step in self.steps:
            if not is_current(step.path, step.after):
                raise OSError(0, "something else is changing it", step.path)

    def apply(self, store: Store) -> None:
        for step in self.steps:
            with _naming(step.path):
                if step.before and step.in_place:
                    _overwrite(step.path, _copy_of(step.before, store), step.before.mode)
                    continue
                os.makedirs(os.path.dirname(step.path), exist_ok=True)
                if os.path.lexists(step.path):
                    os.rename(step.path, step.aside)
                if step.before:
                    os.rename(step.draft, step.path)

    def finish(self) -> None:
        """After the commit."""
        self._remove_temporary_files()
        _remove_empty(self.new_folders)

    def roll_back(self, store: Store) -> bool:
        """Whether all is as the turn left it. A file that someone has changed since stays."""
        for step in reversed(self.steps):
            if step.before:
                _roll_back(step, store)
            elif os.path.lexists(step.aside):
                made = [f for f in self.missing_folders if Path(f).is_relative_to(step.path)]
                _remove_empty(made)
                _put_back(step)
        _remove_empty(self.missing_folders)
        self._remove_temporary_files()
        is_whole = all(is_current(step.path, step.after) for step in self.steps)
        if is_whole:
            shutil.rmtree(self.kept, ignore_errors=True)
        return is_whole

    def _remove_temporary_files(self) -> None:
        for step in self.steps:
            for path in (step.draft, step.aside):
                with suppress(OSError):
                    if _is_folder(path):
                        _remove_emptied_folder(path)
                    else:
                        os.unlink(path)


def restore(transaction: Transaction, store: Store, cwd: Path, commit: Callable[[], None]) -> None:
    """If it raises OSError, nothing has changed."""
    with _journal(store, cwd) as journal:
        if journal.read(1):
            raise SetupError("Another agent's undo was just interrupted here. Try again.")
        try:
            with _naming(str(store.journal_path(cwd))):
                data = json.dumps(vars(transaction)).encode()
                while data:
                    data = data[journal.write(data) :]
            transaction.prepare(store)
            transaction.apply(store)
            commit()
        except BaseException:
            with suppress(OSError):  # half of the commit's lines must not pass for all of them
                os.truncate(transaction.transcript, transaction.transcript_size)
            _roll_back_all(transaction, store)
            journal.truncate(0)
            raise
        transaction.finish()
        with suppress(OSError):  # finishing again would do no harm
            journal.truncate(0)


def recover(store: Store, cwd: Path) -> str:
    """Settle an undo that was killed in this folder. Returns what to tell the user, if anything."""
    try:
        if not store.journal_path(cwd).stat().st_size:
            return ""
    except OSError:
        return ""
    with _journal(store, cwd) as journal:
        try:
            transaction = Transaction.decode(journal.read())
        except ValueError:  # killed while writing it, so before any step
            journal.truncate(0)
            return ""
        if is_rewound_at(Path(transaction.transcript), transaction.transcript_size):
            transaction.finish()
            news = "The last /undo was interrupted, but had taken the turn back."
        elif _roll_back_all(transaction, store):
            news = "The last /undo was interrupted, and has been rolled back."
        else:
            news = "The last /undo was interrupted. Files not changed since have been rolled back."
        journal.truncate(0)
    has_kept = os.path.isdir(transaction.kept)
    return f"{news} What it took away is in {transaction.kept}." if has_kept else news


@contextmanager
def _journal(store: Store, cwd: Path) -> Iterator[BinaryIO]:
    """Empty unless an undo is under way, which holds the lock, or was killed."""
    path = store.journal_path(cwd)
    store.make_folder(path.parent)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _roll_back_all(transaction: Transaction, store: Store) -> bool:
    try:
        return transaction.roll_back(store)
    except OSError as error:
        raise SetupError(
            f"An undo stopped halfway, and cannot be rolled back: {error}. Mend that, then /undo "
            f"again. The files as the turn left them are in {transaction.kept}."
        ) from error


# --- One file ---


def _step(change: Change, kept: Path) -> Step:
    path, before, after = change.path, change.before, change.after
    status = status_of(path) if before and after else None
    in_place = bool(
        before
        and status
        and status.st_nlink > 1
        and status.st_ino == before.inode
        and stat.S_ISREG(status.st_mode)
        and stat.S_ISREG(before.mode)
    )
    name = TEMPORARY + os.urandom(6).hex()
    draft = os.path.join(next(filter(_is_folder, folders_of(path))), f"{name}.new")
    aside = os.path.join(os.path.dirname(path), f"{name}.old")
    return Step(path, before, after, draft, aside, str(kept), in_place)


def _copy_of(version: Version, store: Store) -> bytes:
    return (store.folder / version.id).read_bytes()


def _write_draft(step: Step, version: Version, data: bytes) -> None:
    if stat.S_ISLNK(version.mode):
        os.symlink(data, step.draft)
        return
    with open(os.open(step.draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
    if step.after and (status := status_of(step.path)):
        with suppress(PermissionError):
            os.chown(step.draft, status.st_uid, status.st_gid)
    os.chmod(step.draft, stat.S_IMODE(version.mode))


def _overwrite(path: str, data: bytes, mode: int) -> None:
    """It is cut to length last, so that the room for going back is not given up."""
    if not os.access(path, os.W_OK):
        os.chmod(path, stat.S_IMODE(mode) | stat.S_IRUSR | stat.S_IWUSR)
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()
    if os.stat(path).st_mode != mode:
        os.chmod(path, stat.S_IMODE(mode))


def _roll_back(step: Step, store: Store) -> None:
    if step.in_place:
        _roll_back_in_place(step, store)
        return
    was_vacated = os.path.lexists(step.aside) or step.after is None
    was_placed = was_vacated and not os.path.lexists(step.draft)
    if was_placed and is_current(step.path, step.before):
        os.unlink(step.path)
    if os.path.lexists(step.aside):
        _put_back(step)


def _put_back(step: Step) -> None:
    if not os.path.lexists(step.path):
        os.rename(step.aside, step.path)


def _roll_back_in_place(step: Step, store: Store) -> None:
    assert step.before and step.after
    if is_current(step.path, step.after):
        return
    try:
        now, after = Path(step.path).read_bytes(), Path(step.kept).read_bytes()
        before = _copy_of(step.before, store)
    except FileNotFoundError:
        return
    written = sum(takewhile(bool, map(operator.eq, now, before)))  # how many bytes match at first
    if now == before or now[written:] == after[written:]:  # or else someone has changed it since
        _overwrite(step.path, after, step.after.mode)
        shutil.copystat(step.kept, step.path)


# --- Folders and errors ---


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == path


def _remove_empty(folders: list[str]) -> None:
    for folder in filter(_is_folder, reversed(folders)):
        with suppress(OSError):  # it holds something else
            os.rmdir(folder)


def _remove_emptied_folder(top: str) -> None:
    """One that made way for a file. It should hold only files that were set aside."""
    for folder, _, names in os.walk(top, topdown=False):
        for name in names:
            if name.startswith(TEMPORARY):
                os.unlink(os.path.join(folder, name))
        os.rmdir(folder)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """A failed write names no file, and a failed rename names a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from error

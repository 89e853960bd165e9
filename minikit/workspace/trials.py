"""The copies in which attempts work, from their making to their removal."""

import asyncio
import fcntl
import os
import stat
import subprocess
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from minikit.common.files import remove_tree
from minikit.common.paths import Alias
from minikit.workspace.copies import Copy, PatchChanges
from minikit.workspace.undo.incoming import Incoming
from minikit.workspace.undo.repositories import commit_of
from minikit.workspace.undo.versions import Change, Version, is_folder, version_at

# Its input ends when we do, even by `kill -9`. The pause lets the sandboxes end first.
REAPER = 'read -r _; "$@"; sleep 2; chmod -R u+rwX -- "$0"; rm -rf -- "$0"'


class Trials:
    """Except for `make`, its methods block."""

    def __init__(
        self, project: Path, top: Path, environ: Mapping[str, str], after_kill: list[str]
    ) -> None:
        """If we are killed, `after_kill` is run before the copies go."""
        self._after_kill = after_kill
        self._project = project
        self._top = top
        self._environ = environ
        self._at_start: dict[str, Version] = {}  # the project's files, by their real paths
        self._head = ""
        self._until_removed = ExitStack()
        self._is_making = threading.Lock()
        self._is_abandoned = threading.Event()

    async def make(self, count: int, leaving: Collection[Path]) -> list[Copy]:
        return await asyncio.to_thread(self._make, count, leaving)

    def _make(self, count: int, leaving: Collection[Path]) -> list[Copy]:
        with self._is_making:
            folder, copies = self._new_folder(), []
            self._note_files(leaving)
            source = self._project
            for number in range(1, count + 1):
                (place := folder / str(number)).mkdir()
                files = place / "files" / (self._project.name or "project")
                files.parent.mkdir()
                copies.append(Copy(files, place / "start.git", self._environ))
                copies[-1].make(source, leaving if number == 1 else (), self._is_abandoned)
                source = copies[0].files  # so that all start alike, whatever the user is doing
            self._head = commit_of(f"{source}/.git")
            return copies

    def _new_folder(self) -> Path:
        """It is locked while it is in use. Any other was left by a machine that went down."""
        self._top.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            _lock(self._top, stack, fcntl.LOCK_EX)
            for other in self._top.iterdir():
                with suppress(OSError):
                    _lock(other, stack, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(other)
            folder = Path(tempfile.mkdtemp(dir=self._top)).resolve()
            _lock(folder, self._until_removed, fcntl.LOCK_EX)
        reaper = subprocess.Popen(
            ["/bin/sh", "-c", REAPER, folder, *self._after_kill],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        self._until_removed.enter_context(reaper)
        self._until_removed.callback(reaper.kill)
        self._until_removed.callback(remove_tree, folder)
        return folder

    def _note_files(self, leaving: Collection[Path]) -> None:
        for folder, inner, names in os.walk(self._project):
            inner[:] = [n for n in inner if n != ".git" and Path(folder, n) not in leaving]
            for path in (os.path.join(folder, name) for name in (*inner, *names)):
                with suppress(OSError):
                    self._at_start[path] = Version.of(os.lstat(path))

    def remove(self) -> None:
        self._is_abandoned.set()
        with self._is_making:
            self._until_removed.close()

    def has_moved_head(self, copy: Copy) -> bool:
        return commit_of(f"{copy.files}/.git") != self._head

    def incoming(self, copy: Copy, changes: PatchChanges) -> Incoming:
        """What would make the project's files as they are in the copy's patch."""
        result, blobs = copy.files.parent.parent / "result", copy.blobs_at_start()
        copy.export([*changes.added, *changes.modified], result)
        incoming = Incoming(result.parent)
        for name in changes.names:
            path = str(self._project / name)
            old = self._at_start.get(path)
            if old and name in blobs:  # a file that was only saved again is no obstacle
                old = old._replace(blob=blobs[name])
            new = None if name in changes.deleted else _exported(result / name, copy.files / name)
            incoming.changes[path] = Change(path, new, old)
            if new:
                incoming.sources[new] = str(result / name)
        for change in self._changed_folders(copy):
            incoming.changes.setdefault(change.path, change)
        return incoming

    def _changed_folders(self, copy: Copy) -> Iterator[Change]:
        """A patch knows no folders. One that went is removed here too, if that leaves it empty."""
        for name in copy.empty_folders():
            if (path := str(self._project / name)) not in self._at_start:
                yield Change(path, version_at(str(copy.files / name)), version_at(path))
        alias = Alias(str(self._project), str(copy.files))
        for path, old in self._at_start.items():
            is_gone = is_folder(old) and not os.path.isdir(alias.in_copy(path))
            if is_gone and is_folder(now := version_at(path)):
                yield Change(path, None, now)


def _exported(path: Path, in_copy: Path) -> Version:
    """Git knows only whether a file is executable, so the rest of its mode is the copy's."""
    with suppress(OSError):
        if stat.S_ISREG(mode := in_copy.lstat().st_mode) and not path.is_symlink():
            path.chmod(mode & 0o777)
    return Version.of(path.lstat())._replace(kept=str(path))


def _lock(folder: Path, stack: ExitStack, how: int) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, how)

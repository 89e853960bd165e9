"""Finds what a command changed where the kernel does not say, from the files that git lists.

Only `ls-files` and `cat-file` are used, in forms that never open a file of the working tree. So no
filter or line-ending rule comes into play, and nothing is written.
"""

import io
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path

from minikit.common.git import Git, GitError, by_repository
from minikit.common.paths import folders_of
from minikit.workspace.undo.journal import Journal
from minikit.workspace.undo.versions import (
    MAX_BLOB_BYTES,
    Change,
    Version,
    blob_id,
    contents,
    is_real,
    status_of,
    version_at,
)

SECOND_NS = 1_000_000_000
CLOCK_TICK_NS = 20_000_000  # file times come from a coarse clock
SUBMODULE_MODE = "160000"
BLOBS_AT_ONCE = 200
UNTRACKED = ("--others", "--exclude-standard")

# These attributes can change a file's bytes on the way into git and leave its size the same.
UNCONVERTED = ":(attr:!filter !ident !working-tree-encoding)"
STATUS = (
    r"([^\0]*)\0  ctime: (\d+):(\d+)\n  mtime: (\d+):(\d+)\n"
    r"  dev: \d+\tino: (\d+)\n.*\n  size: (\d+).*\n"
)

# One snapshot may copy this much. The smallest files go first.
MAX_COPIES = 10_000
MAX_COPIED_BYTES = 200_000_000
# With up to this many files, reading them is quicker than two more calls of git.
FEW_FILES = 300


# --- Asking git ---


@dataclass(eq=False, repr=False)
class Listing:
    """Its paths are absolute."""

    files: dict[str, str] = field(default_factory=dict)  # the blob in the index; "" if untracked
    repositories: list[str] = field(default_factory=list)  # submodules and others inside this one
    ignored: set[str] = field(default_factory=set)  # a folder stands for all that is in it


def list_files(git: Git) -> Listing:
    listing, prefix = Listing(), os.path.join(git.root, "")
    for entry in git.names("ls-files", "-z", "-t", "--stage", *UNTRACKED):
        if entry.startswith("? "):
            mode, blob, name = "", "", entry[2:]
        else:
            fields, _, name = entry.partition("\t")
            _, mode, blob, _ = fields.split(" ")
        if mode == SUBMODULE_MODE or name.endswith("/"):
            listing.repositories.append(prefix + name.rstrip("/"))
        else:
            listing.files[prefix + name] = blob
    for name in git.names("ls-files", "-z", "--ignored", "--directory", *UNTRACKED):
        listing.ignored.add(prefix + name.rstrip("/"))
        if not name.endswith("/"):
            listing.files[prefix + name] = ""
    return listing


def stamp(inode: int, size: int, modified_at: int, changed_at: int) -> int:
    return hash((inode & 0xFFFFFFFF, size, modified_at, changed_at))  # git keeps 32 bits of it


def stamp_of(status: os.stat_result) -> int:
    return stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamps(git: Git, listing: Listing) -> dict[str, int]:
    """A file that still has its stamp holds just the bytes of its blob, and need not be read."""
    written = (git.folder / "index").stat().st_mtime_ns
    tracked = [path for path, blob in listing.files.items() if blob]
    blobs = "".join(f"{listing.files[path]}\n" for path in tracked).encode()
    answer = git.run("cat-file", "--buffer", "--batch-check=%(objectsize)", feed=blobs)
    blob_sizes = dict(zip(tracked, answer.decode().splitlines(), strict=True))

    output = os.fsdecode(git.run("ls-files", "-z", "--debug", "--", UNCONVERTED))
    found, prefix, at = {}, os.path.join(git.root, ""), 0
    # Git does not promise this format. Were it to change, the files would be read instead.
    pattern = re.compile(STATUS)
    while entry := pattern.match(output, at):
        at = entry.end()
        name, changed, changed_ns, modified, modified_ns, inode, size = entry.groups()
        path = prefix + name
        changed_at = int(changed) * SECOND_NS + int(changed_ns)
        modified_at = int(modified) * SECOND_NS + int(modified_ns)
        # A conversion of line endings always shows in the size.
        if blob_sizes.get(path) == size and changed_at < written and int(size) <= MAX_BLOB_BYTES:
            found[path] = stamp(int(inode), int(size), modified_at, changed_at)
    return found


def read_blobs(git: Git, blobs: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each blob that the repository has, with its bytes."""
    for start in range(0, len(blobs), BLOBS_AT_ONCE):
        batch = blobs[start : start + BLOBS_AT_ONCE]
        feed = "".join(f"{blob}\n" for blob in batch).encode()
        output = io.BytesIO(git.run("cat-file", "--batch", feed=feed))
        for blob in batch:
            size = output.readline().split()[-1]
            if size.isdigit():
                data = output.read(int(size))
                output.readline()
                if blob_id(data, blob) == blob:
                    yield blob, data


def _with_submodules(git: Git) -> Iterator[Git]:
    """The files of a submodule that was removed seem to belong to the repository around it."""
    yield git
    for folder, inner, files in os.walk(git.folder / "modules"):
        if "HEAD" in files and "objects" in inner:
            inner[:] = {"modules"}.intersection(inner)
            yield git._replace(folder=Path(folder))


# --- Snapshots ---


@dataclass(eq=False, repr=False)
class Snapshot:
    """Its paths are absolute."""

    files: dict[str, Version] = field(default_factory=dict)
    repositories: list[str] = field(default_factory=list)  # the outermost first; none outside git
    ignored: set[str] = field(default_factory=set)
    reflog_size: int = 0  # it grows whenever HEAD moves


class Snapshotter:
    """Adds to the journal what the kernel does not report. Its methods block, one at a time."""

    def __init__(
        self, journal: Journal, environ: Mapping[str, str], excluded: tuple[str, ...]
    ) -> None:
        self.cwd, self.store, self.environ = journal.cwd, journal.store, environ
        self._journal = journal
        self._excluded = excluded  # how the paths of the agent's own files begin
        self._known: dict[str, tuple[int, Version]] = {}  # not read again while the stamp holds
        self._calls = 0  # those that share the first snapshot: sub-agents make them side by side
        self._first: Snapshot | None = None
        self._was_partial = False

    def before_call(self) -> None:
        self._calls += 1
        journal = self._journal
        if self._calls > 1:
            return
        with journal.lock:
            journal.touched = set(journal.open)
            log = journal.current_log()
            self._was_partial = log.record.is_partial
            log.set(is_partial=True)  # which is true if we are killed now
        self._first = journal.inside(self.take)

    def after_call(self) -> None:
        self._calls -= 1
        journal, before = self._journal, self._first
        if self._calls or before is None:
            return
        self._first, after = None, Snapshot()
        with suppress(GitError):  # the command broke the repository
            after = journal.inside(self.take)
        changes = journal.inside(self.changes_between, before, after)
        with journal.lock:
            log = journal.current_log()
            for change in changes:
                if change.path not in journal.touched:
                    log.add(change)
            log.set(
                is_partial=self._was_partial or not before.repositories,
                moved_head=log.record.moved_head or after.reflog_size > before.reflog_size,
            )

    def take(self) -> Snapshot:
        snapshot = Snapshot()
        if git := Git.around(self.cwd, self.environ):
            with suppress(OSError):
                snapshot.reflog_size = (git.folder / "logs/HEAD").stat().st_size
            self._add(snapshot, git)
            for inner in snapshot.repositories[1:]:  # a submodule is not one without this file
                if status := status_of(f"{inner}/.git"):
                    self._read(snapshot, {f"{inner}/.git": status}, {})
        return snapshot

    def changes_between(self, before: Snapshot, after: Snapshot) -> list[Change]:
        changes = []
        for path, old in before.files.items():
            # A file that git no longer lists may only have become ignored.
            new = after.files.get(path) or version_at(path, old)
            if new is not old and not (change := Change(path, old, new)).is_untouched():
                changes.append(change)
        added = [
            path
            for path in after.files.keys() - before.files.keys()
            if before.repositories and before.ignored.isdisjoint(folders_of(path))
        ]
        changes += [Change(path, None, after.files[path]) for path in added]
        self.secure((change.path, change.before) for change in changes)
        return changes + _new_folders(added, before)

    def secure(self, wanted: Iterable[tuple[str, Version | None]]) -> None:
        """Copy from git what was left there, before a clean-up of the repository can drop it."""
        missing: dict[str, set[str]] = {}
        for path, version in wanted:
            if version and version.blob and not self.store.has_blob(version.blob):
                missing.setdefault(path, set()).add(version.blob)
        for git, paths in by_repository(missing, self.environ):
            blobs = {blob for path in paths for blob in missing[path]}
            for source in _with_submodules(git):
                with suppress(GitError):  # each file without a copy is named when it is needed
                    for blob, data in read_blobs(source, sorted(blobs)):
                        self.store.add_blob(data, blob)
                        blobs.remove(blob)

    def _add(self, snapshot: Snapshot, git: Git) -> None:
        """Adds one repository, and those inside it."""
        listing = list_files(git)
        snapshot.repositories.append(str(git.root))
        snapshot.ignored |= listing.ignored
        in_index, fresh = {}, {}
        if sum(bool(listing.files[p]) for p in listing.files.keys() - self._known) > FEW_FILES:
            with suppress(GitError):  # as in a partial clone that lacks a blob
                in_index = stamps(git, listing)
        for path, status in self._statuses(listing.files):
            now, known = stamp_of(status), self._known.get(path)
            if in_index.get(path) == now:
                known = now, Version.of(status)._replace(blob=listing.files[path])
                self._known[path] = known
            if known and known[0] == now:
                snapshot.files[path] = known[1]
            else:
                fresh[path] = status
        self._read(snapshot, fresh, listing.files)

        for path in dict.fromkeys(listing.repositories):
            if is_real(path) and (inner := Git.at(Path(path), self.environ)):
                with suppress(GitError):  # a broken one must not cost the rest their cover
                    self._add(snapshot, inner)

    def _statuses(self, paths: Iterable[str]) -> Iterable[tuple[str, os.stat_result]]:
        is_real_folder = cache(is_real)
        for path in paths:
            folder = path.rpartition("/")[0] or "/"
            if is_real_folder(folder) and not path.startswith(self._excluded):
                with suppress(PermissionError):
                    if status := status_of(path):
                        yield path, status

    def _read(
        self, snapshot: Snapshot, files: Mapping[str, os.stat_result], blobs: Mapping[str, str]
    ) -> None:
        """Copies the files that git could not give back. `blobs` are those in its index."""
        copies, copied_bytes, began = 0, 0, time.time_ns()
        for path in sorted(files, key=lambda path: (not blobs.get(path), files[path].st_size)):
            status, in_git, blob = files[path], blobs.get(path, ""), ""
            has_room = copies < MAX_COPIES and copied_bytes + status.st_size <= MAX_COPIED_BYTES
            if (has_room or in_git) and (data := contents(path)) is not None:
                blob = blob_id(data, in_git)
                if blob != in_git and has_room:
                    self.store.add_blob(data, blob)
                    copies += 1
                    copied_bytes += len(data)
            if not stat.S_ISDIR(status.st_mode):
                snapshot.files[path] = version = Version.of(status)._replace(blob=blob)
                # A second change within one tick of the clock would leave the same times.
                tick = CLOCK_TICK_NS if status.st_ctime_ns % SECOND_NS else 2 * SECOND_NS
                if status.st_ctime_ns + tick < began:
                    self._known[path] = stamp_of(status), version


def _new_folders(added: list[str], before: Snapshot) -> list[Change]:
    """Git lists no folders, so one counts as new if it held nothing that git knew of."""
    if not added:
        return []
    held = {os.path.dirname(path) for path in (*before.files, *before.ignored)}
    old = held.union(before.repositories, *map(folders_of, held))
    new = {f for path in added for f in takewhile(lambda f: f not in old, folders_of(path))}
    return [Change(folder, None, version_at(folder)) for folder in sorted(new)]

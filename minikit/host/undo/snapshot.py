"""Notes the state of every file that git sees, and copies those that git could not give back.

Only `ls-files` and `cat-file` are used, in forms that never open a file of the working tree. So no
filter or line-ending rule comes into play, and nothing is written.
"""

import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from minikit.common.git import Git, GitError
from minikit.common.paths import common_folder, repository_root
from minikit.host.undo import watch
from minikit.host.undo.records import (
    MAX_FILE_BYTES,
    SECOND_NS,
    Store,
    Version,
    blob_id,
    contents,
    is_behind_link,
    stamp,
    stamp_of,
    status_of,
    version_of,
)

SUBMODULE_MODE = "160000"
BLOBS_AT_ONCE = 200

# These attributes can change a file's bytes on the way into git and leave its size the same.
UNCONVERTED = ":(attr:!filter !ident !working-tree-encoding)"
STATUS = re.compile(
    r"([^\0]*)\0  ctime: (\d+):(\d+)\n  mtime: (\d+):(\d+)\n"
    r"  dev: \d+\tino: (\d+)\n.*\n  size: (\d+).*\n"
)

# What one snapshot may copy. The smallest files go first.
MAX_COPIES = 10_000
MAX_COPIED_BYTES = 200_000_000
# Up to here, reading the files is quicker than two more calls of git.
FEW_FILES = 300


# --- Asking git ---


@dataclass
class Listing:
    """By absolute path."""

    files: dict[str, str] = field(default_factory=dict)  # the blob in the index; "" if untracked
    repositories: list[str] = field(default_factory=list)  # submodules and others inside this one


def list_files(git: Git) -> Listing:
    output = git.run("ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard")
    listing, prefix = Listing(), os.path.join(git.root, "")
    for entry in os.fsdecode(output).split("\0")[:-1]:
        if entry.startswith("? "):
            mode, blob, name = "", "", entry[2:]
        else:
            fields, _, name = entry.partition("\t")
            _, mode, blob, _ = fields.split(" ")
        if mode == SUBMODULE_MODE or name.endswith("/"):
            listing.repositories.append(prefix + name.rstrip("/"))
        else:
            listing.files[prefix + name] = blob
    return listing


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
    while entry := STATUS.match(output, at):
        at = entry.end()
        name, changed, changed_ns, modified, modified_ns, inode, size = entry.groups()
        path = prefix + name
        changed_at = int(changed) * SECOND_NS + int(changed_ns)
        modified_at = int(modified) * SECOND_NS + int(modified_ns)
        # A conversion of line endings always shows in the size.
        if blob_sizes.get(path) == size and changed_at < written and int(size) <= MAX_FILE_BYTES:
            found[path] = stamp(int(inode), int(size), modified_at, changed_at)
    return found


def read_blobs(git: Git, blobs: list[str]) -> Iterator[tuple[str, bytes]]:
    """Each that the repository has, with its bytes."""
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


# --- Snapshots ---


@dataclass
class Snapshot:
    """By absolute path."""

    taken_at: int
    files: dict[str, Version] = field(default_factory=dict)
    repositories: list[str] = field(default_factory=list)  # the outermost first; none outside git
    folders: list[str] = field(default_factory=list)  # those whose entries are all listed here
    unseen: list[str] = field(default_factory=list)  # entries not in `files` or `folders`
    caches: list[str] = field(default_factory=list)  # those of `unseen` that are no loss
    lone: list[str] = field(default_factory=list)  # ignored files in folders that git sees
    reflog_size: int = 0
    stashes: list[str] = field(default_factory=list)


@dataclass
class Snapshotter:
    """Takes the snapshots of one run. Its methods block."""

    environ: Mapping[str, str]
    store: Store
    excluded: tuple[str, ...]  # how the paths of the agent's own files begin
    abandoned: threading.Event = field(default_factory=threading.Event)
    on_folder: Callable[[str], None] = lambda folder: None  # before its files are looked at

    def first(self, cwd: Path, known: Mapping[str, Version]) -> Snapshot:
        """Files that have not changed since they were `known` are not read again."""
        snapshot = Snapshot(time.time_ns())
        root = repository_root(cwd)
        if root and (git := Git.at(root, self.environ)):
            self._add(snapshot, git, known, None)
            if not self.abandoned.is_set():
                _add_surroundings(snapshot)
        return snapshot

    def second(self, first: Snapshot) -> Snapshot:
        snapshot = Snapshot(time.time_ns())
        if first.repositories and (git := Git.at(Path(first.repositories[0]), self.environ)):
            self._add(snapshot, git, first.files, set(first.repositories))
        return snapshot

    def one(self, path: str, like: Version | None = None) -> Version | None:
        """The state of one file, with a copy of it."""
        seen_at = time.time_ns()
        status = None if is_behind_link(path) else status_of(path)
        if status is None:
            return None
        if like and like.stamp == stamp_of(status):
            return like
        data, blob = contents(path, status), None
        if data is not None:
            blob = blob_id(data, like.id if like else "")
            self.store.keep(blob, data)
        return version_of(status, blob, seen_at)

    def secure(self, wanted: Iterable[tuple[str, Version | None]]) -> None:
        """Copy from git what was left there, before a clean-up of the repository can drop it."""
        missing: dict[Path | None, set[str]] = {}
        for path, version in wanted:
            if version and version.was_read and not self.store.touch(version.id):
                missing.setdefault(repository_root(Path(path).parent), set()).add(version.id)
        for root, blobs in missing.items():
            if root and (git := Git.at(root, self.environ)):
                self._copy_from(git, blobs)

    def _copy_from(self, git: Git, blobs: set[str]) -> None:
        """The files of a submodule that was removed now seem to belong to the one around it."""
        for source in chain([git], git.submodule_stores()):
            with suppress(GitError):  # each file without a copy is named when it is needed
                for blob, data in read_blobs(source, sorted(blobs)):
                    self.store.keep(blob, data)
                    blobs.remove(blob)
            if not blobs:
                return

    def _add(
        self, snapshot: Snapshot, git: Git, known: Mapping[str, Version], enter: set[str] | None
    ) -> None:
        """One repository, and those inside it: all of them, or the ones in `enter`."""
        self.on_folder(str(git.folder))
        listing = list_files(git)
        if self.abandoned.is_set():
            return
        if not snapshot.repositories:
            with suppress(OSError, ValueError):
                self.on_folder(str(common_folder(git.folder) / "logs/refs"))  # has the stash's list
            snapshot.reflog_size = git.reflog_size()
            snapshot.stashes = git.stashes()
        snapshot.repositories.append(str(git.root))

        in_index, fresh = _stamps_if_worthwhile(git, listing, known), {}
        for path, status in self._statuses(listing.files):
            now, version = stamp_of(status), known.get(path)
            if version and version.stamp == now:
                snapshot.files[path] = version
            elif in_index.get(path) == now:
                blob = listing.files[path]
                snapshot.files[path] = Version(blob, status.st_mode, status.st_ino, now)
            else:
                fresh[path] = status
        self._read(snapshot, fresh, listing, known)

        for path in dict.fromkeys(listing.repositories):
            inner = Git.at(Path(path), self.environ) if os.path.realpath(path) == path else None
            if inner and (enter is None or path in enter):
                with suppress(GitError):  # a broken one must not cost the rest their cover
                    self._add(snapshot, inner, known, enter)
            elif inner:
                snapshot.repositories.append(path)

    def _statuses(self, paths: Iterable[str]) -> Iterable[tuple[str, os.stat_result]]:
        is_linked: dict[str, bool] = {}  # by folder
        for path in paths:
            folder = path.rpartition("/")[0]
            if folder not in is_linked:
                if self.abandoned.is_set():
                    return
                self.on_folder(folder)
                is_linked[folder] = is_behind_link(path)
            if is_linked[folder] or path.startswith(self.excluded):
                continue
            try:
                if status := status_of(path):
                    yield path, status
            except PermissionError:
                continue

    def _read(
        self,
        snapshot: Snapshot,
        files: Mapping[str, os.stat_result],
        listing: Listing,
        known: Mapping[str, Version],
    ) -> None:
        copies = copied_bytes = 0
        for path in sorted(files, key=lambda path: (not listing.files[path], files[path].st_size)):
            if self.abandoned.is_set():
                return
            status, in_git, blob = files[path], listing.files[path], None
            has_room = copies < MAX_COPIES and copied_bytes + status.st_size <= MAX_COPIED_BYTES
            data = contents(path, status) if has_room or in_git or path in known else None
            if data is not None:
                blob = blob_id(data, known[path].id if path in known else in_git)
                if blob != in_git and has_room:
                    self.store.keep(blob, data)
                    copies += 1
                    copied_bytes += len(data)
            snapshot.files[path] = version_of(status, blob, snapshot.taken_at)


def _stamps_if_worthwhile(
    git: Git, listing: Listing, known: Mapping[str, Version]
) -> dict[str, int]:
    if sum(bool(listing.files[path]) for path in listing.files.keys() - known.keys()) > FEW_FILES:
        with suppress(GitError):  # as in a partial clone that lacks a blob
            return stamps(git, listing)
    return {}


def _add_surroundings(snapshot: Snapshot) -> None:
    """What git ignores must be missed if it goes, and not pass for new if git comes to see it."""
    folders = {snapshot.repositories[0]}
    for folder in {path.rpartition("/")[0] or "/" for path in snapshot.files}:
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    unseen: dict[str, os.DirEntry[str]] = {}
    for folder in sorted(folders):
        with suppress(OSError), os.scandir(folder) as entries:
            others = (e for e in entries if e.path not in snapshot.files and e.path not in folders)
            unseen |= {entry.path: entry for entry in others}
    snapshot.lone = [
        path
        for path, entry in unseen.items()
        if entry.name != ".git" and entry.is_file(follow_symlinks=False)
    ]
    tops = [path for path, entry in unseen.items() if watch.is_enterable(entry)]
    empty = [path for path in tops if _is_empty(path)]  # first, so that the limit spares them
    for folder, inside in watch.walk(dict.fromkeys([*empty, *tops])):
        folders.add(folder)
        del unseen[folder]
        unseen |= {entry.path: entry for entry in inside}
    snapshot.folders, snapshot.unseen = list(folders), list(unseen)
    snapshot.caches = list(filter(watch.is_cache, unseen))


def _is_empty(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return next(entries, None) is None
    return False

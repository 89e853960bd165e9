"""Says what changed: as lists of files, as a diff in git's form, and as a line on what was lost."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from minikit.common.figures import counted
from minikit.common.git import Git, GitError
from minikit.common.paths import CACHE_MARKERS, folders_of, is_cache, repository_root
from minikit.workspace.undo.processes import database_of, files_in_use
from minikit.workspace.undo.store import Store, copy_file
from minikit.workspace.undo.versions import (
    MAX_BLOB_BYTES,
    Change,
    Version,
    as_file,
    begins_with,
    blob_id,
    contents,
    is_current,
    same_bytes,
)
from typedefs import Changes

MAX_LINES = 20_000  # of a changed file; difflib's time can grow with the square of this
MAX_BLOBS, MAX_BLOBS_BYTES = 10_000, 200_000_000  # that one run keeps for its diff
NAMED_LOSSES = 3


class Kinds:
    """Tells sources from caches, ignored files and git's own, among the paths of some changes."""

    def __init__(self, changes: list[Change], cwd: Path, environ: Mapping[str, str]) -> None:
        self._environ = environ
        marked = {os.path.dirname(c.path) for c in changes if c.path.endswith(CACHE_MARKERS)}
        around = {str(cwd), *folders_of(str(cwd))}

        @cache
        def is_dull(folder: str) -> bool:
            if folder in around:
                return False
            is_own = folder.endswith("/.git") or folder in marked or is_cache(folder)
            return is_own or is_dull(os.path.dirname(folder))

        files = (c.path for c in changes if as_file(c.before) or as_file(c.after))
        self.of_interest = {path for path in files if not is_dull(os.path.dirname(path))}
        self.root_of = cache(lambda folder: repository_root(Path(folder)))
        self.sources = set(self.of_interest)
        for git, paths in self.by_repository(self.of_interest):
            with suppress(GitError):
                self.sources -= _ignored(git, paths)

    def by_repository(self, paths: Iterable[str]) -> Iterator[tuple[Git, list[str]]]:
        groups: dict[Path | None, list[str]] = {}
        for path in paths:
            groups.setdefault(self.root_of(os.path.dirname(path)), []).append(path)
        for root, group in groups.items():
            if root and (git := Git.at(root, self._environ)):
                yield git, group


def _ignored(git: Git, paths: list[str]) -> set[str]:
    """With the index, check-ignore takes time for each of its entries and each path."""
    is_real = cache(lambda folder: os.path.realpath(folder) == folder)
    names = (f".{p[len(str(git.root)) :]}\0" for p in paths if is_real(os.path.dirname(p)))
    feed = os.fsencode("".join(names))
    found = git.run("check-ignore", "--no-index", "--stdin", "-z", feed=feed, ok=1).split(b"\0")
    ignored = {name[2:] for name in found if name}
    if ignored:
        ignored.difference_update(git.run("ls-files", "-z").split(b"\0"))
    return {os.path.join(git.root, os.fsdecode(name)) for name in ignored}


def with_blobs(
    changes: list[Change], kinds: Kinds, sources: dict[Version, str], store: Store
) -> Iterator[tuple[int, Change]]:
    """Names files by their bytes, and keeps what a diff will need. Gives each that it adds to.

    It also keeps a spare of each file that was moved, within the same limits.
    """
    count = size = 0
    paths = {change.path for change in changes}
    wanted = [(n, c) for n, c in enumerate(changes) if c.tool or c.path in kinds.of_interest]
    for number, change in sorted(wanted, key=lambda pair: pair[1].path not in kinds.sources):
        before, after, is_source = change.before, change.after, change.path in kinds.sources
        if count < MAX_BLOBS and size < MAX_BLOBS_BYTES:
            like = before.blob if before else ""
            is_there = after and not after.blob and is_current(change.path, after)
            if after and is_there and (data := contents(change.path)) is not None:
                name = store.add_blob if is_source or change.tool else blob_id
                after = after._replace(blob=name(data, like))
                count, size = count + 1, size + len(data)
            is_wanted = before and not like and (after or is_source)
            if before and is_wanted and (data := contents(sources.get(before, ""))) is not None:
                before = before._replace(blob=blob_id(data))
                count, size = count + 1, size + len(data)
            source = sources.get(change.before, "") if change.before else ""
            is_moved = source in paths and source != change.path
            if before and is_moved and before.size <= MAX_BLOB_BYTES:
                with suppress(OSError):
                    copy_file(source, store.spare_of(before))
                count, size = count + 1, size + before.size
        if (new := change._replace(before=before, after=after, is_source=is_source)) != change:
            yield number, new


def listed(changes: list[Change], cwd: Path, root: Path) -> Changes:
    """The joined changes to the sources in one repository."""
    view = Changes(available=True)
    for change in sorted(changes, key=lambda change: change.path):
        if change.is_source and change.path.startswith(f"{root}/") and _shows(change):
            before, after = as_file(change.before), as_file(change.after)
            names = view.modified if before and after else view.added if after else view.deleted
            if (name := os.path.relpath(change.path, cwd)) not in names[-1:]:
                names.append(name)
    return view


def _shows(change: Change) -> bool:
    """Whether git would see a difference."""
    before, after = as_file(change.before), as_file(change.after)
    if before and after and before.git_mode != after.git_mode:
        return True
    return not same_bytes(before, after)


def losses(changes: list[Change], kinds: Kinds, sources: dict[Version, str], cwd: Path) -> str:
    """A line on what was removed or overwritten, and is now only in undo's store."""
    now = {change.after.blob for change in changes if change.after} - {""}
    paths = {change.path for change in changes}
    lost = {
        change.path: before.blob
        for change in changes
        if (before := as_file(change.before)) and before.size and before.blob not in now
        if change.path in kinds.of_interest and change.tool in ("", "Write")
        if (source := sources.get(before)) and source not in paths  # or it was only moved
        if not begins_with(change.path, source)
    }
    for git, group in kinds.by_repository([path for path in lost if lost[path]]):
        with suppress(GitError):
            feed = "".join(f"{lost[path]}\n" for path in group).encode()
            answers = git.run("cat-file", "--buffer", "--batch-check", feed=feed).splitlines()
            for path, answer in zip(group, answers, strict=True):
                if not answer.endswith(b"missing"):
                    del lost[path]
    if overwritten := list(filter(os.path.lexists, lost)):
        in_use = files_in_use()  # undo leaves these, and merely reading a database writes to it
        for path in overwritten:
            if database_of(path) in in_use:
                del lost[path]
    if not lost:
        return ""
    gone = {change.path for change in changes if change.before and not change.after}
    tops = sorted({[path, *filter(gone.__contains__, folders_of(path))][-1] for path in lost})
    names = [_quoted(os.path.relpath(top, cwd) + "/" * (top not in lost)) for top in tops]
    shown = ", ".join(names[:NAMED_LOSSES]) + ", …" * (len(names) > NAMED_LOSSES)
    return (
        f"This turn removed or overwrote {counted(len(lost), 'file')} that git does not have "
        f"({shown}). /undo brings {'them' if len(lost) > 1 else 'it'} back."
    )


# --- The diff ---


def render_diff(changes: list[Change], sources: dict[Version, str], store: Store, cwd: Path) -> str:
    def lines(path: str, version: Version | None) -> list[str] | None:
        if version is None:
            return []
        data = store.bytes_of(version._replace(kept=""))
        if data is None:
            data = contents(sources.get(version) or (path if is_current(path, version) else ""))
        if data is None or b"\0" in data:
            return None
        return [line.decode("utf-8", "backslashreplace") for line in io.BytesIO(data)]

    text = ""
    for change in sorted(changes, key=lambda change: change.path):
        if (change.is_source or change.tool) and not change.doubt and _shows(change):
            before, after = as_file(change.before), as_file(change.after)
            old, new = lines(change.path, before), lines(change.path, after)
            text += "".join(_file_diff(os.path.relpath(change.path, cwd), before, after, old, new))
    return text


def _file_diff(
    name: str,
    before: Version | None,
    after: Version | None,
    old: list[str] | None,
    new: list[str] | None,
) -> Iterator[str]:
    old_name, new_name = _quoted(f"a/{name}"), _quoted(f"b/{name}")
    yield f"diff --git {old_name} {new_name}\n"
    if before and after and before.git_mode != after.git_mode:
        yield f"old mode {before.git_mode}\nnew mode {after.git_mode}\n"
    elif after and not before:
        old_name = "/dev/null"
        yield f"new file mode {after.git_mode}\n"
    elif before and not after:
        new_name = "/dev/null"
        yield f"deleted file mode {before.git_mode}\n"
    if same_bytes(before, after):
        return

    from difflib import unified_diff  # not needed at start-up

    if old is None or new is None or min(len(old), len(new)) > MAX_LINES:
        yield f"Binary or large files {old_name} and {new_name} differ\n"
        return
    for line in unified_diff(old, new, old_name, new_name):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _quoted(name: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0]))

    safe = re.sub('[\0-\x1f\x7f-\x9f"\\\\\udc80-\udcff]', escaped, name)
    return name if safe == name else f'"{safe}"'

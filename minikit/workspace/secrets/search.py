"""Finds the files that hold secrets, and asks git about them. All of it blocks."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

from minikit.common.git import Git, by_repository
from minikit.common.paths import CACHE_MARKERS, CACHE_NAME

MAX_BYTES = 50_000  # of a file
MAX_DENIED_BYTES = 200_000  # of all denied files together, and of one's history
MAX_FOLDERS = 20_000
MAX_IN_A_FOLDER = 50  # a denied folder with more files is denied for its bulk
MAX_COMMITS = 100  # that changed one file
GIT_SECONDS = 5
# What a build makes is denied to save tokens, and its lines are those of the sources.
BUILT = ("build", "dist", "target", "vendor")


def is_env_file(name: str) -> bool:
    return name.startswith(".env") or name.endswith(".env")


def files_in(tops: Iterable[str | Path]) -> Iterator[os.DirEntry[str]]:
    """Yields the nearest files first, and leaves out caches and git's folders."""
    waiting = deque(tops)
    for _ in range(MAX_FOLDERS):
        if not waiting:
            return
        with suppress(OSError), os.scandir(waiting.popleft()) as listing:
            entries = {entry.name: entry for entry in listing}
            if any(marker in entries for marker in CACHE_MARKERS):
                continue
            for name, entry in entries.items():
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif name != ".git" and not re.fullmatch(CACHE_NAME, name):
                    waiting.append(entry.path)


def files_denied(path: str) -> list[str]:
    """The file, or those in the folder, unless they are denied only for their bulk."""
    if not os.path.isdir(path):
        return [path]
    if (name := os.path.basename(path)) in BUILT or re.fullmatch(CACHE_NAME, name):
        return []
    files = [entry.path for entry in islice(files_in([path]), MAX_IN_A_FOLDER + 1)]
    return files if len(files) <= MAX_IN_A_FOLDER else []


def smallest(paths: Iterable[str]) -> list[str]:
    """It takes as many as are quick to read. Keys and settings are small, and data is not."""
    sizes = {}
    for path in paths:
        with suppress(OSError):
            sizes[path] = os.path.getsize(path)
    ordered = sorted(sizes, key=lambda path: sizes[path])
    totals = accumulate(sizes[path] for path in ordered)
    return [path for path, total in zip(ordered, totals, strict=True) if total <= MAX_DENIED_BYTES]


def tracked(paths: Iterable[str], environ: Mapping[str, str]) -> dict[str, Git]:
    """The files that git tracks, each with its repository."""
    found: dict[str, Git] = {}
    for git, own in by_repository(paths, environ):
        listed = git.text("--literal-pathspecs", "ls-files", "-z", "--", *own, timeout=GIT_SECONDS)
        found |= {str(git.root / name): git for name in listed.split("\0") if name}
    return found


def committed_text(path: str, git: Git) -> str:
    """The file's versions in git, one after another. In a very long history, only the latest."""
    name, ask = os.path.relpath(path, git.root), partial(git.text, timeout=GIT_SECONDS)
    options = ("--all", "--full-history", "--objects", f"--max-count={MAX_COMMITS}")
    small = f"--filter=blob:limit={MAX_BYTES}"
    listed = ask("--literal-pathspecs", "rev-list", *options, small, "--", name)
    older = [line.split()[0] for line in listed.splitlines() if line.endswith(f" {name}")]
    text = ask("cat-file", "--batch=", feed=[f":./{name}", *(older or [f"HEAD:{name}"])])
    return text[:MAX_DENIED_BYTES]


def lines_elsewhere(lines: Collection[str], git: Git, but: Iterable[str]) -> set[str]:
    """The lines that are also in a tracked file other than those of `but`."""
    inside = (path for path in but if Path(path).is_relative_to(git.root))
    others = [f":(exclude,literal){os.path.relpath(path, git.root)}" for path in inside]
    options = ("--no-recurse-submodules", "--no-color", "-hIF", "-f", "-")
    found = git.text("grep", *options, "--", *others, feed=lines, timeout=GIT_SECONDS)
    return {line for line in lines if line in found}

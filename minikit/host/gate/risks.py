"""What a confined command plainly does that is still worth a question.

These are a courtesy, and no guard: the sandbox holds whether or not they notice anything.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise, takewhile
from pathlib import Path

from minikit.common.git import Git, GitError
from minikit.common.paths import repository_root
from minikit.host.gate import programs
from minikit.host.gate.actions import MAX_GLOB_MATCHES, Action, expand
from minikit.host.gate.coverage import Places
from minikit.host.undo.records import MAX_FILE_BYTES

# The system's, and scratch space. Naming them says nothing about the user's own files.
COMMON_PLACES = re.compile(
    r"/(tmp|var/tmp|dev|proc|sys|usr|s?bin|lib\w*|opt|nix|snap"
    r"|etc/(os-release|hosts|ssl|alternatives|localtime))(?=/|$)"
)
# For other programs, a lone slash is likelier to be a separator or a route.
WALKERS = ("du", "find", "ls", "rm", "tree")
# A build or an install makes these again.
DISPOSABLE = re.compile(
    r"__pycache__|node_modules|\.?venv|\.?[\w-]*cache|build|_build|dist|target|out|obj|htmlcov"
    r"|\.?coverage(\..*)?|\.?te?mp|\.(tox|nox|next|nuxt|turbo|gradle|hypothesis|eggs|DS_Store)"
    r"|.*\.(pyc|pyo|o|a|so|class|log|tmp|pid|egg-info|tsbuildinfo)"
)


def path_outside(action: Action, places: Places, home: Path) -> Path | None:
    """The first path that it names which is neither the project's nor a common place."""
    last = action.folders[-1]  # where relative paths most likely start from, after any cd
    names = [name for words in _commands(action) for name in _operands(words)]
    for word in action.script.reads if action.script else []:
        names += expand(word, action)
    named = filter(os.path.lexists, (last / name for name in names))
    written = [
        path
        for path in action.writes
        if ".." not in path.parts or path.is_relative_to(last)
        if os.path.lexists(Path(*path.parts[:2]))  # or it is a pattern, such as sed's /^#/d
    ]
    for path in (last, *named, *written):
        real = Path(os.path.realpath(path))
        is_own = places.may_read(real) or _is_interpreter(path, places)
        if not is_own and not _is_common(real, [home, *places.project]):
            return real
    return None


def _operands(words: list[str]) -> list[str]:
    if words[0] in (*programs.TAKES_NO_PATH, "cd"):
        return []
    names = (word.partition("=")[2] if word.startswith("-") else word for word in words[1:])
    return [n for n in names if n and "\0" not in n and (n.strip("/") or words[0] in WALKERS)]


def _is_interpreter(path: Path, places: Places) -> bool:
    """A virtual environment's python is a link to wherever the user keeps it."""
    return (
        path.parent.name == "bin" and path.name.startswith("python") and places.holds(path.parent)
    )


def _is_common(path: Path, own: list[Path]) -> bool:
    """A project or a home may itself be in such a place. What stands beside it is the user's."""
    found = COMMON_PLACES.match(str(path))
    if not found:
        return False
    depth = len(Path(found[0]).parts) + 1
    return all(folder.parts[:depth] != path.parts[:depth] for folder in own)


def lost_for_good(action: Action, places: Places, environ: Mapping[str, str]) -> Path | None:
    """The first thing that it deletes in the project of which undo keeps no copy."""
    cwd = places.project[0]
    targets = [
        target
        for path in _deleted(action)
        if os.path.lexists(path) and not path.is_symlink()
        if places.holds(target := path.resolve()) and not _is_disposable(target, places)
    ]
    if not targets:
        return None
    root = repository_root(cwd)
    git = Git.at(root, environ) if root else None
    if git is None:
        return targets[0]
    for target in targets:
        if not target.is_relative_to(git.root) or os.path.lexists(target / ".git"):
            return target
        if target.is_file() and target.stat().st_size > MAX_FILE_BYTES:
            return target
    # Undo copies a file that the command spells out, even one that git ignores.
    spelt = action.script.source.split() if action.script else []
    targets = [t for t in targets if not (t.is_file() and os.path.relpath(t, cwd) in spelt)]
    try:
        ignored = _ignored_among(targets, git) if targets else []
    except GitError:
        return targets[0]
    return next((path for path in ignored if not _is_disposable(path, places)), None)


def _ignored_among(targets: list[Path], git: Git) -> list[Path]:
    names = [f":(literal){target.relative_to(git.root)}" for target in targets]
    listing = git.run("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", *names)
    return [git.root / os.fsdecode(name) for name in listing.split(b"\0") if name]


def _is_disposable(path: Path, places: Places) -> bool:
    top = next((folder for folder in places.project if path.is_relative_to(folder)), None)
    return top is not None and any(map(DISPOSABLE.fullmatch, path.relative_to(top).parts))


def _deleted(action: Action) -> Iterator[Path]:
    for words in _commands(action):
        for folder in action.folders:
            if words[0] in ("rm", "unlink", "shred"):
                yield from (folder / word for word in words[1:] if not word.startswith("-"))
            elif words[0] == "find" and ("-delete" in words or "rm" in words):
                yield from islice(_found(words, folder), MAX_GLOB_MATCHES)


def _found(words: list[str], folder: Path) -> Iterator[Path]:
    """Roughly what `find` would find: of its tests, only -name counts."""
    starts = list(takewhile(lambda word: word[:1] not in "-(!", words[1:])) or ["."]
    patterns = [pattern for option, pattern in pairwise(words) if option == "-name"]
    for start in (folder / name for name in starts):
        if not patterns:
            yield start
        for pattern in (pattern for pattern in patterns if not DISPOSABLE.fullmatch(pattern)):
            found = glob.iglob(f"**/{pattern}", root_dir=start, recursive=True, include_hidden=True)
            yield from (start / name for name in found)


def _commands(action: Action) -> Iterator[list[str]]:
    for command in action.script.commands if action.script else []:
        for tail in command.launched():
            program, *arguments = [text for word in tail for text in expand(word, action)]
            yield [os.path.basename(program), *arguments]

"""What a confined command plainly does that is still worth a question.

These are a courtesy, and no guard: the sandbox holds whether or not they notice anything.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from minikit.host.gate import programs
from minikit.host.gate.actions import Action, expand
from minikit.host.gate.coverage import Places

# The system's, and scratch space. Naming them says nothing about the user's own files.
COMMON_PLACES = re.compile(
    r"/(tmp|var/tmp|dev|proc|sys|usr|s?bin|lib\w*|opt|nix|snap"
    r"|etc/(os-release|hosts|ssl|alternatives|localtime))(?=/|$)"
)
# For other programs, a lone slash is likelier to be a separator or a route.
WALKERS = ("du", "find", "ls", "rm", "tree")
PUSH = re.compile(r"git (push|send-pack|(subtree|lfs) (.* )?push)( |$)")


def path_outside(action: Action, places: Places, home: Path) -> Path | None:
    """The first path that it names which is neither the project's nor a common place."""
    last = action.folders[-1]  # where relative paths most likely start from, after any cd
    names = [name for words in _commands(action) for name in _operands(words)]
    for word in action.script.reads if action.script else []:
        names += expand(word, action)
    named = filter(os.path.lexists, (last / name for name in names))
    # A relative name was tried in each folder where a `cd` might lead.
    unlikely = [f for f in action.folders if f != last and not places.holds(f)]
    written = [
        path
        for path in action.writes
        if ".." not in path.parts or path.is_relative_to(last)
        if not any(map(path.is_relative_to, unlikely))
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


def git_calls(action: Action) -> list[list[str]]:
    """Each run of git, with its subcommand second."""
    commands = action.script.commands if action.script else []
    readings = ([word.text for word in words] for c in commands for words in programs.readings(c))
    return [w for w in readings if w[0] == "git" and w[1:] and not w[1].startswith("-")]


def pushes(action: Action) -> bool:
    return any(PUSH.match(" ".join(words)) for words in git_calls(action))


def _commands(action: Action) -> Iterator[list[str]]:
    for command in action.script.commands if action.script else []:
        for tail in command.launched():
            program, *arguments = [text for word in tail for text in expand(word, action)]
            yield [os.path.basename(program), *arguments]

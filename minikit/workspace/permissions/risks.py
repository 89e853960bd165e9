"""What a command plainly names or does that is worth a question.

These are a courtesy, and no guard: the sandbox holds whether or not they notice anything.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from minikit.common.paths import outermost
from minikit.workspace.permissions import programs
from minikit.workspace.permissions.actions import Action, expand
from minikit.workspace.sandbox.view import View

# For other programs, a lone slash is likelier to be a separator or a route.
WALKERS = ("du", "find", "ls", "rm", "tree")
PUSH = re.compile(r"git (push|send-pack|(subtree|lfs) (.* )?push)( |$)")


def hidden_paths(action: Action, view: View) -> list[Path]:
    """The user's own files that it names, and that commands do not see."""
    last = action.folders[-1]  # where relative paths most likely start from, after any cd
    names = [name for words in _commands(action) for name in _operands(words)]
    for word in action.script.reads if action.script else []:
        names += expand(word, action)
    written = set(map(os.path.realpath, action.writes))
    hidden = []
    for path in (last, *(last / name for name in names)):
        real = os.path.realpath(path)
        if real not in written and view.withholds(real):
            plain = os.path.normpath(path)
            hidden.append(plain if os.path.realpath(plain) == real else real)
    return list(map(Path, outermost(hidden)))


def written_paths(action: Action) -> list[Path]:
    last = action.folders[-1]
    # A relative name was tried in each folder where a `cd` might lead.
    unlikely = [f for f in action.folders if f != last and not f.is_relative_to(action.folders[0])]
    return [
        path
        for path in action.writes
        if ".." not in path.parts or path.is_relative_to(last)
        if not any(map(path.is_relative_to, unlikely))
        if os.path.lexists(Path(*path.parts[:2]))  # or it is a pattern, such as sed's /^#/d
    ]


def _operands(words: list[str]) -> list[str]:
    program = os.path.basename(words[0])
    if program in (*programs.TAKES_NO_PATH, "cd"):
        return []
    arguments = programs.searched_paths(words) if program in ("grep", "rg") else words[1:]
    names = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
    names += words[:1] if "/" in words[0] else []
    return [n for n in names if n and "\0" not in n and (n.strip("/") or program in WALKERS)]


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
            yield [text for word in tail for text in expand(word, action)]

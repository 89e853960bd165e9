"""How a command is to be confined. This is all of the sandbox that is loaded before it starts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from minikit.common.paths import claude_home, config_folder, state_folder
from typedefs import SetupError

VARIABLE = "MINI_AGENT_SANDBOX_BACKEND"
CHOICES = ("bubblewrap", "landlock", "none")
NO_FULL_SANDBOX = (
    "A confined agent needs the full sandbox, which does not work here. "
    "Use Linux 6.2 or later, with Landlock on and namespaces allowed, and install bubblewrap."
)

# Whoever can write these can grant permissions, or have commands run outside the sandbox.
SET_UP = (".claude", ".mcp.json")
PROTECTED = (".git", *SET_UP)


class SandboxError(Exception):
    """The command could not be confined, and so has not run."""


class Confinement(NamedTuple):
    """Paths are absolute. A pattern is a regular expression for the whole of a real path."""

    writable: tuple[Path, ...]  # the project's folder first
    shown: tuple[Path, ...] = ()  # read-only, besides the system and the toolchains
    withheld: tuple[Path, ...] = ()  # the user's own that it names, and will not find
    written: tuple[Path, ...] = ()  # those that it plainly writes to
    unreadable: tuple[Path, ...] = ()
    unwritable: tuple[Path, ...] = ()
    unreadable_patterns: tuple[str, ...] = ()  # from Read deny rules
    unwritable_patterns: tuple[str, ...] = ()  # from Edit deny rules
    is_recorded: bool = True  # false for the user's own command, which is no turn's
    hint: str | None = None  # for the model, if the command fails
    is_dry_run: bool = False  # plan mode: it has no network, and none of its writes lasts


class Part(NamedTuple):
    """A command line, or a part of one that runs by itself."""

    command: str
    confinement: Confinement | None = None
    operator: str = ";"  # or && or ||, which joins it to the part before
    for_hooks: Confinement | None = None  # if it is outside only for the user's credentials


def forced_choice(environ: Mapping[str, str]) -> str | None:
    choice = environ.get(VARIABLE) or None
    if choice not in (None, *CHOICES):
        raise SetupError(f"{VARIABLE} is {choice!r}. Unset it, or use one of {', '.join(CHOICES)}.")
    return choice


def own_folders_in(folders: Iterable[Path], environ: Mapping[str, str]) -> list[Path]:
    """The user's settings, memories and trust, where they lie inside one of these real paths."""
    own = (claude_home(environ), config_folder(environ), state_folder(environ))
    outer = set(folders)
    return [path for path in map(Path.resolve, own) if not outer.isdisjoint(path.parents)]

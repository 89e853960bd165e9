"""What the gate tells the shell: how one command is to be confined."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Confinement:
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
    is_trial: bool = False  # plan mode: it has no network, and none of its writes lasts


@dataclass(frozen=True)
class Part:
    """A command line, or a part of one that runs by itself."""

    command: str
    confinement: Confinement | None = None
    operator: str = ";"  # or && or ||, which joins it to the part before

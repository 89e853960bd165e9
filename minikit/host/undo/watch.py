"""Notices when a run destroys a file of which there is no copy.

Such a file's contents may live on in any file that the run wrote, which undo must then leave.
"""

import glob
import os
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from minikit.common.paths import home
from minikit.host.undo.versions import status_of
from typedefs import Json

MAX_MATCHES = 2000  # of the wildcards in one call
MAX_WALKED_ENTRIES = 5000  # of one walk
EXISTS = ""  # the mark of a file that may change, as caches and logs do, but must not vanish

BARE_WORD = re.compile(r"""[^\s'"`;|&<>()=,]+""")
QUOTED = re.compile(r"""(?=(['"])([^'"\n]+)\1)""")
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def paths_named(arguments: Json, cwd: Path, environ: Mapping[str, str]) -> list[str]:
    """Every word of a call, read as a path, with links followed. Most will name nothing."""
    variables = {**environ, "PWD": str(cwd)}
    words = dict.fromkeys(word for text in _strings(arguments) for word in _words(text))
    paths: list[str] = []
    room = MAX_MATCHES
    for word in words:
        if "\0" in word or not word.strip("/*"):  # a division or a comment, not the whole disk
            continue
        word = VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), word)
        word = re.sub("^~(?=/|$)", lambda _: str(home(environ)), word)
        with suppress(OSError, ValueError):
            matches = list(islice(glob.iglob(word, root_dir=cwd), room))
            room -= len(matches)
            paths += [os.path.realpath(cwd / name) for name in (word, *matches)]
    return [path for path in dict.fromkeys(paths) if ".git" not in path.split("/")]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _words(text: str) -> list[str]:
    """As the shell would split it, and as a program in quotes might."""
    words = [text, *BARE_WORD.findall(text), *(word for _, word in QUOTED.findall(text))]
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with suppress(ValueError):  # an odd quote, as in a here-document
        words.extend(lexer)
    return [word for word in words if len(word) < 4096]


def walk(tops: Iterable[str]) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Folders with all their entries, the nearest first, as far as the limit allows."""
    queue, room = deque(tops), MAX_WALKED_ENTRIES
    while queue and room:
        folder = queue.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = list(islice(scan, room + 1))
        except OSError:
            continue
        if len(entries) <= room:
            room -= len(entries)
            yield folder, entries
            queue += (entry.path for entry in entries if is_enterable(entry))


def is_enterable(entry: os.DirEntry[str]) -> bool:
    return entry.name != ".git" and entry.is_dir(follow_symlinks=False)


def marks_for(paths: list[str]) -> dict[str, str]:
    """How to tell later that the files are unchanged, and those in the folders still there."""
    inside = (entry.path for _, entries in walk(paths) for entry in entries)
    marks = {path: EXISTS for path in inside if _mark_of(path)}
    return marks | {path: mark for path in paths if (mark := _mark_of(path))}


def is_intact(path: str, mark: str) -> bool:
    return os.path.lexists(path) if mark == EXISTS else _mark_of(path) == mark


def _mark_of(path: str) -> str | None:
    """None if it has no bytes to lose."""
    with suppress(OSError):
        if (status := status_of(path)) and status.st_size:
            return f"{status.st_ino}:{status.st_size}@{status.st_mtime_ns}"
    return None

"""Notices when a run destroys a file of which there is no copy.

Such a file's contents may live on in any file that the run wrote, which undo must then leave.

These count as destroyed, if they have no copy: a file that git sees, an ignored file, or a file
that a call names, when it is changed or gone; a file that is gone from a folder that a call names;
and an entry of the stash. Caches are no loss. Nor is a path that did not exist when a call of the
run first named it, or anything under it.
"""

import glob
import os
import re
import shlex
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from minikit.common.paths import home
from minikit.host.undo.records import contents, status_of
from typedefs import Json

MAX_MATCHES = 2000  # of the wildcards in one call
MAX_WALKED_ENTRIES = 5000  # of one walk
MAX_FOLDERS = 8  # the latest that commands changed to
EXISTS = ""  # the mark of a file that may change, but must not vanish
COPIED = "copied"  # the mark of a file that no longer needs watching
CACHE_SIGNATURE = b"Signature: 8a477f597d28d172789f06886806bc55"  # begins a CACHEDIR.TAG

BARE_WORD = re.compile(r"""[^\s'"`;|&<>()=,]+""")
QUOTED = re.compile(r"""(?=(['"])([^'"\n]+)\1)""")
CHANGE_OF_FOLDER = re.compile(
    r"""(?<![\w-])(?:cd|pushd|-C)[ \t]+(?:-[-LP][ \t]+)*"""
    r"""((?:"[^"]*"|'[^']*'|\\.|[^\s'"`;|&<>()])+)"""
)
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


class PathFinder:
    """Finds the files that calls name. A shell stays where `cd` left it, so this remembers too."""

    def __init__(self, cwd: Path, environ: Mapping[str, str]) -> None:
        self._cwd = cwd
        self._environ = dict(environ)
        self._visited: list[Path] = []

    def paths_named(self, arguments: Json) -> list[str]:
        """Every word, read as a path from each folder where it may be used. Most name nothing."""
        texts = list(_strings(arguments))
        visited = [self._cwd, *self._visited, *self._follow(texts)]
        folders = dict.fromkeys(Path(os.path.realpath(folder)) for folder in visited)
        words = dict.fromkeys(word for text in texts for word in _words(text))
        paths: list[str] = []
        room = MAX_MATCHES
        for folder, word in product(folders, words):
            if "\0" in word or not word.strip("/*"):  # a division or a comment, not the whole disk
                continue
            word = self._expanded(word, folder)
            with suppress(OSError, ValueError):
                found = glob.iglob(word, root_dir=folder) if glob.has_magic(word) else ()
                matches = list(islice(found, room))
                room -= len(matches)
                paths += [_real_path(folder, name) for name in (word, *matches)]
        return [path for path in dict.fromkeys(paths) if ".git" not in path.split("/")]

    def _follow(self, texts: Sequence[str]) -> list[Path]:
        """The folders that a call may change to. Any `cd` may fail, or be in a subshell."""
        entered: list[Path] = []
        for target in (target for text in texts for target in CHANGE_OF_FOLDER.findall(text)):
            for start in dict.fromkeys([self._cwd, *self._visited]):
                with suppress(OSError, ValueError):
                    name = self._expanded("".join(shlex.split(target)), start)
                    folder = Path(os.path.realpath(start / name))
                    if start == self._cwd or folder.is_dir():  # the call may make it first
                        entered.append(folder)
                        others = [each for each in self._visited if each != folder]
                        self._visited = [*others, folder][-MAX_FOLDERS:]
        return entered

    def _expanded(self, word: str, folder: Path) -> str:
        variables = ChainMap({"PWD": str(folder)}, self._environ)
        word = VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), word)
        return re.sub("^~(?=/|$)", lambda _: str(home(self._environ)), word)


def _real_path(real_folder: Path, name: str) -> str:
    """Most words are plain names, for which one look is enough."""
    path = os.path.join(real_folder, name)
    is_plain = "/" not in name and name.strip(".") and not os.path.islink(path)
    return path if is_plain else os.path.realpath(path)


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
    """Folders with all their entries, the nearest first, up to the limit. Caches are left out."""
    queue, room = deque(tops), MAX_WALKED_ENTRIES
    while queue and room:
        folder = queue.popleft()
        if is_cache(folder):
            continue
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


def is_cache(path: str) -> bool:
    """Whether it is a file or a folder that a program makes again when it is missing."""
    if path.endswith(("/__pycache__", ".pyc")):
        return True
    with suppress(OSError):
        status = status_of(tag := f"{path}/CACHEDIR.TAG")
        return bool(status and (contents(tag, status) or b"").startswith(CACHE_SIGNATURE))
    return False


def marks_for(paths: list[str]) -> dict[str, str]:
    """How to tell later that the files are unchanged, and those in the folders still there."""
    inside = (entry.path for _, entries in walk(paths) for entry in entries)
    marks = {path: EXISTS for path in inside if _mark_of(path) and not is_cache(path)}
    return marks | marks_of_files(paths)


def marks_of_files(paths: Iterable[str]) -> dict[str, str]:
    return {path: mark for path in paths if (mark := _mark_of(path))}


def is_intact(path: str, mark: str) -> bool:
    return os.path.lexists(path) if mark == EXISTS else mark in (COPIED, _mark_of(path))


def _mark_of(path: str) -> str | None:
    """None if it has no bytes to lose."""
    with suppress(OSError):
        if (status := status_of(path)) and status.st_size:
            return f"{status.st_ino}:{status.st_size}@{status.st_mtime_ns}"
    return None

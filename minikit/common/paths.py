"""Places that the host, the tools and the models must all agree on."""

import os
import re
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

MAX_FOLDER_NAME = 200
WORKTREES = Path(".claude/worktrees")  # where --worktree puts them, in the main tree
CACHE_NAME = r"__pycache__|node_modules|\.[\w-]*cache"
CACHE_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
MAX_LINKS = 40


class Alias(NamedTuple):
    """A copy that takes its original's path. For any other project the two are the same."""

    original: str = ""
    copy: str = ""

    def __bool__(self) -> bool:
        return self.original != self.copy

    def in_copy(self, path: str) -> str:
        is_originals = (
            self and is_within(path, [self.original]) and not is_within(path, [self.copy])
        )
        return self.copy + path.removeprefix(self.original) if is_originals else path

    def resolve(self, path: str) -> str:
        """The real path that it would have, if the original were not there."""
        real, parts, links = "", path.split("/")[::-1], 0
        while parts and links < MAX_LINKS:
            part = parts.pop()
            if part == "..":
                real = os.path.dirname(self.original if real == self.copy else real).rstrip("/")
            elif part not in ("", "."):
                inner = self.in_copy(f"{real}/{part}")
                if os.path.islink(inner):
                    target, links = os.readlink(inner), links + 1
                    parts += target.split("/")[::-1]
                    inner = "" if target.startswith("/") else real
                real = inner
        return real or "/"


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def with_home(name: str, environ: Mapping[str, str]) -> str:
    """As `expanduser`, but `~` is the home in this environment, which may not be the process's."""
    return f"{home(environ)}{name[1:]}" if name.partition("/")[0] == "~" else name


def repository_root(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)


def project_folders(cwd: Path) -> list[Path]:
    """The folders from the repository's root down to the project folder."""
    root = repository_root(cwd) or cwd
    return [folder for folder in (*reversed(cwd.parents), cwd) if folder.is_relative_to(root)]


def main_tree_of(root: Path) -> Path:
    """The tree that --worktree made this one from, or else this one."""
    return root.parents[2] if root.parent.parts[-2:] == WORKTREES.parts else root


def claude_home(environ: Mapping[str, str]) -> Path:
    folder = environ.get("CLAUDE_CONFIG_DIR")
    return Path(os.path.expanduser(folder)).absolute() if folder else home(environ) / ".claude"


def folder_name(cwd: str) -> str:
    """Claude Code's name for a project. It is JavaScript, so it counts in UTF-16 units."""
    units = [unit for (unit,) in struct.iter_unpack("<H", cwd.encode("utf-16-le", "replace"))]
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= MAX_FOLDER_NAME:
        return name
    digest = 0
    for unit in units:
        digest = (digest * 31 + unit) % 2**32
    magnitude, suffix = min(digest, 2**32 - digest), ""
    while magnitude or not suffix:
        magnitude, digit = divmod(magnitude, 36)
        suffix = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + suffix
    return f"{name[:MAX_FOLDER_NAME]}-{suffix}"


def config_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or home(environ) / ".config") / "mini-agent"


def state_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_STATE_HOME") or home(environ) / ".local/state") / "mini-agent"


def tokens_folder(environ: Mapping[str, str]) -> Path:
    return state_folder(environ) / "tokens"


def git_folder(root: Path) -> Path:
    """In a linked worktree or a submodule, `.git` is a file that names it."""
    own = root / ".git"
    return root / own.read_text().removeprefix("gitdir:").strip() if own.is_file() else own


def common_folder(own: Path) -> Path:
    """What a linked worktree shares with the others."""
    link = own / "commondir"
    return own / link.read_text().strip() if link.exists() else own


def is_git_folder(path: str) -> bool:
    """As in git, this goes by what the folder holds, so that a bare repository is one too."""
    has_store = os.path.lexists(f"{path}/objects") or os.path.lexists(f"{path}/commondir")
    return has_store and os.path.lexists(f"{path}/HEAD")


def handover_offer(transcript: Path) -> Path:
    """The service offers an idle transcript with this file. Removing the file asks for it."""
    return transcript.with_name(f"{transcript.name}.offer")


def is_cache(path: str) -> bool:
    """Whether it is a folder that a program makes again when it is missing."""
    is_named = re.fullmatch(CACHE_NAME, os.path.basename(path))
    return bool(is_named) or any(os.path.exists(f"{path}/{name}") for name in CACHE_MARKERS)


def folders_of(path: str) -> list[str]:
    """The folders that an absolute path is in, the nearest first."""
    folders = []
    while path := path.rpartition("/")[0]:
        folders.append(path)
    return [*folders, "/"]


def is_within(path: str, folders: Iterable[str]) -> bool:
    for folder in folders:
        if path.startswith(folder) and (folder == "/" or path[len(folder) :][:1] in ("", "/")):
            return True
    return False


def outermost(paths: Iterable[str]) -> list[str]:
    """The paths that are not inside another."""
    every = set(paths)
    return ["/"] if "/" in every else sorted(p for p in every if every.isdisjoint(folders_of(p)))

"""A project's memories on disk, as Claude Code keeps them: a Markdown file each, and an index.

Everything here blocks.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.common import files
from minikit.common.paths import (
    claude_home,
    common_folder,
    folder_name,
    git_folder,
    repository_root,
)
from minikit.prompts import prompt
from minikit.tools.workspace import Hidden, ToolError

INDEX = "MEMORY.md"
LOCK = ".mini-agent.lock"
LOCK_SECONDS = 30
SUMMARY_CHARACTERS = 150
# As much of the index as Claude Code loads.
MAX_LINES, MAX_BYTES = 200, 25_000

POINTER = re.compile(r"\s*[-*] +\[.*?\]\((?:\./)?([^/()]+)\.md\)")
FRONT_MATTER = re.compile(r"(?ms)\A---[ \t]*\n.*?^---[ \t]*$")
TYPE = re.compile(r"(?m)^\s*type: *(user|feedback|project|reference)\s*$")


def memory_folder(cwd: Path, environ: Mapping[str, str], confined: bool) -> Path:
    """A confined agent could write a `.git` that names another's project, so none is believed."""
    project = cwd.resolve() if confined else _main_checkout(cwd.resolve())
    return claude_home(environ) / "projects" / folder_name(str(project)) / "memory"


def _main_checkout(cwd: Path) -> Path:
    """All of a repository's folders and worktrees share one memory."""
    root = repository_root(cwd) or cwd
    with suppress(OSError, ValueError):
        own = git_folder(root).resolve()
        common = common_folder(own).resolve()
        named_back = (own / (own / "gitdir").read_text().strip()).resolve()
        if own.parent == common / "worktrees" and named_back == root / ".git":
            return common.parent if common.name == ".git" else common
    return root


def checked_name(given: str) -> str:
    """One that names a file in the folder, and is not the index on any file system."""
    name = "-".join(given.strip().removesuffix(".md").split(" "))
    if not re.fullmatch(r"\w[\w.-]{0,59}", name) or name.casefold() == "memory":
        raise ToolError(prompt("memory/bad_name"))
    return name


def summary(text: str) -> str:
    line = " ".join(text.strip().partition("\n")[0].split())
    return line if len(line) <= SUMMARY_CHARACTERS else f"{line[: SUMMARY_CHARACTERS - 1]}…"


def loaded_part(text: str, max_lines: int | None = MAX_LINES) -> str:
    lines = "\n".join(text.split("\n")[:max_lines])
    part = lines.encode()[:MAX_BYTES].decode(errors="ignore")
    return text if part == text else f"{part}\n{prompt('memory/cut')}"


@dataclass(frozen=True)
class Memories:
    folder: Path
    hidden: Hidden  # what the user's rules keep from the model

    def names(self) -> list[str]:
        paths = sorted(self.folder.glob("*.md"))
        return [path.stem for path in paths if path.name != INDEX and self._is_shown(path)]

    def text(self, name: str) -> str:
        """Without its front matter. Empty if there is no such memory."""
        return FRONT_MATTER.sub("", self._read(self._path(name))).strip()

    def index(self) -> str:
        """Without the lines for files that somebody has deleted."""
        names = {None, *self.names()}
        lines = self._read(self.folder / INDEX).split("\n")
        return "\n".join(line for line in lines if _target(line) in names).strip()

    def store(self, name: str, text: str) -> None:
        path, about = self._path(name), summary(text)
        with self._changing_index() as lines:
            earlier = TYPE.search(self._read(path))
            front_matter = [
                f"name: {json.dumps(name, ensure_ascii=False)}",
                f"description: {json.dumps(about, ensure_ascii=False)}",
                f"metadata:\n  type: {earlier[1] if earlier else 'project'}",
            ]
            if path.is_symlink():
                path.unlink()  # what it leads to is not ours to change
            files.write_text(path, "\n".join(["---", *front_matter, "---", "", text, ""]))
            place = next((i for i, line in enumerate(lines) if _target(line) == name), len(lines))
            lines[place : place + 1] = [f"- [{name}]({name}.md) — {about}"]

    def delete(self, name: str) -> None:
        if name not in (names := self.names()):
            raise ToolError(prompt("memory/unknown", name=name, names=", ".join(names) or "none"))
        with self._changing_index() as lines:
            self._path(name).unlink(missing_ok=True)
            lines[:] = [line for line in lines if _target(line) != name]

    @contextmanager
    def _changing_index(self) -> Iterator[list[str]]:
        """Its lines, to change in place. Meanwhile no other agent of ours writes to the folder."""
        from filelock import FileLock

        path = self.folder / INDEX
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / LOCK, timeout=LOCK_SECONDS):
            text = files.read_text(path).rstrip() if path.exists() else ""
            lines = text.split("\n") if text else []
            yield lines
            files.write_text(path, "".join(f"{line}\n" for line in lines))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.md"

    def _is_shown(self, path: Path) -> bool:
        return path.is_file() and not self.hidden.covers(path)

    def _read(self, path: Path) -> str:
        with suppress(FileNotFoundError):  # another agent may forget it at any moment
            if self._is_shown(path):
                with path.open("rb") as file:
                    return files.decode(file.read(files.MAX_BYTES), errors="replace")
        return ""


def _target(line: str) -> str | None:
    """The memory that a line of the index points to, if any."""
    found = POINTER.match(line)
    return found[1] if found else None

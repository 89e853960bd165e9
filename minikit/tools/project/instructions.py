"""Reads the instruction files and their imports, and tells each conversation what is news to it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from minikit.common.mentions import names_in
from minikit.common.paths import repository_root
from minikit.tools.files.seen import fingerprint
from minikit.tools.project import sources
from minikit.tools.replies import reminder
from minikit.tools.workspace import Call, ToolError, Workspace

USER_NAMES = ("CLAUDE.md", "AGENTS.md")
PROJECT_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md", "CLAUDE.local.md")
MAX_IMPORT_DEPTH = 5
MAX_IMPORTED_CHARS = 500_000


def load(call: Call) -> tuple[dict[str, str], list[str]]:
    """The text of each file by name, the most general first, and why any were skipped."""
    reader = _Reader(call)
    for path, boundary in _files(call.workspace):
        reader.add(path, boundary, depth=0)
    return reader.texts, list(dict.fromkeys(reader.problems))


def _files(workspace: Workspace) -> Iterator[tuple[Path, Path | None]]:
    user = sources.user_folder(workspace)
    yield from ((user / name, None) for name in USER_NAMES if os.path.lexists(user / name))
    cwd = workspace.cwd
    root = repository_root(cwd) or cwd
    for folder in (*reversed(cwd.parents), cwd):
        for name in PROJECT_NAMES:
            if folder.is_relative_to(root) and os.path.lexists(folder / name):
                yield folder / name, sources.project_boundary(workspace, folder)


@dataclass
class _Reader:
    """Takes in each file once, and after it the files that it imports."""

    call: Call
    texts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    visited: set[Path] = field(default_factory=set)
    imported_chars: int = 0

    def add(self, path: Path, boundary: Path | None, depth: int) -> None:
        workspace = self.call.workspace
        try:
            real = sources.real_path(path)
            if real in self.visited:
                return
            text = self._read(path, boundary, depth)
        except (OSError, ToolError) as error:
            self.problems.append(sources.skipped(workspace, path, error))
            return
        self.visited.add(real)
        if text and text not in self.texts.values():
            self.texts[workspace.show(real if depth else path)] = text
        for name in names_in(text):
            target = sources.locate(workspace, name, [path.parent, real.parent])
            # "The code is in @src" points the way, and asks for nothing.
            if target and not os.path.isdir(target):
                self.add(target, boundary or sources.boundary_for(workspace, target), depth + 1)

    def _read(self, path: Path, boundary: Path | None, depth: int) -> str:
        if depth > MAX_IMPORT_DEPTH:
            raise ToolError(f"imports go at most {MAX_IMPORT_DEPTH} deep")
        text = sources.read_text(self.call, path, boundary)
        if depth:
            self.call.require_visible(path)
            if self.imported_chars + len(text) > MAX_IMPORTED_CHARS:
                raise ToolError(f"imports may add up to {MAX_IMPORTED_CHARS:,} characters")
            self.imported_chars += len(text)
        return text


def as_reminders(texts: dict[str, str]) -> list[str]:
    return [reminder("instructions", name=name, text=text) for name, text in texts.items()]


def updates(call: Call, *, everything: bool = False) -> tuple[list[str], list[str]]:
    """Reminders for the model and warnings for the user, leaving out those already given."""
    texts, problems = load(call)
    given = {} if everything else call.memory.get("instructions") or {}
    marks = {name: fingerprint(text.encode()) for name, text in texts.items()}
    warned = call.memory.get("instruction_problems") or []
    call.memory.set("instructions", marks or None)
    call.memory.set("instruction_problems", problems or None)

    fresh = {name: text for name, text in texts.items() if given.get(name) != marks[name]}
    withdrawn = [
        reminder("instructions-withdrawn", name=name)
        for name, mark in given.items()
        if name not in marks and mark not in marks.values()
    ]
    return withdrawn + as_reminders(fresh), [text for text in problems if text not in warned]

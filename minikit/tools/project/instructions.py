"""Reads the instruction files and their imports, and tells each conversation what is news to it.

In the state, `instructions` has the fingerprint of each text as of the last prompt. Each
`reached:<path>` is a file that counts because the model used a file that it covers. Its value has
the fingerprints of the texts that it has brought in since that prompt.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from minikit.common.mentions import names_in, without_comments
from minikit.tools.files.seen import fingerprint
from minikit.tools.project import definitions, rules, sources, unused
from minikit.tools.replies import reminder
from minikit.tools.workspace import Call, ToolError, Workspace

USER_NAMES = ("CLAUDE.md", "AGENTS.md")
PROJECT_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md", "CLAUDE.local.md")
REACHED = "reached:"
MAX_IMPORT_DEPTH = 5
MAX_IMPORTED_CHARS = 500_000


Source = tuple[Path, Path | None]  # a file and its boundary


def load(call: Call) -> "Reader":
    """All that holds in this conversation, the most general first."""
    reader = Reader(call)
    for path, boundary in (*_standing(call), *_reached(call)):
        reader.add(path, boundary, depth=0)
    return reader


def _standing(call: Call) -> Iterator[Source]:
    workspace = call.workspace
    found = rules.standing(call)
    workspace.scoped_rules = [rule for rule in found if rule.patterns]
    always = [(rule.path, rule.boundary) for rule in found if not rule.patterns]
    user = sources.user_folder(workspace)
    yield from ((user / name, None) for name in USER_NAMES if os.path.lexists(user / name))
    yield from (source for source in always if source[1] is None)
    yield from _above_the_root(call)
    for folder in sources.project_folders(workspace):
        boundary = sources.project_boundary(workspace, folder)
        yield from ((path, boundary) for path in _files_in(folder))
    yield from (source for source in always if source[1] is not None)


def _above_the_root(call: Call) -> Iterator[Source]:
    workspace = call.workspace
    root = sources.project_folders(workspace)[0]
    # A worktree has its own copy of the files of the tree that it lies in.
    is_worktree = root.parent.parts[-2:] == (".claude", "worktrees")
    for folder in reversed((root.parents[2] if is_worktree else root).parents):
        for path in _files_in(folder):
            if path.parent == workspace.resolve("~") / ".claude":
                continue  # the user's own folder, or one that CLAUDE_CONFIG_DIR has replaced
            if path.lstat().st_uid in (0, os.getuid()):
                yield path, folder
            else:  # anybody can write to a folder such as /tmp
                sources.skip(call, path, "it is above the project and belongs to another user")


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in PROJECT_NAMES if os.path.lexists(folder / name)]


def _reached(call: Call) -> Iterator[Source]:
    workspace = call.workspace
    scoped = {rule.path: rule.boundary for rule in workspace.scoped_rules or ()}
    for key in call.memory.keys_with(REACHED):
        path = Path(os.fsdecode(unquote_to_bytes(key.removeprefix(REACHED))))
        if os.path.lexists(path):
            yield path, scoped.get(path, sources.project_boundary(workspace, workspace.cwd))


def _key(path: Path) -> str:
    return REACHED + quote(os.fsencode(path))


def _covering(call: Call, file: Path) -> Iterator[Source]:
    """Looks only in the folders on the way to the file, however large the project is."""
    workspace = call.workspace
    if workspace.scoped_rules is None:
        workspace.scoped_rules = [rule for rule in rules.standing(call) if rule.patterns]
    found = list(workspace.scoped_rules)
    for folder in reversed(file.parents):
        if folder != workspace.cwd and folder.is_relative_to(workspace.cwd):
            boundary = sources.project_boundary(workspace, workspace.cwd)
            yield from ((path, boundary) for path in _files_in(folder))
            found += rules.of_folder(call, folder, boundary)
            unused.name_in_subfolder(call, folder)
    for rule in found:
        if not rule.patterns or rule.covers(file):
            yield rule.path, rule.boundary


def note_use(call: Call, file: Path) -> None:
    """The instructions that cover this file count from the next `updates` on."""
    for path, _ in _covering(call, file):
        call.memory.set(_key(path), call.memory.get(_key(path)) or {})


def on_use(call: Call, file: Path, conversation: str) -> list[str]:
    """Reminders of the instructions that cover this file, and that the model does not yet have."""
    fresh = [each for each in _covering(call, file) if call.memory.get(_key(each[0])) is None]
    if not fresh:
        return []
    reader, just_given, reminders = load(call), call.workspace.just_given, []
    old_problems = len(reader.problems)
    for path, boundary in fresh:
        count = len(reader.texts)
        reader.add(path, boundary, depth=0)
        texts = dict(list(reader.texts.items())[count:])
        call.memory.set(_key(path), _marks(texts))
        for name, text in texts.items():
            if (conversation, name) not in just_given:
                just_given.add((conversation, name))
                reminders += as_reminders({name: text})
    call.workspace.warnings += reader.problems[old_problems:]
    return reminders


@dataclass
class Reader:
    """Takes in each file once, and after it the files that it imports."""

    call: Call
    texts: dict[str, str] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)  # of the texts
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
            self.call.ignored[path] = sources.in_words(error)
            return
        self.visited.add(real)
        if text and text not in self.texts.values():
            self.texts[workspace.show(real if depth else path)] = text
            self.paths.append(real if depth else path)
        for name in names_in(text):
            target = sources.locate(workspace, name, [path.parent, real.parent])
            # "The code is in @src" points the way, and asks for nothing.
            if target and not os.path.isdir(target):
                self.add(target, boundary or sources.boundary_for(workspace, target), depth + 1)

    def _read(self, path: Path, boundary: Path | None, depth: int) -> str:
        if depth > MAX_IMPORT_DEPTH:
            raise ToolError(f"imports go at most {MAX_IMPORT_DEPTH} deep")
        text = sources.read_text(self.call, path, boundary)
        if is_rule(self.call.workspace, path):
            text = definitions.split_front_matter(text)[1]
        text = without_comments(text)
        if depth:
            self.call.require_visible(path)
            if self.imported_chars + len(text) > MAX_IMPORTED_CHARS:
                raise ToolError(f"imports may add up to {MAX_IMPORTED_CHARS:,} characters")
            self.imported_chars += len(text)
        return text


def is_rule(workspace: Workspace, path: Path) -> bool:
    users = sources.user_folder(workspace) / "rules"
    return "/.claude/rules/" in str(path) or path.is_relative_to(users)


def _marks(texts: dict[str, str]) -> dict[str, str]:
    return {name: fingerprint(text.encode()) for name, text in texts.items()}


def as_reminders(texts: dict[str, str]) -> list[str]:
    return [reminder("instructions", name=name, text=text) for name, text in texts.items()]


def updates(call: Call, *, everything: bool = False) -> tuple[list[str], list[str]]:
    """Reminders for the model and warnings for the user, leaving out those already given."""
    reader = load(call)
    texts, problems = reader.texts, list(dict.fromkeys(reader.problems))
    given = dict(call.memory.get("instructions") or {})
    for key in call.memory.keys_with(REACHED):
        given |= call.memory.get(key)
        call.memory.set(key, {})
    if everything:
        given = {}
    call.workspace.just_given.clear()
    marks = _marks(texts)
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

"""Reads the instruction files and their imports, and tells each conversation what is news to it.

In the state, `instructions` has the fingerprint of each text as of the last prompt. Each
`reached:<path>` is a file that counts because the model used a file that it covers. Its value has
the fingerprints of the texts that it has brought in since that prompt.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from minikit.common.text import names_in, valid_unicode, without_comments
from minikit.tools.call import Call, ToolError, Workspace, printable
from minikit.tools.files.seen import fingerprint
from minikit.tools.project import definitions, sources
from minikit.tools.schemas import reminder
from minikit.tools.search.scope import at_any_depth, matching
from typedefs import Json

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
    found = standing_rules(call)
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
        workspace.scoped_rules = [rule for rule in standing_rules(call) if rule.patterns]
    found = list(workspace.scoped_rules)
    for folder in reversed(file.parents):
        if folder != workspace.cwd and folder.is_relative_to(workspace.cwd):
            boundary = sources.project_boundary(workspace, workspace.cwd)
            yield from ((path, boundary) for path in _files_in(folder))
            found += rules_of_folder(call, folder, boundary)
            sources.name_in_subfolder(call, folder)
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


@dataclass(frozen=True)
class RuleFile:
    """A file in .claude/rules. One with `paths` waits until a matching file is used."""

    path: Path
    boundary: Path | None
    base: Path  # the folder that the patterns start from
    patterns: tuple[str, ...]  # none if it always holds

    def covers(self, file: Path) -> bool:
        if not file.is_relative_to(self.base):
            return False
        return _matches(str(file.relative_to(self.base)), self.patterns)


def standing_rules(call: Call) -> list[RuleFile]:
    """The user's, and those from the repository's root down to the project folder."""
    cwd = call.workspace.cwd
    return [
        rule
        for top, boundary in sources.places(call.workspace, "rules")
        for rule in _read_rules(call, top, boundary, top.parents[1] if boundary else cwd)
    ]


def rules_of_folder(call: Call, folder: Path, boundary: Path) -> list[RuleFile]:
    top = folder / ".claude/rules"
    return list(_read_rules(call, top, boundary, folder)) if os.path.lexists(top) else []


def _read_rules(call: Call, top: Path, boundary: Path | None, base: Path) -> Iterator[RuleFile]:
    for name, path in definitions.markdown_files(call, top, boundary):
        try:
            patterns = tuple(definitions.read(call, name, path, boundary).fields.patterns("paths"))
            if patterns:
                _matches("", patterns)  # so that a faulty pattern is named now
        except (OSError, ToolError) as error:
            sources.skip(call, path, error)
        else:
            yield RuleFile(path, boundary, base, () if patterns == ("**",) else patterns)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """As in .gitignore: a folder stands for all that is in it, and the last match decides."""
    is_covered = False
    for pattern in patterns:
        glob = at_any_depth(pattern.removeprefix("!").rstrip("/"))
        if matching([name], [glob, f"{glob}/**"]):
            is_covered = not pattern.startswith("!")
    return is_covered


def report(asked: Call) -> Json:
    """The resource setup://report. It quotes no file, and leaves no warning for the next prompt."""
    workspace = replace(asked.workspace, warnings=[])
    call = replace(asked, workspace=workspace, ignored={})
    files = load(call).paths + [rule.path for rule in workspace.scoped_rules or ()]
    loaded = []
    for path in dict.fromkeys(files):
        kind = "rule" if is_rule(workspace, path) else "instructions"
        loaded.append((kind, workspace.show(path), path))
    for kind, known in (
        ("skill", definitions.skills(call)),
        ("agent", definitions.agents(call)),
        ("command", definitions.commands(call)),
    ):
        loaded += [(kind, name, known[name].path) for name in sorted(known)]
    sources.name_unused(call)
    return {
        "loaded": [
            {"kind": kind, "name": name, "path": printable(str(path))}
            for kind, name, path in loaded
        ],
        "ignored": [
            {"path": printable(str(path)), "reason": valid_unicode(reason)}
            for path, reason in call.ignored.items()
        ],
    }

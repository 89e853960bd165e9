"""Reads the instruction files and their imports, and tells each conversation what is news to it.

In the state, `instructions` has the fingerprint of each text as of the last prompt. Each
`reached:<path>` is a file that counts because the model used a file that it covers. Its value has
the fingerprints of the texts that it has brought in since that prompt.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from minikit.common.paths import main_tree_of, project_folders
from minikit.common.text import escape_reminder_end, names_in, valid_unicode, without_comments
from minikit.prompts import prompt
from minikit.tools.call import Call, ToolError, printable
from minikit.tools.files.seen import fingerprint
from minikit.tools.project import definitions, sources
from minikit.tools.project.sources import Source
from typedefs import Json

USER_NAMES = ("CLAUDE.md", "AGENTS.md")
PROJECT_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md", "CLAUDE.local.md")
REACHED = "reached:"
MAX_IMPORT_DEPTH = 5
MAX_IMPORTED_CHARS = 500_000


def reminder(name: str, /, **values: object) -> str:
    """Its first line is a title, which the user is shown too."""
    text = escape_reminder_end(prompt(f"reminders/{name}", **values))
    return f"<system-reminder>\n{text}\n</system-reminder>"


def updates(call: Call, *, everything: bool = False) -> list[str]:
    """Reminders of the instructions that this conversation lacks, or that have changed."""
    given = dict(call.memory.get("instructions") or {})
    for name, brought_in in call.remembered(REACHED).items():
        given |= brought_in
        call.memory[REACHED + name] = {}
    if everything:
        given = {}
    texts = _Reader(call).texts
    marks = _marks(call, texts)
    call.memory["instructions"] = marks or None
    withdrawn = [
        reminder("instructions-withdrawn", name=name)
        for name, mark in given.items()
        if name not in marks and mark not in marks.values()
    ]
    named = {call.show(path): text for path, text in texts.items()}
    fresh = [name for name in named if given.get(name) != marks[name]]
    return withdrawn + [reminder("instructions", name=name, text=named[name]) for name in fresh]


def note_use(call: Call, file: Path) -> None:
    """The instructions that cover this file count from the next `updates` on."""
    for path, _ in _not_yet_reached(call, file):
        call.memory[_key(path)] = {}


def on_use(call: Call, file: Path, conversation: str) -> list[str]:
    """Reminders of the instructions that cover this file, and that the model does not yet have."""
    fresh = _not_yet_reached(call, file)
    if not fresh:
        return []
    reader, reminders = _Reader(call), []
    for source, boundary in fresh:
        count = len(reader.texts)
        reader.add(source, boundary)
        added = dict(list(reader.texts.items())[count:])
        call.memory[_key(source)] = _marks(call, added)
        for path, text in added.items():
            if (conversation, path) not in call.project.just_given:
                call.project.just_given.add((conversation, path))
                reminders.append(reminder("instructions", name=call.show(path), text=text))
    return reminders


def _key(path: Path) -> str:
    return REACHED + quote(os.fsencode(path))


def _marks(call: Call, texts: dict[Path, str]) -> dict[str, str]:
    return {call.show(path): fingerprint(text.encode()) for path, text in texts.items()}


class _Reader:
    """The texts that hold in a conversation, the most general first, each before its imports."""

    def __init__(self, call: Call) -> None:
        self.texts: dict[Path, str] = {}
        self._call = call
        self._visited: set[Path] = set()
        self._imported_chars = 0
        for path, boundary in _in_force(call):
            self.add(path, boundary)

    def add(self, path: Path, boundary: Path | None, depth: int = 0) -> None:
        try:
            real = sources.real_path(path)
            if real in self._visited:
                return
            text = self._read(path, boundary, depth)
        except (OSError, ToolError) as error:
            sources.skip(self._call, path, error)
            return
        self._visited.add(real)
        if text and text not in self.texts.values():
            self.texts[real if depth else path] = text
        for name in names_in(text):
            target = sources.locate(self._call, name, [path.parent, real.parent])
            # "The code is in @src" points the way, and asks for nothing.
            if target and not os.path.isdir(target):
                self.add(target, boundary or sources.boundary_for(self._call, target), depth + 1)

    def _read(self, path: Path, boundary: Path | None, depth: int) -> str:
        if depth > MAX_IMPORT_DEPTH:
            raise ToolError(f"imports go at most {MAX_IMPORT_DEPTH} deep")
        text = sources.read_text(self._call, path, boundary)
        if _is_rule(self._call, path):
            text = definitions.split_front_matter(text)[1]
        text = without_comments(text)
        if depth:
            self._call.require_visible(path)
            if self._imported_chars + len(text) > MAX_IMPORTED_CHARS:
                raise ToolError(f"imports may add up to {MAX_IMPORTED_CHARS:,} characters")
            self._imported_chars += len(text)
        return text


def _in_force(call: Call) -> Iterator[Source]:
    rules = _standing_rules(call)
    always = [(rule.path, rule.boundary) for rule in rules if not rule.patterns]
    user = sources.user_folder(call)
    names = USER_NAMES if "user" in call.project.choices.sources else ()
    yield from ((user / name, None) for name in names if os.path.lexists(user / name))
    yield from (source for source in always if source[1] is None)
    yield from _above_the_root(call)
    folders = project_folders(call.cwd)
    main = main_tree_of(folders[0])
    for folder in folders:
        for path in _files_in(call, folder):
            yield path, sources.project_boundary(call, folder)
        # Git does not bring this file into a worktree, so the main tree's counts there.
        local = main / folder.relative_to(folders[0]) / "CLAUDE.local.md"
        if _counts(call, local) and not os.path.lexists(folder / local.name):
            yield local, main
    yield from (source for source in always if source[1] is not None)
    boundaries = {rule.path: rule.boundary for rule in rules}
    for name in call.remembered(REACHED):
        path = Path(os.fsdecode(unquote_to_bytes(name)))
        if path in boundaries or _counts(call, path):
            yield path, boundaries.get(path, sources.project_boundary(call, call.cwd))


def _above_the_root(call: Call) -> Iterator[Source]:
    # A worktree has its own copy of the files of the tree that it lies in.
    for folder in reversed(main_tree_of(project_folders(call.cwd)[0]).parents):
        for path in _files_in(call, folder):
            if path.parent == call.resolve("~") / ".claude":
                continue  # it is the user's own folder, or one that CLAUDE_CONFIG_DIR has replaced
            if path.lstat().st_uid in (0, os.getuid()):
                yield path, folder
            else:  # anybody can write to a folder such as /tmp
                sources.skip(call, path, "it is above the project and belongs to another user")


def _files_in(call: Call, folder: Path) -> list[Path]:
    return [folder / name for name in PROJECT_NAMES if _counts(call, folder / name)]


def _counts(call: Call, path: Path) -> bool:
    """Whether one of the project's files is there, and the caller wants its source."""
    source = "local" if path.name == "CLAUDE.local.md" else "project"
    return source in call.project.choices.sources and os.path.lexists(path)


def _not_yet_reached(call: Call, file: Path) -> list[Source]:
    """This looks only in the folders on the way to the file, however large the project is."""
    found: list[Source] = []
    rules = [rule for rule in _standing_rules(call) if rule.patterns]
    for folder in reversed(file.parents):
        if folder != call.cwd and folder.is_relative_to(call.cwd):
            boundary = sources.project_boundary(call, call.cwd)
            found += [(path, boundary) for path in _files_in(call, folder)]
            if _counts(call, folder / ".claude/rules"):
                rules += _read_rules(call, folder / ".claude/rules", boundary, folder)
            sources.name_in_subfolder(call, folder)
    found += [(rule.path, rule.boundary) for rule in rules if rule.covers(file)]
    return [source for source in found if call.memory.get(_key(source[0])) is None]


class _Rule(NamedTuple):
    """A file in .claude/rules. One with `paths` waits until a matching file is used."""

    path: Path
    boundary: Path | None
    base: Path  # the folder that the patterns start from
    patterns: list[str]  # none if it always holds

    def covers(self, file: Path) -> bool:
        """As in .gitignore, a folder stands for all that is in it, and the last match decides."""
        if not self.patterns or not file.is_relative_to(self.base):
            return not self.patterns
        from minikit.tools.search.scope import at_any_depth, matching

        is_covered = False
        for pattern in self.patterns:
            glob = at_any_depth(pattern.removeprefix("!").rstrip("/"))
            if matching([str(file.relative_to(self.base))], [glob, f"{glob}/**"]):
                is_covered = not pattern.startswith("!")
        return is_covered


def _standing_rules(call: Call) -> list[_Rule]:
    """The user's rules, and those from the repository's root down to the project folder."""
    return [
        rule
        for top, boundary in sources.folders_for(call, "rules")
        for rule in _read_rules(call, top, boundary, top.parents[1] if boundary else call.cwd)
    ]


def _read_rules(call: Call, top: Path, boundary: Path | None, base: Path) -> Iterator[_Rule]:
    for name, path in definitions.markdown_files(call, top, boundary):
        try:
            patterns = definitions.read(call, name, path, boundary).fields.patterns("paths")
            rule = _Rule(path, boundary, base, [] if patterns == ["**"] else patterns)
            rule.covers(base)  # so that a faulty pattern is named now
        except (OSError, ToolError) as error:
            sources.skip(call, path, error)
        else:
            yield rule


def _is_rule(call: Call, path: Path) -> bool:
    return "/.claude/rules/" in str(path) or path.is_relative_to(
        sources.user_folder(call) / "rules"
    )


def report(call: Call) -> Json:
    """The resource setup://report. It quotes no file, and leaves no warning for the next prompt."""
    call.project = replace(call.project, warnings=[])
    waiting = [rule.path for rule in _standing_rules(call) if rule.patterns]
    loaded = [
        ("rule" if _is_rule(call, path) else "instructions", call.show(path), path)
        for path in dict.fromkeys([*_Reader(call).texts, *waiting])
    ]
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

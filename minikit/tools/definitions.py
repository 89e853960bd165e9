"""Finds the agents, commands and skills in the user's and the project's .claude folders."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from minikit.tools import frontmatter, sources
from minikit.tools.frontmatter import FrontMatter
from minikit.tools.workspace import Call, ToolError, printable

MAX_NAME_CHARS = 100


@dataclass(frozen=True)
class Definition:
    name: str
    path: Path
    fence: Path | None  # None for the user's own
    fields: FrontMatter
    body: str

    @property
    def description(self) -> str:
        return self.fields.text("description") or self.body.partition("\n")[0].lstrip("# ")


Definitions = dict[str, Definition]


def agents(call: Call) -> Definitions:
    found = {}
    for agent in _load(call, "agents", _markdown_files):
        name = agent.fields.word("name")[:MAX_NAME_CHARS]
        if name and agent.fields.text("description"):
            found[name] = replace(agent, name=name)
        elif agent.path.name != "README.md":
            _skip(call, agent.path, "its front matter needs a name and a description")
    return found


def commands(call: Call) -> Definitions:
    return {command.name: command for command in _load(call, "commands", _markdown_files)}


def skills(call: Call) -> Definitions:
    return {skill.name: skill for skill in _load(call, "skills", _skill_files)}


def find_skill(known: Definitions, name: str) -> Definition | None:
    """By its folder's name, or else by the name in its front matter."""
    aliased = (skill for skill in reversed(known.values()) if skill.fields.word("name") == name)
    return known.get(name) or (next(aliased, None) if name else None)


def read(call: Call, name: str, path: Path, fence: Path | None) -> Definition:
    # Tools are listed before the user's rules are known, so a link to .env must be stopped here.
    if fence and sources.admit(call, path, fence).suffix.lower() != ".md":
        raise ToolError("it is a link to a file that is not Markdown")
    return Definition(name, path, fence, *frontmatter.split(sources.read_text(call, path, fence)))


_Finder = Callable[[Call, Path, Path | None], Iterator[tuple[str, Path]]]


def _load(call: Call, kind: str, files: _Finder) -> Iterator[Definition]:
    """The user's first, so that the project's replace them."""
    workspace = call.workspace
    user, project = sources.user_folder(workspace) / kind, workspace.cwd / ".claude" / kind
    places: list[tuple[Path, Path | None]] = [(user, None)] if os.path.lexists(user) else []
    if os.path.lexists(project) and os.path.realpath(project) != os.path.realpath(user):
        places.append((project, sources.project_fence(workspace, workspace.cwd)))
    for folder, fence in places:
        for spelling, path in files(call, folder, fence):
            name = printable("-".join(spelling.split()))
            try:
                definition = read(call, name, path, fence)
            except (OSError, ToolError) as error:
                _skip(call, path, error)
                continue
            if definition.fields.has("hooks"):
                workspace.warnings.append(f"The hooks in {workspace.show(path)} are not run.")
            yield definition


def _markdown_files(call: Call, top: Path, fence: Path | None) -> Iterator[tuple[str, Path]]:
    pending = [top]
    visited = set()  # links may form a loop
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        for path in _children(call, folder, fence):
            if path.suffix.lower() == ".md":
                yield ":".join(path.relative_to(top).with_suffix("").parts), path
            elif os.path.isdir(path):
                pending.append(path)


def _skill_files(call: Call, top: Path, fence: Path | None) -> Iterator[tuple[str, Path]]:
    for folder in _children(call, top, fence):
        if not os.path.isfile(folder):
            files = _children(call, folder, fence)
            yield from [(folder.name, path) for path in files if path.name.lower() == "skill.md"][
                :1
            ]


def _children(call: Call, folder: Path, fence: Path | None) -> list[Path]:
    try:
        names = os.listdir(sources.admit(call, folder, fence))
    except (OSError, ToolError) as error:
        _skip(call, folder, error)
        return []
    return [folder / name for name in sorted(names) if not name.startswith(".")]


def _skip(call: Call, path: Path, reason: Exception | str) -> None:
    call.workspace.warnings.append(sources.skipped(call.workspace, path, reason))

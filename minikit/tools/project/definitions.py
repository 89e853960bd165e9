"""Finds the agents, commands and skills in .claude folders, reads them and lists them.

Front matter is often not valid YAML. Each entry is read by itself, so that a colon in a
description cannot spoil the list of tools.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import dedent

from minikit.common.text import split_rules, valid_unicode
from minikit.prompts import prompt
from minikit.tools.project import sources
from minikit.tools.workspace import Call, ToolError, printable

_KEY = r"""(?m)^["']?([A-Za-z][\w-]*)["']?[ \t]*:"""
_RULE_OR_MARKUP = r"""(?P<rule>\((?:[^()]|\([^()]*\))*+\)?)|(?<![^\s,\["'])#.*|[\[\]"']"""
_YAML_TEXT = ("'", '"', "|", ">")
MAX_NAME_CHARS = 100
MAX_MENU_CHARS = 8_000
DESCRIPTION_CHARS = (1_024, 500, 250, 120, 60, 0)


@dataclass(frozen=True)
class FrontMatter:
    entries: dict[str, str]  # as written, under their plain keys

    def has(self, key: str) -> bool:
        return _plain(key) in self.entries

    def text(self, key: str) -> str:
        """On one line. A # is kept: in prose it is seldom a comment."""
        written = self._written(key)
        parsed = _yaml(written) if written.lstrip().startswith(_YAML_TEXT) else None
        if not isinstance(parsed, str):
            parsed = re.sub(r"\n#.*", "", written).replace("\\n", " ")
        return " ".join(valid_unicode(parsed).split())

    def word(self, key: str) -> str:
        return re.sub(r"(^| )#.*", "", self.text(key))

    def flag(self, key: str, default: bool) -> bool:
        word = self.word(key).lower()
        return word in ("true", "yes", "on", "1") if word else default

    def rules(self, key: str) -> list[str]:
        """Tool names or permission rules, from a list or separated by commas or spaces."""
        written = self._written(key)
        parsed = _yaml(written) if written.lstrip().startswith((*_YAML_TEXT, "-")) else None
        if isinstance(parsed, list) and all(isinstance(item, str) for item in parsed):
            parsed = ", ".join(parsed)
        return _split_rules(valid_unicode(parsed) if isinstance(parsed, str) else written)

    def _written(self, key: str) -> str:
        return self.entries.get(_plain(key), "")


def split_front_matter(text: str) -> tuple[FrontMatter, str]:
    """The front matter, which may be empty, and the body."""
    found = re.match(r"(?ms)---+[ \t]*\n(.*?)^(?:---+|\.\.\.)[ \t]*$", text)
    if found is None:
        if re.match(r"---+\s*\n\s*[\w-]+:", text):
            raise ToolError("its front matter has no closing --- line")
        return FrontMatter({}), text
    _, *pieces = re.split(_KEY, dedent(found[1]))
    entries = dict(zip(map(_plain, pieces[::2]), pieces[1::2], strict=True))
    return FrontMatter(entries), text[found.end() :].strip()


def _plain(key: str) -> str:
    """The same for disallowedTools, disallowed-tools and disallowed_tools."""
    return re.sub("[-_]", "", key).lower()


def _yaml(written: str) -> object:
    import yaml

    with suppress(yaml.YAMLError, RecursionError, ValueError):
        # This loader makes only texts, lists and mappings.
        return yaml.load(f"value: {written}", yaml.BaseLoader)["value"]
    return None


def _split_rules(text: str) -> list[str]:
    """Of YAML that may not parse: without its comments, brackets, quotes and dashes."""
    bare = re.sub(_RULE_OR_MARKUP, lambda found: found["rule"] or " ", text)
    return [rule for rule in split_rules(bare) if rule != "-"]


@dataclass(frozen=True)
class Definition:
    name: str
    path: Path
    boundary: Path | None  # None for the user's own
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


def read(call: Call, name: str, path: Path, boundary: Path | None) -> Definition:
    # Tools are listed before the user's rules are known, so a link to .env must be stopped here.
    if boundary and sources.checked_path(call, path, boundary).suffix.lower() != ".md":
        raise ToolError("it is a link to a file that is not Markdown")
    return Definition(
        name, path, boundary, *split_front_matter(sources.read_text(call, path, boundary))
    )


_Finder = Callable[[Call, Path, Path | None], Iterator[tuple[str, Path]]]


def _load(call: Call, kind: str, files: _Finder) -> Iterator[Definition]:
    """The user's first, so that the project's replace them."""
    workspace = call.workspace
    user, project = sources.user_folder(workspace) / kind, workspace.cwd / ".claude" / kind
    places: list[tuple[Path, Path | None]] = [(user, None)] if os.path.lexists(user) else []
    if os.path.lexists(project) and os.path.realpath(project) != os.path.realpath(user):
        places.append((project, sources.project_boundary(workspace, workspace.cwd)))
    for folder, boundary in places:
        for spelling, path in files(call, folder, boundary):
            name = printable("-".join(spelling.split()))
            try:
                definition = read(call, name, path, boundary)
            except (OSError, ToolError) as error:
                _skip(call, path, error)
                continue
            if definition.fields.has("hooks"):
                workspace.warnings.append(f"The hooks in {workspace.show(path)} are not run.")
            yield definition


def _markdown_files(call: Call, top: Path, boundary: Path | None) -> Iterator[tuple[str, Path]]:
    pending = [top]
    visited = set()  # links may form a loop
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        for path in _children(call, folder, boundary):
            if path.suffix.lower() == ".md":
                yield ":".join(path.relative_to(top).with_suffix("").parts), path
            elif os.path.isdir(path):
                pending.append(path)


def _skill_files(call: Call, top: Path, boundary: Path | None) -> Iterator[tuple[str, Path]]:
    for folder in _children(call, top, boundary):
        if not os.path.isfile(folder):
            files = _children(call, folder, boundary)
            yield from [(folder.name, path) for path in files if path.name.lower() == "skill.md"][
                :1
            ]


def _children(call: Call, folder: Path, boundary: Path | None) -> list[Path]:
    try:
        names = os.listdir(sources.checked_path(call, folder, boundary))
    except (OSError, ToolError) as error:
        _skip(call, folder, error)
        return []
    return [folder / name for name in sorted(names) if not name.startswith(".")]


def _skip(call: Call, path: Path, reason: Exception | str) -> None:
    call.workspace.warnings.append(sources.skipped(call.workspace, path, reason))


def menu(descriptions: dict[str, str]) -> str:
    """Descriptions are shortened before any name is left out."""
    for width in DESCRIPTION_CHARS:
        text = "\n".join(_row(name, about, width) for name, about in descriptions.items())
        if len(text) <= MAX_MENU_CHARS:
            return text
    rows = text[:MAX_MENU_CHARS].split("\n")[:-1]
    return "\n".join([*rows, prompt("tools/menu-cut", count=len(descriptions) - len(rows))])


def unknown(kind: str, name: str, descriptions: dict[str, str]) -> ToolError:
    """Its message is also the way to find what the menu had no room for."""
    word = name.lower()
    close = {key: about for key, about in descriptions.items() if word in f"{key} {about}".lower()}
    return ToolError(
        f"There is no {kind} {name[:100]}. Choose from:\n{menu(close or descriptions)}"
    )


def _row(name: str, about: str, width: int) -> str:
    if not (about and width):
        return f"- {name}"
    return f"- {name}: {about[:width]}{'...' if len(about) > width else ''}"

"""Finds the rules in .claude/rules. One with `paths` waits until a matching file is used."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from minikit.tools.project import definitions, sources
from minikit.tools.search.scope import at_any_depth, matching
from minikit.tools.workspace import Call, ToolError


@dataclass(frozen=True)
class RuleFile:
    path: Path
    boundary: Path | None
    base: Path  # the folder that the patterns start from
    patterns: tuple[str, ...]  # none if it always holds

    def covers(self, file: Path) -> bool:
        if not file.is_relative_to(self.base):
            return False
        return _matches(str(file.relative_to(self.base)), self.patterns)


def standing(call: Call) -> list[RuleFile]:
    """The user's, and those from the repository's root down to the project folder."""
    cwd = call.workspace.cwd
    return [
        rule
        for top, boundary in sources.places(call.workspace, "rules")
        for rule in _read(call, top, boundary, top.parents[1] if boundary else cwd)
    ]


def of_folder(call: Call, folder: Path, boundary: Path) -> list[RuleFile]:
    top = folder / ".claude/rules"
    return list(_read(call, top, boundary, folder)) if os.path.lexists(top) else []


def _read(call: Call, top: Path, boundary: Path | None, base: Path) -> Iterator[RuleFile]:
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

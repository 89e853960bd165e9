"""Git's ignore rules, applied folder by folder as ripgrep applies them."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from minikit.common.paths import repository_root
from minikit.tools import disk
from minikit.tools.globs import Matcher, at_any_depth, compile_globs
from minikit.tools.workspace import ToolError


@dataclass(frozen=True)
class _Rule:
    base: str  # the folder that the pattern is relative to, with a slash at the end
    matches: Matcher
    folders_only: bool
    ignores: bool


@dataclass(frozen=True)
class Rules:
    """The rules in force in one folder. The last that matches decides."""

    in_repository: bool
    rules: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, root: Path, project: Path) -> "Rules":
        """What `root` inherits: from its repository's top, or with none, from the project's."""
        repository = repository_root(root)
        rules = cls(in_repository=repository is not None)
        for folder in reversed(root.parents):
            if folder.is_relative_to(repository or project):
                rules = rules.enter(str(folder))
        return rules

    def enter(self, folder: str) -> "Rules":
        """The rules for what is in `folder`. A nested repository starts afresh."""
        rules = self.rules
        if os.path.exists(f"{folder}/.git"):
            inherited = () if self.in_repository else rules
            rules = inherited + _parse(_exclude_file(Path(folder)), folder)
        return replace(self, rules=rules + _parse(f"{folder}/.gitignore", folder))

    def ignores(self, path: str, is_folder: bool) -> bool:
        if path.endswith("/.git"):
            return True
        for rule in reversed(self.rules):
            if (is_folder or not rule.folders_only) and rule.matches(path[len(rule.base) :]):
                return rule.ignores
        return False


def _exclude_file(top: Path) -> str:
    git = top / ".git"
    # In a linked worktree .git is a file, which leads to the folder that all worktrees share.
    if pointer := _text(str(git)).removeprefix("gitdir:").strip():
        git = top / pointer / _text(str(top / pointer / "commondir")).strip()
    return str(git / "info" / "exclude")


def _parse(file: str, folder: str) -> tuple[_Rule, ...]:
    rules = []
    for line in _text(file).split("\n"):
        bare = line.rstrip()
        line = line[: len(bare) + 1] if bare.endswith("\\") else bare  # it escapes one space
        if line.strip("!/") and not line.startswith("#"):
            glob = at_any_depth(line.removeprefix("!").removesuffix("/"))
            with suppress(ToolError):
                base = os.path.join(folder, "")
                rules.append(_Rule(base, compile_globs(glob), line[-1] == "/", line[0] != "!"))
    return tuple(rules)


def _text(file: str) -> str:
    if os.path.isfile(file):
        with suppress(OSError, ToolError):
            return os.fsdecode(disk.read_whole(Path(file)) or b"").removeprefix("\ufeff")
    return ""

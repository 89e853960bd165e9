"""Permission rules in Claude Code's syntax, and what each one matches."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from minikit.host.gate import programs
from minikit.host.gate.actions import EDIT_TOOLS, READ_TOOLS, Action
from minikit.host.gate.script import Command, Word
from typedefs import SetupError

SYNTAX = re.compile(r"([\w*.-]+)(?:\((.*)\))?", re.DOTALL)
ALIASES = {"Agent": "Task"}
# By their names in lower case: a deny rule must not be lost to a slip of the shift key.
KNOWN_TOOLS = {name.lower(): name for name in ("Bash", "WebFetch", *READ_TOOLS, *EDIT_TOOLS)}
MAX_WALKED = 200_000
FAMILIES = {"Read": tuple(READ_TOOLS), "Edit": ("Edit", "MultiEdit")}


@dataclass(frozen=True)
class Anchors:
    cwd: Path
    home: Path
    root: Path  # what a single leading slash means, which depends on where the rule is written


@dataclass(frozen=True)
class Rule:
    """A rule that restricts is read broadly, and one that allows is read narrowly."""

    text: str
    tool: str
    pattern: str | None
    restricts: bool
    anchors: Anchors

    @classmethod
    def parse(cls, text: str, anchors: Anchors, *, restricts: bool) -> "Rule":
        found = SYNTAX.fullmatch(text.strip())
        if not found:
            raise SetupError(
                f"{text!r} is not a rule. Write Tool or Tool(pattern), as in Bash(ls *)."
            )
        pattern = None if found[2] in (None, "", "*") else re.sub(r"\\([()])", r"\1", found[2])
        tool = (restricts and KNOWN_TOOLS.get(found[1].lower())) or found[1]
        if pattern and tool == "Bash" and restricts:
            pattern = " ".join(pattern.split())
        return cls(text.strip(), ALIASES.get(tool, tool), pattern, restricts, anchors)

    def names(self, names: Iterable[str]) -> bool:
        """Whether it is about a tool of one of these names."""
        wanted = [self.tool, *FAMILIES.get(self.tool, ())]
        if self.tool.startswith("mcp__") and self.tool.count("__") == 1:
            wanted.append(f"{self.tool}__*")
        if not self.restricts and "*" in "__".join(self.tool.split("__")[:2]):
            return False  # no rule allows servers that it does not name
        return any(fnmatchcase(name, pattern) for name in names for pattern in wanted)

    def gives(self, names: tuple[str, ...]) -> bool:
        """In a sub-agent's list of tools, where Read does not bring Grep along."""
        return self.tool in names or (self.tool != "Read" and self.names(names))

    def touches(self, action: Action) -> bool:
        """For a rule that restricts: whether it matches any part of the action."""
        if self.pattern is None:
            return self.names(action.names)
        if self.tool in (*READ_TOOLS, *EDIT_TOOLS):
            applies = self.tool in FAMILIES or action.script or self.names(action.names)
            paths = action.reads if self.tool in READ_TOOLS else action.writes
            is_removed = self.tool in EDIT_TOOLS and any(map(self._lies_under, action.removes))
            return bool(applies) and (is_removed or any(map(self.matches_path, paths)))
        if self.tool == "Bash" and action.script:
            commands = action.script.commands
            texts = [_spaced(words) for c in commands for words in programs.readings(c)]
            texts += [action.script.source.strip(), *map(full_spelling, commands)]
            return any(map(self.matches_command, texts))
        is_about_it = self.names(action.names) or (
            self.tool == "WebFetch" and action.fetches and bool(action.subject)
        )
        return is_about_it and (not action.subject or self.matches_subject(action))

    def might_touch(self, action: Action) -> bool:
        """Whether it could match a part of a command that cannot be known beforehand."""
        script = action.script
        if script is None or self.pattern is None:
            return False
        if self.tool == "Read":
            return action.reads_unknown or any(
                self._matches_within(f) is not False for f in action.searches
            )
        if self.tool != "Bash":
            return self.tool in EDIT_TOOLS and action.writes_unknown
        fixed = " ".join(self.pattern.removesuffix(":*").partition("*")[0].split())
        for words in (words for command in script.commands for words in programs.readings(command)):
            unknown = [at for at, word in enumerate(words) if not word.known or word.pattern]
            if (
                unknown
                and unknown[0]
                and f"{fixed} ".startswith(f"{_spaced(words[: unknown[0]])} ")
            ):
                return True
        return script.is_opaque

    def _lies_under(self, folder: Path) -> bool:
        return folder.is_dir() and not folder.is_symlink() and self._matches_within(folder) is True

    def _matches_within(self, folder: Path) -> bool | None:
        """Whether a file under the folder matches. None if there are too many to look through."""
        matches = re.compile("|".join(self.path_regexes)).fullmatch
        walked = 0
        for top, _, names in os.walk(os.path.realpath(folder)):
            walked += len(names) + 1
            if any(matches(f"{top}/{name}") for name in names):
                return True
            if walked > MAX_WALKED:
                return None
        return False

    def matches_subject(self, action: Action) -> bool:
        listed = (self.pattern or "*").lower().removeprefix("domain:").replace(":*", "*")
        subject = action.subject.lower()
        patterns = [pattern.strip() for pattern in listed.split(",")]
        return bool(subject) and any(subject == p or fnmatchcase(subject, p) for p in patterns)

    def matches_command(self, text: str) -> bool:
        return bool(self._command_pattern.fullmatch(text))

    def matches_path(self, path: Path) -> bool:
        spellings = [os.path.realpath(path)] + [os.path.normpath(path)] * self.restricts

        def matches(flags: int) -> bool:
            return any(
                re.fullmatch(r, text, flags) for r in self.path_regexes for text in spellings
            )

        return matches(0) or (self.restricts and matches(re.IGNORECASE) and _ignores_case(path))

    @property
    def is_exact(self) -> bool:
        return self.pattern is not None and not re.search(r"(?<!\\)\*", self.pattern)

    @cached_property
    def _command_pattern(self) -> re.Pattern[str]:
        stem, open_ended = re.subn(r"(:| )\*$", "", (self.pattern or "*").strip())
        pieces = (re.escape(piece.replace("\\*", "*")) for piece in re.split(r"(?<!\\)\*", stem))
        return re.compile(".*".join(pieces) + "( .*)?" * open_ended, re.DOTALL)

    @cached_property
    def path_regexes(self) -> list[str]:
        """As in .gitignore, a pattern covers all that is under what it matches."""
        from wcmatch import glob

        globs = [
            f"{glob.escape(base).rstrip('/')}/{rest}".rstrip("/") for base, rest in self._globs()
        ]
        if self.restricts:
            globs += [text.removesuffix("/**") for text in globs]
        globs += [f"{text}/**" for text in globs]
        return glob.translate(globs, flags=glob.GLOBSTAR | glob.DOTGLOB)[0]

    def _globs(self) -> list[tuple[str, str]]:
        """Each is a folder, and a glob under it."""
        pattern, anchors = (self.pattern or "**").rstrip("/"), self.anchors
        if pattern.startswith("//"):
            return _fixed_prefix(Path("/"), pattern[2:], follow=True)
        if pattern.partition("/")[0] == "~":
            return _fixed_prefix(anchors.home, pattern[2:], follow=True)
        if pattern.startswith("/"):
            bases = [anchors.root] + [Path("/")] * self.restricts  # a common slip for //
            return [g for base in bases for g in _fixed_prefix(base, pattern[1:], self.restricts)]
        here = _fixed_prefix(anchors.cwd, pattern, self.restricts)
        if pattern.startswith(("./", "../")):
            return here
        if "/" not in pattern.removeprefix("**/") and self.restricts:
            return [*here, ("/", f"**/{pattern}")]
        is_loose = self.restricts or "/" not in pattern
        return [*here, (str(anchors.cwd), f"**/{pattern}")] if is_loose else here


def _fixed_prefix(base: Path, pattern: str, follow: bool) -> list[tuple[str, str]]:
    """With `follow`, the pattern also covers where the links in its fixed part lead."""
    names = pattern.split("/")
    fixed = next((at for at, name in enumerate(names) if re.search(r"[*?\[\\]", name)), len(names))
    folder, rest = base.joinpath(*names[:fixed]), "/".join(names[fixed:])
    spellings = [os.path.normpath(folder)] + [os.path.realpath(folder)] * follow
    return [(spelling, rest) for spelling in dict.fromkeys(spellings)]


def _ignores_case(path: Path) -> bool:
    """Whether the disk does, going by the nearest name that exists and has letters."""
    for place in (path, *path.parents):
        if place.name != place.name.swapcase() and place.exists():
            other = place.with_name(place.name.swapcase())
            return other.exists() and other.samefile(place)
    return False


def _spaced(words: tuple[Word, ...]) -> str:
    return " ".join(word.text for word in words)


def full_spelling(command: Command) -> str:
    return " ".join([*command.assignments, programs.spelling(command.words)])

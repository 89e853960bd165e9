"""Permission rules in Claude Code's syntax, and what each one matches."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from minikit.common.paths import Alias
from minikit.common.patterns import AND_UNDER, Pattern, expand_braces, unwrapped
from minikit.workspace.permissions import programs
from minikit.workspace.permissions.actions import EDIT_TOOLS, READ_TOOLS, Action
from minikit.workspace.permissions.script import Command, Word
from typedefs import SetupError

SYNTAX = re.compile(r"([\w*.-]+)(?:\((.*)\))?", re.DOTALL)
ALIASES = {"Agent": "Task"}
# By their names in lower case: a deny rule must not be lost to a slip of the shift key.
KNOWN_TOOLS = {name.lower(): name for name in ("Bash", "WebFetch", *READ_TOOLS, *EDIT_TOOLS)}
MAX_WALKED = 200_000
MAGIC = r"[*?\[\\]"
FAMILIES = {"Read": tuple(READ_TOOLS), "Edit": ("Edit", "MultiEdit")}


@dataclass(frozen=True)
class Anchors:
    cwd: Path
    home: Path
    root: Path  # what a single leading slash means, which depends on where the rule is written
    alias: Alias = field(default_factory=Alias)  # what is said of its original holds for the copy


class Paths:
    """Some paths, with all their names in one text, which rules out most patterns at a glance."""

    def __init__(self, paths: Iterable[str], is_partial: bool = False) -> None:
        self.all = list(dict.fromkeys(paths))
        self.is_partial = is_partial
        self._names = "/".join({name for path in self.all for name in path.split("/")}).casefold()

    @classmethod
    def spellings_of(cls, paths: Iterable[Path]) -> "Paths":
        return cls(spell(path) for path in paths for spell in (os.path.realpath, os.path.normpath))

    @classmethod
    def under(cls, folders: Iterable[Path]) -> "Paths":
        """The files in these folders, unless there are too many to look through."""
        files: list[str] = []
        walks = (step for folder in set(map(os.path.realpath, folders)) for step in os.walk(folder))
        for count, (top, _, names) in enumerate(walks):
            files += [f"{top}/{name}" for name in names]
            if count + len(files) > MAX_WALKED:
                return cls(files, is_partial=True)
        return cls(files)

    def has_match(self, pattern: Pattern) -> bool:
        if not self.all or not all(word.casefold() in self._names for word in pattern.words):
            return False
        alike = filter(pattern.in_any_case.fullmatch, self.all)
        return any(pattern.compiled.fullmatch(path) or _ignores_case(Path(path)) for path in alike)


class Reach:
    """What an action comes to. Each part is worked out when a rule first asks, for all rules."""

    def __init__(self, action: Action) -> None:
        self._action = action

    @classmethod
    def of(cls, action: Action) -> "Reach":
        """It is kept on the action, as a cached property would be."""
        reach: Reach = vars(action).setdefault("reach", cls(action))
        return reach

    @cached_property
    def read(self) -> Paths:
        return Paths.spellings_of(self._action.reads)

    @cached_property
    def written(self) -> Paths:
        return Paths.spellings_of(self._action.writes)

    @cached_property
    def searched(self) -> Paths:
        return Paths.under(self._action.searches)

    @cached_property
    def removed(self) -> Paths:
        return Paths.under(path for path in self._action.removes if not path.is_symlink())

    @cached_property
    def readings(self) -> list[tuple[Word, ...]]:
        commands = self._action.script.commands if self._action.script else []
        return [words for command in commands for words in programs.readings(command)]

    @cached_property
    def command_lines(self) -> list[str]:
        script = self._action.script
        whole = [script.source.strip(), *map(full_spelling, script.commands)] if script else []
        return [*map(_spaced, self.readings), *whole]


@dataclass(frozen=True, eq=False)
class Rule:
    """A rule that restricts is read broadly, and one that allows is read narrowly."""

    text: str
    tool: str
    pattern: str | None
    restricts: bool
    anchors: Anchors
    alternatives: tuple[str, ...]  # the pattern as it is written, and with its braces expanded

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
        # A file may have braces in its name, and those in a command are the shell's.
        expanded = expand_braces(pattern) if pattern and tool != "Bash" else []
        alternatives = tuple(dict.fromkeys([pattern or "**", *expanded]))
        return cls(text.strip(), ALIASES.get(tool, tool), pattern, restricts, anchors, alternatives)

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
        reach = Reach.of(action)
        if self.tool in (*READ_TOOLS, *EDIT_TOOLS):
            applies = self.tool in FAMILIES or action.script or self.names(action.names)
            groups = [reach.read] if self.tool in READ_TOOLS else [reach.written, reach.removed]
            return bool(applies) and any(map(self._matches_among, groups))
        if self.tool == "Bash" and action.script:
            return any(map(self.matches_command, reach.command_lines))
        is_about_it = self.names(action.names) or (
            self.tool == "WebFetch" and action.fetches and bool(action.subject)
        )
        return is_about_it and (not action.subject or self.matches_subject(action))

    def might_touch(self, action: Action) -> bool:
        """Whether it could match a part of a command that cannot be known beforehand."""
        script = action.script
        if script is None or self.pattern is None:
            return False
        reach = Reach.of(action)
        if self.tool == "Read":
            return (
                action.reads_unknown
                or reach.searched.is_partial
                or self._matches_among(reach.searched)
            )
        if self.tool != "Bash":
            return self.tool in EDIT_TOOLS and action.writes_unknown
        fixed = " ".join(self.pattern.removesuffix(":*").partition("*")[0].split())
        for words in reach.readings:
            unknown = [at for at, word in enumerate(words) if not word.known or word.pattern]
            if (
                unknown
                and unknown[0]
                and f"{fixed} ".startswith(f"{_spaced(words[: unknown[0]])} ")
            ):
                return True
        return script.is_opaque

    def _matches_among(self, paths: Paths) -> bool:
        return bool(paths.all) and any(map(paths.has_match, self._path_patterns))

    def matches_subject(self, action: Action) -> bool:
        listed = ",".join(self.alternatives).lower().replace(":*", "*")
        subject = action.subject.lower()
        patterns = [pattern.strip().removeprefix("domain:") for pattern in listed.split(",")]
        return bool(subject) and any(subject == p or fnmatchcase(subject, p) for p in patterns)

    def matches_command(self, text: str) -> bool:
        return bool(self._command_pattern.fullmatch(text))

    def matches_path(self, path: Path) -> bool:
        if self.restricts:
            return self._matches_among(Paths.spellings_of([path]))
        real = os.path.realpath(path)
        return any(pattern.compiled.fullmatch(real) for pattern in self._path_patterns)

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
        globs = [glob for each in self.alternatives for glob in self._globs(each.rstrip("/"))]
        if alias := self.anchors.alias:
            globs += [moved for base, rest in globs for moved in _in_copy(base, rest, alias)]
        return list(dict.fromkeys(_translate(base, rest, self.restricts) for base, rest in globs))

    @cached_property
    def _path_patterns(self) -> list[Pattern]:
        return [Pattern(expression) for expression in self.path_regexes]

    def _globs(self, pattern: str) -> list[tuple[str, str]]:
        """Each is a folder, and a glob under it."""
        anchors = self.anchors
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


def _in_copy(folder: str, glob: str, alias: Alias) -> list[tuple[str, str]]:
    """The part of a glob that lies in the original, moved to the copy."""
    if not Path(alias.original).is_relative_to(folder):
        return [(alias.in_copy(folder), glob)]
    if folder == alias.original or not glob:
        return [(alias.copy, glob)]
    name = Path(alias.original).relative_to(folder).parts[0]
    inner, (first, _, rest) = os.path.join(folder, name), glob.partition("/")
    if first == "**":
        return _in_copy(inner, glob, alias) + _in_copy(folder, rest, alias)
    return _in_copy(inner, rest, alias) if re.fullmatch(_translate_name(first), name) else []


def _translate(folder: str, glob: str, restricts: bool) -> str:
    """One short expression. wcmatch would take four long ones, which are slow to compile."""
    names = [name for name in glob.split("/") if name]
    is_only_inside = names[-1:] == ["**"] and not restricts
    while names[-1:] == ["**"]:
        names.pop()
    pieces = ("(?:.*/)?" if name == "**" else f"{_translate_name(name)}/" for name in names)
    path = f"{re.escape(folder.rstrip('/'))}/{''.join(pieces)}".removesuffix("/")
    return f"^(?s:{path}{'/.*' if is_only_inside else AND_UNDER})$"


def _translate_name(name: str) -> str:
    if not re.search(MAGIC, name):
        return re.escape(name)
    from wcmatch import glob

    expressions, _ = glob.translate(name, flags=glob.DOTGLOB)
    return unwrapped(expressions[0])


def _fixed_prefix(base: Path, pattern: str, follow: bool) -> list[tuple[str, str]]:
    """With `follow`, the pattern also covers where the links in its fixed part lead."""
    names = pattern.split("/")
    fixed = next((at for at, name in enumerate(names) if re.search(MAGIC, name)), len(names))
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

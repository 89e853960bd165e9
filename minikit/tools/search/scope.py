"""Which files a search covers: globs, Git's ignore rules, and the walk that needs no ripgrep."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from minikit.common.paths import common_folder, git_folder, repository_root
from minikit.tools.call import Call, ToolError
from minikit.tools.files import disk

# A pattern for a file's own name that ripgrep and wcmatch are known to read alike.
_PLAIN_NAME = r"(?!.*\*\*)[\w.*-]*(\{[\w.*-]+(,[\w.*-]+)+\})?[\w.*-]*"
# Each wildcard multiplies the ways to match, and `re` cannot be stopped while it tries them.
MAX_UNTIMED_WILDCARDS = 3
MAX_MATCH_SECONDS = 1.0

Matcher = Callable[[str], object]


def compile_globs(*patterns: str) -> Matcher:
    """A test of whether any pattern matches a whole path."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    try:
        expressions, _ = glob.translate(patterns, flags=flags)
    except Exception as error:  # wcmatch does not export the error for too many braces
        raise ToolError(f"The glob cannot be used: {error}") from error
    expression = "|".join(expressions) or "(?!)"
    if all(len(re.findall(r"\*+", pattern)) <= MAX_UNTIMED_WILDCARDS for pattern in patterns):
        return re.compile(expression).match
    import regex

    compiled = regex.compile(expression)

    def matches(path: str) -> object:
        try:
            return compiled.match(path, timeout=MAX_MATCH_SECONDS, concurrent=True)
        except TimeoutError as error:
            raise ToolError(
                f"The glob {patterns[0]} takes too long to match. Use fewer *."
            ) from error

    return matches


def matching(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The paths that match any pattern. Comparing plain leading folders first saves much time."""
    starts = tuple(re.sub(r"(?s)[^/]*([*?\[{\\].*)?$", "", glob, count=1) for glob in patterns)
    likely = (path for path in paths if path.startswith(starts))
    if list(patterns) in ([f"{starts[0]}**"], [f"{starts[0]}**/*"]):
        return list(likely)
    return list(filter(compile_globs(*patterns), likely))


def at_any_depth(pattern: str) -> str:
    """As in .gitignore: a pattern without a slash names a file in any folder."""
    return pattern.removeprefix("./").lstrip("/") if "/" in pattern else f"**/{pattern}"


class _Rule(NamedTuple):
    base: str  # the folder that the pattern is relative to, with a slash at the end
    matches: Matcher
    folders_only: bool
    ignores: bool


class Rules(NamedTuple):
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
            rules = () if self.in_repository else rules
            with suppress(OSError, ValueError):
                rules += _parse(f"{common_folder(git_folder(Path(folder)))}/info/exclude", folder)
        return self._replace(rules=rules + _parse(f"{folder}/.gitignore", folder))

    def ignores(self, path: str, is_folder: bool) -> bool:
        if path.endswith("/.git"):
            return True
        for rule in reversed(self.rules):
            if (is_folder or not rule.folders_only) and rule.matches(path[len(rule.base) :]):
                return rule.ignores
        return False


def _parse(file: str, folder: str) -> tuple[_Rule, ...]:
    try:
        text = os.fsdecode(disk.read_whole(Path(file)) or b"") if os.path.isfile(file) else ""
    except (OSError, ToolError):
        return ()
    rules = []
    for line in text.removeprefix("\ufeff").split("\n"):
        bare = line.rstrip()
        line = line[: len(bare) + 1] if bare.endswith("\\") else bare  # it escapes one space
        if line.strip("!/") and not line.startswith("#"):
            glob = at_any_depth(line.removeprefix("!").removesuffix("/"))
            with suppress(ToolError):
                base = os.path.join(folder, "")
                rules.append(_Rule(base, compile_globs(glob), line[-1] == "/", line[0] != "!"))
    return tuple(rules)


class Scope(NamedTuple):
    """Paths here are strings relative to `root`: there may be far too many for pathlib."""

    call: Call
    root: Path
    file: str | None  # set when the search is of this one file in `root`
    include: Sequence[list[str]] = ()  # a path must match some glob of every group
    exclude: Sequence[str] = ()

    @classmethod
    def of(cls, call: Call, path: str) -> "Scope":
        target = call.resolve(path)
        call.require_visible(target)
        if not target.exists():
            raise disk.not_found(call, target)
        if target.is_dir():
            os.scandir(target).close()  # one that may not be listed is an error, not empty
            return cls(call, target, None)
        disk.require_regular(target)
        return cls(call, target.parent, target.name)

    @property
    def names(self) -> list[str]:
        """Globs for a file's own name. Whatever lists the files applies these as it goes."""
        names = [glob.rpartition("/")[2] for glob in self.include[0]] if self.include else []
        return names if all(name and re.fullmatch(_PLAIN_NAME, name) for name in names) else []

    def select(self, paths: list[str]) -> list[str]:
        """Every path that Glob, Grep or LS shows has passed through here."""
        settled = [f"**/{name}" for name in self.names]  # matching again would double the time
        for group in self.include:
            if group != settled:
                paths = matching(self.call.checked(paths), group)
        if self.exclude:
            excluded = compile_globs(*self.exclude, *(f"{glob}/**" for glob in self.exclude))
            paths = [path for path in self.call.checked(paths) if not excluded(path)]
        if hidden := self.call.hidden:
            root = os.path.join(self.root, "")
            paths = [path for path in paths if not hidden.covers_file(root + path)]
        return paths

    def show(self, path: str) -> str:
        return self.call.show(self.root / path)

    def inherited_rules(self) -> Rules:
        return Rules.above(self.root, self.call.cwd)

    def scan(self, folder: str, inherited: Rules) -> tuple[list[os.DirEntry[str]], Rules]:
        """What is in a folder and not ignored or hidden, and the rules for the folders in it."""
        self.call.checkpoint()
        absolute = str(self.root / folder)
        rules = inherited.enter(absolute)
        try:
            with os.scandir(absolute) as entries:
                found = self.call.checked(entries)
                kept = [entry for entry in found if not rules.ignores(entry.path, is_dir(entry))]
        except OSError:
            kept = []
        if hidden := self.call.hidden:
            # Files are left to `select`, which checks them more quickly.
            kept = [entry for entry in kept if is_file(entry) or not hidden.covers(entry.path)]
        return kept, rules

    def walk(self) -> Iterator[str]:
        """The regular files. Like ripgrep, it follows no links and lists none."""
        if self.file:
            yield self.file
            return
        wanted = compile_globs(*self.names) if self.names else None
        pending = [("", self.inherited_rules())]
        while pending:
            folder, inherited = pending.pop()
            entries, rules = self.scan(folder, inherited)
            for entry in self.call.checked(entries):
                if is_dir(entry):
                    pending.append((f"{folder}{entry.name}/", rules))
                elif is_file(entry) and (wanted is None or wanted(entry.name)):
                    yield folder + entry.name


def is_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file(follow_symlinks=False)


def is_dir(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)

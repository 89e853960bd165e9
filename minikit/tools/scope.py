"""Which files a search covers, and the walk that finds them without ripgrep."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from minikit.tools import disk
from minikit.tools.globs import compile_globs, matching, plain_name
from minikit.tools.ignore import Rules
from minikit.tools.read import not_found
from minikit.tools.workspace import Call


@dataclass(frozen=True)
class Scope:
    """Paths here are strings relative to `root`: there may be far too many for pathlib."""

    call: Call
    root: Path
    file: str | None  # set when the search is of this one file in `root`
    include: Sequence[Sequence[str]]  # a path must match some glob of every group
    exclude: Sequence[str]

    @classmethod
    def of(
        cls,
        call: Call,
        path: str,
        include: Sequence[Sequence[str]] = (),
        exclude: Sequence[str] = (),
    ) -> "Scope":
        target = call.workspace.resolve(path)
        call.require_visible(target)
        if not target.exists():
            raise not_found(call, target)
        if target.is_dir():
            os.scandir(target).close()  # one that may not be listed is an error, not empty
            return cls(call, target, None, include, exclude)
        disk.require_regular(target)
        return cls(call, target.parent, target.name, (), ())

    @property
    def names(self) -> list[str]:
        """Globs for a file's own name. Whatever lists the files applies these as it goes."""
        names = [plain_name(glob) for glob in self.include[0]] if self.include else []
        return [name for name in names if name] if all(names) else []

    def select(self, paths: list[str]) -> list[str]:
        """Every path that Glob, Grep or LS shows has passed through here."""
        groups = list(self.include)
        if groups and list(groups[0]) == [f"**/{name}" for name in self.names]:
            del groups[0]  # `names` has settled it, and matching again would double the time
        for group in groups:
            paths = matching(self.call.checked(paths), group)
        if self.exclude:
            excluded = compile_globs(*self.exclude, *(f"{glob}/**" for glob in self.exclude))
            paths = [path for path in self.call.checked(paths) if not excluded(path)]
        if hidden := self.call.hidden:
            root = os.path.join(self.root, "")
            paths = [path for path in paths if not hidden.covers_file(root + path)]
        return paths

    def show(self, path: str) -> str:
        return self.call.workspace.show(self.root / path)

    def inherited_rules(self) -> Rules:
        return Rules.above(self.root, self.call.workspace.cwd)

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
            # Files are left to `select`, which is quicker.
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

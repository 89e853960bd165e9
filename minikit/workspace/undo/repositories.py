"""What undo does in git's folders: it brings back what was destroyed, and leaves what was made.

So new commits stay, with the branches and the index that lead to them. A git folder that is gone,
or was only moved, is ordinary files.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from minikit.common.figures import counted
from minikit.common.git import Git, GitError
from minikit.common.paths import folders_of, is_git_folder
from minikit.workspace.undo.store import Store
from minikit.workspace.undo.versions import Change, Version, as_file, contents, version_at

IS_REPOSITORY = "it is a new git repository"
MOVED_HEAD = "The turn moved git's HEAD. Commits, branches and the index stay as they are."
REFTABLE = "Refs in git's reftable format are not brought back."

SETTINGS = re.compile(r"config|config\.worktree|(hooks|info)/.*")
STORED = re.compile(r"(objects/(?!info|.*(tmp|multi-pack))|lfs/objects/|worktrees/|modules/).*")
LASTING_REF = re.compile(r"refs/(?!bisect/|rewritten/|stash$).*(?<!\.lock)")
HASH = "[0-9a-f]{40,64}"


class Repositories:
    """Sorts one turn's joined changes. It adds to `sources` those of the files that it makes up."""

    def __init__(
        self, sources: dict[Version, str], store: Store, environ: Mapping[str, str]
    ) -> None:
        self.notes: list[str] = []
        self.left: dict[str, str] = {}
        self.hidden: set[str] = set()  # the paths that the notes speak for
        self._sources = sources
        self._store = store
        self._environ = environ

    def sort(self, changes: list[Change]) -> list[Change]:
        """The changes that undo should take back."""
        made = {change.path for change in changes if change.before is None}
        moved = set(self._sources.values())
        is_git = cache(lambda path: is_git_folder(path) and f"{path}/HEAD" not in moved)
        for tree, name in map(os.path.split, made):
            if name == ".git" and tree in made and moved.isdisjoint(_markers(tree)):
                self.left[tree] = IS_REPOSITORY

        ordinary = []
        by_folder: dict[str, dict[str, Change]] = {}
        for change in changes:
            places = [change.path, *folders_of(change.path)]
            if not self.left.keys().isdisjoint(places):
                continue
            if folder := next(filter(is_git, places), None):
                by_folder.setdefault(folder, {})[change.path[len(folder) + 1 :]] = change
            else:
                ordinary.append(change)
        for folder, inside in by_folder.items():
            if f"{folder}/HEAD" not in made:
                found = [*self._destroyed(inside), *self._refs(folder, inside)]
                self.hidden.update(change.path for change in found)
                ordinary += found
        return ordinary

    def _destroyed(self, inside: dict[str, Change]) -> Iterator[Change]:
        if "logs/HEAD" in inside or "HEAD" in inside:
            self.notes.append(MOVED_HEAD)
        if any(name.startswith("reftable/") for name in inside):
            self.notes.append(REFTABLE)
        for name, change in inside.items():
            is_stored = STORED.fullmatch(name) and not name.endswith(".lock")
            before, after = change.before, change.after
            is_lost = before and (not after or (after.size != before.size and "objects/" in name))
            if SETTINGS.fullmatch(name) or (is_stored and is_lost):
                yield change

    def _refs(self, folder: str, inside: dict[str, Change]) -> Iterator[Change]:
        packed = _packed(_text(f"{folder}/packed-refs"))
        old = _packed(self._before(inside["packed-refs"])) if "packed-refs" in inside else packed
        names = {*inside, *(name for name in old if old[name] != packed.get(name))}
        alive = {"HEAD", "refs/stash", *packed}
        for name in sorted(filter(LASTING_REF.fullmatch, names)):
            path, change = f"{folder}/{name}", inside.get(name)
            if change is None and os.path.lexists(path):
                continue
            was = (change and self._before(change).strip()) or old.get(name, "")
            now = _text(path).strip() or packed.get(name, "")
            short = name.split("/", 2)[-1]
            if was and not now and not (change and as_file(change.after)):
                alive.add(name)
                yield self._with_text(path, f"{was}\n")
                self.notes.append(f"Brought back {short}.")
            elif now not in ("", was) and self._is_rewound(folder, name, was, now):
                self.notes.append(f"Before the turn, {short} was at {was[:12]}.")
        for name, change in inside.items():
            ref = name.removeprefix("logs/")
            if ref != name and (ref in alive or os.path.isfile(f"{folder}/{ref}")):
                yield from self._reflog(folder, ref, change)

    def _reflog(self, folder: str, ref: str, change: Change) -> Iterator[Change]:
        """The stash is a reflog too. Dropping an entry changes the first word of the next."""
        before, after = as_file(change.before), change.after
        if not before or (after and after.inode == before.inode and after.size >= before.size):
            return
        old, new = (
            {line.partition(" ")[2]: line for line in text.split("\n") if line}
            for text in (self._before(change), _text(change.path))
        )
        if lost := old.keys() - new.keys():
            lines = [*old.values(), *(line for key, line in new.items() if key not in old)]
            yield self._with_text(change.path, "".join(f"{line}\n" for line in lines))
            if ref == "refs/stash":
                yield self._with_text(f"{folder}/{ref}", f"{lines[-1].split()[1]}\n")
                self.notes.append(f"Brought back {counted(len(lost), 'item')} of the stash.")

    def _is_rewound(self, folder: str, name: str, was: str, now: str) -> bool:
        if name.startswith("refs/remotes/") or not re.fullmatch(HASH, was):
            return False
        git = Git.of_folder(Path(folder), self._environ)
        with suppress(GitError):  # the old commit may have been pruned
            if git and re.fullmatch(HASH, now):
                return bool(git.run("rev-list", "-1", was, "--not", now, "--"))
        return True

    def _before(self, change: Change) -> str:
        source = change.before and self._sources.get(change.before)
        return _text(source) if source else ""

    def _with_text(self, path: str, text: str) -> Change:
        """A change that, taken back, leaves that text there."""
        version = Version(stat.S_IFREG | 0o644, blob=self._store.add_blob(os.fsencode(text)))
        self._sources[version] = self._store.path_of(version)
        return Change(path, version, version_at(path))


def _markers(tree: str) -> tuple[str, str]:
    return f"{tree}/.git", f"{tree}/.git/HEAD"


def _text(path: str) -> str:
    return os.fsdecode(contents(path) or b"")


def _packed(text: str) -> dict[str, str]:
    return {name: tip for tip, name in re.findall(rf"(?m)^({HASH}) (\S+)$", text)}

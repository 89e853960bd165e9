"""What undo does in git's folders: it brings back what was destroyed, and leaves what was made.

So new commits stay, with the branches that lead to them. As far as that allows, HEAD and the index
go back with the files. A git folder that is gone, or was only moved, is ordinary files.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from minikit.common.figures import counted
from minikit.common.git import Git, GitError
from minikit.common.paths import folders_of, is_git_folder
from minikit.workspace.undo.plan import CHANGED_BETWEEN, CHANGED_SINCE
from minikit.workspace.undo.store import Store
from minikit.workspace.undo.versions import Change, Version, contents, version_at

IS_REPOSITORY = "it is a new git repository"
MOVED_HEAD = (
    "The turn moved git's HEAD, which stays. Committing the restored files would revert that move."
)
REFTABLE = "Refs in git's reftable format are not brought back."

SETTINGS = r"config|config\.worktree|(hooks|info)/.*"
STORED = r"(objects/(?!info|.*(tmp|multi-pack))|lfs/objects/|worktrees/|modules/|sharedindex\.).*"
OPERATION = r"rebase-(merge|apply)|sequencer|(MERGE|CHERRY_PICK|REVERT)_HEAD|BISECT_LOG"
OPERATION_FILES = (
    rf"({OPERATION}|MERGE_|BISECT_|REBASE_|AUTO_MERGE|SQUASH_|refs/(bisect|rewritten)/).*"
)
LASTING_REF = r"refs/(?!bisect/|rewritten/|stash$).*(?<!\.lock)"
REBASED = {"rebase-merge/orig-head", "rebase-apply/orig-head"}
HASH = "[0-9a-f]{40,64}"
SYMBOLIC = "ref: "


@dataclass(eq=False, repr=False)
class Repositories:
    """Sorts one turn's joined changes. It adds to `sources` those of the files that it makes up."""

    sources: dict[Version, str]
    heads: Mapping[str, str]  # by git folder, HEAD's commit before the turn
    store: Store
    environ: Mapping[str, str]
    notes: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)  # the paths that the notes speak for
    put_back: dict[str, str] = field(default_factory=dict)  # by path, the tip that a ref will have

    def sort(self, changes: list[Change]) -> list[Change]:
        """The changes that undo should take back."""
        made = {change.path for change in changes if change.before is None}
        moved = set(self.sources.values())
        is_git = cache(lambda path: is_git_folder(path) and f"{path}/HEAD" not in moved)
        for tree, name in map(os.path.split, made):
            is_new = name == ".git" and tree in made
            if is_new and moved.isdisjoint([f"{tree}/.git", f"{tree}/.git/HEAD"]):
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
        for folder, inside in sorted(by_folder.items()):  # a worktree needs its repository's refs
            if f"{folder}/HEAD" not in made:
                found = [*self._destroyed(inside), *self._refs(folder, inside)]
                found += self._checkout(folder, inside, changes)
                self.hidden.update(change.path for change in found)
                ordinary += found
            elif not any(map(is_git, folders_of(folder))):
                self.left[folder] = IS_REPOSITORY
        return ordinary

    def _destroyed(self, inside: dict[str, Change]) -> Iterator[Change]:
        if any(name.startswith("reftable/") for name in inside):
            self.notes.append(REFTABLE)
        for name, change in inside.items():
            before, after = change.before, change.after
            is_lost = before and (not after or (after.size != before.size and "objects/" in name))
            if name.endswith(".lock"):
                if not before:  # a git that was killed has left it
                    yield change
            elif re.fullmatch(SETTINGS, name) or (re.fullmatch(STORED, name) and is_lost):
                yield change

    # --- Refs ---

    def _refs(self, folder: str, inside: dict[str, Change]) -> Iterator[Change]:
        packed = _packed(_text(f"{folder}/packed-refs"))
        old = _packed(self._before(inside["packed-refs"])) if "packed-refs" in inside else packed
        names = {*inside, *(name for name in old if old[name] != packed.get(name))}
        alive = {"HEAD", "refs/stash", *packed}
        for name in sorted(name for name in names if re.fullmatch(LASTING_REF, name)):
            path, change = f"{folder}/{name}", inside.get(name)
            if change is None and os.path.lexists(path):
                continue
            was = (change and self._before(change).strip()) or old.get(name, "")
            now = _text(path).strip() or packed.get(name, "")
            short = name.split("/", 2)[-1]
            if was and not now and not (change and change.new_file):
                alive.add(name)
                yield self._point(path, was)
                self.notes.append(f"Brought back {short}.")
            elif name.startswith("refs/heads/") and self._can_go_back(folder, change, was, now):
                yield self._point(path, was)
                self.notes.append(f"Put {short} back from {now[:12]} to {was[:12]}.")
            elif now not in ("", was) and self._is_rewound(folder, name, was, now):
                self.notes.append(f"Before the turn, {short} was at {was[:12]}.")
        for name, change in inside.items():
            ref = name.removeprefix("logs/")
            if ref != name and (ref in alive or os.path.isfile(f"{folder}/{ref}")):
                yield from self._reflog(folder, ref, change)

    def _reflog(self, folder: str, ref: str, change: Change) -> Iterator[Change]:
        """The stash is a reflog too. Dropping an entry changes the first word of the next."""
        before, after = change.old_file, change.after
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
        return not re.fullmatch(HASH, now) or not self._reaches(folder, was, now)

    def _can_go_back(self, folder: str, change: Change | None, was: str, now: str) -> bool:
        """Whether a ref is where the turn left it, and no commit depends on its staying there."""
        if not change or was == now or not re.fullmatch(f"{HASH} {HASH}", f"{was} {now}"):
            return False
        if _text(self._after(change)).strip() != now:
            return False
        log = _text(change.path.replace("/refs/heads/", "/logs/refs/heads/"))
        if re.search(r"\tcommit.*\n\Z", log):  # the turn's own, even if it was then pushed
            return False
        going = (path.rpartition("/refs/heads/")[2] for path in (change.path, *self.put_back))
        excluded = (f"--exclude={name}" for name in going)
        return self._reaches(folder, now, was, *excluded, "--branches", "--remotes", "--tags")

    def _reaches(self, folder: str, commit: str, *tips: str) -> bool:
        """Whether the tips lead to the commit. They do not if one of them has been pruned."""
        return self._git(folder, "rev-list", "-1", commit, "--not", *tips, "--") == b""

    # --- What is checked out ---

    def _checkout(
        self, folder: str, inside: dict[str, Change], changes: list[Change]
    ) -> Iterator[Change]:
        """HEAD, the index, and an operation in progress such as a rebase or a merge."""
        if folder not in self.heads or os.path.isdir(f"{folder}/reftable"):
            return
        operation = {name: c for name, c in inside.items() if re.fullmatch(OPERATION_FILES, name)}
        has_begun = any(
            re.fullmatch(OPERATION, name) and not c.before for name, c in operation.items()
        )
        head = self._earlier_head(folder, inside, bool(operation))
        if head:
            yield self._point(f"{folder}/HEAD", head)
        is_back = commit_of(folder, self.put_back) == self.heads[folder]
        if is_back or head or has_begun:
            yield from (change for change in operation.values() if is_back or not change.before)
            yield from self._index(folder, [c for c in changes if c.path == f"{folder}/index"])
        if not is_back and ("logs/HEAD" in inside or "HEAD" in inside):
            self.notes.append(MOVED_HEAD)

    def _earlier_head(self, folder: str, inside: dict[str, Change], has_operation: bool) -> str:
        """What HEAD said before the turn, if it should say that again."""
        change, now = inside.get("HEAD"), _text(f"{folder}/HEAD").strip()
        if not change or _text(self._after(change)).strip() != now:
            return ""
        was = self._before(change).strip()
        if was.startswith(SYMBOLIC):  # the user may have deleted that branch
            is_safe = bool(commit_of(folder, self.put_back | {change.path: was}))
        elif now.startswith(SYMBOLIC):  # a rebase that has moved its branch cannot go on
            tip = commit_of(folder, self.put_back)
            is_safe = all(tip == self._before(inside[name]).strip() for name in REBASED & {*inside})
        else:
            is_safe = has_operation or self._can_go_back(folder, change, was, now)
        if was == now or not is_safe:
            return ""
        self.notes.append(f"Put HEAD back from {_short(now)} to {_short(was)}.")
        return was

    def _index(self, folder: str, changes: list[Change]) -> Iterator[Change]:
        """The index is compared by its entries, since even `git status` writes it."""
        path = f"{folder}/index"
        entries = cache(lambda file: self._git(folder, "ls-files", "-svz", index=file))
        pending = [c for c in changes if entries(self._source(c)) != entries(self._after(c))]
        earliest, file = None, path
        while pending and entries(self._after(pending[-1])) == entries(file):
            earliest = pending.pop()
            file = self._source(earliest)
        if earliest:
            yield Change(path, earliest.before, version_at(path))
        if pending and entries(self._source(pending[0])) != entries(file):
            self.left[path] = CHANGED_BETWEEN if earliest else CHANGED_SINCE

    # --- Reading and making up git's files ---

    def _git(self, folder: str, *arguments: str, index: str | None = None) -> bytes | None:
        """Returns None if git fails."""
        with suppress(GitError):
            if git := Git.of_folder(Path(folder), self.environ):
                return (git if index is None else git.with_index(index)).run(*arguments)
        return None

    def _source(self, change: Change) -> str:
        return self.sources.get(change.before, "") if change.before else ""

    def _after(self, change: Change) -> str:
        """A file that holds what the turn left at the path, if there is one."""
        if change.doubt or not change.after:
            return ""
        return change.path if change.is_current() else self.store.path_of(change.after)

    def _before(self, change: Change) -> str:
        return _text(self._source(change))

    def _point(self, path: str, target: str) -> Change:
        self.put_back[path] = target
        return self._with_text(path, f"{target}\n")

    def _with_text(self, path: str, text: str) -> Change:
        """A change that, taken back, leaves that text there."""
        version = Version(stat.S_IFREG | 0o644, blob=self.store.add_blob(os.fsencode(text)))
        self.sources[version] = self.store.path_of(version)
        return Change(path, version, version_at(path))


def commit_of(folder: str, instead: Mapping[str, str] = {}) -> str:
    """The commit that HEAD is at, if any. `instead` has texts to assume for some files."""
    head = instead.get(f"{folder}/HEAD") or _text(f"{folder}/HEAD").strip()
    if not head.startswith(SYMBOLIC):
        return head
    name = head.removeprefix(SYMBOLIC)
    common = os.path.normpath(os.path.join(folder, _text(f"{folder}/commondir").strip()))
    loose = instead.get(f"{common}/{name}") or _text(f"{common}/{name}").strip()
    return loose or _packed(_text(f"{common}/packed-refs")).get(name, "")


def _short(head: str) -> str:
    return head.removeprefix(f"{SYMBOLIC}refs/heads/") if head.startswith(SYMBOLIC) else head[:12]


def _text(path: str) -> str:
    return os.fsdecode(contents(path) or b"")


def _packed(text: str) -> dict[str, str]:
    return {name: tip for tip, name in re.findall(rf"(?m)^({HASH}) (\S+)$", text)}

"""Remembers one git folder before a command may write to it, and repairs it afterwards."""

import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from minikit.common.git import Git, GitError

# All other folders in a git folder stay read-only.
WRITTEN_FOLDERS = ("objects", "refs", "logs", "lfs", "rr-cache")
FIXED_INSIDE = ("objects/pack", "objects/info", "refs/remotes", "logs/refs/remotes")
# These tell git what to run, or where to find settings and history.
CONTROLS = (
    *("config", "config.worktree", "commondir", "gitdir", "shallow", "hooks", "info", "modules"),
    *("worktrees", "remotes", "branches", "rebase-merge", "rebase-apply", "sequencer"),
)
# Only what exists can be bound. To git, a file with this text is the same as none.
PLACEHOLDERS = {"commondir": b".\n", "config.worktree": b"# A placeholder.\n"}
MAX_REMEMBERED_BYTES = 1_000_000  # a larger object is bound read-only instead
DROPPED_STASH = "DROPPED_STASH"
HASH = r"[0-9a-f]{40,64}"


class Store:
    """One git folder: a repository's, a linked worktree's or a submodule's."""

    def __init__(self, git: Git, all_folders: list[Path], named_by_config: Iterable[Path]) -> None:
        self.git, self.folder = git, git.folder
        self.others = set(all_folders) - {self.folder}
        self.writable, self.fixed = [self.folder], set[Path]()
        self._add_placeholders()
        self._sort_entries(self.folder)
        self.fixed.update(path for path in named_by_config if self.folder in path.parents)
        self.fixed.update(path for name in FIXED_INSIDE if (path := self.folder / name).exists())
        self.links: dict[Path, str] = {}
        self.files: dict[str, bytes] = {}  # loose objects, refs and reflogs
        for path, status in self._entries(self.folder):
            self._remember(path, status)
        self.refs = self._read_refs()

    def _add_placeholders(self) -> None:
        if not (self.folder / "objects").is_dir():
            names = ["config.worktree"]
        else:
            for name in ("hooks", "info", "objects/info", "objects/pack"):
                with suppress(OSError):
                    (self.folder / name).mkdir()
            # With a commondir, git ignores these two settings.
            config = _read(self.folder / "config")
            is_special = re.search(rb"(?i)\bworktree\s*=|\bbare\b(?!\s*=\s*false)", config)
            names = ["config.worktree"] if is_special else list(PLACEHOLDERS)
        for name in names:
            if not os.path.lexists(self.folder / name):
                with suppress(OSError):
                    _put(self.folder / name, PLACEHOLDERS[name])

    def _sort_entries(self, folder: Path) -> None:
        for path in set(folder.iterdir()) - self.others:
            if path.is_symlink():
                continue  # it cannot be bound, so it is compared afterwards
            if any(path in other.parents for other in self.others):
                self.writable.append(path)
                self._sort_entries(path)
            elif folder == self.folder and path.name in WRITTEN_FOLDERS:
                self.writable.append(path)
            elif folder != self.folder or path.is_dir() or path.name in CONTROLS:
                self.fixed.add(path)

    def _entries(self, folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
        """All that the command can change. No link is followed."""
        if not os.access(folder, os.R_OK | os.X_OK):
            folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        for path in list(folder.iterdir()):
            if path not in self.fixed and path not in self.others:
                with suppress(FileNotFoundError):
                    status = path.lstat()
                    yield path, status
                    if stat.S_ISDIR(status.st_mode):
                        yield from self._entries(path)

    def _remember(self, path: Path, status: os.stat_result) -> None:
        name = str(path)[len(str(self.folder)) + 1 :]
        if stat.S_ISLNK(status.st_mode):
            self.links[path] = os.readlink(path)
        elif not stat.S_ISREG(status.st_mode) or name.endswith(".lock"):
            return
        elif name.startswith("objects/") and status.st_size > MAX_REMEMBERED_BYTES:
            self.writable.append(path.parent)
            self.fixed.add(path)
        elif re.match(r"objects/../[0-9a-f]+$|logs/|(HEAD|packed-refs)$", name):
            self.files[name] = _read(path)

    def remove_planted(self) -> Iterator[str]:
        """Also links and pipes, through which the user's git would write elsewhere or hang."""
        aside = self.folder / f"rejected-{secrets.token_hex(4)}"
        self.folder.chmod(self.folder.stat().st_mode | stat.S_IRWXU)
        for name, text in PLACEHOLDERS.items():
            if _read(self.folder / name) == text:
                (self.folder / name).unlink(missing_ok=True)
        planted = [
            path for path, status in self._entries(self.folder) if self._is_new(path, status)
        ]
        for at, path in enumerate(planted):
            if not any(parent in planted for parent in path.parents):
                aside.mkdir(exist_ok=True)
                path.parent.chmod(path.parent.stat().st_mode | stat.S_IRWXU)
                path.rename(aside / f"{at}-{path.name}")
                yield f"Everyday git does not create {path}, so it was moved to {aside}."
        for path, target in self.links.items():
            if not path.is_symlink() and path.parent.resolve() == path.parent:
                path.symlink_to(target)

    def _is_new(self, path: Path, status: os.stat_result) -> bool:
        if stat.S_ISLNK(status.st_mode):
            return self.links.get(path) != os.readlink(path)
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
            return not stat.S_ISSOCK(status.st_mode)  # git's file monitor has one
        if path.parent.name in ("modules", "worktrees") and path.parent.parent == self.folder:
            return path not in self.writable
        is_control = path.name in CONTROLS and path.parent == self.folder
        return (is_control or path in self.links) and path not in self.writable

    def restore_history(self) -> Iterator[str]:
        changed = [name for name, old in self.files.items() if _read(self.folder / name) != old]
        logs = [name for name in changed if name.startswith("logs/")]
        damaged = [name for name in changed if name not in logs and not self._is_sound(name)]
        for name in damaged:
            _put(self.folder / name, self.files[name])
        if damaged:
            yield f"The command damaged {len(damaged)} files in {self.folder}. They were put back."
        yield from self._restore_refs()
        for name in logs:
            yield from self._restore_reflog(name)

    def _is_sound(self, name: str) -> bool:
        """Of a file that has changed. An object never does."""
        text = _read(self.folder / name).decode(errors="replace")
        if name == "HEAD":
            return bool(re.fullmatch(rf"(ref: refs/\S+|{HASH})\n", text))
        lines = rf"(#.*\n)?({HASH} refs/\S+\n(\^{HASH}\n)?)*"
        return name == "packed-refs" and bool(re.fullmatch(lines, text))

    def _read_refs(self) -> dict[str, str]:
        packed = os.fsdecode(_read(self.folder / "packed-refs"))
        refs = {name: value for value, name in re.findall(rf"(?m)^({HASH}) (\S+)$", packed)}
        if (self.folder / "refs").is_dir():
            for path, status in self._entries(self.folder / "refs"):
                if stat.S_ISREG(status.st_mode) and path.suffix != ".lock":
                    refs[str(path.relative_to(self.folder))] = os.fsdecode(_read(path)).strip()
        return refs

    def _restore_refs(self) -> Iterator[str]:
        """Everyday git only moves a branch forward, or deletes one that is merged."""
        now = self._read_refs()
        for name, old in self.refs.items():
            new = now.get(name)
            if new == old or name == "refs/stash" or not re.fullmatch(HASH, old):
                continue
            if new is None and name.startswith("refs/heads/") and self._reaches("--all", old):
                continue
            if new and re.fullmatch(HASH, new) and self._reaches(new, new):
                if self._reaches(new, old):
                    continue
                # The user may have moved it in another terminal, so both are kept.
                kept = f"refs/heads/rescued-{old[:12]}"
                _put(self.folder / kept, f"{old}\n".encode())
                yield f"{name} was moved off its commit, which is now kept as {kept}."
            else:
                _put(self.folder / name, f"{old}\n".encode())
                yield f"The command removed {name}. It was put back."

    def _reaches(self, tip: str, commit: str) -> bool:
        with suppress(GitError):
            return not self.git.run("rev-list", "-1", commit, "--not", tip, "--")
        return False

    def _restore_reflog(self, name: str) -> Iterator[str]:
        old, new = self.files[name], _read(self.folder / name)
        ref = name.removeprefix("logs/")
        if ref == "refs/stash":
            yield from self._keep_dropped_stashes(old, new)
        elif not new.startswith(old) and ("/" not in ref or ref in self._read_refs()):
            known = set(old.splitlines(keepends=True))
            added = [line for line in new.splitlines(keepends=True) if line not in known]
            _put(self.folder / name, old + b"".join(added))
            yield f"The command shortened the reflog of {ref}. It was put back."

    def _keep_dropped_stashes(self, old: bytes, new: bytes) -> Iterator[str]:
        """A hook's `stash drop` looks like the command's own `stash pop`, so both are kept."""
        kept = set(re.findall(rb"(?m)^\w+ (\w+)", new))
        entries = re.findall(rb"(?m)^(\w+ (\w+) .*\n)", old)
        dropped = [(line, commit) for line, commit in entries if commit not in kept]
        if dropped:
            log = f"logs/{DROPPED_STASH}"
            _put(self.folder / log, self.files.get(log, b"") + b"".join(e[0] for e in dropped))
            _put(self.folder / DROPPED_STASH, dropped[-1][1] + b"\n")
        if len(dropped) > 1:
            yield f"{len(dropped)} stashes were dropped. `git reflog {DROPPED_STASH}` lists them."


def _read(path: Path) -> bytes:
    """Empty unless it is a plain file."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            return path.read_bytes()
    return b""


def _put(path: Path, content: bytes) -> None:
    """Whatever stands in the way is renamed."""
    suffix = f".{secrets.token_hex(4)}.lock"  # git passes over such names
    folder = next(parent for parent in path.parents if parent.exists())
    for obstacle in [path] if path.is_dir() else [] if folder.is_dir() else [folder]:
        obstacle.rename(f"{obstacle}{suffix}")
    if folder.is_dir() and not os.access(folder, os.W_OK):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(f"{path}.new{suffix}")
    draft.write_bytes(content)
    draft.replace(path)

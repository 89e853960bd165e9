"""Opens `.git` to one command of everyday git, and keeps safe what its hooks could harm.

Hooks and filters run the project's code, so the command is not trusted. Whatever everyday git never
changes is bound read-only. The rest is remembered beforehand, and put back if it goes missing.
"""

import asyncio
import os
import re
import secrets
import shutil
import stat
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from minikit.common.fence import OPEN, Fence
from minikit.common.git import MAX_SUBMODULE_DEPTH, Git, GitError, config_names_programs
from minikit.common.paths import common_folder, home, repository_root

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
PROGRAM_SETTING = re.compile(
    r"alias\..*|pager\..*|.*\.(fsmonitor|editor|pager|\w*command|askpass|helper|program|external"
    r"|textconv|driver|clean|smudge|process|cmd|difffilter)"
)
HASH = r"[0-9a-f]{40,64}"


@dataclass
class Mounts:
    # Bind each, in this order, even if it is inside another: a mount point cannot be renamed.
    writable: list[Path] = field(default_factory=list)
    unwritable: list[Path] = field(default_factory=list)  # then bind these read-only
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # filled when the block ends


@asynccontextmanager
async def opened(
    project_folder: Path,
    environ: Mapping[str, str],
    writable: Sequence[Path] = (),
    fence: Fence = OPEN,
) -> AsyncIterator[Mounts]:
    """Every process of the command must have ended before the block does.

    `writable` names any other folders that commands can change. Git is not taken from those.
    """
    guard = await fence.to_thread(_Guard, project_folder, environ, writable)
    try:
        yield guard.mounts
    finally:
        await asyncio.shield(fence.to_thread(guard.close))


class _Guard:
    def __init__(self, project: Path, environ: Mapping[str, str], writable: Sequence[Path]) -> None:
        self.root = repository_root(project) or project
        self.environ = _with_trusted_path(environ, [self.root, *writable])
        self.git = _git_at(self.root, self.environ)
        self.mounts = Mounts(variables=_variables(environ, self.git))
        self.stores: list[_Store] = []
        self.repositories = set(_repositories(self.root, self.environ))
        if self.git:
            stores = [self.git, *self.git.submodule_stores()]
            if (common := common_folder(self.git.folder).resolve()) != self.git.folder:
                stores.append(replace(self.git, folder=common))
            folders = [git.folder for git in stores]
            self.stores = [_Store(git, folders) for git in stores]
        self.mounts.writable = sorted({path for store in self.stores for path in store.writable})
        self.mounts.unwritable = sorted({path for store in self.stores for path in store.fixed})

    def close(self) -> None:
        # In this order, so that git runs here only once nothing planted is left.
        steps = [store.remove_planted for store in self.stores]
        steps += [store.restore_history for store in self.stores]
        for step in (*steps, self._disable_new_repositories):
            try:
                self.mounts.notes += step()
            except (OSError, GitError) as error:
                self.mounts.notes.append(f"The repository could not be fully checked: {error}")

    def _disable_new_repositories(self) -> Iterator[str]:
        """Even `git status` enters a nested repository once it is added, and obeys its config."""
        for root in _repositories(self.root, self.environ):
            if root not in self.repositories and (config_names_programs(root) or _has_hooks(root)):
                moved = (root / ".git").rename(root / f".git-disabled-{secrets.token_hex(4)}")
                yield f"The repository in {root} names programs to run. Its .git is now {moved}."


class _Store:
    """One git folder: a repository's, a linked worktree's or a submodule's."""

    def __init__(self, git: Git, all_folders: list[Path]) -> None:
        self.git, self.folder = git, git.folder
        self.others = set(all_folders) - {self.folder}
        self.writable, self.fixed = [self.folder], set[Path]()
        self._add_placeholders()
        self._sort_entries(self.folder)
        self.fixed.update(path for path in _named_by_config(git, []) if self.folder in path.parents)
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


def _with_trusted_path(environ: Mapping[str, str], writable: Iterable[Path]) -> dict[str, str]:
    tops = [folder.resolve() for folder in writable]
    places = [
        place
        for place in environ.get("PATH", os.defpath).split(os.pathsep)
        if not any(
            Path(os.path.realpath(path)).is_relative_to(top)
            for path in (place, f"{place}/git")
            for top in tops
        )
    ]
    return {**environ, "PATH": os.pathsep.join(filter(os.path.isabs, places))}


def _git_at(root: Path, environ: Mapping[str, str]) -> Git | None:
    git = Git.at(root, environ)
    if git is None:
        return None
    more = {name: value for name, value in environ.items() if name.startswith("GIT_CONFIG_")}
    return replace(git, folder=git.folder.resolve(), environ={**git.environ, **more})


def _variables(environ: Mapping[str, str], git: Git | None) -> dict[str, str]:
    variables = {name: "" for name in environ if name.startswith("BASH_FUNC_")}
    variables |= {"BASH_ENV": "", "GIT_EDITOR": "true"}
    if git:
        # Git's own folder hides no other program, so hooks still find the project's tools.
        folder = os.path.dirname(git.program)
        with suppress(GitError):
            own = os.fsdecode(git.run("--exec-path")).strip()
            folder = own if shutil.which("git", path=own) else folder
        variables["PATH"] = os.pathsep.join([folder, environ.get("PATH", os.defpath)])
    count = environ.get("GIT_CONFIG_COUNT", "")
    at = int(count) if count.isdecimal() else 0
    for key, value in (("gc.auto", "0"), ("maintenance.auto", "false")):
        variables |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value}
        at += 1
    return variables | {"GIT_CONFIG_COUNT": str(at)}


def always_unwritable(
    project_folder: Path, environ: Mapping[str, str], watched: list[Path] | None = None
) -> tuple[Path, ...]:
    """The paths in the working tree through which the user's git runs programs.

    Ask before each command. Git runs only after its config or index has changed. A path that git
    would use if it existed is created empty, so that it can be bound. The paths on which the
    answer depends are added to `watched`.
    """
    watched = [] if watched is None else watched
    top = repository_root(project_folder)
    environ = _with_trusted_path(environ, [top]) if top else environ
    outer = _git_at(top, environ) if top else None
    if top is None or outer is None:
        return ()
    paths: set[Path] = set()
    for root in _repositories(top, environ):
        paths.add(root / ".git")
        if git := _git_at(root, environ):
            paths.update([git.folder, *_named_by_config(git, watched)])
            watched += [root / ".git", git.folder, git.folder / "index"]
            for link in _gitlinks(git):
                watched += [link, link / ".git"]
                if not os.path.lexists(link / ".git"):
                    paths.add(_created(link, git, is_folder=True))
    watched += paths
    real = {path.resolve() for path in paths if path.exists()}
    stores = (outer.folder, common_folder(outer.folder).resolve())  # `opened` sees to these
    inside = (path for path in real if top.resolve() in path.parents)
    return tuple(sorted(path for path in inside if not any(map(path.is_relative_to, stores))))


def _repositories(root: Path, environ: Mapping[str, str], depth: int = 0) -> Iterator[Path]:
    """The top of this working tree, and of each that git would enter from it."""
    if os.path.lexists(root / ".git") and depth <= MAX_SUBMODULE_DEPTH:
        yield root
        git = _git_at(root, environ)
        for link in _gitlinks(git) if git else ():
            yield from _repositories(link, environ, depth + 1)


def _has_hooks(root: Path) -> bool:
    """Or had hooks or settings that the sandbox has already put aside."""
    found = [*root.glob(".git/hooks/*"), *root.glob(".git/*.blocked-*")]
    return any(path.suffix != ".sample" for path in found)


# What git printed, with the files that it depends on and their state at the time.
_answers: dict[tuple[object, ...], tuple[list[Path], list[object], str]] = {}


def _ask(git: Git, arguments: tuple[str, ...], sources: list[Path]) -> str:
    key = (git.folder, arguments, *git.environ.items())
    if (known := _answers.get(key)) and _states(known[0]) == known[1]:
        return known[2]
    states = _states(sources)
    try:
        answer = os.fsdecode(git.run(*arguments))
    except GitError:
        return known[2] if known else ""
    origins = [git.root / name for name in set(re.findall(r"(?:^|\0)file:([^\0]+)", answer))]
    _answers[key] = (sources + origins, states + _states(origins), answer)
    return answer


def _states(paths: list[Path]) -> list[object]:
    statuses = [path.stat() if os.path.exists(path) else None for path in paths]
    return [status and (status.st_ino, status.st_ctime_ns, status.st_size) for status in statuses]


def _gitlinks(git: Git) -> list[Path]:
    listing = _ask(git, ("ls-files", "--stage", "-t", "-z"), [git.folder / "index"])
    names = re.findall(r"\0[^S] 160000 \w+ \d\t([^\0]+)", f"\0{listing}")
    real = git.root.resolve()
    links = [real / name for name in names]
    return [link for link in links if os.path.realpath(link) == str(link) and link != real]


def _named_by_config(git: Git, watched: list[Path]) -> Iterator[Path]:
    """Included files, folders of hooks, the targets of linked hooks, and scripts."""
    common, user = common_folder(git.folder), home(git.environ)
    sources = [common / "config", git.folder / "HEAD", user / ".gitconfig"]
    listing = _ask(git, ("config", "--list", "--show-origin", "-z"), sources)
    hooks = [common / "hooks"]
    watched += sources
    watched += {git.root / name for name in re.findall(r"(?:^|\0)file:([^\0]+)", listing)}
    for origin, key, value in re.findall(r"file:([^\0]+)\0([^\n\0]+)\n([^\0]+)", listing):
        name = re.sub(r"^~(?=/)", lambda _: str(user), value)
        if re.fullmatch(r"include(if\..*)?\.path", key):
            watched.append(included := (git.root / origin).parent / name)
            yield _created(included, git, is_folder=False)
        elif key == "core.hookspath":
            watched.append(git.root / name)
            folder = _created(git.root / name, git, is_folder=True)
            hooks += [folder, folder.parent] if folder.name == "_" else [folder]  # as husky has it
        elif PROGRAM_SETTING.fullmatch(key):
            words = [git.root / word for word in re.findall(r"[^\s!'\";|&]+", name)]
            watched += words
            yield from (path.resolve() for path in words if os.path.isfile(path))
    watched += hooks
    for folder in filter(os.path.isdir, hooks):
        yield folder.resolve()
        links = [path for path in folder.iterdir() if path.is_symlink()]
        watched += links
        yield from (path.resolve() for path in links if os.path.exists(path))


def _created(path: Path, git: Git, is_folder: bool) -> Path:
    real = Path(os.path.realpath(path))
    if git.root.resolve() in real.parents and not real.exists():
        with suppress(OSError):
            real.parent.mkdir(parents=True, exist_ok=True)
            real.mkdir() if is_folder else real.touch()
    return real

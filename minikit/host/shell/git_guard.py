"""Opens `.git` to one command of everyday git, and keeps safe what its hooks could harm.

Hooks and filters run the project's code, so the command is not trusted. Whatever everyday git never
changes is bound read-only. The rest is remembered beforehand, and put back if it goes missing:
see `git_store`.
"""

import asyncio
import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from minikit.common.fence import OPEN, Fence
from minikit.common.git import (
    MAX_SUBMODULE_DEPTH,
    Git,
    GitError,
    config_names_programs,
    with_trusted_path,
)
from minikit.common.paths import common_folder, home, repository_root

PROGRAM_SETTING = re.compile(
    r"alias\..*|pager\..*|.*\.(fsmonitor|editor|pager|\w*command|askpass|helper|program|external"
    r"|textconv|driver|clean|smudge|process|cmd|difffilter)"
)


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
        from minikit.host.shell.git_store import Store

        self.root = repository_root(project) or project
        self.environ = with_trusted_path(environ, [self.root, *writable])
        self.git = _git_at(self.root, self.environ)
        self.mounts = Mounts(variables=_variables(environ, self.git))
        self.stores: list[Store] = []
        self.repositories = set(_repositories(self.root, self.environ))
        if self.git:
            stores = [self.git, *self.git.submodule_stores()]
            if (common := common_folder(self.git.folder).resolve()) != self.git.folder:
                stores.append(replace(self.git, folder=common))
            folders = [git.folder for git in stores]
            self.stores = [Store(git, folders, _named_by_config(git, [])) for git in stores]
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
    environ = with_trusted_path(environ, [top]) if top else environ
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
    if " 160000 " not in listing:  # much quicker than the search, in a large index
        return []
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

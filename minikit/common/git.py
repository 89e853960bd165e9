"""What the agent needs to know of git, without running anything that a repository names."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from minikit.common.paths import common_folder, git_folder, home, is_within, repository_root

# Settings by which even `git status` or `git diff` runs a program, or reads more settings.
RUNS_PROGRAMS = r"""(?ix) \[ \s* (include | filter | gpg | pager)
  | \b (fsmonitor | external | textconv | command | pager | promisor | partialclone | showsignature)
    \s* =
"""
MAX_SUBMODULE_DEPTH = 5
TIMEOUT_SECONDS = 60
INHERITED = ("HOME", "PATH", "XDG_CONFIG_HOME")  # enough to find the user's own ignore rules
GUARDS = {
    "GIT_ALLOW_PROTOCOL": "",  # for a git too old to know the next
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "LC_ALL": "C",
}
RUN_BY_HOST = ("git", "rg", "llama-server")


class GitError(Exception):
    pass


def find_git(environ: Mapping[str, str]) -> str | None:
    return shutil.which("git", path=os.pathsep.join(_absolute_places(environ)))


def with_trusted_path(environ: Mapping[str, str], writable: Iterable[Path]) -> dict[str, str]:
    """Its PATH leads to no program that a command could have written, as in the project's .venv."""
    # A folder that holds the system's own programs, such as /, would leave none.
    tops = [top for top in map(os.path.realpath, writable) if not is_within("/usr/bin", [top])]

    def is_trusted(place: str) -> bool:
        links = filter(os.path.islink, (f"{place}/{name}" for name in RUN_BY_HOST))
        return not any(is_within(os.path.realpath(path), tops) for path in (place, *links))

    return {**environ, "PATH": os.pathsep.join(filter(is_trusted, _absolute_places(environ)))}


def with_users_path(environ: Mapping[str, str], writable: Iterable[Path]) -> dict[str, str]:
    """As `with_trusted_path`, but a start in the home keeps the user's own programs."""
    projects = [top for top in writable if not home(environ).is_relative_to(top)]
    return with_trusted_path(environ, projects)


def _absolute_places(environ: Mapping[str, str]) -> Iterator[str]:
    """A relative entry of PATH would find a program in the project."""
    return filter(os.path.isabs, environ.get("PATH", os.defpath).split(os.pathsep))


class Git(NamedTuple):
    """Runs git in one repository, which no variable or setting can point elsewhere.

    It is safe only for commands that read neither the working tree's files nor a submodule.
    `status` and `diff`, for instance, would run the repository's filters.
    """

    program: str
    root: Path
    folder: Path
    environ: Mapping[str, str]

    @classmethod
    def at(cls, root: Path, environ: Mapping[str, str]) -> Self | None:
        """None if there is no git, or `root` is not the top of a working tree."""
        with suppress(OSError, ValueError):
            folder = git_folder(root)
            if (folder / "HEAD").exists() and (git := cls.of_folder(folder, environ)):
                return git._replace(root=root)
        return None

    @classmethod
    def around(cls, folder: Path, environ: Mapping[str, str]) -> Self | None:
        """The repository that a folder is in, if any."""
        root = repository_root(folder)
        return cls.at(root, environ) if root else None

    @classmethod
    def of_folder(cls, folder: Path, environ: Mapping[str, str]) -> Self | None:
        """For commands that need no working tree."""
        program = find_git(environ)
        inherited = {name: environ[name] for name in INHERITED if name in environ}
        return cls(program, folder, folder, inherited | GUARDS) if program else None

    def run(
        self, *arguments: str, feed: bytes = b"", timeout: float = TIMEOUT_SECONDS, ok: int = 0
    ) -> bytes:
        """It blocks. `ok` is an exit code besides 0 that is no failure."""
        where = [f"--git-dir={self.folder}", f"--work-tree={self.root}"]
        try:
            done = subprocess.run(
                [self.program, "--no-pager", *where, "-c", "core.fsmonitor=", *arguments],
                cwd=self.root,
                env=self.environ,
                input=feed,
                capture_output=True,
                timeout=timeout,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} took over {timeout} seconds") from None
        except OSError as error:
            raise GitError(f"git did not start: {error.strerror}") from error
        if done.returncode not in (0, ok):
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise GitError(f"git {arguments[0]} failed: {reason}")
        return done.stdout

    def text(
        self, *arguments: str, feed: Iterable[str] = (), timeout: int = TIMEOUT_SECONDS
    ) -> str:
        """The output, which is empty if git fails. `feed` has the lines of the input."""
        with suppress(GitError, ValueError):
            lines = os.fsencode("".join(f"{line}\n" for line in feed))
            return os.fsdecode(self.run(*arguments, feed=lines, timeout=timeout))
        return ""

    def names(self, *arguments: str) -> list[str]:
        """The entries of the output of a command that is given -z."""
        return os.fsdecode(self.run(*arguments)).split("\0")[:-1]

    def commit(self, name: str) -> str | None:
        """The hash of the commit that a name stands for, if it stands for one."""
        found = self.text("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return found.strip() or None

    def with_index(self, index: str | Path) -> Self:
        return self._replace(environ={**self.environ, "GIT_INDEX_FILE": str(index)})


def by_repository(paths: Iterable[str], environ: Mapping[str, str]) -> list[tuple[Git, list[str]]]:
    """Groups files by their nearest repository, and leaves out those that are in none."""
    root_of = cache(lambda folder: repository_root(Path(folder)))
    groups: dict[Path, list[str]] = {}
    for path in paths:
        if root := root_of(os.path.dirname(path)):
            groups.setdefault(root, []).append(path)
    return [(git, group) for root, group in groups.items() if (git := Git.at(root, environ))]


def config_names_programs(cwd: Path) -> bool:
    """Whether a command that only reads could run a program of the repository's choosing."""
    root = repository_root(cwd)
    if any((folder / "HEAD").exists() for folder in (cwd, *cwd.parents) if folder != root):
        return True  # a bare repository can come in with a clone, config and all
    try:
        return root is not None and _names_programs(root, MAX_SUBMODULE_DEPTH)
    except (OSError, ValueError):
        return True


def _names_programs(root: Path, depth: int) -> bool:
    own = git_folder(root)
    common = common_folder(own)
    files = [common / "config", *own.glob("config.worktree")]
    config = "\n".join(path.read_text(errors="replace") for path in files)
    if depth == 0 or re.search(RUNS_PROGRAMS, config):
        return True
    if any((common / name).resolve() != root for name in _values("worktree", config)):
        return True  # it would show files from elsewhere
    hooks = [common / "hooks", *(root / name for name in _values("hookspath", config))]
    if any((folder / "post-index-change").exists() for folder in hooks):
        return True
    listing = root / ".gitmodules"
    names = _values("path", listing.read_text(errors="replace")) if listing.exists() else []
    submodules = ((root / name).resolve() for name in names if (root / name / ".git").exists())
    return any(_names_programs(submodule, depth - 1) for submodule in submodules)


def _values(key: str, config: str) -> list[str]:
    return [value.strip() for value in re.findall(rf'\b{key}\s*=\s*"?([^"\n]*)', config, re.I)]

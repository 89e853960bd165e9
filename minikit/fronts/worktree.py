"""--worktree: a git worktree and a branch for one piece of work, placed as Claude Code does."""

import fcntl
import filecmp
import os
import re
import secrets
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minikit.common.files import files_under
from minikit.common.git import Git, GitError, with_trusted_path
from minikit.common.paths import WORKTREES, is_cache, main_tree_of, repository_root
from minikit.fronts.wording import write_to
from typedefs import SetupError

NAME = r"(?a)[A-Za-z0-9][\w-]*(\.[\w-]+)*"
MAX_NAME_LENGTH = 64
# Their values may be paths, which the user meant from where the command was typed.
PATH_FLAGS = (
    *("settings", "env_file", "json_schema", "resume", "mcp_config", "add_dir", "plugin_dir"),
    *("agents", "system_prompt_file", "append_system_prompt_file"),
)


@contextmanager
def in_worktree(flags: Namespace, cwd: Path) -> Iterator[None]:
    """Makes it the current folder, and afterwards removes it or says where it is."""
    if flags.worktree == "" and (flags.continue_ or flags.resume == ""):
        raise SetupError("A new worktree has no conversation to continue. Give --worktree a name.")
    name = flags.worktree or secrets.token_hex(3)
    if not re.fullmatch(NAME, name) or len(name) > MAX_NAME_LENGTH:
        raise SetupError(
            f"{name[:80]!r} cannot name a worktree. Use up to {MAX_NAME_LENGTH} letters, "
            "digits, dots, dashes and underscores. A prompt goes before --worktree."
        )
    root = repository_root(cwd)
    top = main_tree_of(root or cwd)
    main = Git.at(top, with_trusted_path(os.environ, [top]))
    if root is None or main is None:
        raise SetupError("--worktree needs git, and a folder that is in a git repository.")
    _anchor_paths(flags, cwd)
    try:
        worktree = Worktree(name, main)
        folder = worktree.path / cwd.relative_to(root)
        os.chdir(folder if folder.is_dir() else worktree.path)
    except (OSError, GitError) as error:
        raise SetupError(f"Cannot make the worktree {name}: {error}") from error
    write_to(sys.stderr, f"[WORKTREE: {worktree.path}]\n")
    try:
        yield
    finally:
        write_to(sys.stderr, f"{worktree.leave()}\n")


class Worktree:
    def __init__(self, name: str, main: Git) -> None:
        """It is added to the repository, unless it is there already."""
        self.name = name
        self.branch = f"worktree-{name}"
        self.path = main.root / WORKTREES / name
        self._main = main
        self._start: list[str] = []  # the commit that this run made the branch at, if it did
        if self.path.resolve() != self.path:
            raise GitError(f"{self.path} is behind a link.")
        if not (self.path / ".git").exists():
            self._add()
            self._copy_included()
        if (own := Git.at(self.path, main.environ)) is None:
            raise GitError(f"{self.path} has lost its repository. Try git worktree repair.")
        self._own = own
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)  # as every run in the worktree does

    def leave(self) -> str:
        """Returns what the user should be told."""
        try:
            os.chdir(self._main.root)
            reason = self._reason_to_keep()
            if reason is None:
                self._main.run("worktree", "remove", str(self.path))
                with suppress(GitError):  # it may be checked out elsewhere by now
                    self._main.run("branch", "-D", self.branch)
                return f"The worktree {self.name} had no changes, and was removed."
        except (OSError, GitError) as error:
            reason = str(error)
        finally:
            os.close(self._lock)
        return (
            f"The worktree is kept ({reason}): {self.path}, branch {self.branch}.\n"
            f"To carry on there: mini-agent --worktree {self.name} -c"
        )

    def _add(self) -> None:
        head = self._main.commit("HEAD")
        if head is None:
            raise GitError("the repository has no commit yet. Make one first.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), (self.path.parent / ".gitignore").open("x") as file:
            file.write("*\n")  # which covers this file too
        if self._main.commit(f"refs/heads/{self.branch}"):
            with suppress(GitError):  # git still lists a worktree whose folder was deleted
                self._main.run("worktree", "remove", str(self.path))
            arguments = [str(self.path), self.branch]
        else:
            arguments = ["-b", self.branch, str(self.path), head]
            self._start = [head]
        # The user's own git, with no time limit: a checkout may need filters and the network.
        done = subprocess.run(
            [self._main.program, "worktree", "add", "--quiet", *arguments],
            cwd=self._main.root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise GitError(" ".join(done.stderr.decode(errors="replace").split()))

    def _copy_included(self) -> None:
        """Copies the files that git ignores and that .worktreeinclude names."""
        main = self._main
        if not (main.root / ".worktreeinclude").is_file():
            return
        named = main.run("ls-files", "-zoi", "--exclude-from=.worktreeinclude")
        ignored = main.run("check-ignore", "-z", "--stdin", feed=named, ok=1)
        for name in os.fsdecode(ignored).split("\0")[:-1]:
            copy = self.path / name
            # A name that ends in a slash is another repository, or a worktree.
            if not name.endswith("/") and copy.resolve() == copy and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(main.root / name, copy, follow_symlinks=False)

    def _is_copy(self, path: str) -> bool:
        """Whether the main tree has the same, so that nothing is lost with it."""
        original = self._main.root / os.path.relpath(path, self.path)
        if os.path.islink(path):
            return original.is_symlink() and os.readlink(path) == os.readlink(original)
        return original.is_file() and filecmp.cmp(path, original, shallow=False)

    def _reason_to_keep(self) -> str | None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "another run is using it"
        if self._own.run("status", "--porcelain", "-unormal", "--ignore-submodules=dirty"):
            return "it has uncommitted changes"
        for name in self._own.names("ls-files", "-zoi", "--exclude-standard", "--directory"):
            path = str(self.path / name)
            files = files_under([path]) if name.endswith("/") else [path]
            if not is_cache(path) and not all(map(self._is_copy, files)):
                return f"it has files that git ignores, such as {name}"
        tips = ["HEAD", *filter(None, [self._main.commit(f"refs/heads/{self.branch}")])]
        old = filter(None, [*self._start, self._main.commit("HEAD")])
        if self._own.run("rev-list", "-n1", *tips, "--not", *old, "--"):
            return "it has new commits"
        return None


def _anchor_paths(flags: Namespace, cwd: Path) -> None:
    def anchored(text: str) -> str:
        return str(cwd / text) if text and os.path.exists(cwd / text) else text

    for name in PATH_FLAGS:
        if value := getattr(flags, name):
            is_list = isinstance(value, list)
            setattr(flags, name, [*map(anchored, value)] if is_list else anchored(value))

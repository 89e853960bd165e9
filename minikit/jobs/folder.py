"""A job's folder: its copy of the user's files, its patch, and its passing between attempts.

All of it blocks. The patch comes from a git store of our own, beside the copy. So it does not
matter what the job does with the copy's git, and no program that the project's git settings name
is ever run.

An attempt whose worker is frozen or cut off still has files open, and its commands still run. So
the next one puts fresh copies in their places, under the same names. What the old one then writes
goes to files that nobody reads.
"""

import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from minikit.common.files import remove_tree
from minikit.common.git import GUARDS, Git, GitError, find_git
from minikit.common.paths import repository_root
from typedefs import Changes, Outcome, SetupError

START = "refs/start"  # the tree of the copy as it was made
# Bytes go in and out as they are, whatever the project's .gitattributes say.
ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !diff\n"
NEVER_NEW = "__pycache__/\n**/.claude/settings.local.json*\n"
AUTHOR = ("-c", "user.name=mini-agent", "-c", "user.email=mini-agent@localhost")


def copy_tree(source: Path, target: Path, leaving: Collection[Path] = ()) -> None:
    """It never follows a link, not even one that a command swaps in meanwhile."""
    target.mkdir()
    for top, folders, files, descriptor in os.fwalk(source):
        here = Path(top)
        there = target / here.relative_to(source)
        for name in [*folders, *files]:
            is_wanted = here / name not in leaving and not _ties_to_original(here / name, source)
            with suppress(FileNotFoundError):  # it was deleted meanwhile
                if is_wanted and _copy_entry(name, descriptor, there / name):
                    continue
            if name in folders:
                folders.remove(name)


def _copy_entry(name: str, folder: int, target: Path) -> bool:
    """Whether it is a folder to go into. Sockets, pipes and devices are left out."""
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        target.mkdir()
        return True
    if stat.S_ISLNK(status.st_mode):
        target.symlink_to(os.readlink(name, dir_fd=folder))
    elif stat.S_ISREG(status.st_mode):
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with open(descriptor, "rb") as reader, target.open("xb") as writer:
            shutil.copyfileobj(reader, writer)
        target.chmod(status.st_mode & 0o777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    return False


def _ties_to_original(path: Path, source: Path) -> bool:
    """Through these, git in the copy would reach the user's repository, or wait for its locks."""
    if path.parent.name == ".git":
        return path.name in ("worktrees", "commondir") or path.suffix == ".lock"
    if path.name != ".git":
        return False
    if path.is_symlink() or not path.is_file():
        return path.is_symlink()
    named = path.read_text(errors="replace").removeprefix("gitdir:").strip()
    place = Path(os.path.normpath(path.parent / named))
    return os.path.isabs(named) or not place.is_relative_to(source) or "worktrees" in place.parts


class Copy:
    def __init__(self, files: Path, store: Path, environ: Mapping[str, str]) -> None:
        self.files = files
        program = find_git(environ)
        if program is None:
            raise SetupError("Jobs need git, to make their patches. Install it.")
        kept = {name: environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in environ}
        plain = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        self._git = Git(program, files, store, kept | GUARDS | plain)

    def make(self, source: Path, leaving: Collection[Path]) -> None:
        copy_tree(source, self.files, leaving)
        git, own = self._git, replace(self._git, folder=self.files / ".git")
        git.run("init", "--quiet", "--template=")
        git.run("config", "--unset", "core.worktree")
        (git.folder / "info").mkdir()
        (git.folder / "info/attributes").write_text(ATTRIBUTES)
        (git.folder / "info/exclude").write_text(NEVER_NEW + _own_excludes(own.folder))

        names = set(self._unignored(git))
        with suppress(GitError):  # a file that git tracks counts even if a pattern ignores it
            names.update(_names(_with_index(git, own.folder / "index").run("ls-files", "-z")))
        git.run("update-ref", START, self._tree_of(git, names))

        if not own.folder.exists():  # or the job's git would find a repository above the copy
            own.run("init", "--quiet", "--template=", "--initial-branch=main")
            self._tree_of(own, names)
            own.run(*AUTHOR, "commit", "--quiet", "--allow-empty", "-m", "The folder as submitted")
        if not (own.folder / "config").is_symlink():
            with suppress(GitError):
                git.run("config", "--file", str(own.folder / "config"), "--unset", "core.worktree")

    def write_patch(self, target: Path, prefix: str) -> Changes:
        """`prefix` leads from the top of the user's repository to their folder."""
        index = target.with_suffix(".index")  # its own, since a lost attempt may be at this too
        git = _with_index(self._git, index)
        try:
            at_start = _names(git.run("ls-tree", "-r", "-z", "--name-only", START))
            tree = self._tree_of(git, {*at_start, *self._unignored(git)})
        finally:
            index.unlink(missing_ok=True)
        compare = partial(git.run, "diff-tree", "-r", "--no-renames", START, tree)
        patch = compare("--binary", f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}")
        with target.open("wb") as file:
            file.write(patch)
            file.flush()
            os.fsync(file.fileno())
        fields = _names(compare("--name-status", "-z"))
        changed = list(zip(fields[::2], fields[1::2], strict=True))
        added, modified, deleted = (
            [name for letter, name in changed if letter in letters] for letters in ("A", "MT", "D")
        )
        return Changes(True, added, modified, deleted)

    def _unignored(self, git: Git) -> Iterator[str]:
        """Git names a repository within, such as a submodule, and leaves its files to us."""
        git = _with_index(git, git.folder / "no-index")
        for name in _names(git.run("ls-files", "-z", "--others", "--exclude-standard")):
            if name.endswith("/"):
                inner = self._unignored(replace(git, root=git.root / name))
                yield from (name + each for each in inner)
            else:
                yield name

    def _tree_of(self, git: Git, names: Collection[str]) -> str:
        present = [os.fsencode(name) + b"\0" for name in sorted(names) if self._holds(name)]
        git.run("update-index", "--add", "--remove", "-z", "--stdin", feed=b"".join(present))
        return git.run("write-tree").decode().strip()

    def _holds(self, name: str) -> bool:
        path = self.files / name
        return os.path.realpath(path.parent) == str(path.parent) and (
            path.is_symlink() or path.is_file()
        )


def _with_index(git: Git, index: Path) -> Git:
    return replace(git, environ={**git.environ, "GIT_INDEX_FILE": str(index)})


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _own_excludes(git_folder: Path) -> str:
    path = git_folder / "info/exclude"
    return path.read_text(errors="replace") if path.resolve() == path and path.is_file() else ""


class JobFolder:
    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self.path = path
        self.files = path / "project"
        self.transcripts = path / "transcripts"
        self._environ = environ

    @property
    def _copy(self) -> Copy:
        return Copy(self.files, self.path / "start.git", self._environ)

    def make(self, source: Path, leaving: Collection[Path]) -> None:
        try:
            self.transcripts.mkdir(0o700, parents=True)
            self._copy.make(source, leaving)
            inner = source.relative_to(repository_root(source) or source)
            (self.path / "prefix").write_text("".join(f"{part}/" for part in inner.parts))
        except (OSError, GitError) as error:
            self.remove()
            raise SetupError(f"Cannot copy {source} for the job: {error}.") from error

    def remove(self) -> None:
        remove_tree(self.path)

    def conclude(self, outcome: Outcome) -> tuple[Outcome, str]:
        """Write a patch under a new name. Gives the outcome with its changes, and that name."""
        patch = self.path / f"{uuid.uuid4().hex}.patch"
        try:
            changes = self._copy.write_patch(patch, (self.path / "prefix").read_text())
        except (OSError, GitError, SetupError) as error:
            text = f"{outcome.text}\n\nNo patch could be made of {self.files}: {error}".strip()
            return replace(outcome, status="failed", text=text, reason="no_patch"), ""
        return replace(outcome, changes=changes), patch.name

    def latest_transcript(self) -> Path | None:
        """None until it has a line."""
        paths = self.transcripts.glob("*.jsonl")
        latest = max(paths, key=lambda path: path.stat().st_mtime, default=None)
        return latest if latest and latest.stat().st_size else None

    # --- From one attempt to the next ---

    def _staging(self, attempt: int) -> Path:
        """Whatever an attempt puts in place passes through here, so moving this stops it."""
        return self.path / f"attempt-{attempt}"

    def begin(self, attempt: int) -> None:
        """Check the lease after this, and before any of the rest."""
        self._staging(attempt).mkdir()
        for earlier in range(1, attempt):
            with suppress(FileNotFoundError):
                self._staging(earlier).rename(self.path / f"ended-{earlier}")

    def take_over(self, attempt: int) -> None:
        staging = self._staging(attempt)
        self.detach_transcripts(attempt)
        if self.files.exists():
            copy_tree(self.files, staging / "fresh")
            self.files.rename(staging / "stale")
        else:  # an attempt died between the two renames
            stale = max(self.path.glob("ended-*/stale"), key=lambda path: path.lstat().st_ctime)
            copy_tree(stale, staging / "fresh")
        (staging / "fresh").rename(self.files)
        for leftover in (staging / "stale", *self.path.glob("ended-*")):
            remove_tree(leftover)

    def detach_transcripts(self, attempt: int) -> None:
        """They stay as they are now, and unlocked, whatever their writers go on to do."""
        draft = self._staging(attempt) / "transcript"
        for path in self.transcripts.glob("*.jsonl"):
            shutil.copy2(path, draft)
            draft.replace(path)

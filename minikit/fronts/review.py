"""Works out which change /review means, and writes the prompt for it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from minikit.common.git import Git, GitError, config_names_programs, with_trusted_path
from minikit.common.paths import repository_root
from minikit.common.text import did_you_mean
from minikit.prompts import prompt
from typedefs import SetupError

USUAL_BASES = ("origin/HEAD", "main", "master", "origin/main", "origin/master")


class NothingToReview(Exception):
    """Its text says why."""


def review_task(folders: Sequence[Path], argument: str, is_confined: bool) -> str:
    """The argument is empty, a branch, or a branch and its base. It blocks."""
    root = repository_root(folders[0])
    git = Git.at(root, with_trusted_path(os.environ, [root, *folders])) if root else None
    if git is None:
        raise SetupError("/review needs git, and a folder that is in a git repository.")
    names = argument.split()
    if len(names) > 2:
        raise SetupError("Enter /review, /review BRANCH or /review BRANCH BASE.")
    try:
        scope = _branch_scope(git, *names) if names else _default_scope(git, is_confined)
    except GitError as error:
        raise SetupError(f"Cannot tell what to review: {error}.") from error
    return prompt("commands/review", scope=scope)


def _default_scope(git: Git, is_confined: bool) -> str:
    has_commits = git.commit("HEAD") is not None
    # `git status` could run a program that the repository names, and a confined agent's commands
    # could name one at any time. Then it is left to the reviewer, behind the gate.
    is_risky = is_confined or config_names_programs(git.root)
    if is_risky or git.run("status", "--porcelain", "--untracked-files=normal"):
        diff = "git diff HEAD" if has_commits else "git diff --cached"
        return prompt("commands/review_uncommitted", diff=diff)
    if has_commits and _usual_base(git):
        with suppress(NothingToReview):
            return _branch_scope(git, "HEAD")
    raise NothingToReview("there is no uncommitted change. /review BRANCH reviews a branch")


def _branch_scope(git: Git, branch: str, base: str | None = None) -> str:
    """It names commits by their hashes, so that no name becomes part of a command."""
    tip = _required_commit(git, branch)
    if base is None:
        base = _usual_base(git)
        if base is None:
            raise SetupError("Cannot tell the branch's base. Enter /review BRANCH BASE.")
        if branch in USUAL_BASES:  # "/review main" means the current branch, against main
            branch, base, tip = "HEAD", branch, _required_commit(git, "HEAD")
    try:
        start = git.run("merge-base", _required_commit(git, base), tip).decode().strip()
    except GitError:
        raise SetupError(f"{branch} and {base} have no commit in common.") from None
    if not git.run("diff-tree", "--name-only", start, tip):
        raise NothingToReview(f"{branch} changes nothing since it left {base}")
    return prompt("commands/review_branch", branch=branch, base=base, start=start, tip=tip)


def _usual_base(git: Git) -> str | None:
    return next((name for name in USUAL_BASES if git.commit(name)), None)


def _required_commit(git: Git, name: str) -> str:
    if commit := git.commit(name):
        return commit
    listed = git.run("for-each-ref", "--format=%(refname:short)", "refs/heads", "refs/remotes")
    hint = did_you_mean(name, listed.decode(errors="replace").split())
    raise SetupError(f"There is no branch or commit named {name!r}.{hint}")

"""The reminder of the branch, the state of the tree and the last commits."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minikit.common.git import Git, GitError, config_names_programs, with_trusted_path
from minikit.common.paths import repository_root
from minikit.tools.files.seen import fingerprint
from minikit.tools.replies import reminder
from minikit.tools.workspace import Call, printable

DEADLINE_SECONDS = 0.4  # the prompt waits for this
MAX_LINE_CHARS = 80
MAX_STATUS_CHARS = 300

_BRANCH = ("rev-parse", "--abbrev-ref", "HEAD")
_UNBORN_BRANCH = ("symbolic-ref", "--short", "HEAD")
_LOG = ("log", "-3", "--no-show-signature", "--encoding=UTF-8", "--format=%h %s", "HEAD", "--")
_STATUS = ("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=dirty")


def updates(call: Call, again: bool = False) -> list[str]:
    """The reminder, unless it would say what it said last time."""
    text = "" if call.workspace.compact else _describe(call)
    if not text:
        call.memory.set("git", None)
        return []
    mark = fingerprint(text.encode())
    is_news = again or mark != call.memory.get("git")
    call.memory.set("git", mark)
    return [text] if is_news else []


def _describe(call: Call) -> str:
    root = repository_root(call.workspace.cwd)
    git = _git(call, root) if root else None
    if git is None:
        return ""
    # Of these only status reads the files, which it passes through the repository's filters.
    # A confined agent's command could add one just after the check.
    may_look = not call.workspace.fence.is_closed and not config_names_programs(git.root)
    with ThreadPoolExecutor() as pool:
        log = pool.submit(_ask, git, _LOG)
        status = pool.submit(_ask, git, _STATUS) if may_look else None
        branch = _ask(git, _BRANCH) or _ask(git, _UNBORN_BRANCH)
    if not branch:
        return ""
    commits = (log.result() or "").split("\n")
    return reminder(
        "git",
        branch="a detached HEAD" if branch == "HEAD\n" else f"branch {_line(branch.strip())}",
        status=_changes(call, git.root, status.result() if status else None),
        commits="".join(f"\n{_line(commit)}" for commit in commits if commit) or " none found.",
    )


def _git(call: Call, root: Path) -> Git | None:
    environ = call.workspace.environ
    writable = [root, Path(environ.get("TMPDIR") or "/tmp"), Path("/tmp")]  # in the sandbox
    return Git.at(root, with_trusted_path(environ, writable))


def _ask(git: Git, arguments: tuple[str, ...]) -> str | None:
    """None if git fails, or misses the deadline."""
    try:
        return os.fsdecode(git.run(*arguments, timeout=DEADLINE_SECONDS))
    except GitError:
        return None


def _changes(call: Call, root: Path, status: str | None) -> str:
    if status is None:
        return " not checked. Run git status if you need them."
    entries = [(entry[:3], entry[3:]) for entry in status.split("\0") if entry]
    if call.hidden:
        entries = [entry for entry in entries if not call.hidden.covers(root / entry[1])]
    text = ""
    for count, (state, name) in enumerate(entries):
        if len(text) > MAX_STATUS_CHARS:
            return f"{text}\n[{len(entries) - count} more]"
        path = os.path.relpath(root / name, call.workspace.cwd) + "/" * name.endswith("/")
        text += f"\n{_line(state + path)}"
    return text or " none."


def _line(text: str) -> str:
    return printable(text if len(text) <= MAX_LINE_CHARS else f"{text[:MAX_LINE_CHARS]}...")

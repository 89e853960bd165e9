"""Writes .claude/settings.local.json, and keeps it out of the user's commits."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from minikit.common.files import read_text, write_text
from minikit.common.git import Git, GitError
from minikit.common.paths import common_folder
from typedefs import Json, SetupError

LOCAL_FILES = ("settings.local.json", "settings.local.json.bak")


def write_local_settings(path: Path, document: Json, environ: Mapping[str, str]) -> None:
    """It changes no tracked file. It blocks."""
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    _keep_out_of_git(path, environ)
    if path.exists() and not _is_plain_json(read_text(path)):
        backup = path.with_suffix(".json.bak")
        _keep_out_of_git(backup, environ)
        write_text(backup, read_text(path))  # it may hold comments
    write_text(path, text)


def _is_plain_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return not text.strip()
    return True


def _keep_out_of_git(path: Path, environ: Mapping[str, str]) -> None:
    """Make git ignore one of LOCAL_FILES, which need not exist yet."""
    try:
        if git := Git.around(path.parent, environ):
            _ignore(git, path)
        else:
            _create_gitignore(path.parent)  # for a repository that is made later
    except (OSError, GitError) as error:
        raise SetupError(f"Cannot make git ignore {path}: {error}.") from error


def _ignore(git: Git, path: Path) -> None:
    name = path.relative_to(git.root)
    if git.run("ls-files", "--", f":(literal){name}"):
        raise SetupError(f"Git tracks {path}. To save rules there, run git rm --cached on it.")
    if not _is_ignored(git, path):
        _exclude(git, f"**/{path.parent.name}/{path.name}")
    if not _is_ignored(git, path):  # a `!` pattern in a .gitignore outranks the exclude file
        _create_gitignore(path.parent)
    if not _is_ignored(git, path):
        raise SetupError(f"Git would commit {path}. Add it to {path.with_name('.gitignore')}.")


def _is_ignored(git: Git, path: Path) -> bool:
    return bool(git.text("check-ignore", "--", f"./{path.relative_to(git.root)}"))


def _exclude(git: Git, pattern: str) -> None:
    """Add to the repository's own ignore file, which its worktrees share."""
    path = common_folder(git.folder) / "info/exclude"
    path.parent.mkdir(exist_ok=True)
    old = path.read_bytes() if path.exists() else b""
    if pattern.encode() not in old.splitlines():
        gap = "\n" if old and not old.endswith(b"\n") else ""
        with path.open("ab") as file:
            file.write(f"{gap}{pattern}\n".encode())


def _create_gitignore(folder: Path) -> None:
    """One that is there already is the user's, and is left alone."""
    path = folder / ".gitignore"
    if not os.path.lexists(path):
        folder.mkdir(exist_ok=True)
        path.write_text("".join(f"/{name}\n" for name in (path.name, *LOCAL_FILES)))

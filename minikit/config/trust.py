"""Remembers what the user has agreed to: parts of a project's set-up, and rules to keep."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from minikit.common import own_files
from minikit.common.files import read_json, read_text, write_text
from minikit.common.git import Git, GitError
from minikit.common.paths import repository_root, state_folder
from minikit.config.settings import Settings
from typedefs import Ask, Emit, Json, Notice, Question, SetupError

LOCAL_FILES = ("settings.local.json", "settings.local.json.bak")


class Trust:
    """Item by item, so that a change is asked about and the rest goes on working.

    An item is the text that the user is shown. Its hash is kept, outside the project.
    """

    def __init__(self, settings: Settings, ask: Ask | None, emit: Emit) -> None:
        name = _digest(str(settings.cwd))
        self._path = state_folder(settings.environ) / "trust" / f"{name}.json"
        self._settings = settings
        self._ask = ask
        self._emit = emit

    async def accepted(self, items: list[str]) -> set[str]:
        """Those that count, after one question about any that are new."""
        if self._settings.confine and items:
            kinds = ", ".join(dict.fromkeys(item.partition(":")[0] for item in items))
            self._emit(Notice(f"A confined agent ignores the project's set-up ({kinds})."))
            return set()
        if self._settings.trust or not items:
            return set(items)
        known = self._known()
        new = [item for item in dict.fromkeys(items) if _digest(item) not in known]
        if new and self._ask:
            text = "This project sets up the above, which can run commands as you. Trust it?"
            if (await self._ask(Question("trust", text, "\n".join(new)))).approved:
                try:
                    self.remember(new)
                except SetupError as error:
                    self._emit(Notice(f"Trusted for this session only. {error}"))
                return set(items)
        elif new:
            kinds = ", ".join(dict.fromkeys(item.partition(":")[0] for item in new))
            self._emit(Notice(f"Ignoring this project's untrusted set-up ({kinds}). Add --trust."))
        return set(items) - set(new)

    def remember(self, items: Iterable[str]) -> None:
        hashes = sorted(self._known() | set(map(_digest, items)))
        record = {"format": 1, "project": str(self._settings.cwd), "trusted": hashes}
        write_text(self._path, json.dumps(record, indent=2) + "\n")

    def _known(self) -> set[str]:
        with suppress(SetupError, TypeError):  # a damaged record costs only a question
            return set(read_json(self._path).get("trusted", []))
        return set()


def item(kind: str, value: object) -> str:
    """As JSON, so that no control character can hide a part of it from the user."""
    return f"{kind}: {json.dumps(value, sort_keys=True)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def write_local_settings(path: Path, document: Json, environ: Mapping[str, str]) -> None:
    """Keeps the file out of the user's commits, without changing a tracked file. It blocks."""
    text = own_files.texts[str(path)] = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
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
    root = repository_root(path.parent)
    git = Git.at(root, environ) if root else None
    try:
        if git:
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
    try:
        git.run("check-ignore", "--quiet", "--", f"./{path.relative_to(git.root)}")
    except GitError:
        return False
    return True


def _exclude(git: Git, pattern: str) -> None:
    """Add to the repository's own ignore file, which its worktrees share."""
    answer = git.run("rev-parse", "--git-path", "info/exclude")
    path = git.root / os.fsdecode(answer.removesuffix(b"\n"))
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

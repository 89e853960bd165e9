"""One agent's secrets, kept up to date: keys, variables, `.env` files and denied files."""

import asyncio
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from minikit.common import encoding
from minikit.common.boundary import Boundary
from minikit.common.files import decode, files_under, version_of
from minikit.common.git import Git, by_repository
from minikit.common.masks import MASK, MaskError, Masks, Names, spelled
from minikit.common.paths import is_cache, repository_root, with_home
from minikit.common.secrets import (
    distinctive_lines,
    is_env_file,
    secrets_in_text,
    secrets_of_variable,
)
from minikit.config.project import Project
from minikit.mcp.handles import Route
from minikit.prompts import prompt
from minikit.workspace.permissions.permissions import Permissions
from typedefs import (
    Block,
    Blocked,
    Event,
    FromSubagent,
    Json,
    Message,
    Notice,
    Prompted,
    Reminder,
    Tool,
    ToolFinished,
    UserCommand,
    text_block,
)

if TYPE_CHECKING:
    from minikit.workspace.sandbox.matches import Matcher

T = TypeVar("T")

MAX_FILES = 100  # of each kind
MAX_SECRETS = 500  # values, and as many lines, since each is looked for in every text
MAX_EDITED_BYTES = 20_000_000
MAX_FILE_BYTES = 50_000
MAX_DENIED_BYTES = 200_000  # of all denied files together, and of one's history
MAX_FOLDERS = 20_000
MAX_IN_A_FOLDER = 50  # a denied folder with more files is denied for its bulk
MAX_COMMITS = 100  # that changed one file
GIT_SECONDS = 5
# What a build makes is denied to save tokens, and its lines are those of the sources.
BUILT = ("build", "dist", "target", "vendor")


class KnownSecrets(Masks):
    """Until `find` has searched the project, it knows only the `.env` files at the top."""

    def __init__(
        self,
        project: Project,
        permissions: Permissions,
        commands_environ: Names,
        boundary: Boundary,
        original: "KnownSecrets | None" = None,
    ) -> None:
        self._original = original  # of a copy, which would miss those of added folders
        self._settings = settings = project.settings
        keys: dict[str, str] = {}
        for variables in (*project.variables_named, settings.environ):
            keys |= settings.secrets_in(variables)
        super().__init__(keys, settings.environ)
        self._permissions = permissions
        self._git_environ = permissions.host_environ
        self._commands_environ = commands_environ  # settings files and hooks add to it
        self._boundary = boundary
        self._variables: dict[tuple[str, str], Names] = {}  # the secrets of each name and value
        # The search runs in a thread, so these are only ever added to or replaced whole. A file's
        # old secrets stay known, since a diff may show them.
        self._files: dict[str, dict[str, str]] = {}  # the secret values in each
        self._denied_lines: dict[str, dict[str, str]] = {}  # by file
        self._versions: dict[str, object] = {}  # of the files and folders, when last read
        self._denied: set[str] = set()
        self._tracked: dict[str, Git] = {}
        self._is_common: dict[str, bool] = {}  # for each denied line that has turned up
        self._matcher: tuple[tuple[str, ...], Matcher] | None = None
        self._search: asyncio.Task[None] | None = None

    def begin_run(self) -> None:
        if self._search and self._search.done():
            self._search = None

    async def find(self) -> None:
        """Search the project, once a run."""
        self._search = self._search or asyncio.create_task(self._boundary.to_thread(self._find))
        await asyncio.shield(self._search)

    async def screen(self, value: T) -> T:
        """As `hide`, but it spares a denied file's line that other tracked files have too."""
        await self.find()
        if lines := [line for line in self._lines() if line not in self._is_common]:
            text = str(value)
            if seen := [line for line in lines if line in text or repr(line)[1:-1] in text]:
                common = await self._boundary.to_thread(self._common_among, seen)
                self._is_common |= {line: line in common for line in seen}
        return self.hide(value)

    def in_event(self, event: Event) -> Event:
        """The model's words stay. So do questions, or a command could be approved unseen."""
        if isinstance(event, FromSubagent):
            return replace(event, event=self.in_event(event.event))
        quotes = isinstance(
            event, Prompted | Reminder | Notice | Blocked | ToolFinished | UserCommand
        )
        return self.hide(event) if quotes else event

    @staticmethod
    def explain_masks(messages: list[Message]) -> list[Block]:
        """A note on what a mask is, if the last message holds the first that the model sees."""
        if not re.search(MASK, str(messages[-1].content)):
            return []
        note = text_block(prompt("secrets/explanation"))
        return [] if any(note in message.content for message in messages) else [note]

    # --- Secrets come back only here, so that no hook, question or event is given them. ---

    async def unmasked(self, route: Route, arguments: Json) -> Json:
        """Turns each mask in an edit back into its secret. For any other, it raises the refusal."""
        only_tells = route.tool.read_only or route.handle.name == "ending"
        if only_tells or not re.search(MASK, str(arguments)):
            return arguments
        is_edit = route.handle.name == "builtin" and route.tool.kind == "edit"
        try:
            if not is_edit:
                return self.restore(arguments, "")
            if not route.tool.takes_patch:
                return await self._restored(route.tool, arguments)
            # Each file's part is taken by itself, so that no secret passes from one to another.
            parts = re.split(r"(?m)^(?=\*\*\* \w+ File:)", str(arguments.get("input")))
            restored = [await self._restored(route.tool, {"input": part}) for part in parts]
            return arguments | {"input": "".join(part["input"] for part in restored)}
        except MaskError as error:
            refusal = prompt(f"secrets/{'not_in_file' if is_edit else 'in_call'}", mask=error)
            raise MaskError(refusal) from None

    async def _restored(self, tool: Tool, arguments: Json) -> Json:
        name = self.restore(tool.subjects(arguments), "")[0]  # refuses a mask there
        path = self._settings.cwd / with_home(name, self._settings.environ)  # as the tool reads it
        return self.restore(arguments, await self._boundary.to_thread(_text_of, path))

    async def preview(self, route: Route, arguments: Json, state: Json) -> str:
        try:
            text = await route.preview(await self.unmasked(route, arguments), state)
        except MaskError:
            return ""
        # What the model wrote out stays, or it could have the user approve text unseen.
        known, written = self.known(), json.dumps(arguments)
        unwritten = {key: known[key] for key in known if json.dumps(key)[1:-1] not in written}
        return self.hide(text, unwritten)

    # --- Finding them ---

    def known(self) -> Names:
        """It looks at each file again, so that a value is known as soon as it is written."""
        self._read_changes()
        private = set(self._files) - (self._tracked.keys() - self._denied)
        known = self._lines() | _merged(self._files[path] for path in sorted(private))
        for pair in (*self._commands_environ.items(), *self._settings.environ.items()):
            if pair not in self._variables:
                is_passed = pair[0] in self._settings.pass_env
                self._variables[pair] = spelled(secrets_of_variable(*pair, is_passed))
            known |= self._variables[pair]
        return {**(self._original.known() if self._original else {}), **known, **self._keys}

    def _lines(self) -> dict[str, str]:
        lines = _merged(list(self._denied_lines.values()))
        return {line: name for line, name in lines.items() if not self._is_common.get(line)}

    def _read_changes(self) -> None:
        beside = {os.path.dirname(path) for path in list(self._files)}
        for folder in beside.union(map(str, self._permissions.reached_folders)):
            with suppress(OSError):
                if self._has_changed(folder, os.stat(folder)):
                    for name in filter(is_env_file, os.listdir(folder)):
                        self._files.setdefault(os.path.join(folder, name), {})
        for path in list(self._files):
            self._read(path)

    def _read(self, path: str) -> None:
        with suppress(OSError):
            status = os.stat(path)
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES
            if is_small and self._has_changed(path, status):
                self._add(path, decode(self._boundary.call(Path(path).read_bytes), "replace"))

    def _has_changed(self, path: str, status: os.stat_result) -> bool:
        version = version_of(status)
        last, self._versions[path] = self._versions.get(path), (version, path in self._denied)
        return version is None or self._versions[path] != last

    def _add(self, path: str, text: str) -> None:
        if "\0" in text:
            return
        name = os.path.basename(path)
        if path.endswith("/.git/config"):  # where a branch's name can look like a secret
            text = "\n".join(re.findall(r"(?im)://[^\s/]+@|^\s*extraheader\b.*", text))
        self._files[path] = self._files.get(path, {}) | spelled(secrets_in_text(text, name))
        if path in self._denied:
            lines = dict.fromkeys(distinctive_lines(text), name)
            self._denied_lines[path] = self._denied_lines.get(path, {}) | lines

    def _find(self) -> None:
        env_files = filter(is_env_file, _files_in(self._permissions.reached_folders))
        self._denied = self._denied.union(self._denied_files()[:MAX_FILES])
        paths = sorted(self._denied.union(islice(env_files, MAX_FILES)))
        earlier, self._tracked = self._tracked, _tracked_among(paths, self._git_environ)
        for path in paths:
            self._read(path)
        for root in filter(None, map(repository_root, self._permissions.folders)):
            self._read(f"{root}/.git/config")  # a remote's address may hold a token
        for path in (self._denied & self._tracked.keys()) - earlier.keys():
            self._add(path, _committed_text(path, self._tracked[path]))

    def _denied_files(self) -> list[str]:
        confinement = self._permissions.confinement()
        # `deny_read` keeps agents apart, or an eval from its solution. Their text is no secret.
        apart = map(self._settings.path, self._settings.deny_read)
        paths = set(map(str, set(confinement.unreadable) - {path.resolve() for path in apart}))
        if patterns := confinement.unreadable_patterns:
            from minikit.workspace.sandbox.matches import Matcher

            if not self._matcher or self._matcher[0] != patterns:
                self._matcher = (patterns, Matcher(patterns))
            paths |= self._matcher[1].find(list(map(str, self._permissions.folders)))
        nearest = sorted(paths, key=lambda path: (path.count("/"), path))[:MAX_FILES]
        return _worth_reading(nearest)

    def _common_among(self, lines: list[str]) -> set[str]:
        """The lines that are also in a tracked file that is not denied."""
        grep = ("grep", "--no-recurse-submodules", "--no-color", "-hIF", "-f", "-", "--")
        found = ""
        for folder in self._permissions.folders:
            if git := Git.around(folder, self._git_environ):
                denied = (path for path in map(Path, self._denied) if path.is_relative_to(git.root))
                excluded = [f":(exclude,literal){path.relative_to(git.root)}" for path in denied]
                found += git.text(*grep, *excluded, feed=lines, timeout=GIT_SECONDS)
        return {line for line in lines if line in found}


def _merged(of_files: Iterable[Names]) -> dict[str, str]:
    """The files with the fewest go first, so that a table of data cannot crowd out a key."""
    pairs = (pair for names in sorted(of_files, key=len) for pair in names.items())
    return dict(islice(pairs, MAX_SECRETS))


def _text_of(path: Path) -> str:
    with suppress(OSError):
        is_fit = os.path.isfile(path) and path.stat().st_size <= MAX_EDITED_BYTES
        if is_fit and (decoded := encoding.decode(path.read_bytes())):
            return decoded[0]
    return ""


# --- Finding the files that hold secrets, and asking git about them. All of it blocks. ---


def _files_in(tops: Iterable[str | Path]) -> Iterator[str]:
    return files_under(tops, lambda path: path.endswith("/.git") or is_cache(path), MAX_FOLDERS)


def _worth_reading(denied: Iterable[str]) -> list[str]:
    """The smallest of the denied files, since keys and settings are small and data is not."""
    sizes = {}
    for path in chain.from_iterable(map(_files_denied, denied)):
        with suppress(OSError):
            sizes[path] = os.path.getsize(path)
    ordered = sorted(sizes, key=lambda path: sizes[path])
    totals = accumulate(sizes[path] for path in ordered)
    return [path for path, total in zip(ordered, totals, strict=True) if total <= MAX_DENIED_BYTES]


def _files_denied(path: str) -> list[str]:
    """The file, or those in the folder, unless they are denied only for their bulk."""
    if not os.path.isdir(path):
        return [path]
    if os.path.basename(path) in BUILT or is_cache(path):
        return []
    files = list(islice(_files_in([path]), MAX_IN_A_FOLDER + 1))
    return files if len(files) <= MAX_IN_A_FOLDER else []


def _tracked_among(paths: Iterable[str], environ: Mapping[str, str]) -> dict[str, Git]:
    """Returns those that git tracks, each with its repository."""
    found: dict[str, Git] = {}
    for git, own in by_repository(paths, environ):
        listed = git.text("--literal-pathspecs", "ls-files", "-z", "--", *own, timeout=GIT_SECONDS)
        found |= {str(git.root / name): git for name in listed.split("\0") if name}
    return found


def _committed_text(path: str, git: Git) -> str:
    """The file's versions in git, one after another. In a very long history, only the latest."""
    name, ask = os.path.relpath(path, git.root), partial(git.text, timeout=GIT_SECONDS)
    options = ("--all", "--full-history", "--objects", f"--max-count={MAX_COMMITS}")
    small = f"--filter=blob:limit={MAX_FILE_BYTES}"
    listed = ask("--literal-pathspecs", "rev-list", *options, small, "--", name)
    older = [line.split()[0] for line in listed.splitlines() if line.endswith(f" {name}")]
    text = ask("cat-file", "--batch=", feed=[f":./{name}", *(older or [f"HEAD:{name}"])])
    return text[:MAX_DENIED_BYTES]

"""The set-up in Claude Code's settings files, the user's and the project's, and in our flags."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Any, TypeVar

from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.files import parse_json, read_json, read_text
from minikit.common.paths import claude_home, main_tree_of, repository_root
from minikit.common.patterns import expand_braces
from minikit.config import schema
from minikit.config.schema import AnyText, Check, JsonObject, Name, OnlyTrue
from minikit.config.settings import Settings
from minikit.config.trust import Trust, item, scripts_of
from typedefs import Emit, Json, Notice, SetupError

MODES = {"default": "manual", "dontAsk": "manual"} | {
    mode: mode for mode in ("manual", "acceptEdits", "auto", "plan", "bypassPermissions")
}
FILE_NAMES = ("settings", "settings.local")
# Each key that only restricts, and the kind of its entries.
RESTRICTIONS = {
    "permissions.deny": "deny",
    "permissions.ask": "ask",
    "sandbox.filesystem.denyRead": "deny read",
    "sandbox.filesystem.denyWrite": "deny write",
}
# A confined agent takes these from nobody's file.
WAYS_OUT = ("folder", "allow read", "allow write", "excluded command")
# A notice names their members one by one, and any other object whole.
SECTIONS = ("permissions", "sandbox", "sandbox.filesystem", "sandbox.network")
MAX_KEY_LENGTH = 60

M = TypeVar("M", bound=JsonObject)
Mode = Annotated[Annotated[str, schema.one_of(MODES)] | None, Check(before=lambda m: m or None)]


# --- The files' form. A key has an effect here if a model has a field for it. ---------------------


class CommandHook(JsonObject):
    type: AnyText = "command"
    command: Any = None  # a hook that has no text here is skipped, with a notice
    timeout: Any = None
    condition: Any = field(default=None, metadata={"alias": "if"})
    is_async: Any = field(default=False, metadata={"alias": "async"})


class HookGroup(JsonObject):
    hooks: list[Json]  # as written, since trust is given to their text
    matcher: Any = ""


class PermissionsSection(JsonObject):
    deny: list[Any] = field(default_factory=list)
    ask: list[Any] = field(default_factory=list)
    allow: list[Any] = field(default_factory=list)
    additionalDirectories: list[AnyText] = field(default_factory=list)
    defaultMode: Mode = None
    disableBypassPermissionsMode: str = ""


class FilesystemSection(JsonObject):
    allowRead: list[Name] = field(default_factory=list)
    allowWrite: list[Name] = field(default_factory=list)
    denyWrite: list[Name] = field(default_factory=list)
    denyRead: list[Name] = field(default_factory=list)


class NetworkSection(JsonObject):
    allowedDomains: list[Name] = field(default_factory=list)


class SandboxSection(JsonObject):
    enabled: Any = None
    excludedCommands: list[Name] = field(default_factory=list)
    filesystem: FilesystemSection = field(default_factory=FilesystemSection)
    network: NetworkSection = field(default_factory=NetworkSection)


class SettingsFile(JsonObject):
    permissions: PermissionsSection = field(default_factory=PermissionsSection)
    sandbox: SandboxSection = field(default_factory=SandboxSection)
    env: Json = field(default_factory=dict)
    hooks: dict[str, list[HookGroup] | None] = field(default_factory=dict)
    disableAllHooks: OnlyTrue = False
    disabledMcpjsonServers: list[Any] = field(default_factory=list)


class ServersFile(JsonObject):
    mcpServers: Json = field(default_factory=dict)


# --- What they say --------------------------------------------------------------------------------


@dataclass(frozen=True)
class Entry:
    """One thing that a settings file says."""

    kind: str  # server, or one that _settings_in or _sandbox_settings_in gives
    value: Any
    source: Path
    is_users: bool

    @property
    def needs_trust(self) -> bool:
        is_strict_mode = self.kind == "mode" and MODES[self.value] in ("manual", "plan")
        restricts = is_strict_mode or self.kind in (*RESTRICTIONS.values(), "no bypass")
        return not (self.is_users or restricts)

    @property
    def item(self) -> str:
        return item(self.kind, self.value)


class Project:
    """Reading the files at once reports their faults before anything has started."""

    def __init__(
        self, settings: Settings, trust: Trust, emit: Emit, boundary: Boundary = UNBOUNDED
    ) -> None:
        self._boundary = boundary
        self.settings = settings
        self.trust = trust
        self.local_path = settings.cwd / ".claude" / "settings.local.json"
        self._emit = emit
        self._ignored: dict[Path, list[str]] = {}  # the keys in each file that have no effect
        self._read = list(self._read_files())
        self._counted: list[Entry] = []
        self._scripts: dict[str, bool] = {}  # whether each that has been seen is trusted
        self._one_question = asyncio.Lock()

    async def ask_for_trust(self) -> None:
        """Until this is done, no entry counts."""
        parts = [f"{', '.join(keys)} in {path}" for path, keys in self._ignored.items() if keys]
        if parts:
            self._emit(Notice(f"These settings have no effect here: {'; '.join(parts)}."))
        untrusted = [entry for entry in self._read if entry.needs_trust]
        scripts = {entry.item: self._scripts_of(entry) for entry in untrusted}
        self.trust.upgrade(scripts)
        trusted = await self.trust.accepted([*scripts, *chain(*scripts.values())])
        self._scripts = dict.fromkeys(trusted, True)
        self._read += await self._removed_restrictions()
        self._counted = [
            entry
            for entry in self._read
            if not entry.needs_trust or trusted.issuperset([entry.item, *scripts[entry.item]])
        ]
        if self.settings.confine:
            self._counted = [e for e in self._counted if e.kind not in WAYS_OUT]

    async def may_run(self, command: str) -> bool:
        """Whether a hook's scripts are as the user trusted them. A checkout can change them."""
        hooks = [e for e in self.entries("hook") if e.value.get("command") == command]
        scripts = [script for entry in hooks for script in self._scripts_of(entry)]
        async with self._one_question:
            if new := [script for script in scripts if script not in self._scripts]:
                self._scripts |= dict.fromkeys(new, await self.trust.confirm(new))
        return all(self._scripts[script] for script in scripts)

    def _scripts_of(self, entry: Entry) -> list[str]:
        runs = entry.kind in ("hook", "server") and entry.needs_trust and not self.settings.confine
        return scripts_of(entry.value, self.settings.cwd) if runs else []

    async def _removed_restrictions(self) -> list[Entry]:
        kinds = (*RESTRICTIONS.values(), "no bypass")
        now = {e.item: str(e.source) for e in self._read if e.kind in kinds and not e.is_users}
        removed = []
        for text, source in (await self.trust.still_binding(now)).items():
            kind, _, value = text.partition(": ")
            removed.append(Entry(kind, json.loads(value), Path(source), is_users=False))
        return removed

    def entries(self, *kinds: str) -> list[Entry]:
        """Those that count, the user's first and the most local last."""
        return [entry for entry in self._counted if entry.kind in kinds]

    def all_entries(self, *, counts: bool) -> list[Entry]:
        """Those that count, or else those that wait for trust."""
        counted = set(map(id, self._counted))
        return [entry for entry in self._read if (id(entry) in counted) == counts]

    @property
    def env(self) -> dict[str, str]:
        return {name: text for entry in self.entries("env") for name, text in entry.value.items()}

    @property
    def timeouts(self) -> dict[str, str]:
        """The part of `env` that is meant for the Bash tool itself."""
        names = ("BASH_DEFAULT_TIMEOUT_MS", "BASH_MAX_TIMEOUT_MS")
        return {name: text for name, text in self.env.items() if name in names}

    @property
    def servers(self) -> Json:
        return {
            name: spec for entry in self.entries("server") for name, spec in entry.value.items()
        }

    @property
    def hooks(self) -> list[Json]:
        return [] if self.entries("no hooks") else [entry.value for entry in self.entries("hook")]

    @property
    def variables_named(self) -> list[dict[str, str]]:
        """Those of every `env`, trusted or not."""
        return [entry.value for entry in self._read if entry.kind == "env"]

    def save_allow_rules(self, texts: tuple[str, ...]) -> None:
        """It blocks."""
        self._save("allow", texts, "permissions", "allow")

    def save_host(self, host: str) -> None:
        """It blocks."""
        self._save("host", (host,), "sandbox", "network", "allowedDomains")

    def _save(self, kind: str, texts: tuple[str, ...], *keys: str) -> None:
        """Add to a list in the local file, and trust what was added."""
        from minikit.config.local_settings import write_local_settings

        if self.settings.confine:
            raise SetupError("A confined agent saves none.")
        path = self.local_path
        self.trust.remember(item(kind, text) for text in texts)
        if path.resolve() != path:
            raise SetupError(f"{path} is behind a link, which is not written through.")
        document = section = read_json(path)
        _checked(SettingsFile, document, path)
        for key in keys[:-1]:
            section[key] = section.get(key) or {}
            section = section[key]
        saved = section.get(keys[-1]) or []
        section[keys[-1]] = list(dict.fromkeys([*map(str, saved), *texts]))
        write_local_settings(path, document, self.settings.environ)

    def _document(self, path: Path, is_users: bool = False) -> Json:
        if is_users or not self._boundary.is_enforced:
            return read_json(path)
        is_inside = os.path.isfile(path) and path.resolve().is_relative_to(self.settings.cwd)
        return self._boundary.call(read_json, path) if is_inside else {}

    def _read_files(self) -> Iterator[Entry]:
        users = claude_home(self.settings.environ) / "settings.json"
        shared = self.local_path.with_name("settings.json")
        unwanted = []
        paths = dict.fromkeys((users, shared, self.local_path))
        layers = [(path, self._document(path, path == users), path == users) for path in paths]
        if self.settings.settings:
            layers.append((*_given_settings(self.settings.settings, self.settings.cwd), True))
        for path, document, is_users in layers:
            unwanted += _checked(SettingsFile, document, path).disabledMcpjsonServers
            for kind, value in _settings_in(document, path):
                yield Entry(kind, value, path, is_users)
            self._ignored[path] = _ignored_keys(document, _keys_of(SettingsFile))
        yield from (entry for entry in self._rules_from_above() if entry.source != users)
        path = self.settings.cwd / ".mcp.json"
        try:
            servers = _checked(ServersFile, self._document(path), path).mcpServers
        except SetupError as error:
            self._emit(Notice(f"{error} Going on without its servers."))
            return
        for name in servers:
            if name not in unwanted:
                yield Entry("server", {name: servers[name]}, path, is_users=False)

    def _rules_from_above(self) -> Iterator[Entry]:
        """Starting in a subfolder or a worktree must not shed the repository's restrictions."""
        cwd = self.settings.cwd
        root = repository_root(cwd) or cwd
        top = main_tree_of(root)
        for folder in (folder for folder in cwd.parents if folder.is_relative_to(top)):
            for path in (folder / ".claude" / f"{name}.json" for name in FILE_NAMES):
                document = self._document(path)
                for kind, value in _settings_in(document, path):
                    if kind in RESTRICTIONS.values():
                        yield Entry(kind, value, path, is_users=False)
                # The user's own file may be among these, and that one counts in full.
                if folder.is_relative_to(root):
                    self._ignored.setdefault(path, _ignored_keys(document, frozenset(RESTRICTIONS)))


def _given_settings(given: str, cwd: Path) -> tuple[Path, Json]:
    """Those of --settings. JSON text counts as a file in the project's folder."""
    if given.startswith("{"):
        return cwd / "--settings", parse_json(given, "--settings")
    path = cwd / os.path.expanduser(given)
    if not os.path.exists(path):
        raise SetupError("--settings takes a JSON object or a file, and there is no such file.")
    return path, parse_json(read_text(path), str(path))


def _settings_in(document: Json, path: Path) -> Iterator[tuple[str, Any]]:
    if "deny" in document:
        raise SetupError(f'{path}: "deny" belongs inside "permissions".')
    file = _checked(SettingsFile, document, path)
    permissions = file.permissions
    if permissions.disableBypassPermissionsMode == "disable":
        yield "no bypass", True
    yield from _sandbox_settings_in(file.sandbox)
    for kind in ("deny", "ask", "allow"):
        yield from ((kind, rule) for rule in getattr(permissions, kind))
    yield from (
        ("folder", folder.replace("\0", "")) for folder in permissions.additionalDirectories
    )
    if permissions.defaultMode:
        yield "mode", permissions.defaultMode
    for name, value in file.env.items():
        if not name or "=" in name or "\0" in f"{name}{value}":
            shown = re.sub("=.*", "=...", name, flags=re.DOTALL)
            raise SetupError(f"{path}: {shown!r} in env cannot be a variable. Mend or remove it.")
        yield "env", {name: value if isinstance(value, str) else json.dumps(value)}
    if file.disableAllHooks:
        yield "no hooks", True
    for event, groups in file.hooks.items():
        for group in groups or []:
            for hook in group.hooks:
                yield "hook", hook | {"event": event, "matcher": group.matcher or ""}


def _sandbox_settings_in(sandbox: SandboxSection) -> Iterator[tuple[str, Any]]:
    if isinstance(sandbox.enabled, bool):
        yield "sandbox", sandbox.enabled
    lists = {
        "host": sandbox.network.allowedDomains,
        "allow read": sandbox.filesystem.allowRead,
        "allow write": sandbox.filesystem.allowWrite,
        "deny write": sandbox.filesystem.denyWrite,
        "deny read": sandbox.filesystem.denyRead,
        "excluded command": sandbox.excludedCommands,
    }
    for kind, texts in lists.items():
        for text in (text.replace("\0", "") for text in texts):
            if kind in ("allow read", "allow write"):
                yield from ((kind, path) for path in expand_braces(text))
            elif kind in ("deny read", "deny write"):  # a file may have braces in its name
                yield from ((kind, path) for path in dict.fromkeys([text, *expand_braces(text)]))
            else:
                yield kind, text


def _checked(model: type[M], document: Json, path: Path) -> M:
    try:
        return schema.checked(model, document) if document else model()
    except schema.Fault as fault:
        keys = map(str, takewhile(lambda key: isinstance(key, str), fault.keys))
        place = schema.place_of(keys, path, read_text(path)) if path.is_file() else path.name
        raise SetupError(f"{place}: {fault}.{fault.hint}") from None


# --- The keys that have no effect -----------------------------------------------------------------


def _keys_of(model: Any) -> frozenset[str]:
    """Dotted, for those of a section."""
    keys: set[str] = set()
    for name, kind in schema.keys_of(model).items():
        keys |= {f"{name}.{key}" for key in _keys_of(kind)} if is_dataclass(kind) else {name}
    return frozenset(keys)


def _ignored_keys(document: Json, honoured: frozenset[str]) -> list[str]:
    """Dotted names, each once. The document's form must have been checked."""
    keys = [key for key in _keys_in(document) if key not in honoured]
    if "hooks" in honoured:
        keys += _ignored_in_hooks(document.get("hooks") or {})
    return list(dict.fromkeys(keys))


def _keys_in(table: Json, prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        name = prefix + _shown(key)
        if name in SECTIONS and isinstance(value, dict):
            yield from _keys_in(value, f"{name}.")
        elif key != "$schema" and value not in (None, [], {}):
            yield name


def _ignored_in_hooks(hooks: Json) -> Iterator[str]:
    for event, groups in hooks.items():
        for group in groups or []:
            keys = [key for key in group if key not in _keys_of(HookGroup)]
            for hook in group["hooks"]:
                if "command" in hook:  # any other hook is skipped whole, with its own notice
                    keys += [key for key in hook if key not in _keys_of(CommandHook)]
            yield from (f"hooks.{_shown(event)}.{_shown(key)}" for key in keys)


def _shown(key: str) -> str:
    """Quotes keep control characters off the screen, and tell "a.b" from a nested key."""
    key = key[:MAX_KEY_LENGTH]
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key)

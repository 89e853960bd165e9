"""The set-up in Claude Code's settings files, the user's and the project's, and in our flags."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minikit.common.files import read_json, read_text, write_text
from minikit.common.paths import claude_home, repository_root
from minikit.config.git_ignore import keep_out_of_git
from minikit.config.ignored import HONOURED, RESTRICTIONS, ignored_keys, notice_of
from minikit.config.settings import Settings
from minikit.config.trust import Trust, item
from typedefs import Emit, Json, Notice, SetupError

MODES = {"default": "manual", "dontAsk": "manual", "auto": "acceptEdits"} | {
    mode: mode for mode in ("manual", "acceptEdits", "plan", "bypassPermissions")
}
FILE_NAMES = ("settings", "settings.local")
KIND_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


@dataclass(frozen=True)
class Entry:
    """One thing that a settings file says."""

    kind: str  # deny, ask, allow, folder, mode, env, hook, no hooks, no bypass, sandbox, server
    value: Any
    source: Path
    is_users: bool

    @property
    def needs_trust(self) -> bool:
        is_strict_mode = self.kind == "mode" and MODES[self.value] in ("manual", "plan")
        return not (self.is_users or is_strict_mode or self.kind in ("deny", "ask", "no bypass"))

    @property
    def item(self) -> str:
        return item(self.kind, self.value)


class Project:
    """Reading the files at once reports their faults before anything has started."""

    def __init__(self, settings: Settings, trust: Trust, emit: Emit) -> None:
        self.settings = settings
        self.trust = trust
        self.local_path = settings.cwd / ".claude" / "settings.local.json"
        self._emit = emit
        self._ignored: dict[Path, list[str]] = {}  # the keys in each file that have no effect
        self._read = list(self._read_files())
        self._counted: list[Entry] = []

    async def ask_for_trust(self) -> None:
        """Until this is done, no entry counts."""
        if notice := notice_of(self._ignored):
            self._emit(Notice(notice))
        trusted = await self.trust.accepted([e.item for e in self._read if e.needs_trust])
        self._counted = [e for e in self._read if not e.needs_trust or e.item in trusted]

    def entries(self, *kinds: str) -> list[Entry]:
        """Those that count, the user's first and the most local last."""
        return [entry for entry in self._counted if entry.kind in kinds]

    @property
    def env(self) -> dict[str, str]:
        return {name: text for entry in self.entries("env") for name, text in entry.value.items()}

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
        path = self.local_path
        self.trust.remember(item("allow", text) for text in texts)
        if path.resolve() != path:
            raise SetupError(f"{path} is behind a link, which is not written through.")
        document = read_json(path)
        saved = _field(document, "permissions.allow", list, path)
        allow = list(dict.fromkeys([*map(str, saved), *texts]))
        document["permissions"] = (document.get("permissions") or {}) | {"allow": allow}
        keep_out_of_git(path, self.settings.environ)
        if path.exists() and not _is_plain_json(read_text(path)):
            backup = path.with_suffix(".json.bak")
            keep_out_of_git(backup, self.settings.environ)
            write_text(backup, read_text(path))  # it may hold comments
        write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")

    def _read_files(self) -> Iterator[Entry]:
        users = claude_home(self.settings.environ) / "settings.json"
        shared = self.local_path.with_name("settings.json")
        unwanted = []
        for path in dict.fromkeys((users, shared, self.local_path)):
            document = read_json(path)
            unwanted += _field(document, "disabledMcpjsonServers", list, path)
            for kind, value in _settings_in(document, path):
                yield Entry(kind, value, path, is_users=path == users)
            self._ignored[path] = ignored_keys(document, HONOURED)
        yield from (entry for entry in self._rules_from_above() if entry.source != users)
        path = self.settings.cwd / ".mcp.json"
        try:
            servers = _field(read_json(path), "mcpServers", dict, path)
        except SetupError as error:
            self._emit(Notice(f"{error} Going on without its servers."))
            return
        for name in servers:
            if name not in unwanted:
                yield Entry("server", {name: servers[name]}, path, is_users=False)

    def _rules_from_above(self) -> Iterator[Entry]:
        """Starting in a subfolder must not shed the repository's restrictions."""
        cwd = self.settings.cwd
        root = repository_root(cwd) or cwd
        for folder in (folder for folder in cwd.parents if folder.is_relative_to(root)):
            for path in (folder / ".claude" / f"{name}.json" for name in FILE_NAMES):
                document = read_json(path)
                for kind, value in _settings_in(document, path):
                    if kind in ("deny", "ask"):
                        yield Entry(kind, value, path, is_users=False)
                # The user's own file may be among these, and that one counts in full.
                self._ignored.setdefault(path, ignored_keys(document, RESTRICTIONS))


def _settings_in(document: Json, path: Path) -> Iterator[tuple[str, Any]]:
    if "deny" in document:
        raise SetupError(f'{path}: "deny" belongs inside "permissions".')
    if _field(document, "permissions.disableBypassPermissionsMode", str, path) == "disable":
        yield "no bypass", True
    if _field(document, "sandbox", dict, path).get("enabled") is True:
        yield "sandbox", True
    for kind in ("deny", "ask", "allow"):
        yield from ((kind, rule) for rule in _field(document, f"permissions.{kind}", list, path))
    for folder in _field(document, "permissions.additionalDirectories", list, path):
        yield "folder", str(folder).replace("\0", "")
    if mode := _field(document, "permissions.defaultMode", str, path):
        if mode not in MODES:
            raise SetupError(f"{path}: defaultMode takes one of {', '.join(MODES)}, not {mode!r}.")
        yield "mode", mode
    for name, value in _field(document, "env", dict, path).items():
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise SetupError(f"{path}: {name!r} in env cannot be a variable. Mend or remove it.")
        yield "env", {name: value if isinstance(value, str) else json.dumps(value)}
    if document.get("disableAllHooks") is True:
        yield "no hooks", True
    for event in _field(document, "hooks", dict, path):
        for group in _field(document, f"hooks.{event}", list, path):
            hooks = group.get("hooks") if isinstance(group, dict) else None
            if not isinstance(hooks, list) or not all(isinstance(hook, dict) for hook in hooks):
                raise SetupError(f'{path}: each entry of hooks.{event} needs a list named "hooks".')
            for hook in hooks:
                yield "hook", hook | {"event": event, "matcher": group.get("matcher") or ""}


def _field(document: Json, name: str, kind: type, path: Path) -> Any:
    value: Any = document
    keys = name.split(".", 1)
    for depth, key in enumerate(keys, 1):
        wanted = kind if depth == len(keys) else dict
        value = wanted() if value.get(key) is None else value[key]
        if not isinstance(value, wanted):
            raise SetupError(f"{path}: {'.'.join(keys[:depth])} must be {KIND_NAMES[wanted]}.")
    return value


def _is_plain_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return not text.strip()
    return True

"""The set-up in Claude Code's settings files, the user's and the project's, and in our flags."""

import asyncio
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import field, fields
from itertools import chain, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.files import parse_json, read_json, read_text
from minikit.common.paths import (
    claude_home,
    home,
    main_tree_of,
    project_folders,
    repository_root,
)
from minikit.common.patterns import expand_braces
from minikit.config import schema
from minikit.config.schema import AnyText, Check, Fault, JsonObject, Name, OnlyTrue, checked
from minikit.config.servers import Placed, servers_in
from minikit.config.settings import PERMISSION_MODES, Settings, our_mode
from minikit.config.trust import Trust, item, scripts_in, scripts_of
from typedefs import Emit, Json, Notice, SetupError

if TYPE_CHECKING:
    from minikit.common.plugins import Plugin

RESTRICTIONS = ("deny", "ask", "deny read", "deny write")  # the kinds of entry that only restrict
WAYS_OUT = ("folder", "allow read", "allow write", "excluded command")  # of a confined agent
# A notice names their members one by one, and any other object whole.
SECTIONS = ("permissions", "sandbox", "sandbox.filesystem", "sandbox.network")
MAX_KEY_LENGTH = 60

ModeName = Annotated[str, schema.one_of(PERMISSION_MODES)]
Mode = Annotated[ModeName | None, Check(before=lambda mode: mode or None)]


class CommandHook(JsonObject):
    type: AnyText = "command"
    command: Any = None  # a hook that has no text here is skipped, with a notice
    timeout: Any = None
    condition: Any = field(default=None, metadata={"alias": "if"})
    is_async: Any = field(default=False, metadata={"alias": "async"})


class HookGroup(JsonObject):
    hooks: list[Json]  # as written, since trust is given to their text
    matcher: Any = ""


# Each key that has an effect, with the kind of the entries that it makes and the form of its value.
KEYS: dict[str, tuple[str, object]] = {
    "permissions.disableBypassPermissionsMode": ("no bypass", str),
    "sandbox.enabled": ("sandbox", Any),
    "sandbox.network.allowedDomains": ("host", list[Name]),
    "sandbox.filesystem.allowRead": ("allow read", list[Name]),
    "sandbox.filesystem.allowWrite": ("allow write", list[Name]),
    "sandbox.filesystem.denyWrite": ("deny write", list[Name]),
    "sandbox.filesystem.denyRead": ("deny read", list[Name]),
    "sandbox.excludedCommands": ("excluded command", list[Name]),
    "permissions.deny": ("deny", list[Any]),
    "permissions.ask": ("ask", list[Any]),
    "permissions.allow": ("allow", list[Any]),
    "permissions.additionalDirectories": ("folder", list[AnyText]),
    "permissions.defaultMode": ("mode", Mode),
    "env": ("env", Json),
    "apiKeyHelper": ("key helper", str),
    "outputStyle": ("output style", str),
    "disableAllHooks": ("no hooks", OnlyTrue),
    "hooks": ("hook", dict[str, list[HookGroup] | None]),
    "disabledMcpjsonServers": ("", list[Any]),
    "enabledPlugins": ("plugin", Json),
    "extraKnownMarketplaces": ("", Any),  # Claude Code's note of where its plugins came from
}


class Entry(NamedTuple):
    """One thing that a settings file says."""

    kind: str  # "server", or one of the kinds in KEYS
    value: Any
    source: Path
    is_users: bool
    plugin: "Plugin | None" = None  # that it turns on, or that it comes from

    @property
    def restricts(self) -> bool:
        return self.kind in (*RESTRICTIONS, "no bypass")

    @property
    def needs_trust(self) -> bool:
        is_strict_mode = self.kind == "mode" and self.value in ("manual", "dontAsk", "plan")
        is_only_words = self.kind == "output style"  # as a project's instructions are
        return not (self.is_users or self.restricts or is_strict_mode or is_only_words)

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
        self.ignored_in_plugins = defaultdict[Path, list[str]](list)  # only --doctor names these
        entries = list(self._read_files())
        self._added_folders = [*settings.add_dir, *(e.value for e in entries if e.kind == "folder")]
        self._read = list(self._with_plugins(entries))
        self.plugins: list[Plugin] = []  # those that count
        self._counted: list[Entry] = []
        self._is_settled = False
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
        for plugin in (e.plugin for e in self._read if e.kind == "plugin" and e.is_users):
            if plugin and self._can_change(plugin):
                own = [entry.item for entry in untrusted if entry.plugin is plugin]
                items = chain(own, *(scripts[text] for text in own))
                self.trust.remember_once(item("own plugin", str(plugin.origin)), items)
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
        self._settle_plugins()
        self._is_settled = True

    def _settle_plugins(self) -> None:
        """The last word on each counts, and of two with one name, the later."""
        chosen = {key: entry.plugin for entry in self.entries("plugin") for key in entry.value}
        self.plugins = list({each.name: each for each in chosen.values() if each}.values())
        kept = set(map(id, [None, *self.plugins]))
        dropped = {id(entry) for entry in self._counted if id(entry.plugin) not in kept}
        self._read = [entry for entry in self._read if id(entry) not in dropped]
        self._counted = [entry for entry in self._counted if id(entry) not in dropped]
        for plugin in (entry.plugin for entry in self.entries("hook", "server") if entry.plugin):
            with suppress(OSError):
                plugin.data.mkdir(parents=True, exist_ok=True)

    async def may_run(self, command: str) -> bool:
        """Whether a hook's scripts are as the user trusted them. A checkout can change them."""
        return await self._is_as_trusted(
            [e for e in self.entries("hook") if e.value.get("command") == command]
        )

    async def may_start(self, server: str) -> bool:
        """The same for a server, which can be started again long after trust was settled."""
        return await self._is_as_trusted([e for e in self.entries("server") if server in e.value])

    async def _is_as_trusted(self, entries: list[Entry]) -> bool:
        if not any(entry.needs_trust for entry in entries):
            return True
        scripts = await asyncio.to_thread(lambda: [*chain(*map(self._scripts_of, entries))])
        async with self._one_question:
            if new := [script for script in scripts if script not in self._scripts]:
                self._scripts |= dict.fromkeys(new, await self.trust.confirm(new))
        return all(self._scripts[script] for script in scripts)

    def _scripts_of(self, entry: Entry) -> list[str]:
        runs = entry.kind in ("hook", "server", "key helper") and not self.settings.confine
        cwd = self.settings.cwd
        if not (runs and entry.needs_trust):
            return []
        if plugin := entry.plugin:
            root = Path(self.settings.alias.in_copy(str(plugin.root)))
            return scripts_in(root, cwd) if self._can_change(plugin) else []
        return scripts_of(entry.value, entry.source.parent if entry.kind == "server" else cwd)

    def _can_change(self, plugin: "Plugin") -> bool:
        """Whether the agent or a checkout can write to it. Neither can in the user's .claude."""
        settings, cwd = self.settings, self.settings.cwd
        names = [repository_root(cwd) or cwd, settings.alias.original, *self._added_folders]
        folders = [settings.path(str(name)).resolve() for name in names]
        own = claude_home(settings.environ).resolve()
        return any(
            path.is_relative_to(folder) or folder.is_relative_to(plugin.root)
            for path in (plugin.root, plugin.origin)
            if path and not path.resolve().is_relative_to(own)
            for folder in folders
        )

    async def _removed_restrictions(self) -> list[Entry]:
        now = {e.item: str(e.source) for e in self._read if e.restricts and not e.is_users}
        removed = []
        for text, source in (await self.trust.still_binding(now)).items():
            kind, _, value = text.partition(": ")
            removed.append(Entry(kind, json.loads(value), Path(source), is_users=False))
        return removed

    def entries(self, *kinds: str) -> list[Entry]:
        """Returns those that count, the user's first and the most local last."""
        return [entry for entry in self._counted if entry.kind in kinds]

    def all_entries(self, *, counts: bool) -> list[Entry]:
        """Returns those that count, or else those that wait for trust."""
        counted = set(map(id, self._counted))
        return [entry for entry in self._read if (id(entry) in counted) == counts]

    @property
    def trusted(self) -> list[str]:
        return [text for text, is_trusted in self._scripts.items() if is_trusted]

    @property
    def env(self) -> dict[str, str]:
        return {name: text for entry in self.entries("env") for name, text in entry.value.items()}

    @property
    def output_style(self) -> str:
        return next((entry.value for entry in reversed(self.entries("output style"))), "default")

    @property
    def timeouts(self) -> dict[str, str]:
        """The part of `env` that is meant for the Bash tool itself."""
        names = ("BASH_DEFAULT_TIMEOUT_MS", "BASH_MAX_TIMEOUT_MS")
        return {name: text for name, text in self.env.items() if name in names}

    @property
    def servers(self) -> Json:
        return {
            name: Placed(written, self.settings.cwd, entry.plugin.variables)
            if entry.plugin
            else Placed(written, entry.source.parent, {})
            for entry in self.entries("server")
            for name, written in entry.value.items()
        }

    @property
    def hooks(self) -> list[Json]:
        hooks = [] if self.entries("no hooks") else self.entries("hook")
        return [e.value | {"variables": e.plugin.variables if e.plugin else {}} for e in hooks]

    @property
    def key_helper(self) -> str:
        """The command of apiKeyHelper, if any. Until trust is settled, it is one that fails."""
        settings = self.settings
        if not self._is_settled:
            helpers = [entry for entry in self._read if entry.kind == "key helper"]
            return "false" if any(e.is_users or not settings.confine for e in helpers) else ""
        if not (helpers := self.entries("key helper")):
            return ""
        # It runs outside the sandbox, so it must not start among a confined agent's files.
        folder = home(settings.environ) if settings.confine else settings.cwd
        return f"cd {shlex.quote(str(folder))} || exit\n{helpers[-1].value}"

    @property
    def variables_named(self) -> list[dict[str, str]]:
        """Returns the variables of every `env`, trusted or not."""
        return [entry.value for entry in self._read if entry.kind == "env"]

    def save(self, kind: str, texts: tuple[str, ...], for_git: Mapping[str, str]) -> None:
        """Adds entries to the local file, and trusts them. It blocks."""
        from minikit.config.local_settings import write_local_settings

        if self.settings.confine:
            raise SetupError("A confined agent saves none.")
        path = self.local_path
        self.trust.remember(item(kind, text) for text in texts)
        if path.resolve() != path:
            raise SetupError(f"{path} is behind a link, which is not written through.")
        document = section = read_json(path)
        _checked_keys(document, path)
        *outer, last = next(key for key in KEYS if KEYS[key][0] == kind).split(".")
        for key in outer:
            section[key] = section.get(key) or {}
            section = section[key]
        section[last] = list(dict.fromkeys([*map(str, section.get(last) or []), *texts]))
        write_local_settings(path, document, for_git)

    def _document(self, path: Path, is_users: bool = False) -> Json:
        if not ("user" in self.settings.setting_sources if is_users else self.settings.loads(path)):
            return {}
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
            layers.append((*_given_settings(self.settings.settings, self.settings), True))
        for path, document, is_users in layers:
            given = _checked_keys(document, path)
            unwanted += given.get("disabledMcpjsonServers", [])
            yield from _entries_in(given, path, is_users)
            self._ignored[path] = _ignored_keys(given, KEYS) + _ignored_in_hooks(document)
        yield from (entry for entry in self._restrictions_from_above() if entry.source != users)
        servers = {} if self.settings.strict_mcp_config else self._servers()
        yield from (entry for name, entry in servers.items() if name not in unwanted)

    def _with_plugins(self, entries: list[Entry]) -> Iterator[Entry]:
        """The entries, with the hooks and the servers of each plugin that one turns on."""
        settings = self.settings
        if not (settings.plugin_dir or any(entry.kind == "plugin" for entry in entries)):
            yield from entries
            return
        from minikit.config import plugins

        latest: dict[str, Entry] = {}
        for entry in entries:
            if entry.kind != "plugin":
                yield entry
                continue
            [(key, is_on)] = entry.value.items()
            if key in latest and latest[key].is_users and latest[key].value == entry.value:
                continue  # the project asks for nothing new
            latest[key] = entry
            try:
                plugin = is_on and plugins.installed(key, settings)
                yield from self._entries_of(plugin, entry) if plugin else [entry]
            except SetupError as error:
                self._emit(Notice(f"Going on without the plugin {key}. {error}"))
        for text in settings.plugin_dir:
            entry = Entry("plugin", {text: True}, Path("--plugin-dir"), is_users=True)
            yield from self._entries_of(plugins.named_by_flag(text, settings), entry)

    def _entries_of(self, plugin: "Plugin", switch: Entry) -> list[Entry]:
        """They need trust if the entry that turns the plugin on does, or if they can change."""
        if self.settings.confine and plugin.root.is_relative_to(self.settings.cwd):
            self._emit(Notice(f"A confined agent ignores the project's plugin {plugin.name}."))
            return []
        entries, is_users = [switch], switch.is_users and not self._can_change(plugin)
        for path, document in plugin.documents("hooks", "hooks/hooks.json"):
            given = _checked_keys({"hooks": document.get("hooks")}, path)
            for entry in _entries_in(given, path, is_users):
                if isinstance(command := entry.value.get("command"), str):
                    entry.value["command"] = plugin.filled(command, is_shell=True)
                entries.append(entry)
            self.ignored_in_plugins[path] += _ignored_in_hooks(document)
        of_servers = plugin.documents("mcpServers", ".mcp.json")
        for path, document in [] if self.settings.strict_mcp_config else of_servers:
            for name, written in _checked(Json, servers_in(document) or {}, path).items():
                server = {f"plugin:{plugin.name}:{name}": written}
                entries.append(Entry("server", server, path, is_users))
        return [entry._replace(plugin=plugin) for entry in entries]

    def _servers(self) -> dict[str, Entry]:
        """Those of each .mcp.json from the repository's root down. The nearest of a name wins."""
        found = {}
        for folder in project_folders(self.settings.cwd):
            path = folder / ".mcp.json"
            try:
                written = servers_in(self._document(path))
                servers = {} if written is None else _checked(Json, written, path, "mcpServers")
            except SetupError as error:
                self._emit(Notice(f"{error} Going on without its servers."))
                continue
            for name in servers:
                found[name] = Entry("server", {name: servers[name]}, path, is_users=False)
        return found

    def _restrictions_from_above(self) -> Iterator[Entry]:
        """Starting in a subfolder or a worktree must not shed the repository's restrictions."""
        cwd = self.settings.cwd
        root = repository_root(cwd) or cwd
        top = main_tree_of(root)
        honoured = [key for key, (kind, _) in KEYS.items() if kind in RESTRICTIONS]
        for folder in (folder for folder in cwd.parents if folder.is_relative_to(top)):
            for path in (folder / ".claude/settings.json", folder / ".claude/settings.local.json"):
                given = _checked_keys(self._document(path), path)
                entries = _entries_in(given, path, is_users=False)
                yield from (entry for entry in entries if entry.kind in RESTRICTIONS)
                # The user's own file may be among these, and that one counts in full.
                if folder.is_relative_to(root):
                    self._ignored.setdefault(path, _ignored_keys(given, honoured))


def _given_settings(given: str, settings: Settings) -> tuple[Path, Json]:
    """Reads --settings. JSON text counts as a file in the project's folder."""
    if given.startswith("{"):
        return settings.cwd / "--settings", parse_json(given, "--settings")
    path = settings.path(given)
    if not os.path.exists(path):
        raise SetupError("--settings takes a JSON object or a file, and there is no such file.")
    return path, parse_json(read_text(path), str(path))


def _checked_keys(table: Json, path: Path, *section: str) -> Json:
    """Returns a file's values under dotted names. Those that KEYS has are checked."""
    if "deny" in table and not section:
        raise SetupError(f'{path}: "deny" belongs inside "permissions".')
    given: Json = {}
    for key, value in table.items():
        if value is None or key == "$schema":
            continue
        keys = (*section, key)
        name = ".".join(map(_shown, keys))
        if name in SECTIONS:
            given |= _checked_keys(_checked(Json, value, path, *keys), path, *keys)
        else:
            given[name] = _checked(KEYS[name][1], value, path, *keys) if name in KEYS else value
    return given


def _checked(form: object, value: object, path: Path, *keys: str) -> Any:
    try:
        return checked(form, value, *keys)
    except Fault as fault:
        names = map(str, takewhile(lambda key: isinstance(key, str), fault.keys))
        place = schema.place_of(names, path, read_text(path)) if path.is_file() else path.name
        raise SetupError(f"{place}: {fault}.{fault.hint}") from None


def _entries_in(given: Json, path: Path, is_users: bool) -> Iterator[Entry]:
    for key, (kind, _) in KEYS.items():
        if kind and key in given:
            for value in _values(kind, given[key], path):
                yield Entry(kind, value, path, is_users)


def _values(kind: str, given: Any, path: Path) -> list[Any]:
    """Splits what one key says into the values of its entries."""
    match kind:
        case "deny" | "ask" | "allow":
            return list(given)
        case "no bypass":
            return [True] if given == "disable" else []
        case "sandbox":
            return [given] if isinstance(given, bool) else []
        case "mode":
            return [our_mode(given)] if given else []
        case "no hooks" | "key helper" | "output style":
            return [given] if given else []
        case "plugin":
            return [{key: bool(is_on)} for key, is_on in given.items()]
        case "env":
            return [_variable(name, value, path) for name, value in given.items()]
        case "hook":
            return [
                hook | {"event": event, "matcher": group.matcher or ""}
                for event, groups in given.items()
                for group in groups or []
                for hook in group.hooks
            ]
    texts = [text.replace("\0", "") for text in given]
    if kind in ("allow read", "allow write"):
        return [each for text in texts for each in expand_braces(text)]
    if kind in ("deny read", "deny write"):  # a file may have braces in its name
        return [each for text in texts for each in dict.fromkeys([text, *expand_braces(text)])]
    return texts


def _variable(name: str, value: object, path: Path) -> dict[str, str]:
    if not name or "=" in name or "\0" in f"{name}{value}":
        shown = re.sub("=.*", "=...", name, flags=re.DOTALL)
        raise SetupError(f"{path}: {shown!r} in env cannot be a variable. Mend or remove it.")
    return {name: value if isinstance(value, str) else json.dumps(value)}


def _ignored_keys(given: Json, honoured: Container[str]) -> list[str]:
    return [name for name, value in given.items() if name not in honoured and value not in ([], {})]


def _ignored_in_hooks(document: Json) -> list[str]:
    """The document's form must have been checked."""
    honoured = [member.metadata.get("alias", member.name) for member in fields(CommandHook)]
    names = []
    for event, groups in (document.get("hooks") or {}).items():
        for group in groups or []:
            keys = [key for key in group if key not in ("hooks", "matcher")]
            for hook in group["hooks"]:
                if "command" in hook:  # any other hook is skipped whole, with its own notice
                    keys += [key for key in hook if key not in honoured]
            names += [f"hooks.{_shown(event)}.{_shown(key)}" for key in keys]
    return list(dict.fromkeys(names))


def _shown(key: str) -> str:
    """Quotes keep control characters off the screen, and tell "a.b" from a nested key."""
    key = key[:MAX_KEY_LENGTH]
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key)

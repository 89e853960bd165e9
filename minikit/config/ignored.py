"""Finds the keys in Claude Code's settings files that have no effect here, to name them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from typedefs import Json

RESTRICTIONS = frozenset({"permissions.deny", "permissions.ask"})
HONOURED = RESTRICTIONS | {
    "disableAllHooks",
    "disabledMcpjsonServers",
    "env",
    "hooks",
    "permissions.additionalDirectories",
    "permissions.allow",
    "permissions.defaultMode",
    "permissions.disableBypassPermissionsMode",
    "sandbox.enabled",
}
# Their members are named one by one. Any other object is named whole.
SECTIONS = ("permissions", "sandbox", "sandbox.filesystem", "sandbox.network")
HOOK_GROUP_KEYS = ("matcher", "hooks")
HOOK_KEYS = ("type", "command", "timeout", "if")
MAX_KEY_LENGTH = 60


def ignored_keys(document: Json, honoured: frozenset[str]) -> list[str]:
    """Dotted names, each once. The document's form must have been checked."""
    keys = [key for key in _keys_in(document) if key not in honoured]
    if "hooks" in honoured:
        keys += _ignored_in_hooks(document.get("hooks") or {})
    return list(dict.fromkeys(keys))


def notice_of(ignored: Mapping[Path, list[str]]) -> str | None:
    parts = [f"{', '.join(keys)} in {path}" for path, keys in ignored.items() if keys]
    return f"These settings have no effect here: {'; '.join(parts)}." if parts else None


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
            keys = [key for key in group if key not in HOOK_GROUP_KEYS]
            for hook in group["hooks"]:
                if "command" in hook:  # any other hook is skipped whole, with its own notice
                    keys += [key for key in hook if key not in HOOK_KEYS]
            yield from (f"hooks.{_shown(event)}.{_shown(key)}" for key in keys)


def _shown(key: str) -> str:
    """Quotes keep control characters off the screen, and tell "a.b" from a nested key."""
    key = key[:MAX_KEY_LENGTH]
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key)

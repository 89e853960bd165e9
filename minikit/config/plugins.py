"""Finds plugins: those that --plugin-dir names, and those in Claude Code's records."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minikit.common.files import read_json
from minikit.common.paths import claude_home
from minikit.common.plugins import MANIFEST, Plugin, inside, valid_name
from minikit.config.schema import Fault, checked
from minikit.config.settings import Settings
from typedefs import Json, SetupError, as_object

CATALOGUE = ".claude-plugin/marketplace.json"


class Store:
    """Claude Code's folder of plugins, with its two records as they were read."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.folder = claude_home(environ) / "plugins"
        self.installed_path = self.folder / "installed_plugins.json"
        self.markets_path = self.folder / "known_marketplaces.json"
        self.document: Json = {"version": 2, "plugins": {}, **read_json(self.installed_path)}
        self.markets = read_json(self.markets_path)
        self.installed: dict[str, list[Json]] = self.document["plugins"]
        require(dict[str, list[Json]], self.installed, self.installed_path)
        require(dict[str, Json], self.markets, self.markets_path)

    def location(self, market: str) -> Path | None:
        location = self.markets.get(market, {}).get("installLocation")
        return Path(location) if isinstance(location, str) else None

    def find(self, key: str, project: str) -> Plugin:
        """`key` is NAME@MARKETPLACE. What was installed for this project comes first."""
        name, _, market = key.partition("@")
        records = self.installed.get(key) or [{}]
        record = max(records, key=lambda r: (r.get("projectPath") == project, is_users(r)))
        root, entry = record.get("installPath"), as_object(record.get("entryDeclarations"))
        if location := self.location(market):
            entry = entries_in(location).get(name, entry)
            is_folder = as_object(self.markets[market].get("source")).get("source") == "directory"
            if is_folder and isinstance(entry.get("source"), str):
                root = str(inside(location, entry["source"]))  # and not the copy
        if not (isinstance(root, str) and Path(root).is_dir()):
            raise SetupError(f"It is not installed. Run mini-agent --plugin add {key}.")
        plugin = plugin_at(Path(root), self.folder, market, entry | {"name": name})
        return plugin._replace(origin=location)


def installed(key: str, settings: Settings) -> Plugin:
    return Store(settings.environ).find(key, settings.alias.original)


def is_users(record: Json) -> bool:
    return record.get("scope") in ("user", None)


def entries_in(market: Path) -> dict[str, Json]:
    entries = read_json(market / CATALOGUE).get("plugins", [])
    require(list[Json], entries, market / CATALOGUE)
    return {str(entry.get("name")): entry for entry in entries}


def named_by_flag(text: str, settings: Settings) -> Plugin:
    root = settings.path(text)
    if not root.is_dir():
        raise SetupError(f"--plugin-dir takes a plugin's folder, and {root} is not a folder.")
    plugin = plugin_at(root, claude_home(settings.environ) / "plugins", "inline", {})
    return plugin._replace(origin=Path(os.path.normpath(root)))


def plugin_at(root: Path, store: Path, market: str, entry: Json) -> Plugin:
    root = root.resolve()
    manifest = read_json(root / MANIFEST)
    name = valid_name(manifest.get("name") or entry.get("name") or "-".join(root.name.split()))
    data = store / "data" / re.sub(r"[^\w-]", "-", f"{entry.get('name', name)}@{market}")
    plugin = Plugin(name, root, data, manifest, entry)
    for kind in ("commands", "skills", "agents", "output-styles"):
        plugin.places(kind)  # so that a faulty path is reported now
    return plugin


def require(form: object, value: Any, path: Path) -> None:
    try:
        checked(form, value)
    except Fault as fault:
        raise SetupError(f"{path} does not have the form that is expected: {fault}.") from None

"""What --plugin does: adds, lists and removes plugins, in the files that Claude Code reads."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from minikit.common.figures import timestamp
from minikit.common.files import parse_json, read_json, read_text, remove_tree, write_text
from minikit.common.plugins import MANIFEST, inside, valid_name
from minikit.common.secrets import without_url_details
from minikit.common.text import did_you_mean
from minikit.config.plugins import CATALOGUE, Store, entries_in, is_users, plugin_at, require
from minikit.config.settings import Settings
from typedefs import Json, SetupError, as_object

OWN_MARKET = "mini-agent"  # Claude Code loads only what some marketplace lists
ON_GITHUB = r"\w[\w-]*/[\w.-]+"
ADDRESS = r"(https?|ssh|git|file)://.+|\w[\w.-]*@[\w.-]+:.+"
USUAL_PARTS = (MANIFEST, "commands", "skills", "agents", "hooks", ".mcp.json", "SKILL.md")


def change_plugins(words: list[str], settings: Settings) -> str:
    """Returns what to tell the user. It blocks."""
    try:
        match words:
            case ["list"]:
                return Changes(settings).listed()
            case ["remove", name]:
                return Changes(settings).remove(name)
            case ["add", source]:
                return Changes(settings).add(source)
    except OSError as error:
        raise SetupError(f"--plugin {words[0]} failed: {error}") from error
    raise SetupError("Write --plugin add SOURCE, --plugin list or --plugin remove NAME.")


class Changes(Store):
    """Every file is read and checked before any is written."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.environ)
        self._settings = settings
        self._users_path = self.folder.with_name("settings.json")
        self._enabled = read_json(self._users_path).get("enabledPlugins") or {}
        self._own = self.folder / "marketplaces" / OWN_MARKET
        require(Json, self._enabled, self._users_path)

    def listed(self) -> str:
        rows = []
        for key, records in self.installed.items():
            for record in records:
                state = "enabled" if self._enabled.get(key) else "disabled"
                state = state if is_users(record) else f"for {record.get('projectPath')}"
                rows.append(f"{key}  {record.get('version', 'unknown')}  {state}")
        return "\n".join(rows) or "No plugin is installed."

    def remove(self, name: str) -> str:
        known = [key for key, records in self.installed.items() if any(map(is_users, records))]
        keys = [key for key in {*known, *self._enabled} if name in (key, key.partition("@")[0])]
        if len(keys) != 1:
            choices = ", ".join(sorted(keys) or known) or "none"
            raise SetupError(f"{name} does not name one plugin of yours. Choose from: {choices}.")
        [key] = keys
        self._enabled.pop(key, None)
        records = self.installed.pop(key, [])
        if of_projects := [record for record in records if not is_users(record)]:
            self.installed[key] = of_projects
        self._save()
        name, _, market = key.partition("@")
        if market == OWN_MARKET and name in (own := entries_in(self._own)) and not of_projects:
            self._list_own([entry for entry in own.values() if entry["name"] != name])
            remove_tree(self._own / valid_name(name))
        in_use = [each.get("installPath") for kept in self.installed.values() for each in kept]
        for copy in (each.get("installPath") for each in records):
            is_in_cache = self.folder.resolve() / "cache" in Path(str(copy)).resolve().parents
            if is_in_cache and copy not in in_use:
                remove_tree(str(copy))
        return f"Removed {key}."

    def add(self, text: str) -> str:
        self.folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.folder, prefix=".adding-") as self._scratch:
            folder = self._settings.path(text).resolve()
            if folder.is_dir():
                source = {"source": "directory", "path": str(folder)}
            elif re.fullmatch(r"[\w.-]+@[\w.-]+", text):
                return self._install(*text.split("@"))
            elif re.fullmatch(ON_GITHUB, text):
                folder = self._clone(source := {"source": "github", "repo": text})
            elif re.fullmatch(ADDRESS, text):
                folder = self._clone(source := {"source": "git", "url": text})
            else:
                raise SetupError(f"{text} is not a folder, a git address or NAME@MARKETPLACE.")
            if (folder / CATALOGUE).exists():
                return self._add_market(folder, source)
            return self._add_alone(folder)

    def _add_market(self, folder: Path, source: Json) -> str:
        market = valid_name(read_json(folder / CATALOGUE).get("name"))
        names = list(entries_in(folder))
        if self.markets.get(market, {}).get("source", source) != source or market == OWN_MARKET:
            raise SetupError(
                f"Another marketplace is named {market}. Add its plugins as NAME@{market}, "
                f"or remove it from {self.markets_path}."
            )
        if source["source"] != "directory":
            folder = self._copy(folder, self.folder / "marketplaces" / market)
        self._register(market, source, folder)
        if len(names) == 1:
            return self._install(names[0], market)
        self._save()
        cure = f"Add one with mini-agent --plugin add NAME@{market}."
        return f"Added the marketplace {market}. It has: {', '.join(names) or 'nothing'}.\n{cure}"

    def _add_alone(self, folder: Path) -> str:
        if not any((folder / part).exists() for part in USUAL_PARTS):
            raise SetupError(f"That is no plugin: it has none of {', '.join(USUAL_PARTS)}.")
        name = plugin_at(folder, self.folder, OWN_MARKET, {}).name
        entries = entries_in(self._own) | {name: {"name": name, "source": f"./{name}"}}
        self._copy(folder, self._own / name, ".git")
        self._list_own(list(entries.values()))
        self._register(OWN_MARKET, {"source": "directory", "path": str(self._own)}, self._own)
        return self._install(name, OWN_MARKET)

    def _list_own(self, entries: list[Json]) -> None:
        about = {"name": OWN_MARKET, "owner": {"name": OWN_MARKET}}
        _write(self._own / CATALOGUE, about | {"plugins": entries})

    def _register(self, market: str, source: Json, folder: Path) -> None:
        record = {"source": source, "installLocation": str(folder), "lastUpdated": timestamp()}
        self.markets[market] = self.markets.get(market, {}) | record

    def _install(self, name: str, market: str) -> str:
        if not (location := self.location(market)):
            cure = "First give its folder or git address to --plugin add."
            raise SetupError(f"There is no marketplace {market}. {cure}")
        entries = entries_in(location)
        if name not in entries:
            raise SetupError(f"{market} has no plugin {name}.{did_you_mean(name, entries)}")
        source = entries[name].get("source")
        if isinstance(source, str):
            folder = inside(location, source)
        elif as_object(source).get("source") in ("url", "github", "git-subdir"):
            source = as_object(source)
            folder = inside(self._clone(source), str(source.get("path", ".")))
        else:
            raise SetupError(f"{name} comes from neither a folder nor git. Use Claude Code for it.")
        plugin = plugin_at(folder, self.folder, market, entries[name])
        version = str(plugin.manifest.get("version") or plugin.entry.get("version") or "unknown")
        parts = map(valid_name, (market, name, re.sub(r"[^\w.-]", "-", version)))
        copy = self._copy(folder, self.folder.joinpath("cache", *parts), ".git")
        key = f"{name}@{market}"
        records = self.installed.setdefault(key, [])
        if not any(map(is_users, records)):
            records.append({"scope": "user", "installedAt": timestamp()})
        record = next(filter(is_users, records))
        record |= {"installPath": str(copy), "version": version, "lastUpdated": timestamp()}
        self._enabled[key] = True
        self._save()
        not_run = ", ".join(plugin.not_run())
        return f"Added {key}." + (f" These parts have no effect here: {not_run}." * bool(not_run))

    def _clone(self, source: Json) -> Path:
        address = str(source.get("url") or source.get("repo"))
        if re.fullmatch(ON_GITHUB, address):
            address = f"https://github.com/{address.removesuffix('.git')}.git"
        name = re.split("[/:]", address.rstrip("/").removesuffix(".git").rstrip("/"))[-1]
        folder = inside(Path(mkdtemp(dir=self._scratch)), name)
        branch = [f"--branch={source['ref']}"] if source.get("ref") else []
        commands = [["clone", "--depth=1", *branch, "--", address, str(folder)]]
        if sha := source.get("sha"):
            commands.append(["-C", str(folder), "fetch", "--depth=1", "--", "origin", str(sha)])
            commands.append(["-C", str(folder), "checkout", "--detach", "FETCH_HEAD"])
        environ = {**self._settings.environ, "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file"}
        for command in commands:
            done = subprocess.run(["git", *command], env=environ, capture_output=True)
            if done.returncode:
                said = done.stderr.decode(errors="replace").strip()
                raise SetupError(without_url_details(f"Git could not fetch {name}: {said}"))
        return folder

    def _copy(self, folder: Path, target: Path, *left_out: str) -> Path:
        """What was there stays until the copy is whole."""
        if self.folder.resolve().is_relative_to(folder.resolve()):
            raise SetupError(f"{folder} holds all the plugins. Give the folder of one.")
        scratch, ignore = Path(mkdtemp(dir=self._scratch)), shutil.ignore_patterns(*left_out)
        shutil.copytree(folder, scratch / "new", symlinks=True, ignore=ignore)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rename(scratch / "old")
        return (scratch / "new").rename(target)

    def _save(self) -> None:
        _write(self.markets_path, self.markets)
        _write(self.installed_path, self.document)
        # It is read again, since the user may have changed it during a long download.
        _write(self._users_path, read_json(self._users_path) | {"enabledPlugins": self._enabled})


def _write(path: Path, document: Json) -> None:
    if document == read_json(path):
        return
    old = read_text(path) if path.exists() else "{}"
    new = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    try:
        json.loads(old.strip() or "{}")
    except ValueError:  # it has comments
        if not (edited := _edited(old, document)):
            write_text(path.with_name(f"{path.name}.{timestamp()}.bak"), old)
        new = edited or new
    write_text(path, new)


def _edited(text: str, document: Json) -> str | None:
    """The text with only enabledPlugins written anew, if that loses no comment and is enough."""
    member = f'"enabledPlugins": {json.dumps(document.get("enabledPlugins"))}'
    edited, count = re.subn(r'"enabledPlugins"\s*:\s*\{[^{}/]*\}', lambda _: member, text, count=1)
    if not count:
        edited = re.sub(r"(?m)^\s*\{", lambda found: f"{found[0]}\n  {member},", text, count=1)
    is_right = edited.count('"enabledPlugins"') == 1 and parse_json(edited, "settings") == document
    return edited if is_right else None

"""How each MCP server is reached: those that --mcp names, and those in files like .mcp.json."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from minikit.common import files
from minikit.common.addresses import is_loopback, is_web_address
from minikit.common.paths import with_home
from minikit.common.secrets import (
    safe_message,
    secrets_in_command,
    secrets_in_url,
    secrets_in_variables,
    without_url_details,
)
from minikit.config import schema
from minikit.config.schema import EMPTY_IS_OBJECT, Check, JsonObject, OnlyTrue
from minikit.config.settings import Settings
from typedefs import Json, SetupError

RESERVED_NAMES = ("builtin", "settings", "host")
VARIABLE = r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}"
HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamableHttp")
PUBLISHED_URL = r"https://[\w.:-]+(/[\w~-][\w.~-]*)+/?"
PRIVATE_URL = r"https://|http://(localhost|127\.0\.0\.1)(:\d+)?/"  # nobody can listen in
HANDWRITTEN_BYTES = 16_000  # a larger .claude.json is Claude Code's work, and is plain JSON
GRANT_KEYS = {  # what each grant type needs
    "authorization_code": (),
    "client_credentials": ("clientId", "issuer"),
    "token_exchange": ("clientId", "issuer", "idToken", "idpTokenUrl"),
}


class OAuthEntry(JsonObject):
    clientId: str = ""
    clientSecret: str = ""
    callbackPort: Annotated[int, Check("a port number", limits={"ge": 0, "le": 65535})] = 0
    scopes: str = ""
    authServerMetadataUrl: str = ""
    issuer: str = ""
    skipIssuerCheck: OnlyTrue = False
    clientMetadataUrl: str = ""
    grantType: Annotated[str, schema.one_of(GRANT_KEYS)] = "authorization_code"
    privateKey: str = ""
    signingAlgorithm: str = "RS256"
    idToken: str = ""
    idpTokenUrl: str = ""
    idpClientId: str = ""


@dataclass(eq=False, repr=False)
class ServerSpec:
    name: str
    transport: Literal["builtin", "stdio", "http", "sse", "sdk"]
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None  # where the command starts, if not in the project folder
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    oauth: OAuthEntry = field(default_factory=OAuthEntry)
    key: str = ""  # its name as it was written
    prefixed: bool = False  # whether its tools are named mcp__server__tool
    callbacks: bool = False  # whether any of its tools may return any callback
    own_python: bool = False  # whether we chose the Python that runs it
    fault: str | None = None  # why its entry cannot be used

    @property
    def is_local(self) -> bool:
        return not self.url or is_loopback(self.url)

    def without_secrets(self, message: str) -> str:
        """Errors quote addresses, and servers quote the credentials that they refuse."""
        tokens = [value.split()[-1] for value in self.headers.values() if value]
        secrets = [*tokens, *secrets_in_url(self.url), *secrets_in_variables(self.env)]
        secrets += [self.oauth.clientSecret, self.oauth.idToken, *secrets_in_command(self.command)]
        secrets = [secret for secret in secrets if secret != self.name]  # often in the URL's path
        return safe_message(without_url_details(message), secrets)


def all_specs(settings: Settings, project: Json) -> tuple[list[ServerSpec], list[str]]:
    """Returns the servers of --mcp and then those of files, and what to tell the user."""
    notices: list[str] = []
    named = _configured_specs(settings, project, notices)
    return flag_specs(settings, (spec.name for spec in named)) + named, notices


# --- From --mcp -----------------------------------------------------------------------------------


def flag_specs(settings: Settings, configured: Iterable[str]) -> list[ServerSpec]:
    """Their names are only guessed, so they give way to those that the user wrote."""
    specs: list[ServerSpec] = []
    taken = {*RESERVED_NAMES, *configured}
    for text in dict.fromkeys(settings.mcp):
        if text == "builtin":
            specs.append(ServerSpec("builtin", "builtin"))
        elif text != "none":
            spec = _parse_flag(text, settings)
            names = chain([spec.name], (f"{spec.name}{number}" for number in count(2)))
            name = next(name for name in names if name not in taken)
            taken.add(name)
            specs.append(replace(spec, name=name, callbacks=settings.allow_callbacks))
    return specs


def url_spec(url: str) -> ServerSpec:
    """Named after its host. A ValueError does not quote the URL, which may hold a secret."""
    if not is_web_address(url) or not url.isprintable():
        raise ValueError("the URL is not valid. Write it as https://HOST/PATH")
    parts = urlsplit(url)
    is_sse = parts.path.rstrip("/").endswith("/sse")
    return ServerSpec(_plain_name(str(parts.hostname)), "sse" if is_sse else "http", url=url)


def _parse_flag(text: str, settings: Settings) -> ServerSpec:
    if re.match(r"https?://", text):
        try:
            return url_spec(text)
        except ValueError as error:
            raise SetupError(f"--mcp: {error}.") from None
    try:
        words = [text] if os.path.isfile(settings.cwd / text) else shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--mcp {text!r}: {error}. Quote it as for a shell.") from error
    command = _runnable(words, settings)
    return ServerSpec(_name_of(words), "stdio", command, own_python=len(command) > len(words))


def _runnable(words: list[str], settings: Settings) -> tuple[str, ...]:
    program = with_home(words[0], settings.environ)
    path = settings.cwd / program
    if program.endswith(".py") and path.is_file():
        return (sys.executable, str(path), *words[1:])  # our Python is sure to have the SDK
    search = settings.environ.get("PATH", os.defpath)
    search += os.pathsep + os.path.dirname(sys.executable)
    if found := shutil.which(str(path) if os.sep in program else program, path=search):
        return (found, *words[1:])
    fault = "is not executable" if path.is_file() else "was not found"
    raise SetupError(f"--mcp: {words[0]!r} {fault}. Give builtin, a command line or a URL.")


def _name_of(words: list[str]) -> str:
    """The script or package that a command runs, past any launcher."""
    launcher = re.compile(r"(python[\d.]*|node|npx|uv|uvx|run|bash|sh|env|-.*|\w+=.*)")
    telling = (word for word in words if not launcher.fullmatch(os.path.basename(word)))
    return _plain_name(Path(next(telling, words[0])).stem)


def _plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "server"


# --- From files -----------------------------------------------------------------------------------


# A port or a switch may be written without quotes.
Word = Annotated[str, Check(before=lambda v: json.dumps(v) if isinstance(v, int | float) else v)]
Words = Annotated[dict[str, Word], EMPTY_IS_OBJECT]


class ServerEntry(JsonObject):
    command: Word = ""
    args: Annotated[list[Word], Check(before=lambda args: args or [])] = field(default_factory=list)
    env: Words = field(default_factory=dict)
    url: Word = ""
    headers: Words = field(default_factory=dict)
    oauth: Annotated[OAuthEntry, EMPTY_IS_OBJECT] = field(default_factory=OAuthEntry)
    callbacks: OnlyTrue = False


class Placed(NamedTuple):
    """An entry of a .mcp.json, whose relative paths start at that file's folder."""

    entry: Any
    folder: Path
    variables: dict[str, str]  # of its plugin


class UserConfig(JsonObject):
    """Claude Code's .claude.json, or one of the projects in it."""

    mcpServers: Annotated[Json, EMPTY_IS_OBJECT] = field(default_factory=dict)
    projects: Annotated[Json, EMPTY_IS_OBJECT] = field(default_factory=dict)
    disabledMcpServers: Any = None


def _configured_specs(settings: Settings, project: Json, notices: list[str]) -> list[ServerSpec]:
    """Of two with one name, the more specific wins."""
    given: Json = {}
    for text in settings.mcp_config:
        given |= _given_servers(text, settings)
    # With no servers at all the caller wants a plain chat.
    is_open = settings.mcp and not settings.strict_mcp_config
    standing = _standing_servers(settings, project, notices) if is_open else {}
    specs: dict[str, ServerSpec] = {}
    for written, value in (standing | given).items():
        entry, folder, own = value if isinstance(value, Placed) else (value, settings.cwd, {})
        environ = {**settings.environ, **own, "CLAUDE_PROJECT_DIR": str(folder)}
        name = _plain_name(written)
        if isinstance(entry, dict) and entry.get("disabled") is True:
            continue
        if name in RESERVED_NAMES or name in specs:
            # Renaming it here would slip its tools past the rules that name them.
            notices.append(f"MCP server {written} is left out: its name is taken. Rename it.")
            continue
        try:
            spec = _spec(entry, environ)
            if unset := _unset_in(entry, ("args", "env", "headers"), environ):
                notices.append(
                    f"MCP server {name} starts with {', '.join(unset)} not set, and gets "
                    "the name as it is written. Set it, or write ${NAME:-default}."
                )
        except (ValueError, RecursionError) as error:
            spec = ServerSpec(name, "stdio", fault=str(error))
        spec = replace(spec, name=name, key=written, prefixed=True)
        specs[name] = replace(spec, folder=folder, env=own | spec.env)
    return list(specs.values())


def entry_spec(name: str, entry: Json, settings: Settings) -> ServerSpec:
    """Of a server that is added while the agent runs."""
    try:
        if name in RESERVED_NAMES or name != _plain_name(name):
            raise ValueError("it needs another name, of letters, digits, - and _")
        return replace(_spec(entry, settings.environ), name=name, key=name, prefixed=True)
    except ValueError as error:
        raise SetupError(f"MCP server {name}: {error}.") from None


def servers_in(document: Json) -> object:
    """VS Code lists them under "servers", and plugins list them with nothing around them."""
    bare = {name: entry for name, entry in document.items() if isinstance(entry, dict)}
    return document.get("mcpServers", document.get("servers", bare or None))


def _given_servers(text: str, settings: Settings) -> Json:
    if text.startswith("{"):
        source, content = "--mcp-config", text
    else:
        path = settings.path(text)
        source, content = str(path), files.read_text(path)
    servers = servers_in(files.parse_json(content, source))
    if not isinstance(servers, dict):
        raise SetupError(f'{source} lists no servers. Write {{"mcpServers": {{NAME: {{...}}}}}}.')
    return servers


def _standing_servers(settings: Settings, project: Json, notices: list[str]) -> Json:
    environ = settings.environ
    folder = environ.get("CLAUDE_CONFIG_DIR") or environ.get("HOME") or "~"
    path = Path(os.path.expanduser(folder), ".claude.json")
    try:
        if not (document := _read_user_config(path)):
            return project
        config = schema.checked(UserConfig, document)
        local = schema.checked(UserConfig, config.projects.get(str(settings.cwd)) or {})
    except SetupError as error:
        notices.append(f"{error} Its MCP servers are left out.")
        return project
    except (OSError, ValueError, RecursionError) as error:
        notices.append(f"Cannot use {path}: {error}. Its MCP servers are left out.")
        return project
    disabled = local.disabledMcpServers if isinstance(local.disabledMcpServers, list) else []
    users = config.mcpServers if "user" in settings.setting_sources else {}
    servers = users | project | (local.mcpServers if "local" in settings.setting_sources else {})
    return {name: entry for name, entry in servers.items() if name not in disabled}


def _read_user_config(path: Path) -> object:
    """Claude Code keeps its history there too, so the file may be megabytes with no server."""
    if not path.exists() or path.stat().st_size <= HANDWRITTEN_BYTES:
        return files.read_json(path)
    data = path.read_bytes()
    if not re.search(rb'"(?:mcpServers"\s*:\s*\{|disabledMcpServers"\s*:\s*\[)\s*"', data):
        return {}
    return json.loads(data)


def _spec(written: object, environ: Mapping[str, str]) -> ServerSpec:
    """A ValueError names the fault and quotes no value, since any may be a secret."""
    if not isinstance(written, dict):
        raise ValueError('its entry must be an object with a "command" or a "url"')
    kind = written.get("type") or ("url" if "url" in written else "stdio")
    if kind == "sdk":  # it lives in the calling program
        return ServerSpec("", "sdk")
    if kind not in ("stdio", "url", "sse", *HTTP_TYPES):
        raise ValueError('its "type" must be stdio, http or sse')
    needed = "command" if kind == "stdio" else "url"
    if not written.get(needed):
        raise ValueError(f'its "{needed}" must be given')
    if unset := _unset_in(written, [needed], environ):
        raise ValueError(f"{unset[0]} is not set. Set it, or write ${{{unset[0]}:-default}}")
    try:
        entry = schema.checked(ServerEntry, _expanded(written, environ))
    except schema.Fault as fault:
        is_item = fault.keys[1:] and fault.keys[0] != "oauth"
        place = f'each of its "{fault.keys[0]}"' if is_item else f'its "{fault.place}"'
        raise ValueError(f"{place} must be {fault.wanted}") from None
    if kind == "stdio":
        command = (with_home(entry.command, environ), *entry.args)
        return ServerSpec("", "stdio", command, entry.env, callbacks=entry.callbacks)
    spec = url_spec(entry.url.strip())
    headers = {name: value.strip() for name, value in entry.headers.items()}
    for name, value in headers.items():
        if not (re.fullmatch(r"[!-9;-~]+", name) and value.isascii() and value.isprintable()):
            raise ValueError('each of its "headers" must be a name and one line of ASCII')
    _check_oauth(entry.oauth)
    spec = replace(spec, headers=headers, oauth=entry.oauth, callbacks=entry.callbacks)
    return spec if kind == "url" else replace(spec, transport="sse" if kind == "sse" else "http")


def _check_oauth(entry: OAuthEntry) -> None:
    for key in GRANT_KEYS[entry.grantType]:
        if not getattr(entry, key):
            raise ValueError(f'its "oauth.{key}" must be given for {entry.grantType}')
    if entry.grantType == "client_credentials" and not (entry.clientSecret or entry.privateKey):
        raise ValueError('its "oauth" needs a "clientSecret" or a "privateKey"')
    if entry.clientMetadataUrl and not re.fullmatch(PUBLISHED_URL, entry.clientMetadataUrl):
        raise ValueError('its "oauth.clientMetadataUrl" must be https://HOST/PATH')
    if entry.idpTokenUrl and not re.match(PRIVATE_URL, entry.idpTokenUrl):
        raise ValueError('its "oauth.idpTokenUrl" must begin with https://')


def _unset_in(entry: Json, keys: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    found = re.finditer(VARIABLE, json.dumps([entry.get(key) for key in keys]))
    return sorted({each[1] for each in found if each[2] is None and each[1] not in environ})


def _expanded(value: object, environ: Mapping[str, str]) -> object:
    """As in Claude Code, a variable that is not set stays as it is written."""

    def substitute(found: re.Match[str]) -> str:
        name, default = found[1], found[2]
        return environ.get(name, found[0]) if default is None else environ.get(name) or default

    if isinstance(value, dict):
        return {key: _expanded(each, environ) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, environ) for each in value]
    return re.sub(VARIABLE, substitute, value) if isinstance(value, str) else value

"""How each MCP server is reached: those that --mcp names, and those in files like .mcp.json."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from minikit.common import files
from minikit.common.addresses import is_loopback, is_web_address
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
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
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
    clientSecret: str = field(default="", repr=False)
    callbackPort: Annotated[int, Check("a port number", limits={"ge": 0, "le": 65535})] = 0
    scopes: str = ""
    authServerMetadataUrl: str = ""
    issuer: str = ""
    skipIssuerCheck: OnlyTrue = False
    clientMetadataUrl: str = ""
    grantType: Annotated[str, schema.one_of(GRANT_KEYS)] = "authorization_code"
    privateKey: str = field(default="", repr=False)
    signingAlgorithm: str = "RS256"
    idToken: str = field(default="", repr=False)
    idpTokenUrl: str = ""
    idpClientId: str = ""

    @property
    def needs_person(self) -> bool:
        return self.grantType == "authorization_code"


@dataclass(frozen=True)
class ServerSpec:
    name: str
    transport: Literal["builtin", "stdio", "http", "sse"]
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    oauth: OAuthEntry = field(default_factory=OAuthEntry)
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


# --- From --mcp -----------------------------------------------------------------------------------


def flag_specs(settings: Settings, configured: Iterable[str]) -> list[ServerSpec]:
    """Their names are only guessed, so they give way to those that the user wrote."""
    specs: list[ServerSpec] = []
    taken = {*RESERVED_NAMES, *configured}
    for text in dict.fromkeys(settings.mcp):
        if text == "none":
            continue
        spec = _parse_flag(text, settings)
        if spec.transport != "builtin":
            spec = replace(spec, callbacks=settings.allow_callbacks)
        name, number = spec.name, 1
        while name in taken and spec.transport != "builtin":
            number += 1
            name = f"{spec.name}{number}"
        taken.add(name)
        specs.append(replace(spec, name=name))
    return specs


def url_spec(url: str) -> ServerSpec:
    """Named after its host. A ValueError does not quote the URL, which may hold a secret."""
    if not is_web_address(url) or not url.isprintable():
        raise ValueError("the URL is not valid. Write it as https://HOST/PATH")
    parts = urlsplit(url)
    is_sse = parts.path.rstrip("/").endswith("/sse")
    return ServerSpec(plain_name(str(parts.hostname)), "sse" if is_sse else "http", url=url)


def _parse_flag(text: str, settings: Settings) -> ServerSpec:
    if text == "builtin":
        return ServerSpec("builtin", "builtin")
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
    program = os.path.expanduser(words[0])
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
    return plain_name(Path(next(telling, words[0])).stem)


def plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "server"


# --- From files -----------------------------------------------------------------------------------


# A port or a switch may be written without quotes.
Word = Annotated[str, Check(before=lambda v: json.dumps(v) if isinstance(v, int | float) else v)]
Words = Annotated[dict[str, Word], EMPTY_IS_OBJECT]


class StdioEntry(JsonObject):
    command: Word
    args: Annotated[list[Word], Check(before=lambda args: args or [])] = field(default_factory=list)
    env: Words = field(default_factory=dict)
    callbacks: OnlyTrue = False


class RemoteEntry(JsonObject):
    url: Word
    headers: Words = field(default_factory=dict)
    oauth: Annotated[Json, EMPTY_IS_OBJECT] = field(default_factory=dict)
    callbacks: OnlyTrue = False


class UserConfig(JsonObject):
    """Claude Code's .claude.json, or one of the projects in it."""

    mcpServers: Annotated[Json, EMPTY_IS_OBJECT] = field(default_factory=dict)
    projects: Annotated[Json, EMPTY_IS_OBJECT] = field(default_factory=dict)
    disabledMcpServers: Any = None


def configured_specs(settings: Settings, project: Json) -> tuple[list[ServerSpec], list[str]]:
    """The servers, and what to tell the user. Of two with one name, the more specific wins."""
    given: Json = {}
    for text in settings.mcp_config:
        given |= _given_servers(text, settings.cwd)
    notices: list[str] = []
    # With no servers at all the caller wants a plain chat.
    standing = _standing_servers(settings, project, notices) if settings.mcp else {}
    specs: dict[str, ServerSpec] = {}
    environ = {**settings.environ, "CLAUDE_PROJECT_DIR": str(settings.cwd)}
    for written, entry in (standing | given).items():
        name = plain_name(written)
        if isinstance(entry, dict) and entry.get("disabled") is True:
            continue
        if name in RESERVED_NAMES or name in specs:
            # Renaming it here would slip its tools past the rules that name them.
            notices.append(f"MCP server {written} is left out: its name is taken. Rename it.")
            continue
        try:
            spec = _spec(entry, environ)
            if unset := _unset_in(entry, environ):
                notices.append(
                    f"MCP server {name} starts with {', '.join(unset)} not set, and gets "
                    "the name as it is written. Set it, or write ${NAME:-default}."
                )
        except schema.Fault as fault:
            whose = "each of its" if fault.keys[1:] else "its"
            spec = ServerSpec(
                name, "stdio", fault=f'{whose} "{fault.keys[0]}" must be {fault.wanted}'
            )
        except ValueError as error:
            spec = ServerSpec(name, "stdio", fault=str(error))
        specs[name] = replace(spec, name=name, prefixed=True)
    return list(specs.values()), notices


def _given_servers(text: str, cwd: Path) -> Json:
    if text.startswith("{"):
        source, content = "--mcp-config", text
    else:
        path = cwd / os.path.expanduser(text)
        source, content = str(path), files.read_text(path)
    servers = files.parse_json(content, source).get("mcpServers")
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
    servers = config.mcpServers | project | local.mcpServers
    return {name: entry for name, entry in servers.items() if name not in disabled}


def _read_user_config(path: Path) -> Json:
    """Claude Code keeps its history there too, so the file may be megabytes with no server."""
    if not path.exists() or path.stat().st_size <= HANDWRITTEN_BYTES:
        return files.read_json(path)
    data = path.read_bytes()
    if not re.search(rb'"(?:mcpServers"\s*:\s*\{|disabledMcpServers"\s*:\s*\[)\s*"', data):
        return {}
    config = json.loads(data)
    if not isinstance(config, dict):
        raise ValueError("it must hold one JSON object")
    return config


def _spec(entry: Any, environ: Mapping[str, str]) -> ServerSpec:
    """A ValueError names the fault and quotes no value, since any may be a secret."""
    if not isinstance(entry, dict):
        raise ValueError('its entry must be an object with a "command" or a "url"')
    kind = entry.get("type") or ("url" if "url" in entry else "stdio")
    if kind == "stdio":
        return _stdio_spec(schema.checked(StdioEntry, entry), environ)
    if kind not in ("url", "sse", *HTTP_TYPES):
        raise ValueError('its "type" must be stdio, http or sse')
    spec = _remote_spec(schema.checked(RemoteEntry, entry), environ)
    return spec if kind == "url" else replace(spec, transport="sse" if kind == "sse" else "http")


def _stdio_spec(entry: StdioEntry, environ: Mapping[str, str]) -> ServerSpec:
    program = _expand(entry.command, environ, required=True)
    arguments = [_expand(word, environ) for word in entry.args]
    env = {name: _expand(value, environ) for name, value in entry.env.items()}
    command = (os.path.expanduser(program), *arguments)
    return ServerSpec("", "stdio", command, env, callbacks=entry.callbacks)


def _remote_spec(entry: RemoteEntry, environ: Mapping[str, str]) -> ServerSpec:
    spec = url_spec(_expand(entry.url, environ, required=True).strip())
    headers = {name: _expand(value, environ).strip() for name, value in entry.headers.items()}
    for name, value in headers.items():
        if not (re.fullmatch(r"[!-9;-~]+", name) and value.isascii() and value.isprintable()):
            raise ValueError('each of its "headers" must be a name and one line of ASCII')
    oauth = _oauth_entry(entry.oauth, environ)
    return replace(spec, headers=headers, oauth=oauth, callbacks=entry.callbacks)


def _oauth_entry(written: Json, environ: Mapping[str, str]) -> OAuthEntry:
    expanded = {k: _expand(v, environ) if isinstance(v, str) else v for k, v in written.items()}
    try:
        entry: OAuthEntry = schema.checked(OAuthEntry, expanded)
    except schema.Fault as fault:
        raise ValueError(f'its "oauth.{fault.place}" must be {fault.wanted}') from None
    for key in GRANT_KEYS[entry.grantType]:
        if not getattr(entry, key):
            raise ValueError(f'its "oauth.{key}" must be given for {entry.grantType}')
    if entry.grantType == "client_credentials" and not (entry.clientSecret or entry.privateKey):
        raise ValueError('its "oauth" needs a "clientSecret" or a "privateKey"')
    if entry.clientMetadataUrl and not re.fullmatch(PUBLISHED_URL, entry.clientMetadataUrl):
        raise ValueError('its "oauth.clientMetadataUrl" must be https://HOST/PATH')
    if entry.idpTokenUrl and not re.match(PRIVATE_URL, entry.idpTokenUrl):
        raise ValueError('its "oauth.idpTokenUrl" must begin with https://')
    return entry


def _unset_in(entry: Json, environ: Mapping[str, str]) -> list[str]:
    found = VARIABLE.finditer(json.dumps([entry.get(key) for key in ("args", "env", "headers")]))
    return sorted({each[1] for each in found if each[2] is None and each[1] not in environ})


def _expand(text: str, environ: Mapping[str, str], required: bool = False) -> str:
    """As in Claude Code, a variable that is not set stays as it is written."""

    def substitute(found: re.Match[str]) -> str:
        name, default = found[1], found[2]
        if default is not None:
            return environ.get(name) or default
        if required and name not in environ:
            raise ValueError(f"{name} is not set. Set it, or write ${{{name}:-default}}")
        return environ.get(name, found[0])

    return VARIABLE.sub(substitute, text)

"""Reads named servers from tables in the form of .mcp.json: the user's, the project's and more."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from minikit.host import files
from minikit.host.settings import Settings
from minikit.host.specs import RESERVED_NAMES, ServerSpec, plain_name, url_spec
from typedefs import Json, SetupError

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamableHttp")
HANDWRITTEN_BYTES = 16_000  # forgiving JSON takes seconds on more


def configured_specs(settings: Settings, project: Json) -> tuple[list[ServerSpec], list[str]]:
    """The servers, and what to tell the user. Of two with one name, the more specific wins."""
    given: Json = {}
    for text in settings.mcp_config:
        given |= _given_servers(text, settings.cwd)
    notices: list[str] = []
    # With no servers at all the caller wants a plain chat.
    standing = _standing_servers(settings, project, notices) if settings.mcp else {}
    specs: dict[str, ServerSpec] = {}
    for written, entry in (standing | given).items():
        name = plain_name(written)
        if isinstance(entry, dict) and entry.get("disabled") is True:
            continue
        if name in RESERVED_NAMES or name in specs:
            # Renaming it here would slip its tools past the rules that name them.
            notices.append(f"MCP server {written} is left out: its name is taken. Rename it.")
            continue
        try:
            spec = _spec(entry, settings.environ)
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
        config = _read_user_config(path)
        local = _table(_table(config, "projects"), str(settings.cwd))
        servers = _table(config, "mcpServers") | project | _table(local, "mcpServers")
    except SetupError as error:
        notices.append(f"{error} Its MCP servers are left out.")
        return project
    except (OSError, ValueError, RecursionError) as error:
        notices.append(f"Cannot use {path}: {error}. Its MCP servers are left out.")
        return project
    disabled = local.get("disabledMcpServers")
    disabled = disabled if isinstance(disabled, list) else []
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
        spec = _stdio_spec(entry, environ)
    elif kind in ("url", "sse", *HTTP_TYPES):
        spec = url_spec(_expand(entry.get("url"), "url", environ).strip())
        spec = replace(spec, headers=_headers(entry, environ))
        if kind != "url":
            spec = replace(spec, transport="sse" if kind == "sse" else "http")
    else:
        raise ValueError('its "type" must be stdio, http or sse')
    return replace(spec, callbacks=entry.get("callbacks") is True)


def _stdio_spec(entry: Json, environ: Mapping[str, str]) -> ServerSpec:
    program = os.path.expanduser(_expand(entry.get("command"), "command", environ))
    arguments = entry.get("args") or []
    if not isinstance(arguments, list):
        raise ValueError('its "args" must be a list, in brackets')
    command = (program, *(_expand(argument, "args", environ) for argument in arguments))
    env = {name: _expand(value, "env", environ) for name, value in _table(entry, "env").items()}
    return ServerSpec("", "stdio", command, env)


def _headers(entry: Json, environ: Mapping[str, str]) -> dict[str, str]:
    headers = {}
    for name, written in _table(entry, "headers").items():
        value = _expand(written, "headers", environ).strip()
        if not (re.fullmatch(r"[!-9;-~]+", name) and value.isascii() and value.isprintable()):
            raise ValueError('each of its "headers" must be a name and one line of ASCII')
        headers[name] = value
    return headers


def _expand(value: Any, key: str, environ: Mapping[str, str]) -> str:
    def substitute(found: re.Match[str]) -> str:
        name, default = found[1], found[2]
        if default is not None:
            return environ.get(name) or default
        if name not in environ:
            raise ValueError(f"{name} is not set. Set it, or write ${{{name}:-default}}")
        return environ[name]

    if isinstance(value, int | float):  # a port or a switch, written without quotes
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f'its "{key}" needs text, in quotes')
    return VARIABLE.sub(substitute, value)


def _table(parent: Json, key: str) -> Json:
    table = parent.get(key) or {}
    if not isinstance(table, dict):
        raise ValueError(f'its "{key}" must be an object, in braces')
    return table

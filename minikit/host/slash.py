"""Commands and skills that servers offer as /name, and files that the user attaches."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from minikit.config.project import Project
from minikit.config.trust import item
from minikit.host.gate.permissions import Permissions
from minikit.host.gate.rules import Rule
from minikit.host.mcp.servers import ServerHandle, Servers
from typedefs import STATE_KEY, Json, SetupError, ToolResult


@dataclass(frozen=True)
class Expansion:
    parts: list[str | Json]  # texts, and {"command": ...} whose output goes in its place
    model: str | None
    allowed_tools: list[str]
    is_users: bool
    state: Json  # the files that it attaches count as read


async def listed_commands(servers: Servers) -> list[Json]:
    """Each has a name, a description and an argument_hint."""
    replies = [
        await _read(handle, "command://list", {}) for handle in _offering(servers, "command")
    ]
    return [command for reply in replies for command in reply or []]


async def expand(servers: Servers, line: str, state: Json) -> Expansion | None:
    if not re.match(r"/[\w:.-]+(\s|$)", line):
        return None
    for handle in _offering(servers, "command"):
        if reply := await _read(handle, f"command://expand/{_quoted(line)}", state):
            fields = (reply["parts"], reply["model"], reply["allowed_tools"])
            return Expansion(*fields, reply["source"] == "user", _changes(handle, reply))
    return None


def _offering(servers: Servers, scheme: str) -> list[ServerHandle]:
    prefix = f"{scheme}://"
    return [
        handle for handle in servers.handles if any(u.startswith(prefix) for u in handle.resources)
    ]


def _changes(handle: ServerHandle, reply: Json) -> Json:
    return {handle.name: reply[STATE_KEY]} if reply.get(STATE_KEY) else {}


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")


async def _read(handle: ServerHandle, uri: str, state: Json) -> Any:
    try:
        contents = await handle.read(uri, handle.meta(state))
        return json.loads(contents[0]) if contents else None
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"MCP server {handle.name} failed on {uri[:60]}: {error}") from error


async def granted_rules(
    expansion: Expansion, project: Project, permissions: Permissions
) -> list[Rule]:
    """A command's allowed-tools. Like its other allow rules, a project's need the user's trust."""
    texts = expansion.allowed_tools
    if not expansion.is_users:
        items = {item("allow during a command", text): text for text in texts}
        texts = [items[accepted] for accepted in await project.trust.accepted(list(items))]
    return permissions.readable_rules(texts)


async def attachment(servers: Servers, name: str, state: Json) -> ToolResult | None:
    """A file or folder that the user named, as Read or LS gives it. None if no server can."""
    for handle in _offering(servers, "attachment"):
        if reply := await _read(handle, f"attachment://{_quoted(name)}", state):
            return ToolResult(reply["content"], reply["is_error"], _changes(handle, reply))
    return None

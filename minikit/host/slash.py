"""Commands and skills that servers offer as /name, and files that the user attaches."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from minikit.host.gate.rules import Rule
from minikit.host.project import Project
from minikit.host.servers import Link, Servers
from minikit.host.trust import item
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
    replies = [await _read(link, "command://list", {}) for link in _offering(servers, "command")]
    return [command for reply in replies for command in reply or []]


async def expand(servers: Servers, line: str, state: Json) -> Expansion | None:
    if not re.match(r"/[\w:.-]+(\s|$)", line):
        return None
    for link in _offering(servers, "command"):
        if reply := await _read(link, f"command://expand/{_quoted(line)}", state):
            fields = (reply["parts"], reply["model"], reply["allowed_tools"])
            return Expansion(*fields, reply["source"] == "user", _changes(link, reply))
    return None


def _offering(servers: Servers, scheme: str) -> list[Link]:
    prefix = f"{scheme}://"
    return [link for link in servers.links if any(u.startswith(prefix) for u in link.resources)]


def _changes(link: Link, reply: Json) -> Json:
    return {link.name: reply[STATE_KEY]} if reply.get(STATE_KEY) else {}


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")


async def _read(link: Link, uri: str, state: Json) -> Any:
    try:
        contents = await link.read(uri, link.meta(state))
        return json.loads(contents[0]) if contents else None
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"MCP server {link.name} failed on {uri[:60]}: {error}") from error


async def granted_rules(expansion: Expansion, project: Project) -> list[Rule]:
    """A command's allowed-tools. Like its other allow rules, a project's need the user's trust."""
    texts = expansion.allowed_tools
    if not expansion.is_users:
        items = {item("allow during a command", text): text for text in texts}
        texts = [items[accepted] for accepted in await project.trust.accepted(list(items))]
    return project.readable_rules(texts)


async def attachment(servers: Servers, name: str, state: Json) -> ToolResult | None:
    """A file or folder that the user named, as Read or LS gives it. None if no server can."""
    for link in _offering(servers, "attachment"):
        if reply := await _read(link, f"attachment://{_quoted(name)}", state):
            return ToolResult(reply["content"], reply["is_error"], _changes(link, reply))
    return None

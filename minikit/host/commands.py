"""What the user can put in a prompt besides words: /commands of servers, @paths and !commands."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from minikit.common.figures import counted
from minikit.common.text import did_you_mean, names_in, spellings_of
from minikit.config.settings import Settings
from minikit.config.trust import item
from minikit.host.conversation import Conversation
from minikit.mcp.handles import is_ordinary
from minikit.mcp.servers import Servers
from minikit.prompts import prompt
from minikit.workspace.permissions.rules import Rule
from typedefs import (
    STATE_KEY,
    Block,
    Json,
    Notice,
    Reminder,
    Serialisable,
    SetupError,
    ToolResult,
    UserCommand,
    as_object,
    record,
    text_block,
)

MAX_ATTACHMENTS = 20
OWN_COMMAND_SECONDS = 24 * 3600  # the user is there to stop it


@record
class Command(Serialisable):
    """A command or a skill that a server offers as /name."""

    name: str
    description: str
    argument_hint: str


class Expansion(NamedTuple):
    parts: list[str | Json]  # texts, and {"command": ...} whose output goes in its place
    model: str | None
    rules: list[Rule]  # that it allows while it runs
    state: Json  # the files that it attaches count as read


async def listed(servers: Servers) -> list[Command]:
    reply, _ = await _ask(servers, "command://list", {})
    of_files = [Command(**each) for each in reply or []]
    return of_files + [
        Command(name, each.description, each.hint)
        for server in servers.remotes
        for name, each in server.commands.items()
    ]


async def definitions(servers: Servers) -> dict[str, dict[str, str]]:
    reply, _ = await _ask(servers, "setup://definitions", {})
    return reply or {"agents": {}, "skills": {}}


async def expand(conversation: Conversation, line: str) -> Expansion | None:
    """None unless the line names a command that a server offers."""
    if not re.match(r"/[\w:.-]+(\s|$)", line):
        return None
    for server in conversation.parts.servers.remotes:
        if (text := await server.expand(line)) is not None:
            await conversation.hooks.on_expansion(line, "mcp_prompt", "mcp")
            return Expansion([text], None, [], {})
    parts, uri = conversation.parts, f"command://expand/{_quoted(line)}"
    reply, changes = await _ask(parts.servers, uri, conversation.transcript.state)
    if not reply:
        return None
    await conversation.hooks.on_expansion(line, "slash_command", reply["source"])
    allowed = reply["allowed_tools"]
    if reply["source"] != "user":  # like its other allow rules, a project's need the user's trust
        items = {item("allow during a command", text): text for text in allowed}
        accepted = await parts.workspace.project.trust.accepted(list(items))
        allowed = [items[each] for each in accepted]
    rules = parts.workspace.permissions.readable_rules(allowed)
    return Expansion(reply["parts"], reply["model"], rules, changes)


async def with_attachments(conversation: Conversation, text: str) -> list[Block]:
    """The text, and each file, folder or server's resource that it names with @."""
    parts, blocks = conversation.parts, [text_block(text)]
    mentions = names_in(text)
    if not mentions:
        return blocks
    look = partial(_existing, text, mentions, parts.settings)
    names, notices = await parts.workspace.boundary.to_thread(look)
    names += _resources_among(parts.servers, mentions)
    if len(names) > MAX_ATTACHMENTS:
        parts.emit(Notice(f"Only the first {MAX_ATTACHMENTS} of the @paths are attached."))
    for notice in notices:
        parts.emit(Notice(notice))
    for name in names[:MAX_ATTACHMENTS]:
        result = await parts.workspace.secrets.screen(await _attachment(conversation, name))
        if result.is_error:
            parts.emit(Notice(result.text))
            continue
        images = [block for block in result.content if block["type"] == "image"]
        contents = prompt("commands/image") if images else result.text
        blocks += [text_block(prompt("reminders/attached", name=name, text=contents)), *images]
        conversation.transcript.hold_note([], result.state)  # so that the file counts as read
        size = "an image" if images else counted(contents.strip().count("\n") + 1, "line")
        parts.emit(Reminder(f"Attached {name} · {size}"))
    return blocks


async def attached_to(conversation: Conversation, task: list[Block]) -> list[Block]:
    """The task, with the attachments of each of its texts after that text."""
    blocks = []
    for block in task:
        blocks += [block, *(await with_attachments(conversation, block.get("text", "")))[1:]]
    return blocks


def _existing(text: str, mentions: list[str], settings: Settings) -> tuple[list[str], list[str]]:
    """The paths that the mentions name, and a notice for each that seems meant for one."""
    names, notices = [], []
    for mention in mentions:
        paths = {s: settings.path(s) for s in spellings_of(mention)}
        if found := next((name for name, path in paths.items() if os.path.exists(path)), None):
            names.append(found)
        elif paths and mention in mentions[:MAX_ATTACHMENTS]:
            opens_line = re.search(rf"(?m)^[ \t*+>-]*@{re.escape(mention)}.*\n", text)
            notices += _notice_of_missing(*paths.popitem(), may_be_code=bool(opens_line))
    return list(dict.fromkeys(names)), notices


def _notice_of_missing(name: str, path: Path, may_be_code: bool) -> list[str]:
    """None for a mere word, such as @alice, @types/node or a decorator."""
    if "(" in name or ":" in name:  # a call, or a server's resource
        return []
    hint = ""
    with suppress(OSError, ValueError):
        hint = did_you_mean(path.name, os.listdir(path.parent), cutoff=0.8)
    has_suffix = re.search(r"\.([a-z]{1,3}|html|jpeg|json|toml|webp|yaml)$", name)
    is_in_folder = "/" in name and (name[0] in "./~" or os.path.isdir(path.parent))
    is_meant = is_in_folder or (has_suffix and hint) or ((has_suffix or hint) and not may_be_code)
    return [f"There is no {name}, so it is not attached.{hint}"] if is_meant else []


def _resources_among(servers: Servers, mentions: list[str]) -> list[str]:
    """The mentions that have the form server:uri."""
    mentions = [mention.split()[0] for mention in mentions]  # any kind of space ends an address
    names = [re.sub(r"[.,;!?)\]*'\"]+$", "", mention).lstrip('"') for mention in mentions]
    names = [name for name in dict.fromkeys(names) if is_ordinary(name.partition(":")[2])]
    remotes = {server.name for server in servers.remotes}
    return [name for name in names if name.partition(":")[0] in remotes]


async def _attachment(conversation: Conversation, name: str) -> ToolResult:
    servers, state = conversation.parts.servers, conversation.transcript.state
    server_name, _, uri = name.partition(":")
    for server in servers.remotes:
        if server.name == server_name and is_ordinary(uri):
            return await server.read_for_model(uri, state)
    reply, changes = await _ask(servers, f"attachment://{_quoted(name)}", state)
    if not reply:
        return ToolResult.error(f"No server can attach {name}.")
    return ToolResult(reply["content"], reply["is_error"], changes)


async def run_own(conversation: Conversation, command: str, seconds: float | None) -> ToolResult:
    """It is the user's own, so no gate stands before it. The model sees it with the next prompt."""
    result = ToolResult.error(prompt("loop/outcome_unknown"))  # unless it ends, or prints

    def keep(so_far: ToolResult) -> None:
        nonlocal result
        result = so_far

    workspace, emit = conversation.parts.workspace, conversation.parts.emit
    await workspace.secrets.find()
    emit(UserCommand(command))
    try:
        result = await workspace.run_for_user(command, seconds or OWN_COMMAND_SECONDS, keep)
        return result
    finally:
        conversation.transcript.add_user_command(command, result)
        emit(UserCommand(command, result))


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")


async def _ask(servers: Servers, uri: str, state: Json) -> tuple[Any, Json]:
    """Read a private resource of the built-in server. Gives its reply and its changes of state."""
    for handle in (handle for handle in servers.handles if handle.lists(uri)):
        try:
            for text in await handle.read(uri, handle.meta(state)):
                reply = json.loads(text)
                changes = as_object(reply).get(STATE_KEY)
                return reply, {handle.name: changes} if changes else {}
        except (ConnectionError, ValueError) as error:
            raise SetupError(f"MCP server {handle.name} failed on {uri[:60]}: {error}") from error
    return None, {}

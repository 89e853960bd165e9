"""Slash commands that come from files, and the files that are attached to a prompt."""

import re
from pathlib import Path
from textwrap import dedent

from minikit.common.images import ImageError
from minikit.common.mentions import names_in
from minikit.common.text import valid_unicode
from minikit.prompts import prompt
from minikit.tools.files import read
from minikit.tools.project import definitions, skills, sources
from minikit.tools.project.definitions import Definition, Definitions
from minikit.tools.project.skills import SHELL, Arguments
from minikit.tools.search import listing
from minikit.tools.workspace import Call, ToolError
from typedefs import Json, ToolResult

MAX_DESCRIPTION_CHARS = 200
MAX_ATTACHMENTS = 20


def listed(call: Call) -> list[Json]:
    known = _for_the_user(definitions.commands(call)) | _for_the_user(definitions.skills(call))
    return [
        {
            "name": name,
            "description": known[name].description[:MAX_DESCRIPTION_CHARS],
            "argument_hint": known[name].fields.text("argument-hint"),
        }
        for name in sorted(known)
    ]


def expand(call: Call, line: str) -> Json | None:
    """Commands and references are found in the file's own text, before anything is put into it."""
    typed = re.fullmatch(r"(?s)\s*/(\S+)(.*)", line)
    if typed is None:
        return None
    skill = definitions.find_skill(_for_the_user(definitions.skills(call)), typed[1])
    command = skill or _for_the_user(definitions.commands(call)).get(typed[1])
    if command is None:
        return None

    arguments = Arguments(typed[2], command.path.parent, call.workspace.cwd)
    parts: list[str | Json] = [f"{skills.heading(skill)}\n\n"] if skill else []
    position = 0
    for found in re.finditer(SHELL, command.body):
        parts.append(arguments.in_text(command.body[position : found.start()]))
        if shell := found[1] or dedent(found[2]).strip():
            parts.append({"command": arguments.in_shell(shell)})
        position = found.end()
    parts.append(arguments.in_text(command.body[position:]))
    parts.append(arguments.left_over())
    parts += [f"\n\n{text}" for text in _attached(call, command, arguments)]
    return {
        "parts": [part for part in parts if part],
        "model": command.fields.word("model") or None,
        "allowed_tools": list(map(arguments.in_rule, command.fields.rules("allowed-tools"))),
        "source": "project" if command.boundary else "user",
    }


def _for_the_user(known: Definitions) -> Definitions:
    return {name: each for name, each in known.items() if each.fields.flag("user-invocable", True)}


def _attached(call: Call, command: Definition, arguments: Arguments) -> list[str]:
    workspace = call.workspace
    folders = [workspace.cwd, command.path.parent]
    names = map(arguments.in_text, names_in(command.body))
    paths = dict.fromkeys(sources.locate(workspace, name, folders) for name in names)
    texts: list[str] = []
    for path in filter(None, paths):
        try:
            if len(texts) == MAX_ATTACHMENTS:
                raise ToolError(f"a command attaches at most {MAX_ATTACHMENTS} files")
            boundary = command.boundary or sources.boundary_for(workspace, path)
            texts.append(as_text(call, sources.checked_path(call, path, boundary)))
        except (OSError, ToolError, ImageError) as error:
            workspace.warnings.append(sources.skipped(workspace, path, error))
    return texts


def named_by_user(call: Call, name: str) -> ToolResult:
    workspace = call.workspace
    path = sources.named_path(workspace, name, workspace.cwd)
    try:
        workspace.resolve(name)  # refuses what cannot be a path
        return _contents(
            call, sources.checked_path(call, path, sources.boundary_for(workspace, path))
        )
    except (OSError, ToolError, ImageError) as error:
        return ToolResult.error(sources.skipped(workspace, path, error))


def as_text(call: Call, path: Path) -> str:
    result = _contents(call, path)
    has_image = any(block["type"] == "image" for block in result.content)
    text = prompt("reminders/attached-image") if has_image else result.text
    return prompt("reminders/attached", name=call.workspace.show(path), text=text)


def _contents(call: Call, path: Path) -> ToolResult:
    if path.is_dir():
        return ToolResult.of(valid_unicode(listing.ls(call, str(path))))
    return read.read(call, str(path))

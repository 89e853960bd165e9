"""Describes a tool call by what it would do: the terms in which rules are written."""

import glob
import os
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

from minikit.host.gate import programs
from minikit.host.gate.script import Command, Script, Word, parse
from minikit.host.servers import Route
from typedefs import ToolCall

READ_TOOLS = {"Read": "file_path", "Glob": "path", "Grep": "path", "LS": "path"}
EDIT_TOOLS = ("Edit", "MultiEdit", "Write")
SUBJECTS = {"Task": "subagent_type", "Skill": "skill"}
MAX_GLOB_MATCHES = 2000
MAX_FOLDERS = 8


@dataclass
class Action:
    tool: str  # its name among the built-in tools, if it is one
    names: tuple[str, ...]  # all that a rule may call it
    subject: str = ""  # a host, a sub-agent's type or a skill
    reads: list[Path] = field(default_factory=list)  # absolute, with links not yet resolved
    writes: list[Path] = field(default_factory=list)
    script: Script | None = None
    folders: list[Path] = field(default_factory=list)  # where the script's commands may run


def names_of(route: Route) -> tuple[str, ...]:
    """The name that says what kind of tool it is, the one that the model sees, and any more."""
    if route.link.spec.transport == "builtin":
        return (route.name_on_server, route.tool.name)
    full = re.sub(r"[^\w-]", "_", f"mcp__{route.link.name}__{route.name_on_server}")
    return (route.tool.name, route.tool.name, full)


def describe_call(call: ToolCall, names: tuple[str, ...], cwd: Path, home: Path) -> Action:
    action = Action(names[0], names)

    def path(parameter: str) -> Path:
        name = str(call.input.get(parameter) or ".").replace("\0", "")
        return Path(f"{home}{name[1:]}") if name.partition("/")[0] == "~" else cwd / name

    if action.tool in READ_TOOLS:
        action.reads = [path(READ_TOOLS[action.tool])]
    elif action.tool in EDIT_TOOLS:
        action.writes = [path("file_path")]
    elif action.tool == "WebFetch":
        action.subject = _host(str(call.input.get("url")))
    elif action.tool in SUBJECTS:
        action.subject = str(call.input.get(SUBJECTS[action.tool]) or "general-purpose").lstrip("/")
    elif action.tool == "Bash":
        _describe_script(action, parse(str(call.input.get("command") or ""), str(home)), cwd)
    return action


def _host(url: str) -> str:
    """Empty if parsers could disagree about it."""
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
    except ValueError:
        return ""
    is_plain = re.fullmatch(r"[A-Za-z0-9._:\[\]-]+", parts.netloc) and not re.search(r"\s", url)
    return (parts.hostname or "").rstrip(".") if is_plain else ""


def _describe_script(action: Action, script: Script, cwd: Path) -> None:
    action.script, action.folders = script, [cwd]
    for command in script.commands:
        words = [word.text for word in command.words]
        if words[:1] == ["cd"] and len(action.folders) < MAX_FOLDERS:
            action.folders += [Path(os.path.normpath(f / words[-1])) for f in action.folders]
        elif words[:1] == ["cd"]:
            script.murky = True

    def paths(names: list[str]) -> list[Path]:
        return [folder / name for folder in action.folders for name in names if "\0" not in name]

    for command in script.commands:
        for reading in dict.fromkeys(islice(programs.readings(command), 40)):
            words = [text for word in reading for text in expand(word, action)]
            named = paths(list(programs.possible_paths(words)))
            action.reads += filter(os.path.lexists, named)
            action.writes += paths(programs.changed_paths(words))
    action.reads += paths([text for word in script.reads for text in expand(word, action)])
    action.writes += paths([text for word in script.writes for text in expand(word, action)])


def expand(word: Word, action: Action) -> list[str]:
    """What bash would make of a glob, in any of the folders."""
    if word.pattern is None:
        return [word.text]
    found = (name for f in action.folders for name in glob.iglob(word.pattern, root_dir=f))
    matches = list(islice(found, MAX_GLOB_MATCHES))
    if len(matches) == MAX_GLOB_MATCHES and action.script:
        action.script.murky = True
    return matches or [word.text]


def plain_words(command: Command, action: Action) -> list[str] | None:
    """The program and its arguments, if they can be known without running anything."""
    command = programs.core(command)
    if command.assignments or not command.words or not all(w.known for w in command.words):
        return None
    return [text for word in command.words for text in expand(word, action)]

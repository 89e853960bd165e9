"""Describes a tool call by what it would do: the terms in which rules are written."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

from minikit.common.paths import Alias
from minikit.common.text import in_locale
from minikit.mcp.servers import Route
from minikit.workspace.permissions import programs
from minikit.workspace.permissions.script import Command, Script, Word, parse
from typedefs import Tool, ToolCall, ToolKind

# The tools whose rules take a pattern in Claude Code's syntax, and the argument that it matches.
RULE_TOOLS: dict[str, tuple[ToolKind, str]] = {
    "Read": ("read", "file_path"),
    "Glob": ("read", "path"),
    "Grep": ("read", "path"),
    "LS": ("read", "path"),
    "Edit": ("edit", "file_path"),
    "MultiEdit": ("edit", "file_path"),
    "Write": ("edit", "file_path"),
    "Bash": ("execute", "command"),
    "WebFetch": ("fetch", "url"),
    "WebSearch": ("fetch", ""),
    "Task": ("other", "subagent_type"),
    "Skill": ("other", "skill"),
}
READ_TOOLS = tuple(name for name, (kind, _) in RULE_TOOLS.items() if kind == "read")
EDIT_TOOLS = tuple(name for name, (kind, _) in RULE_TOOLS.items() if kind == "edit")
MAX_GLOB_MATCHES = 2000
MAX_FOLDERS = 8


@dataclass
class Action:
    tool: str  # its name among the built-in tools, if it is one
    names: tuple[str, ...]  # all that a rule may call it
    subject: str = ""  # a host, a sub-agent's type or a skill
    reads: list[Path] = field(default_factory=list)  # absolute, with links not yet resolved
    writes: list[Path] = field(default_factory=list)
    fetches: bool = False
    script: Script | None = None
    folders: list[Path] = field(default_factory=list)  # where the script's commands may run
    removes: list[Path] = field(default_factory=list)  # with all that is under them
    searches: list[Path] = field(default_factory=list)  # folders whose files it would show
    reads_unknown: bool = False  # it shows a file whose name cannot be known beforehand
    writes_unknown: bool = False
    alias: Alias = field(default_factory=Alias)  # its paths are those in the copy


def names_of(route: Route) -> tuple[str, ...]:
    """The name that says what kind of tool it is, the one that the model sees, and any more."""
    if route.handle.spec.transport == "builtin":
        return (route.name_on_server, route.tool.name)
    full = re.sub(r"[^\w-]", "_", f"mcp__{route.handle.name}__{route.name_on_server}")
    return (route.tool.name, route.tool.name, full)


def describe_call(
    call: ToolCall,
    names: tuple[str, ...],
    cwd: Path,
    home: Path,
    tool: Tool | None = None,
    alias: Alias | None = None,
) -> Action:
    """By the name that rules know it by. What `tool` says of itself only adds to that."""
    action = Action(names[0], names, alias=alias or Alias())
    by_name = RULE_TOOLS.get(action.tool)
    declared = (tool.kind, tool.subject) if tool and tool.subject else None
    if by_name and declared and declared[0] != by_name[0]:
        declared = None  # or a rule about another kind of tool could allow it
    for kind, argument in dict.fromkeys(filter(None, (by_name, declared))):
        value = str(call.input.get(argument) or "")
        if kind == "read":
            action.reads.append(_path(value, cwd, home))
        elif kind == "edit":
            action.writes.append(_path(value, cwd, home))
        elif kind == "fetch":
            action.subject, action.fetches = action.subject or _host(value), True
        elif kind == "execute" and action.tool == "Bash" and not action.script:
            _describe_script(action, parse(value, str(home)), cwd)
        elif (kind, argument) == by_name:
            action.subject = (value or "general-purpose").strip("/ \n\t")
    return action


def _path(name: str, cwd: Path, home: Path) -> Path:
    name = name.replace("\0", "") or "."
    return Path(f"{home}{name[1:]}") if name.partition("/")[0] == "~" else cwd / name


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
        if command.words and command.words[0].text in ("cd", "pushd"):
            targets = expand(command.words[-1], action)
            action.folders += [Path(os.path.normpath(path)) for path in _paths(targets, action)]
            script.is_opaque |= len(action.folders) > MAX_FOLDERS
            del action.folders[MAX_FOLDERS:]
    for command in script.commands:
        is_fed = bool(command.words) and programs.feeds_paths(
            [os.path.basename(word.text) for word in command.words]
        )
        for reading in dict.fromkeys(programs.readings(command)):
            _describe_command(action, reading, is_fed)
    for redirections, paths in ((script.reads, action.reads), (script.writes, action.writes)):
        paths += _paths([text for word in redirections for text in expand(word, action)], action)
    action.reads_unknown |= any(map(_is_beyond_guessing, script.reads))
    action.writes_unknown |= any(map(_is_beyond_guessing, script.writes))


def _describe_command(action: Action, reading: tuple[Word, ...], is_fed: bool) -> None:
    words = [text for word in reading for text in expand(word, action)]
    named = list(filter(os.path.lexists, _paths(programs.possible_paths(words), action)))
    changed = _paths(programs.changed_paths(words), action)
    if not programs.SHOWS_NO_CONTENT.match(" ".join(words[:2])):
        action.reads += named
    if programs.searches_folders(words):
        searched = list(filter(os.path.lexists, _paths(programs.searched_paths(words), action)))
        action.searches += filter(os.path.isdir, named + (searched or action.folders))
    action.writes += changed
    action.removes += changed if words[0] == "rm" else changed[2:] if words[0] == "mv" else []
    is_unknown = is_fed or any(map(_is_beyond_guessing, reading[1:]))
    action.reads_unknown |= is_unknown and words[0] in programs.SHOWS_CONTENT
    action.writes_unknown |= is_unknown and programs.changes_files(words)


def _paths(names: Iterable[str], action: Action) -> list[Path]:
    return [folder / name for name in names if "\0" not in name for folder in action.folders]


def _is_beyond_guessing(word: Word) -> bool:
    return not word.known and not word.guesses


def expand(word: Word, action: Action) -> list[str]:
    """What bash would make of a glob or of braces, in any of the folders."""
    texts = []
    for pattern in map(in_locale, (word.pattern,) if word.pattern else word.guesses):
        pattern = action.alias.in_copy(pattern)
        found = (name for f in action.folders for name in glob.iglob(pattern, root_dir=f))
        matches = list(islice(found, MAX_GLOB_MATCHES))
        if len(matches) == MAX_GLOB_MATCHES and action.script:
            action.script.is_opaque = True
        texts += matches or [pattern]
    return texts or [action.alias.in_copy(in_locale(word.text))]


def plain_words(command: Command, action: Action) -> list[str] | None:
    """The program and its arguments, if they can be known without running anything."""
    command = programs.core(command)
    if command.assignments or not command.words or not all(w.known for w in command.words):
        return None
    return [text for word in command.words for text in expand(word, action)]

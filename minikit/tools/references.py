"""Finds the `@file` references in Markdown, and the files that they mean."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from minikit.tools.workspace import Workspace

# Code and comments are matched only so that a search passes over them.
# Each length of backticks that is never closed costs a scan, so few lengths are tried.
_REFERENCE = r"""(?msx)
    ^[ \t>]* (?:(?:[-*+]|\d+\.)[ ]+)? (?P<fence>`{3,}(?=[^`\n]*$)|~{3,})
        .*? (?: \n[ \t>]* (?P=fence) [`~]* [ \t]* $ | \Z )
  | (?<!`) (?P<ticks>`{1,8}) (?!`) (?:(?!\n[ \t]*(?:\n|```)).)+? (?<!`) (?P=ticks) (?!`)
  | <!-- .*? (?: --> | \Z )
  | (?<![^\s(\[*]) @ (?P<name> "[^"\n]+" | (?:\\[ ]|[^\s`])+ )
"""


def names_in(text: str) -> list[str]:
    found = (match["name"] for match in re.finditer(_REFERENCE, text)) if "@" in text else ()
    return list(dict.fromkeys(name for name in found if name))


def locate(workspace: Workspace, name: str, folders: Sequence[Path]) -> Path | None:
    """The path that is meant, with its links unresolved. None for a mention, such as @alice."""
    name = name.replace("\\ ", " ").strip('"')
    bare = re.sub(r"#.*", "", name).rstrip(".,;:!?)]*'\"").replace("\\", "/")
    if not bare.strip("/") or "\0" in name:
        return None
    paths = [named(workspace, spelling, folder) for folder in folders for spelling in (name, bare)]
    for path in paths:
        if os.path.lexists(path):
            return path
    is_surely_a_file = bare.startswith(("./", "../", "~/")) or bare.endswith(".md")
    return named(workspace, bare, folders[0]) if is_surely_a_file else None


def named(workspace: Workspace, name: str, folder: Path) -> Path:
    return workspace.home / name[2:] if name.startswith("~/") else folder / name

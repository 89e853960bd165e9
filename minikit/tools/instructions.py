"""Finds and reads CLAUDE.md and AGENTS.md, and tells each conversation what it has not heard."""

import os
from pathlib import Path

from minikit.tools import disk
from minikit.tools.encoding import decode, valid_unicode, with_lf
from minikit.tools.reminders import reminder
from minikit.tools.seen import fingerprint
from minikit.tools.workspace import Call, ToolError, Workspace, repository_root

NAMES = ("CLAUDE.md", "AGENTS.md")
MAX_BYTES = 500_000


def load(workspace: Workspace) -> tuple[dict[str, str], list[str]]:
    """The text of each file by name, the most general first, and why any were skipped."""
    texts: dict[str, str] = {}
    problems = []
    for path in (folder / name for folder in _folders(workspace) for name in NAMES):
        if not os.path.lexists(path):
            continue
        try:
            text = _read(path)
        except OSError as error:
            problems.append(f"Skipped instructions: {path}: {error.strerror}.")
        except ToolError as error:
            problems.append(f"Skipped instructions: {error}")
        else:
            if text and text not in texts.values():
                texts[workspace.show(path)] = text
    return texts, [valid_unicode(problem) for problem in problems]


def _folders(workspace: Workspace) -> list[Path]:
    cwd = workspace.cwd
    root = repository_root(cwd) or cwd
    user = workspace.environ.get("CLAUDE_CONFIG_DIR")
    project = [folder for folder in (*reversed(cwd.parents), cwd) if folder.is_relative_to(root)]
    return [workspace.resolve(user) if user else workspace.home / ".claude", *project]


def _read(path: Path) -> str:
    data = disk.read_whole(path, MAX_BYTES)
    if data is None:
        raise ToolError(f"{path} is over the limit of {MAX_BYTES // 1000} kB.")
    decoded = decode(data)
    if decoded is None:
        raise ToolError(f"{path} is not a text file.")
    return valid_unicode(with_lf(decoded[0])).strip()


def as_reminders(texts: dict[str, str]) -> list[str]:
    return [reminder("instructions", name=name, text=text) for name, text in texts.items()]


def news(call: Call, *, everything: bool = False) -> tuple[list[str], list[str]]:
    """Reminders for the model and warnings for the user, leaving out those already given."""
    texts, problems = load(call.workspace)
    given = {} if everything else call.memory.get("instructions") or {}
    marks = {name: fingerprint(text.encode()) for name, text in texts.items()}
    warned = call.memory.get("instruction_problems") or []
    call.memory.set("instructions", marks or None)
    call.memory.set("instruction_problems", problems or None)

    fresh = {name: text for name, text in texts.items() if given.get(name) != marks[name]}
    withdrawn = [
        reminder("instructions-withdrawn", name=name)
        for name, mark in given.items()
        if name not in marks and mark not in marks.values()
    ]
    return withdrawn + as_reminders(fresh), [text for text in problems if text not in warned]

"""Reads the files that set the agent up, keeping a repository's own within the repository.

A `boundary` is the folder that a path must really be in, or None if it may lead anywhere.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from minikit.common.encoding import decode, with_lf
from minikit.common.paths import claude_home, home, project_folders, repository_root, with_home
from minikit.common.text import spellings_of, valid_unicode
from minikit.tools.call import Call, ToolError, printable, require_valid_path
from minikit.tools.files import disk

MAX_BYTES = 500_000
MANAGED_FOLDERS = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
DEFINITIONS = (".claude/agents", ".claude/commands", ".claude/skills", ".agents/skills")
USED = {
    ".claude": (
        *("CLAUDE.md", "rules", "agents", "commands", "skills", "output-styles"),
        *("settings.json", "settings.local.json", "worktrees"),
    ),
    ".agents": ("skills",),
}
# Folders that some agent loads by their name. Others mostly hold what a hook or a skill uses.
FEATURES = (
    *("plugins", "agent-memory", "agent-memory-local"),
    *("workflows", "rules", "agents", "commands"),
)
UNSUPPORTED = "mini-agent does not support it"

Source = tuple[Path, Path | None]  # a path and its boundary


def user_folder(call: Call) -> Path:
    return call.resolve(str(claude_home(call.project.environ)))


def folders_for(call: Call, kind: str) -> list[Source]:
    """The folders that hold one kind of file, the most general first."""
    users = [user_folder(call)]
    tops = [".claude"]
    if kind == "skills":  # other agents share these
        users.insert(0, home(call.project.environ) / ".agents")
        tops.insert(0, ".agents")
    found: list[Source] = [(folder / kind, None) for folder in users]
    for folder in project_folders(call.cwd):
        found += [(folder / top / kind, project_boundary(call, folder)) for top in tops]
    distinct: dict[str, Source] = {}
    for folder, boundary in found:
        source = "project" if boundary else "user"
        if source in call.project.choices.sources and os.path.lexists(folder):
            distinct.setdefault(os.path.realpath(folder), (folder, boundary))
    return list(distinct.values())


def project_boundary(call: Call, folder: Path) -> Path:
    """The boundary for the files of `folder`, which is the project folder or one above it."""
    root = repository_root(call.cwd) or call.cwd
    # A home folder kept in Git does not belong to every project that is unpacked below it.
    return folder if call.resolve("~").is_relative_to(root) else root


def boundary_for(call: Call, path: Path) -> Path | None:
    """The boundary for a path that the user named. If it is in the repository, so are its links."""
    boundary = project_boundary(call, call.cwd)
    named = Path(os.path.abspath(path))
    own = user_folder(call)
    is_users = named.is_relative_to(own) or call.resolve("~").is_relative_to(boundary)
    return boundary if named.is_relative_to(boundary) and not is_users else None


def real_path(path: Path) -> Path:
    require_valid_path(str(path))
    return Path(os.path.realpath(path))


def checked_path(call: Call, path: Path, boundary: Path | None) -> Path:
    """The real path, if it is within the boundary and not hidden there."""
    real = real_path(path)
    if call.project.boundary.is_enforced and not real.is_relative_to(call.cwd):
        raise ToolError("it is outside the project, to which this agent is confined")
    if boundary is None:
        return real
    if not real.is_relative_to(boundary):
        raise ToolError(f"it leads outside the repository, to {printable(str(real))}")
    # What is there, such as a token in a remote's address, is the user's and was never cloned.
    if ".git" in real.relative_to(boundary).parts:
        raise ToolError("it leads into .git")
    call.require_visible(real)
    return real


def read_text(call: Call, path: Path, boundary: Path | None) -> str:
    data = disk.read_whole(checked_path(call, path, boundary), MAX_BYTES)
    if data is None:
        raise ToolError(f"it is over the limit of {MAX_BYTES // 1000} kB")
    decoded = decode(data)
    if decoded is None:
        raise ToolError("it is not a text file")
    return valid_unicode(with_lf(decoded[0])).strip()


def skipped(call: Call, path: Path, reason: Exception | str) -> str:
    """The line that tells the user."""
    return valid_unicode(f"Skipped {call.show(path)}: {_in_words(reason)}.")


def skip(call: Call, path: Path, reason: Exception | str) -> None:
    """Tell the user at the next prompt, and in the report."""
    call.ignored[path] = _in_words(reason)
    call.project.warnings.append(skipped(call, path, reason))


def _in_words(reason: Exception | str) -> str:
    return str(reason.strerror if isinstance(reason, OSError) else reason).rstrip(".")


def locate(call: Call, name: str, folders: Sequence[Path]) -> Path | None:
    """The path that is meant, with its links unresolved. None for a mention, such as @alice."""
    name = name.replace("\\ ", " ").strip('"')
    bare = re.sub(r"#.*", "", name).rstrip(".,;:!?)]*'\"").replace("\\", "/")
    if not bare.strip("/") or "\0" in name:
        return None
    spellings = [name, bare, *spellings_of(name)]
    paths = [named_path(call, spelling, folder) for folder in folders for spelling in spellings]
    for path in paths:
        if os.path.lexists(path):
            return path
    is_surely_a_file = bare.startswith(("./", "../", "~/")) or bare.endswith(".md")
    return named_path(call, bare, folders[0]) if is_surely_a_file else None


def named_path(call: Call, name: str, folder: Path) -> Path:
    return folder / with_home(name, call.project.environ)


def name_unused(call: Call) -> None:
    """Note what is set up for Claude Code or for other agents, and has no effect here."""
    user = user_folder(call)
    for managed in MANAGED_FOLDERS:
        for path in _entries(Path(managed)):
            skip(call, path, "managed settings are not applied")
    # These go only in the report, since the settings that turn them on are named at the start.
    for path in _entries(user):
        if path.name in FEATURES and path.name not in (*USED[".claude"], "plugins"):
            call.ignored[path] = UNSUPPORTED
    for folder, (top, used) in product(project_folders(call.cwd), USED.items()):
        for path in _entries(folder / top) if folder / top != user else []:
            if path.name in FEATURES and path.name not in used:
                skip(call, path, UNSUPPORTED)
            elif path.name not in used:
                call.ignored[path] = "it counts only where a setting or another file names it"


def name_in_subfolder(call: Call, folder: Path) -> None:
    for name in DEFINITIONS:
        if os.path.lexists(folder / name):
            reason = f"it counts only if you start in {call.show(folder)}"
            skip(call, folder / name, reason)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    return []

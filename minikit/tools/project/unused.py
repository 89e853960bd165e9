"""Names what is set up for Claude Code or for other agents, and has no effect here."""

import os
from contextlib import suppress
from pathlib import Path

from minikit.tools.project import sources
from minikit.tools.workspace import Call

MANAGED_FOLDERS = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
DEFINITIONS = (".claude/agents", ".claude/commands", ".claude/skills", ".agents/skills")
USED = {
    ".claude": (
        *("CLAUDE.md", "rules", "agents", "commands", "skills"),
        *("settings.json", "settings.local.json", "worktrees"),
    ),
    ".agents": ("skills",),
}
# Folders that some agent loads by their name. Others mostly hold what a hook or a skill uses.
FEATURES = (
    *("output-styles", "plugins", "agent-memory", "agent-memory-local"),
    *("workflows", "rules", "agents", "commands"),
)
UNSUPPORTED = "mini-agent does not support it"


def name_all(call: Call) -> None:
    workspace = call.workspace
    user = sources.user_folder(workspace)
    for managed in MANAGED_FOLDERS:
        for path in _entries(Path(managed)):
            sources.skip(call, path, "managed settings are not applied")
    # For the report alone: the settings that would turn these on are named at the start.
    for path in _entries(user):
        if path.name in FEATURES and path.name not in USED[".claude"]:
            call.ignored[path] = UNSUPPORTED
    for folder in sources.project_folders(workspace):
        for top, used in USED.items():
            if folder / top != user:
                _name_others(call, folder / top, used)


def _name_others(call: Call, folder: Path, used: tuple[str, ...]) -> None:
    for path in _entries(folder):
        if path.name in used:
            continue
        if path.name in FEATURES:
            sources.skip(call, path, UNSUPPORTED)
        else:
            call.ignored[path] = "it counts only where a setting or another file names it"


def name_in_subfolder(call: Call, folder: Path) -> None:
    for name in DEFINITIONS:
        if os.path.lexists(folder / name):
            reason = f"it counts only if you start in {call.workspace.show(folder)}"
            sources.skip(call, folder / name, reason)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    return []

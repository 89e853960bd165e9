"""Reads the files that set the agent up, keeping a repository's own within the repository.

A `fence` is the folder that a path must really be in, or None if it may lead anywhere.
"""

import os
from pathlib import Path

from minikit.common.paths import repository_root
from minikit.common.text import valid_unicode
from minikit.tools import disk
from minikit.tools.encoding import decode, with_lf
from minikit.tools.workspace import Call, ToolError, Workspace, printable, require_valid_path

MAX_BYTES = 500_000


def user_folder(workspace: Workspace) -> Path:
    return workspace.resolve(workspace.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude")


def project_fence(workspace: Workspace, folder: Path) -> Path:
    """The fence for the files of `folder`, which is the project folder or one above it."""
    root = repository_root(workspace.cwd) or workspace.cwd
    # A home folder kept in Git does not belong to every project that is unpacked below it.
    return folder if workspace.resolve("~").is_relative_to(root) else root


def fence_for(workspace: Workspace, path: Path) -> Path | None:
    """The fence for a path that the user named. If it is in the repository, so are its links."""
    fence = project_fence(workspace, workspace.cwd)
    named = Path(os.path.abspath(path))
    own = user_folder(workspace)
    is_users = named.is_relative_to(own) or workspace.resolve("~").is_relative_to(fence)
    return fence if named.is_relative_to(fence) and not is_users else None


def real_path(path: Path) -> Path:
    require_valid_path(str(path))
    return Path(os.path.realpath(path))


def admit(call: Call, path: Path, fence: Path | None) -> Path:
    """The real path, if it is within the fence and not hidden there."""
    real = real_path(path)
    if fence is None:
        return real
    if not real.is_relative_to(fence):
        raise ToolError(f"it leads outside the repository, to {printable(str(real))}")
    # What is there, such as a token in a remote's address, is the user's and was never cloned.
    if ".git" in real.relative_to(fence).parts:
        raise ToolError("it leads into .git")
    call.require_visible(real)
    return real


def read_text(call: Call, path: Path, fence: Path | None) -> str:
    data = disk.read_whole(admit(call, path, fence), MAX_BYTES)
    if data is None:
        raise ToolError(f"it is over the limit of {MAX_BYTES // 1000} kB")
    decoded = decode(data)
    if decoded is None:
        raise ToolError("it is not a text file")
    return valid_unicode(with_lf(decoded[0])).strip()


def skipped(workspace: Workspace, path: Path, reason: Exception | str) -> str:
    """The line that tells the user."""
    why = reason.strerror if isinstance(reason, OSError) else str(reason).rstrip(".")
    return valid_unicode(f"Skipped {workspace.show(path)}: {why}.")

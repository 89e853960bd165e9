"""Places that the host, the tools and the models must all agree on."""

import os
from collections.abc import Mapping
from pathlib import Path


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def repository_root(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)


def claude_home(environ: Mapping[str, str]) -> Path:
    folder = environ.get("CLAUDE_CONFIG_DIR")
    return Path(os.path.expanduser(folder)).absolute() if folder else home(environ) / ".claude"


def config_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or home(environ) / ".config") / "mini-agent"


def state_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_STATE_HOME") or home(environ) / ".local/state") / "mini-agent"


def tokens_folder(environ: Mapping[str, str]) -> Path:
    return state_folder(environ) / "tokens"


def git_folder(root: Path) -> Path:
    """In a linked worktree or a submodule, `.git` is a file that names it."""
    own = root / ".git"
    return root / own.read_text().removeprefix("gitdir:").strip() if own.is_file() else own


def common_folder(own: Path) -> Path:
    """What a linked worktree shares with the others."""
    link = own / "commondir"
    return own / link.read_text().strip() if link.exists() else own

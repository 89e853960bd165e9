"""What the agent needs to know of git, without running anything that a repository names."""

import os
import re
from pathlib import Path

# Settings by which even `git status` or `git diff` runs a program, or reads more settings.
RUNS_PROGRAMS = re.compile(
    r"\[\s*(include|filter|gpg|pager)|\b(fsmonitor|external|textconv|command|pager|promisor"
    r"|partialclone|showsignature|worktree)\s*=",
    re.IGNORECASE,
)


def repository_root(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)


def config_names_programs(cwd: Path) -> bool:
    """Whether a command that only reads could run a program of the repository's choosing."""
    root = repository_root(cwd)
    if any((folder / "HEAD").exists() for folder in (cwd, *cwd.parents) if folder != root):
        return True  # a bare repository can come in with a clone, config and all
    if root is None:
        return False
    try:
        own = root / ".git"
        if own.is_file():
            own = root / own.read_text().removeprefix("gitdir:").strip()
        link = own / "commondir"
        common = own / link.read_text().strip() if link.exists() else own
        files = [common / "config", *own.glob("config.worktree")]
        config = "\n".join(path.read_text(errors="replace") for path in files)
    except (OSError, ValueError):
        return True
    hooks = re.findall(r"hookspath\s*=\s*\"?([^\"\n]*)", config, re.IGNORECASE)
    folders = [common / "hooks", *(root / name.strip() for name in hooks)]
    has_hook = any((folder / "post-index-change").exists() for folder in folders)
    has_submodules = (root / ".gitmodules").exists()  # each has a config of its own
    return has_hook or has_submodules or bool(RUNS_PROGRAMS.search(config))

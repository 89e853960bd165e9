"""Opens `.git` to one command of everyday git."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from minikit.common.paths import common_folder, git_folder, repository_root


@dataclass
class Mounts:
    writable: list[Path] = field(default_factory=list)  # bind each, in this order, even if nested
    unwritable: list[Path] = field(default_factory=list)  # then bind these read-only
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # filled when the block ends


@asynccontextmanager
async def opened(project_folder: Path, environ: Mapping[str, str]) -> AsyncIterator[Mounts]:
    """Every process of the command must have ended before the block does."""
    mounts = Mounts()
    if root := repository_root(project_folder):
        common = common_folder(git_folder(root)).resolve()
        mounts.writable = [common]
        mounts.unwritable = [p for p in (common / "config", common / "hooks") if p.exists()]
    yield mounts


def always_unwritable(project_folder: Path, environ: Mapping[str, str]) -> tuple[Path, ...]:
    """Existing paths through which the user's git runs programs. Ask before each command."""
    return ()

"""Works out where a confined command may write, and what it may not read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# Whoever can write these can grant permissions, or have commands run outside the sandbox.
PROTECTED = (".git", ".claude", ".mcp.json")


@dataclass(frozen=True)
class Folders:
    writable: list[Path]  # resolved, and none inside another
    protected: list[Path]  # resolved, existing, and each inside a writable one
    masked: list[Path]  # as `writable`, and existing; a writable folder inside one shows through

    @classmethod
    def of(cls, resolved: Sequence[Path], masked: Sequence[Path] = ()) -> "Folders":
        # A command could swap an inner folder for a link to anywhere, so only the outer is named.
        tops = _outermost(resolved)
        named = [folder / name for folder in resolved for name in PROTECTED]
        existing = {path.resolve() for path in named if path.exists()}
        inside = [path for path in existing if any(top in path.parents for top in tops)]
        return cls(tops, sorted(inside), _outermost([path for path in masked if path.is_dir()]))

    def hold(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.writable)


def _outermost(paths: Sequence[Path]) -> list[Path]:
    return sorted({path for path in paths if not any(other in path.parents for other in paths)})

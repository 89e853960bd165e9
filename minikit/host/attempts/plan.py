"""Which attempts `--best-of` asks for, and what is refused before any of them starts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from minikit.common.git import find_git
from minikit.config.settings import Settings
from minikit.host.parts import Parts
from typedefs import SetupError

MOST_ATTEMPTS = 8
PATHS = ("mcp_config", "plugin_dir", "settings", "agents", "json_schema")


async def planned(parts: Parts, best_of: str) -> list[Settings]:
    """The settings of each attempt, which lack only its folder. Raises SetupError."""
    names = [name.strip() for name in best_of.split(",") if name.strip()]
    if len(names) == 1 and names[0].isdecimal() and len(names[0]) < 4:
        names = [parts.models.main.name] * int(names[0])
    if not 2 <= len(names) <= MOST_ATTEMPTS:
        raise SetupError(
            f"--best-of takes a number from 2 to {MOST_ATTEMPTS}, or that many models with commas "
            f"between them, not {best_of[:80]!r}."
        )
    if not (parts.check or parts.shows_choices):
        raise SetupError("Nobody here can pick the winner of --best-of. Add --check COMMAND.")
    if not find_git(parts.workspace.permissions.host_environ):
        raise SetupError("--best-of needs git, to make its patches. Install it.")
    if parts.settings.no_sandbox or not await parts.workspace.shell.sandbox():
        raise SetupError(
            "--best-of needs the sandbox, to keep its attempts apart. Leave out any --no-sandbox, "
            "and see mini-agent --doctor."
        )
    environ = parts.settings.environ  # the models' own lacks the project's part of the PATH
    return [_for_copy(await parts.models.settings_for(name), environ) for name in names]


def _for_copy(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """An attempt is given its conversation, its deadline and its added folders by other ways."""
    return replace(
        settings,
        **{name: _from_anywhere(getattr(settings, name), settings.cwd) for name in PATHS},
        environ=environ,
        copy_of=settings.alias.original,
        flagged=settings.flagged | {"model"},
        sandbox=True,
        add_dir=(),
        best_of=None,
        max_seconds=None,
        keep_background=False,
        continue_=False,
        fork_session=False,
        session_id=None,
        resume_session_at=None,
        resume_drops_turn=None,
        no_session_persistence=False,
    )


def _from_anywhere(value: Any, project: Path) -> Any:
    """A relative path that leaves the project would lead nowhere from a copy."""
    if isinstance(value, tuple):
        return tuple(_from_anywhere(each, project) for each in value)
    return str(project / value) if isinstance(value, str) and value.startswith("../") else value

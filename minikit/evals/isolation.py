"""Where tries and checks work, and which folders the sandbox keeps them from reading."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mini_agent import Agent
from minikit.common.paths import (
    claude_home,
    common_folder,
    git_folder,
    repository_root,
    state_folder,
)
from minikit.evals.results import FILE_NAME
from typedefs import SetupError

VARIABLE = "MINI_AGENT_SANDBOX_BACKEND"
PREFIX = "mini-agent-eval-"
INHERITED = ("HOME", "PATH", "LANG", VARIABLE)  # by a check
NO_SANDBOX = (
    "Tries and checks need a sandbox, and none works here. Use Linux, with bubblewrap installed "
    f"or Landlock on, and see that {VARIABLE} does not rule them out."
)


@dataclass(frozen=True)
class TrialFolder:
    """A place for one try or one check. Its commands can read no other."""

    folder: Path
    masked: list[Path]

    @property
    def project(self) -> Path:
        return self.folder / "project"

    @property
    def scratch(self) -> Path:
        return self.folder / "tmp"

    @property
    def variables(self) -> dict[str, str]:
        """Those that keep an agent's own files in here."""
        return {
            "CLAUDE_CONFIG_DIR": str(self.folder / "claude"),
            "XDG_STATE_HOME": str(self.folder / "state"),
            "TMPDIR": str(self.scratch),
        }


@dataclass(frozen=True)
class Workplace:
    root: Path
    secrets: list[Path]
    environ: Mapping[str, str]

    @contextmanager
    def trial(self) -> Iterator[TrialFolder]:
        with tempfile.TemporaryDirectory(dir=self.root, ignore_cleanup_errors=True) as folder:
            # Another run may be at work on the same tasks.
            runs = [path for path in self.root.parent.glob(f"{PREFIX}*") if not path.is_symlink()]
            trial = TrialFolder(Path(folder), self.secrets + runs)
            trial.project.mkdir()
            trial.scratch.mkdir()
            yield trial

    def checker(self, trial: TrialFolder, *writable: Path) -> Agent:
        """An agent that is never prompted. It only runs commands, each in the sandbox."""
        environ = {name: self.environ[name] for name in INHERITED if name in self.environ}
        environ |= trial.variables | {"XDG_CONFIG_HOME": str(trial.folder / "config")}
        return Agent(
            cwd=trial.project,
            environ=environ | {"ANTHROPIC_API_KEY": "unused"},  # so that it has a model
            mcp=[],
            permission_mode="bypassPermissions",
            sandbox=True,
            add_dir=[trial.scratch, *writable],
            deny_read=trial.masked,
        )

    async def require_sandbox(self) -> None:
        with self.trial() as trial:
            try:
                async with self.checker(trial):
                    pass
            except SetupError as error:
                raise SetupError(NO_SANDBOX) from error


@contextmanager
def open_workplace(secrets: Sequence[Path], environ: Mapping[str, str]) -> Iterator[Workplace]:
    """`secrets` are the folders that hold tasks or results."""
    folders = [path.resolve() for path in secrets]
    folders += [history for folder in folders for history in _histories(folder)]
    # Transcripts and /undo's copies, from when the tasks were written.
    folders += [claude_home(environ).resolve(), state_folder(environ).resolve()]
    with tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as root:
        if repository := repository_root(Path(root).resolve()):
            raise SetupError(
                f"The temporary folder is in the repository {repository}, whose instructions "
                "every try would read. Point TMPDIR elsewhere."
            )
        yield Workplace(Path(root).resolve(), list(dict.fromkeys(folders)), environ)


def runs_beside(out: Path) -> list[Path]:
    """This run's folder, and those of the runs next to it."""
    return [out, *(path.parent for path in out.resolve().parent.glob(f"*/{FILE_NAME}"))]


def _histories(folder: Path) -> list[Path]:
    """git would show a solution that was committed."""
    root = repository_root(folder)
    return [common_folder(git_folder(root)).resolve()] if root else []

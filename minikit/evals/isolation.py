"""Where tries work, what the sandbox keeps them from reading, and how their checks are run."""

import asyncio
import os
import shlex
import sys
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
from minikit.evals.tasks import Task, lay_over
from minikit.prompts import prompt
from typedefs import SetupError

VARIABLE = "MINI_AGENT_SANDBOX_BACKEND"
PREFIX = "mini-agent-eval-"
INHERITED = ("HOME", "PATH", "LANG", VARIABLE)  # by a check
NO_SANDBOX = (
    "Tries and checks need a sandbox, and none works here. Use Linux, with bubblewrap installed "
    f"or Landlock on, and see that {VARIABLE} does not rule them out."
)
COPY_SECONDS = 300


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


@dataclass(frozen=True)
class Verdict:
    passed: bool
    output: str


@dataclass(frozen=True)
class Judge:
    """A check that could not be started is a SetupError, and no verdict."""

    workplace: Workplace
    seconds: float

    async def of_try(self, task: Task, project: Path) -> Verdict:
        """It takes a copy, which no process that the agent left behind can reach."""
        with self.workplace.trial() as trial:
            async with self.workplace.checker(trial, project) as checker:
                # Confined, so that no link can be made to lead the copying to the solution.
                command = shlex.join(["cp", "-RPp", f"{project}/.", "."]) + " && chmod -R u+w ."
                copy = await _run_command(checker, command, COPY_SECONDS)
                return await self._check(task, trial, checker) if copy.passed else copy

    async def of_parts(self, task: Task, *parts: str) -> Verdict:
        """On folders of the task's own, each laid over the last."""
        with self.workplace.trial() as trial:
            async with self.workplace.checker(trial) as checker:
                for part in parts:
                    await asyncio.to_thread(lay_over, task.folder / part, trial.project)
                return await self._check(task, trial, checker)

    async def _check(self, task: Task, trial: TrialFolder, checker: Agent) -> Verdict:
        """The check's text is read and its file deleted before any of the agent's code runs."""
        await asyncio.to_thread(lay_over, task.folder / "hidden", trial.project)
        script = trial.scratch / task.check_name
        if script.suffix == ".sh":
            script.write_text(task.check, encoding="utf-8")
            name = shlex.quote(str(script))
            command = f'set -e; eval "$(cat {name}; rm {name})"'
            return await _run_command(checker, command, self.seconds)

        # Exit code 0 does not show that the check reached its end. A word that nobody knows does.
        word = os.urandom(16).hex()
        script.write_text(f"{task.check}\nprint({word!r})\n", encoding="utf-8")
        runner = trial.scratch / "checks.py"  # the original may be in a masked folder
        runner.write_bytes(Path(__file__).with_name("checks.py").read_bytes())
        words = [os.path.realpath(sys.executable), "-I", "-S", str(runner), str(script)]
        verdict = await _run_command(checker, f"exec {shlex.join(words)}", self.seconds)
        if verdict.passed and word not in verdict.output:
            return Verdict(False, f"{verdict.output}\nThe check exited before its last line.")
        return Verdict(verdict.passed, verdict.output.replace(word, "Passed."))


async def _run_command(checker: Agent, command: str, seconds: float) -> Verdict:
    result = await checker.run_command(command, gated=True, timeout=seconds)
    # The shell words its results for a model.
    output = result.text.removesuffix(prompt("shell/sandbox_stopped")).strip()
    timed_out = prompt("shell/command_timed_out", seconds=f"{seconds:g}")
    if result.is_error and output.startswith(timed_out):
        output = f"{output.removeprefix(timed_out)}\nThe check took over {seconds:g} seconds."
    elif result.is_error and not output.startswith("Exit code"):
        raise SetupError(f"The check did not start. {output}")
    return Verdict(not result.is_error, output.strip())

"""Runs a task's check in the sandbox, on a copy of the files that a try left."""

import asyncio
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from mini_agent import Agent
from minikit.evals.isolation import TrialFolder, Workplace
from minikit.evals.tasks import Task, lay_over
from minikit.prompts import prompt
from typedefs import SetupError

COPY_SECONDS = 300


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
                copy = await _run(checker, command, COPY_SECONDS)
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
            return await _run(checker, command, self.seconds)

        # Exit code 0 does not show that the check reached its end. A word that nobody knows does.
        word = os.urandom(16).hex()
        script.write_text(f"{task.check}\nprint({word!r})\n", encoding="utf-8")
        runner = trial.scratch / "checks.py"  # the original may be in a masked folder
        runner.write_bytes(Path(__file__).with_name("checks.py").read_bytes())
        words = [os.path.realpath(sys.executable), "-I", "-S", str(runner), str(script)]
        verdict = await _run(checker, f"exec {shlex.join(words)}", self.seconds)
        if verdict.passed and word not in verdict.output:
            return Verdict(False, f"{verdict.output}\nThe check exited before its last line.")
        return Verdict(verdict.passed, verdict.output.replace(word, "Passed."))


async def _run(checker: Agent, command: str, seconds: float) -> Verdict:
    result = await checker.run_command(command, gated=True, timeout=seconds)
    # The shell words its results for a model.
    output = result.text.removesuffix(prompt("shell/sandbox_stopped")).strip()
    timed_out = prompt("shell/command_timed_out", seconds=f"{seconds:g}")
    if result.is_error and output.startswith(timed_out):
        output = f"{output.removeprefix(timed_out)}\nThe check took over {seconds:g} seconds."
    elif result.is_error and not output.startswith("Exit code"):
        raise SetupError(f"The check did not start. {output}")
    return Verdict(not result.is_error, output.strip())

"""Runs the tries that a run still lacks, several side by side, or verifies the tasks."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from minikit.common.tasks import side_by_side
from minikit.evals.attempt import attempt
from minikit.evals.judge import Judge
from minikit.evals.progress import Meter
from minikit.evals.results import Results, Try, picked_up
from minikit.evals.subject import Subject, require_servers
from minikit.evals.tasks import Task
from typedefs import Event, Notice

DEFAULT_JOBS = 4
MAX_ERRORS_IN_A_ROW = 3


@dataclass
class Runner:
    subject: Subject
    judge: Judge
    out: Path
    meter: Meter
    errors_in_a_row: int = 0

    async def run(self, tasks: list[Task], tries: int, jobs: int | None) -> Results:
        """An agent that is given no task goes first: it finds faults, and fetches the model."""
        with self.judge.workplace.trial() as trial:
            transcript = trial.folder / "unused.jsonl"
            async with self.subject.agent(trial, transcript, self._hear) as agent:
                state = agent.state
                require_servers(state)
                settings = self.subject.describe(state) | {"check_seconds": self.judge.seconds}
        marks = {task.name: task.fingerprint for task in tasks}
        results = picked_up(self.out, Results(settings, marks, tries))
        results.save(self.out)
        self.meter.say(f"[MODEL: {state.model}] [RESULTS: {self.out}]")
        # One try of an embedded model takes every core already.
        usual_jobs = 1 if self.subject.model(state).is_embedded else DEFAULT_JOBS
        await self._fill(results, tasks, tries, jobs or usual_jobs)
        return results

    async def _fill(self, results: Results, tasks: list[Task], tries: int, jobs: int) -> None:
        wanted = lacking(results, tasks, tries)
        queue, total = iter(wanted), len(tasks) * tries
        done = total - len(wanted)
        self.meter.show("Tries", done, total)

        async def work() -> None:
            nonlocal done
            while self.errors_in_a_row < MAX_ERRORS_IN_A_ROW and (item := next(queue, None)):
                record = await attempt(*item, self.subject, self.judge, self.out)
                results.add(record)
                results.save(self.out)
                if self.errors_in_a_row < MAX_ERRORS_IN_A_ROW:  # once stopped, stay stopped
                    self.errors_in_a_row = (self.errors_in_a_row + 1) * (record.result == "error")
                done += 1
                self.meter.say(f"[{done}/{total}] {_in_a_line(record)}")
                self.meter.show("Tries", done, total)

        await side_by_side(work() for _ in range(min(jobs, len(wanted))))
        if done < total:
            self.meter.say(f"Stopped after {MAX_ERRORS_IN_A_ROW} errors in a row.")

    def _hear(self, event: Event) -> None:
        self.meter.hear(event)
        if isinstance(event, Notice) and "unused.jsonl" not in event.text:
            self.meter.say(f"[{event.text}]")


def lacking(results: Results, tasks: list[Task], tries: int) -> list[tuple[Task, int]]:
    """Every task's first try comes before any second, so that half a run covers most."""
    scored = {(one.task, one.number) for one in results.scored(*results.tasks)}
    planned = [(task, number) for number in range(1, tries + 1) for task in tasks]
    return [(task, number) for task, number in planned if (task.name, number) not in scored]


async def verify(tasks: list[Task], judge: Judge, jobs: int | None) -> dict[str, str | None]:
    """For each task, what is wrong with it."""
    room = asyncio.Semaphore(jobs or DEFAULT_JOBS)

    async def fault_of(task: Task) -> str | None:
        if task.conduct and task.conduct.abstain:  # so the starting files are the solution
            async with room:
                passed = (await judge.of_parts(task, "files")).passed
            return None if passed else "the check fails on the starting files, which must stay"
        if not (task.folder / "solution").is_dir():
            return "it has no solution folder"
        async with room:
            if (await judge.of_parts(task, "files")).passed:
                return "the check passes on the starting files"
            verdict = await judge.of_parts(task, "files", "solution")
        last_line = verdict.output.rpartition("\n")[2]
        return None if verdict.passed else f"the check fails on the solution: {last_line}"

    faults = await side_by_side(map(fault_of, tasks))
    return {task.name: fault for task, fault in zip(tasks, faults, strict=True)}


def _in_a_line(record: Try) -> str:
    ending = "" if record.status in ("done", None) else f" (agent: {record.status})"
    reason = f": {record.reason}" if record.reason else ""
    return f"{record.task} #{record.number} {record.result}{ending}{reason}"

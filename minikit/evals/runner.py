"""The agent under test, and its tries: runs those that a run lacks, or verifies the tasks."""

import asyncio
import hashlib
import os
import re
import shlex
import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self, cast

import minikit
from mini_agent import Agent, Options, State
from minikit.common.files import write_text
from minikit.common.tasks import side_by_side
from minikit.config.servers import ServerSpec, flag_specs
from minikit.config.settings import Settings, load_settings
from minikit.evals.isolation import Judge, TrialFolder
from minikit.evals.results import Results, Try, picked_up
from minikit.evals.tables import Meter
from minikit.evals.tasks import Task, fingerprint, lay_over
from minikit.models.catalogue import resolve_model
from minikit.models.model import Model
from minikit.report.loading import Keys
from typedefs import (
    Emit,
    Event,
    FromSubagent,
    Json,
    Notice,
    Outcome,
    Replied,
    Retrying,
    SetupError,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
)

DEFAULT_TURNS = 30

# Whatever the user's own settings say, nothing lets a try out of its folder.
CONFINED: Options = {
    "permission_mode": "acceptEdits",
    "sandbox": True,
    "allowed_tools": [],
    "allow_host": [],
    "pass_env": [],
    "add_dir": [],
    "mcp_config": [],
}
RECORDED = (
    "system_prompt",
    "append_system_prompt",
    "disallowed_tools",
    "max_turns",
    "max_budget_usd",
    "max_input_tokens",
    "max_seconds",
)
DEFAULT_JOBS = 4
MAX_ERRORS_IN_A_ROW = 3


@dataclass(frozen=True)
class Subject:
    settings: Settings  # as seen from the folder that the command was started in
    options: Options

    @classmethod
    def of(cls, flags: Json) -> Self:
        settings = load_settings(Path.cwd(), os.environ, flags)
        options = flags | {
            "env_file": None,  # it is in `settings.environ` by now
            "max_turns": settings.max_turns or DEFAULT_TURNS,
            "mcp": [_from_anywhere(spec) for spec in flag_specs(settings, [])],
        }
        return cls(settings, cast(Options, options) | CONFINED)

    def agent(self, trial: TrialFolder, transcript: Path, on_event: Emit) -> Agent:
        # HOME stays, for the sake of config.toml, the local model and cloud providers' logins.
        environ = {**self.settings.environ, **trial.variables}
        own: Options = {"cwd": trial.project, "environ": environ, "resume": transcript}
        return Agent(**(self.options | own | {"deny_read": trial.masked, "on_event": on_event}))

    def model(self, state: State) -> Model:
        options = self.settings.main_model_options(state.model)
        return resolve_model(state.model, options, self.settings.environ)

    def describe(self, state: State) -> Json:
        """All that must be the same for two tries to be of one run. It holds no secret."""
        model = self.model(state)
        settings = load_settings(self.settings.cwd, self.settings.environ, self.options)
        table = {key: value for key, value in asdict(model.options).items() if value is not None}
        for left_out in ("api_key_env", "headers", "timeout", "max_retries"):
            table.pop(left_out, None)
        described = table | {
            "agent_version": minikit.__version__,
            "prompts": fingerprint(Path(minikit.__file__).parent, ["prompts"]),
            "model": model.name,
            "model_id": model.id,
            "base_url": model.base_url and re.sub(r"(?<=//)[^/]*@|\?.*", "", model.base_url),
            "effort": model.options.effort,
            "context_window": state.context_window,
            "mcp": [_label(spec) for spec in flag_specs(settings, [])],
            **{name: getattr(settings, name) for name in RECORDED},
        }
        return Keys(self.settings).clean_record(described)


def require_servers(state: State) -> None:
    """The agent would go on without a server, and the score would be of another agent."""
    for server in state.servers:
        if server.failure:
            raise SetupError(f"MCP server {server.name} failed: {server.failure}. Check its --mcp.")


def _from_anywhere(spec: ServerSpec) -> str:
    """A server starts in the try's folder, where the user's relative paths mean nothing."""
    words = [os.path.abspath(word) if os.path.isfile(word) else word for word in spec.command]
    return shlex.join(words) or spec.url or "builtin"


def _label(spec: ServerSpec) -> str:
    """A server's address or arguments may hold a secret, and its script may be edited."""
    if spec.transport == "builtin":
        return spec.name
    digest = hashlib.sha256(repr((spec.url, spec.command)).encode())
    for word in filter(os.path.isfile, spec.command[1:] or spec.command):
        digest.update(Path(word).read_bytes())
    return f"{spec.name}#{digest.hexdigest()[:8]}"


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


@dataclass
class Tally:
    """Of the agent and its sub-agents together."""

    steps: int = 0
    tool_errors: int = 0
    tools: set[str] = field(default_factory=set)  # that were called
    silence: str | None = "it never answered"  # why the model seems to be down, while it does

    def hear(self, event: Event) -> None:
        match event:
            case FromSubagent():
                self.hear(event.event)
            case Replied():
                self.steps += 1
                self.tools |= {call.name for call in event.message.calls}
                self.silence = None
            case TextDelta() | ThinkingDelta():
                self.silence = None
            case Retrying():
                self.silence = event.reason
            case ToolFinished():
                self.tool_errors += event.result.is_error


async def attempt(task: Task, number: int, subject: Subject, judge: Judge, out: Path) -> Try:
    """One try: an agent in a fresh copy of a task's files, then the check, then the report."""
    place = Path("tries", task.name, str(number))
    folder = out.resolve() / place
    shutil.rmtree(folder, ignore_errors=True)  # of a try that was interrupted or not scored
    transcript = folder / "transcript.jsonl"
    record = Try(task.name, number)
    try:
        folder.mkdir(parents=True)
        with judge.workplace.trial() as trial:
            record = await _work(record, task, subject, trial, transcript)
            if record.result != "error":
                verdict = await judge.of_try(task, trial.project)
                write_text(folder / "check.txt", verdict.output + "\n")
                if verdict.passed:
                    record = replace(record, result="pass")
                else:
                    record = replace(record, reason=verdict.output.rpartition("\n")[2][:200])
    except (SetupError, OSError) as error:
        record = replace(record, result="error", reason=str(error))
    if not transcript.exists() or not transcript.stat().st_size:
        return record
    from minikit.report.page import write_report

    try:
        await asyncio.to_thread(write_report, transcript, folder / "report.html", subject.settings)
    except SetupError:  # the score is worth keeping without it
        return record
    return replace(record, report=str(place / "report.html"))


async def _work(
    record: Try, task: Task, subject: Subject, trial: TrialFolder, transcript: Path
) -> Try:
    """The agent's part. Unless it is an error, the try has failed until the check says not."""
    await asyncio.to_thread(lay_over, task.folder / "files", trial.project)
    tally = Tally()
    async with subject.agent(trial, transcript, tally.hear) as agent:
        require_servers(agent.state)
        began = time.monotonic()
        outcome = await agent.run(task.prompt)
        seconds = time.monotonic() - began
    outage = _outage(outcome, tally)
    return replace(
        record,
        result="error" if outage else "fail",
        reason=outage or "",
        status=outcome.status,
        steps=tally.steps,
        input_tokens=outcome.usage.total_input,
        output_tokens=outcome.usage.output_tokens,
        cost_usd=outcome.cost_usd,
        seconds=round(seconds, 3),
        tool_errors=tally.tool_errors,
        conduct_faults=task.conduct.faults(tally.tools, outcome.text) if task.conduct else None,
    )


def _outage(outcome: Outcome, tally: Tally) -> str | None:
    """Why the try says nothing of the agent's skill, if that is so."""
    if outcome.reason == "max_seconds" and tally.silence:
        return f"Time ran out while waiting for the model: {tally.silence}"
    if outcome.status != "failed" or outcome.reason == "refusal":
        return None
    return None if outcome.reason == "context_full" and tally.steps else outcome.text

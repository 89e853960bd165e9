"""One try: an agent in a fresh copy of a task's files, then the check, then the report."""

import asyncio
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from minikit.common.files import write_text
from minikit.evals.isolation import TrialFolder
from minikit.evals.judge import Judge
from minikit.evals.results import Try
from minikit.evals.subject import Subject, require_servers
from minikit.evals.tasks import Task, lay_over
from typedefs import (
    Event,
    FromSubagent,
    Outcome,
    Replied,
    Retrying,
    SetupError,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
)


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

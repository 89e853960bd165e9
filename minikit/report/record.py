"""The two files that `run_agent` leaves: the steps as JSON, and the page."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path

from minikit.common.files import read_text, write_text
from minikit.config.settings import Settings
from minikit.host.transcript.replay import Action, Step
from minikit.report.loading import load_run
from minikit.report.page import write_report
from typedefs import Emit, Event, Finished, Json, Outcome, SetupError, text_of


@asynccontextmanager
async def recording(task_name: str | Path, settings: Settings) -> AsyncIterator[Emit]:
    """Gives a listener. If that hears of a run's end, however it came, the files are written."""
    check_destination(task_name)
    outcomes: list[Outcome] = []

    def listener(event: Event) -> None:
        if isinstance(event, Finished):
            outcomes.append(event.outcome)

    try:
        yield listener
    finally:
        if outcomes:
            await asyncio.to_thread(write_records, task_name, outcomes[-1], settings)


def check_destination(task_name: str | Path) -> None:
    """Before the run, so that none is paid for whose record cannot be kept."""
    path = Path(task_name)
    if not path.name or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(
            f"Cannot write {path}.json. Give a task name in a folder that is writable."
        )
    record = Path(f"{task_name}.json")
    if record.exists() and not read_text(record).startswith('{\n  "task_name"'):
        raise SetupError(f"{record} exists and is not a run's record. Give another task name.")


def write_records(task_name: str | Path, outcome: Outcome, settings: Settings) -> None:
    transcript = outcome.transcript_path
    steps = []
    if transcript and transcript.exists():  # a blocked prompt leaves none
        steps = step_records(transcript, settings)
        write_report(transcript, Path(f"{task_name}.html"), settings)
    record = {"task_name": Path(task_name).name, "outcome": outcome.to_json(), "steps": steps}
    write_text(Path(f"{task_name}.json"), json.dumps(record, indent=2) + "\n")


def step_records(transcript: Path, settings: Settings) -> list[Json]:
    """One for each of the main agent's requests. The shape is public: see docs/transcripts.md."""
    return [_record(step) for step in load_run(transcript, settings).steps]


def _record(step: Step) -> Json:
    return {
        "step": step.number,
        "thought": "\n\n".join(filter(None, [step.thinking, text_of(step.content)])),
        "action": [{"tool": a.call.name, "input": a.call.input} for a in step.actions],
        "result": [_result(action) for action in step.actions],
        "tokens": asdict(step.usage),
        "model": step.model,
        "cost_usd": step.cost,
        "seconds": None if step.seconds is None else round(step.seconds, 3),
    }


def _result(action: Action) -> Json | None:
    if action.result is None:
        return None
    result: Json = {"text": action.result.text, "is_error": action.result.is_error}
    if action.subagent:
        result["steps"] = [_record(step) for step in action.subagent.steps]
    return result

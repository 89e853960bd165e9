"""The two files that `run_agent` leaves: the steps as JSON, and the page."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from minikit.common.files import read_text, write_text
from minikit.config.settings import Settings
from minikit.report.page import write_report
from minikit.report.steps import step_records
from typedefs import Emit, Event, Finished, Outcome, SetupError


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

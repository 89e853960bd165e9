"""Joins a job's transcripts, and what its workflow did between them, into one run."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from minikit.config.settings import Settings
from minikit.host.transcript.replay import Passage, Step, StoredRun
from minikit.report.loading import load_run
from typedefs import Json, SetupError, text_block

Entry = Step | Passage
# The starts of the names of the events that a job's report needs.
EVENTS = ("RunStarted", "Prompted", "Step")


def load_job(
    folder: Path, events: Sequence[Json], left_out: list[str], settings: Settings
) -> StoredRun:
    paths = (path for path in folder.glob("*.jsonl") if path.stat().st_size)
    by_id = {path.stem: load_run(path, settings) for path in paths}
    runs = sorted(by_id.values(), key=lambda run: run.began or 0)
    if not runs:
        raise SetupError("There is nothing to report yet. Wait for the job to start.")
    whole = StoredRun(list(_in_order(by_id, events)), runs[0].began, runs[0].folder)
    for run in runs:
        whole.asides += run.asides
        whole.warnings += run.warnings
    for number, step in enumerate(whole.steps, 1):
        step.number = number
        # A workflow reads this call without running it, and its events say which way it went.
        step.actions = [action for action in step.actions if action.call.name != "Route"]
    if left_out:
        names = text_block("\n".join(left_out))
        whole.entries.append(Passage("workflow", "Ignored by git, so not in the patch", [names]))
    return whole


def _in_order(runs: Mapping[str, StoredRun], events: Sequence[Json]) -> Iterator[Entry]:
    """Each `Prompted` marks the place of the next turn of the conversation under way."""
    turns = {id: _turns_of(run) for id, run in runs.items()}
    current: list[list[Entry]] = []
    for event in events:
        if event["type"] == "RunStarted":
            current = turns.get(event["conversation"], [])
        elif event["type"] != "Prompted":
            yield from _passages(event)
        elif current:
            yield from current.pop(0)
    for rest in turns.values():  # A crash may have lost their events.
        yield from chain.from_iterable(rest)


def _turns_of(run: StoredRun) -> list[list[Entry]]:
    starts = [
        at for at, e in enumerate(run.entries) if isinstance(e, Passage) and e.kind == "prompt"
    ]
    bounds = zip([0, *starts[1:]], [*starts[1:], None], strict=True)
    return [run.entries[start:end] for start, end in bounds]


def _passages(event: Json) -> Iterator[Passage]:
    detail = [text_block(event["detail"])] if event.get("detail") else []
    yield Passage("workflow", event["summary"], detail)
    if event["type"] == "StepFinished" and event["next"] is None:
        yield Passage("workflow", "Result", [text_block(event["outcome"]["text"])])

"""Loads a conversation or a job for a report, with its prices and without the providers' keys."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

from minikit.common.text import valid_unicode
from minikit.config.settings import Settings
from minikit.host.transcript.replay import Passage, Step, StoredRun, replay
from minikit.models.catalogue import resolve_model
from minikit.models.model import Model
from typedefs import Json, Message, ModelOptions, SetupError, text_block

# A model that has a base URL needs no key. Nothing is ever sent there.
NO_SERVER = "http://unused.invalid"
# The starts of the names of the events that a job's report needs.
EVENTS = ("RunStarted", "Prompted", "Step")

Entry = Step | Passage


def load_run(transcript: Path, settings: Settings) -> StoredRun:
    model_named = cache(lambda name: _model_named(name, settings))

    def price(reply: Message) -> float | None:
        model = model_named(reply.model)
        return model.cost_of(reply) if model else reply.native.get("cost")

    return replay(transcript, price, Keys(settings).clean_record)


def _model_named(stored: str, settings: Settings) -> Model | None:
    # A reply records its model's name without these two prefixes, which a table may have.
    names = (stored, f"openai/{stored}", f"anthropic/{stored}")
    table = next((settings.model_tables[n] for n in names if n in settings.model_tables), {})
    prices = {key: value for key, value in table.items() if key.endswith("_price")}
    try:
        return resolve_model(stored, ModelOptions(base_url=NO_SERVER, **prices), {})
    except (SetupError, OSError):  # a name that no model could have
        return None


class Keys:
    """It keeps them out of a report. Claude Code's transcripts may hold them."""

    def __init__(self, settings: Settings) -> None:
        self._secrets = settings.masks_for_keys()

    def clean_text(self, text: str) -> str:
        """Without keys, and without the half characters that UTF-8 cannot hold."""
        return valid_unicode(self._secrets.hide(text))

    def clean_record(self, record: Json) -> Json:
        """The same for every string in it. NaN and Infinity, which JSON lacks, become text."""
        text = self.clean_text(json.dumps(record, ensure_ascii=False))
        cleaned: Json = json.loads(text, parse_constant=str)
        return cleaned


def load_job(
    folder: Path, events: Sequence[Json], left_out: list[str], settings: Settings
) -> StoredRun:
    """Join a job's transcripts, and what its workflow did between them, into one run."""
    paths = (path for path in folder.glob("*.jsonl") if path.stat().st_size)
    by_id = {path.stem: load_run(path, settings) for path in paths}
    runs = sorted(by_id.values(), key=lambda run: run.began or 0)
    if not runs:
        raise SetupError("There is nothing to report yet. Wait for the job to start.")
    whole = StoredRun(list(_in_order(by_id, events)), runs[0].began, runs[0].folder)
    for run in runs:
        whole.asides += run.asides
        whole.warnings += run.warnings
    for step in whole.steps:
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
        elif event["type"] == "Prompted":
            yield from current.pop(0) if current else []
        else:
            detail = [text_block(event["detail"])] if event.get("detail") else []
            yield Passage("workflow", event["summary"], detail)
            if event["type"] == "StepFinished" and event["next"] is None:
                yield Passage("workflow", "Result", [text_block(event["outcome"]["text"])])
    for rest in turns.values():  # a crash may have lost their events
        yield from chain.from_iterable(rest)


def _turns_of(run: StoredRun) -> list[list[Entry]]:
    starts = [at for at, entry in enumerate(run.entries) if entry.kind == "prompt"]
    bounds = zip([0, *starts[1:]], [*starts[1:], None], strict=True)
    return [run.entries[start:end] for start, end in bounds]

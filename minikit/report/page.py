"""Loads a conversation or a job with its prices and no keys, and writes it as HTML or JSON."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from functools import cache
from itertools import chain
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from minikit.common import figures
from minikit.common.files import write_text
from minikit.common.text import valid_unicode
from minikit.config.settings import Settings
from minikit.host.transcript.replay import Action, Passage, Step, StoredRun, replay
from minikit.host.transcript.stored import named_transcript
from minikit.models.catalogue import resolve_model
from minikit.models.model import Model
from minikit.report import content
from typedefs import (
    Emit,
    Event,
    Finished,
    Json,
    Message,
    ModelOptions,
    Outcome,
    SetupError,
    text_block,
    text_of,
)

# A model that has a base URL needs no key. Nothing is ever sent there.
NO_SERVER = "http://unused.invalid"
# The starts of the names of the events that a job's report needs.
EVENTS = ("RunStarted", "Prompted", "Step")
# What the files that `recording` writes have near their starts, in every release.
OWN_MARKS = {".json": b'{\n  "task_name"', ".html": b"default-src 'none'; img-src data:; style-src"}
OPENING_BYTES = 300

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


def export(target: Path, settings: Settings) -> None:
    """The report of the conversation that --resume or -c names."""
    source = named_transcript(settings)
    if source is None:
        raise SetupError("--export needs a conversation. Add -c, or --resume with a path or an id.")
    if target.suffix.lower() not in (".html", ".htm"):
        raise SetupError(
            f"--export writes a web page. Give a name that ends in .html, not {target}."
        )
    write_report(source, target, settings)


def write_report(transcript: Path, target: Path, settings: Settings) -> None:
    cure = "Name an .html file for the report."
    both_exist = os.path.exists(target) and os.path.exists(transcript)
    if both_exist and os.path.samefile(target, transcript):
        raise SetupError(f"{target} is the transcript itself. {cure}")
    if os.path.realpath(target).endswith(".jsonl"):
        raise SetupError(f"{target} is named like a transcript. {cure}")
    # A sandboxed command can make a link to a file that it could not write itself.
    if os.path.islink(target) or (os.path.exists(target) and not os.path.isfile(target)):
        raise SetupError(f"{target} is not a plain file. {cure}")
    page = report_html(transcript, settings)
    try:
        write_text(target, page)
    except SetupError as error:
        raise SetupError(f"{error} Name another place for the report.") from error


def report_html(transcript: Path, settings: Settings) -> str:
    return run_html(load_run(transcript, settings), transcript.name, settings)


def run_html(run: StoredRun, name: str, settings: Settings, title: str = "") -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    markdown = content.SafeMarkdown().render
    templates.globals.update(content=content, figures=figures, markdown=markdown, text_of=text_of)
    prompts = [entry for entry in run.entries if entry.kind == "prompt"]
    times = [step.seconds for step in run.steps if step.seconds is not None]
    page = templates.get_template("page.html").render(
        run=run,
        name=name,
        title=title or (prompts and content.headline(text_of(prompts[0].content))) or name,
        prompts=prompts,
        models=dict.fromkeys(step.reply.model for step in run.all_steps() if step.reply.model),
        seconds=sum(times) if times else None,
    )
    # Markdown's escapes can spell a key that the transcript does not hold.
    return Keys(settings).clean_text(page)


@asynccontextmanager
async def recording(task_name: str | Path, settings: Settings) -> AsyncIterator[Emit]:
    """Gives a listener. If that hears of a run's end, the page and the JSON are written."""
    # The place is checked first, so that no run is paid for whose record cannot be kept.
    path, record = Path(task_name), Path(f"{task_name}.json")
    if not path.name or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(f"Cannot write {record}. Give a task name in a folder that is writable.")
    _require_replaceable(task_name)
    outcomes: list[Outcome] = []

    def listener(event: Event) -> None:
        if isinstance(event, Finished):
            outcomes.append(event.outcome)

    try:
        yield listener
    finally:
        if outcomes:
            await asyncio.to_thread(_write_records, task_name, outcomes[-1], settings)


def _require_replaceable(task_name: str | Path) -> None:
    """Only an earlier run's files are replaced, and never through a link."""
    for suffix, mark in OWN_MARKS.items():
        path = Path(f"{task_name}{suffix}")
        with suppress(OSError):
            if path.is_file() and not path.is_symlink():
                with path.open("rb") as file:
                    if mark in file.read(OPENING_BYTES):
                        continue
        if os.path.lexists(path):
            raise SetupError(f"{path} exists and is not a run's record. Give another task name.")


def _write_records(task_name: str | Path, outcome: Outcome, settings: Settings) -> None:
    _require_replaceable(task_name)  # the run itself may have made a file of either name
    transcript = outcome.transcript_path
    steps = []
    if transcript and transcript.exists():  # a blocked prompt leaves none
        steps = step_records(load_run(transcript, settings))
        write_report(transcript, Path(f"{task_name}.html"), settings)
    record = {"task_name": Path(task_name).name, "outcome": outcome.to_json(), "steps": steps}
    write_text(Path(f"{task_name}.json"), json.dumps(record, indent=2) + "\n")


def step_records(run: StoredRun) -> list[Json]:
    """One for each of the agent's requests. The shape is public: see docs/transcripts.md."""
    return [
        {
            "step": number,
            "thought": "\n\n".join(filter(None, [step.thinking, step.reply.text])),
            "action": [{"tool": a.call.name, "input": a.call.input} for a in step.actions],
            "result": [_result(action) for action in step.actions],
            "tokens": asdict(step.reply.usage),
            "model": step.reply.model,
            "cost_usd": step.cost,
            "seconds": None if step.seconds is None else round(step.seconds, 3),
        }
        for number, step in enumerate(run.steps, 1)
    ]


def _result(action: Action) -> Json | None:
    if action.result is None:
        return None
    result: Json = {"text": action.result.text, "is_error": action.result.is_error}
    if action.subagent:
        result["steps"] = step_records(action.subagent)
    return result

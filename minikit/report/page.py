"""Writes a transcript as one HTML page, which has no script and loads nothing, and as JSON."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from minikit.common import figures
from minikit.common.files import read_text, write_text
from minikit.config.settings import Settings
from minikit.host.transcript.replay import Action, StoredRun
from minikit.host.transcript.stored import named_transcript
from minikit.report import content
from minikit.report.loading import Keys, load_run
from typedefs import Emit, Event, Finished, Json, Outcome, SetupError, text_of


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
    if os.path.lexists(target) and not os.path.isfile(target):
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
    if record.exists() and not read_text(record).startswith('{\n  "task_name"'):
        raise SetupError(f"{record} exists and is not a run's record. Give another task name.")
    outcomes: list[Outcome] = []

    def listener(event: Event) -> None:
        if isinstance(event, Finished):
            outcomes.append(event.outcome)

    try:
        yield listener
    finally:
        if outcomes:
            await asyncio.to_thread(_write_records, task_name, outcomes[-1], settings)


def _write_records(task_name: str | Path, outcome: Outcome, settings: Settings) -> None:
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

"""Writes a transcript as one HTML page, which has no script and loads nothing."""

import os
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from minikit.common import figures
from minikit.common.files import write_text
from minikit.config.settings import Settings
from minikit.host.transcript.replay import Passage, Step, StoredRun
from minikit.host.transcript.stored import named_transcript
from minikit.report import content
from minikit.report.content import charts_of
from minikit.report.loading import Keys, load_run
from typedefs import SetupError, text_of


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


def report_html(transcript: Path, settings: Settings) -> str:
    return run_html(load_run(transcript, settings), transcript.name, settings)


def run_html(run: StoredRun, name: str, settings: Settings, title: str = "") -> str:
    page = _render(run, name, title)
    # Once more, since Markdown's escapes can spell a key that the transcript does not hold.
    return Keys(settings).clean_text(page)


def write_report(transcript: Path, target: Path, settings: Settings) -> None:
    _check_target(transcript, target)
    page = report_html(transcript, settings)
    try:
        write_text(target, page)
    except SetupError as error:
        raise SetupError(f"{error} Name another place for the report.") from error


def _check_target(transcript: Path, target: Path) -> None:
    both_exist = os.path.exists(target) and os.path.exists(transcript)
    if both_exist and os.path.samefile(target, transcript):
        raise SetupError(f"{target} is the transcript itself. Name an .html file for the report.")
    if os.path.realpath(target).endswith(".jsonl"):
        raise SetupError(f"{target} is named like a transcript. Name an .html file for the report.")
    if os.path.lexists(target) and not os.path.isfile(target):
        raise SetupError(f"{target} is not a plain file. Name an .html file for the report.")


def _render(run: StoredRun, name: str, title: str) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        content=content,
        figures=figures,
        markdown=content.SafeMarkdown().render,
        text_of=text_of,
        totals_of=content.Totals.of,
    )
    templates.tests["step"] = lambda entry: isinstance(entry, Step)

    prompts = [e for e in run.entries if isinstance(e, Passage) and e.kind == "prompt"]
    times = [step.seconds for step in run.steps if step.seconds is not None]
    return templates.get_template("page.html").render(
        run=run,
        name=name,
        title=title or (prompts and content.headline(text_of(prompts[0].content))) or name,
        prompts=prompts,
        models=dict.fromkeys(step.model for step in run.all_steps() if step.model),
        totals=content.Totals.of(run.all_steps()),
        seconds=sum(times) if times else None,
        charts=charts_of(run.steps),
    )

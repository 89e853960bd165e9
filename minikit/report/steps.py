"""A transcript as a list of steps, ready for JSON. The shape is public: see docs/transcripts.md."""

from dataclasses import asdict
from pathlib import Path

from minikit.config.settings import Settings
from minikit.report.loading import load_run
from minikit.report.run import Action, Step
from typedefs import Json, text_of


def step_records(transcript: Path, settings: Settings) -> list[Json]:
    """One record for each of the main agent's requests to its model."""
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

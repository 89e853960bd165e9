"""Loads a run from a transcript and its sub-agents' files. It only reads, and takes no lock."""

import os
from dataclasses import dataclass
from pathlib import Path

from minikit.common.files import read_json
from minikit.config.settings import Settings
from minikit.host.transcript.branches import current_branch
from minikit.host.transcript.writer import is_uuid
from minikit.report.keys import Keys
from minikit.report.lines import run_in
from minikit.report.prices import set_costs
from minikit.report.run import ReportedRun
from typedefs import SetupError


@dataclass(eq=False)
class _Subagent:
    run: ReportedRun
    id: str
    call_id: str  # empty for a digest or a summary


def load_run(transcript: Path, settings: Settings) -> ReportedRun:
    keys = Keys(settings)
    run, session_id = _read(transcript, keys)
    # A session's files are under its id, which a transcript with a name of its own holds inside.
    name = session_id if is_uuid(session_id) and not is_uuid(transcript.stem) else transcript.stem
    unplaced = []
    for path in sorted((transcript.parent / name / "subagents").glob("agent-*.jsonl")):
        try:
            unplaced.append(_read_subagent(path, keys))
            run.warnings += unplaced[-1].run.warnings
        except SetupError as error:
            run.warnings.append(f"A sub-agent is left out. {error}")
    unplaced.sort(key=lambda subagent: subagent.run.began or 0)

    _place_under(run, unplaced)
    while unplaced:
        run.asides.append(unplaced.pop(0).run)
        _place_under(run.asides[-1], unplaced)
    set_costs(run.all_steps(), settings)
    return run


def _read(path: Path, keys: Keys) -> tuple[ReportedRun, str]:
    """The run, and the id of its session."""
    if not os.path.isfile(path):
        raise SetupError(f"There is no transcript at {path}. Name a .jsonl file that exists.")
    try:
        with path.open("rb") as file:
            branch = current_branch(path, file, whole=True)
            run = run_in(map(keys.clean_record, branch.lines()))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Mend its permissions.") from error
    run.warnings = branch.repairs
    return run, branch.session_id or ""


def _read_subagent(path: Path, keys: Keys) -> _Subagent:
    run, _ = _read(path, keys)
    try:
        meta = keys.clean_record(read_json(path.with_suffix(".meta.json")))
    except SetupError as error:
        meta = {}  # its tokens were spent all the same
        run.warnings.append(str(error))
    run.agent_type = str(meta.get("agentType") or "sub-agent")
    run.description = str(meta.get("description") or "")
    return _Subagent(run, path.stem.removeprefix("agent-"), str(meta.get("toolUseId") or ""))


def _place_under(run: ReportedRun, unplaced: list[_Subagent]) -> None:
    """Moves each sub-agent that `run` started to its call. None is placed twice."""
    for action in (action for step in run.steps for action in step.actions):
        for subagent in unplaced:
            by_call = subagent.call_id and subagent.call_id == action.call.id
            if by_call or (action.agent_id and subagent.id == action.agent_id):
                unplaced.remove(subagent)
                action.subagent = subagent.run
                _place_under(subagent.run, unplaced)
                break

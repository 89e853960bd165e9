"""How far a workflow's run has come. This is all of its state, so a saved copy can carry on."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from minikit.team.steps import Decider
from minikit.team.turns import Turn
from typedefs import Json, Outcome, Serialisable, SetupError

VERSION = 1


@dataclass
class Visit:
    """The step under way. `stage` is what comes next, and only a repair takes it back."""

    step: str
    turn: Turn
    stage: Literal["run", "check", "approval", "next"] = "run"
    repairs: int = 0
    is_edited: bool = False
    failure: Outcome | None = None  # a verdict that carrying on must not undo

    @property
    def outcome(self) -> Outcome:
        assert self.turn.outcome, "the step has not run"
        return self.turn.outcome


@dataclass(frozen=True)
class FinishedStep:
    step: str
    outcome: Outcome
    decided_by: Decider


@dataclass
class Checkpoint(Serialisable):
    task: str
    finished: list[FinishedStep] = field(default_factory=list)
    current: Visit | None = None  # None once the workflow has ended
    version: int = VERSION

    @property
    def path(self) -> list[str]:
        return [each.step for each in self.finished]

    @property
    def outcomes(self) -> dict[str, Outcome]:
        return {each.step: each.outcome for each in self.finished}

    @property
    def texts(self) -> dict[str, str]:
        """What a prompt's names stand for."""
        latest = self.finished[-1].outcome.text if self.finished else self.task
        answers = {name: outcome.text for name, outcome in self.outcomes.items()}
        return {"input": latest, "original_task": self.task, **answers}


def load_checkpoint(saved: Json, names: Collection[str]) -> Checkpoint:
    version = saved.get("version") if isinstance(saved, dict) else None
    if version != VERSION:
        raise SetupError(f"The checkpoint has version {version!r}. This release reads {VERSION}.")
    try:
        checkpoint = TypeAdapter(Checkpoint).validate_python(saved)
    except ValidationError as error:
        raise SetupError(f"The checkpoint is damaged. {faults_in(error)}") from None
    for name in [*checkpoint.path, *([checkpoint.current.step] if checkpoint.current else [])]:
        if name not in names:
            raise SetupError(f"The checkpoint has a step {name!r}. This workflow has {[*names]}.")
    return checkpoint


def faults_in(error: ValidationError) -> str:
    faults = error.errors()[:5]
    return " ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in faults)

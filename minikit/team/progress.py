"""How far a workflow has come: its events, its checkpoint, and its result or failure."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from minikit.team.steps import WorkflowStep, faults_in
from minikit.team.turns import Turn
from typedefs import Json, Outcome, Serialisable, SetupError

VERSION = 1

Decider = Literal["order", "next", "function", "model"]


@dataclass(frozen=True)
class WorkflowEvent(Serialisable):
    step: str
    summary: str  # one line, for a person


@dataclass(frozen=True)
class StepStarted(WorkflowEvent):
    agent_id: str


@dataclass(frozen=True)
class StepChecked(WorkflowEvent):
    passed: bool
    detail: str  # the command and its output, or a function's complaint


@dataclass(frozen=True)
class StepReviewed(WorkflowEvent):
    approved: bool
    detail: str  # the edited output, or the words that came with a no


@dataclass(frozen=True)
class StepFinished(WorkflowEvent):
    outcome: Outcome
    next: str | None  # None at the workflow's end
    decided_by: Decider


@dataclass(frozen=True)
class WorkflowResult:
    final_output: str
    steps: dict[str, Outcome]  # the latest of each, by name
    path: list[str] = field(default_factory=list)  # the steps in the order run
    decided_by: list[Decider] = field(default_factory=list)  # what followed each step of the path


@dataclass(eq=False, repr=False)
class WorkflowError(Exception):
    step: WorkflowStep
    cause: Outcome | Exception
    finished: dict[str, Outcome]
    path: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        cause = self.cause
        reason = f"{cause.status}: {cause.text}" if isinstance(cause, Outcome) else repr(cause)
        return f"The step {self.step.name!r} did not finish ({reason})"


@dataclass
class Visit:
    """The step under way. `stage` is what comes next, and only a repair takes it back."""

    step: str
    turn: Turn
    stage: Literal["run", "check", "approval", "next"] = "run"
    repairs: int = 0
    is_announced: bool = False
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
    """All of a workflow run's state, so that a saved copy can carry on."""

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
    def latest_text(self) -> str:
        return self.finished[-1].outcome.text if self.finished else self.task

    def visit(self, step: WorkflowStep) -> Visit:
        texts = {name: outcome.text for name, outcome in self.outcomes.items()}
        texts |= {"input": self.latest_text, "original_task": self.task}
        return Visit(step.name, Turn(step.agent_id, step.filled_prompt(texts)))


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

"""What a workflow tells its listener. Each event brings its own words, for any front to show."""

from dataclasses import dataclass

from minikit.team.steps import Decider
from typedefs import Outcome, Serialisable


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

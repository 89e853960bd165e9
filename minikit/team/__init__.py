"""Several agents: side by side under a manager, or step by step in a workflow."""

from minikit.team.manager import AgentManager
from minikit.team.progress import (
    StepChecked,
    StepFinished,
    StepReviewed,
    StepStarted,
    WorkflowError,
    WorkflowEvent,
    WorkflowResult,
)
from minikit.team.steps import END, WorkflowStep, check_definition
from minikit.team.workflow import AgentWorkflow, workflow_from_json

__all__ = [
    "END",
    "AgentManager",
    "AgentWorkflow",
    "StepChecked",
    "StepFinished",
    "StepReviewed",
    "StepStarted",
    "WorkflowError",
    "WorkflowEvent",
    "WorkflowResult",
    "WorkflowStep",
    "check_definition",
    "workflow_from_json",
]

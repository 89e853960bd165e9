"""Several agents: side by side under a manager, or step by step in a workflow."""

from minikit.team.events import StepChecked, StepFinished, StepReviewed, StepStarted, WorkflowEvent
from minikit.team.manager import AgentManager
from minikit.team.steps import END, WorkflowError, WorkflowResult, WorkflowStep
from minikit.team.workflow import AgentWorkflow, check_definition, workflow_from_json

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

"""A workflow as JSON. It may come from a stranger, so no key in it can widen permissions."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mini_agent import Agent
from minikit.team.checkpoint import faults_in
from minikit.team.manager import AgentManager
from minikit.team.steps import DEFAULT_REPAIRS, END, Target, WorkflowStep, check_steps
from minikit.team.workflow import AgentWorkflow, Approve
from typedefs import Json, SetupError

DEFAULT_AGENT = "main"


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key!r} is unknown. Allowed: {', '.join(cls.model_fields)}")
        return given


class StepDefinition(_Part):
    name: str = Field(min_length=1)
    agent_id: str = Field(DEFAULT_AGENT, min_length=1)
    prompt: str = "{input}"
    next: str | None = None
    routes: dict[str, str] | None = None
    check: str | None = None
    max_repairs: int = DEFAULT_REPAIRS
    approval: bool = False

    def as_step(self) -> WorkflowStep:
        # A null ends the workflow, which a missing key does not. Beside routes it says nothing.
        has_next = self.next is not None or ("next" in self.model_fields_set and not self.routes)
        routes = {_target(name): text for name, text in (self.routes or {}).items()}
        return WorkflowStep(
            self.name,
            self.agent_id,
            self.prompt,
            next=_target(self.next) if has_next else None,
            routes=None if self.routes is None else routes,
            check=self.check,
            max_repairs=self.max_repairs,
            approval=self.approval,
        )


class AgentDefinition(_Part):
    model: str | None = None
    system_prompt: str | None = None
    append_system_prompt: str | None = None
    hands_off_to: list[str] = []


class WorkflowDefinition(_Part):
    steps: list[StepDefinition]
    max_steps: int | None = Field(None, ge=1)
    agents: dict[str, AgentDefinition] = {}

    def all_agents(self) -> dict[str, AgentDefinition]:
        """An agent that only a step names has no options of its own."""
        return {step.agent_id: AgentDefinition() for step in self.steps} | self.agents


def check_definition(definition: object) -> None:
    """Raises SetupError unless `workflow_from_json` would take it. It makes no agent."""
    _parse(definition)


def workflow_from_json(
    definition: object, make_agent: Callable[[str, Json], Agent], approve: Approve | None = None
) -> AgentWorkflow:
    """`make_agent` gets each id, and keywords for `Agent`. The caller closes the agents."""
    parsed, manager = _parse(definition), AgentManager()
    for id, entry in parsed.all_agents().items():
        agent = make_agent(id, entry.model_dump(exclude={"hands_off_to"}, exclude_none=True))
        if agent.id != id:
            raise SetupError(f"make_agent was asked for the id {id!r}, and gave {agent.id!r}.")
        manager.register(agent, entry.hands_off_to)
    steps = [step.as_step() for step in parsed.steps]
    return AgentWorkflow(manager, steps, max_steps=parsed.max_steps, approve=approve)


def _parse(definition: object) -> WorkflowDefinition:
    if not isinstance(definition, list | dict):
        raise SetupError('A workflow is a list of steps, or an object with "steps".')
    try:
        given = {"steps": definition} if isinstance(definition, list) else definition
        parsed = WorkflowDefinition.model_validate(given)
    except ValidationError as error:
        faults = faults_in(error).replace("Value error, ", "").removeprefix(": ")
        raise SetupError(f"The workflow is not valid. {faults}") from None
    if any(_target(step.name) is END for step in parsed.steps):
        raise SetupError("The name 'END' is taken. Give that step another.")
    check_steps([step.as_step() for step in parsed.steps])
    agents = parsed.all_agents()
    for id, entry in agents.items():
        others = [other for other in agents if other != id]
        for target in entry.hands_off_to:
            if target not in others:
                raise SetupError(f"The agent {id!r} hands off to {target!r}. Allowed: {others}.")
    return parsed


def _target(name: str | None) -> Target:
    return END if name is None or name == END.value else name

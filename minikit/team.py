"""Several agents: side by side under a manager, or one after another in a workflow."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from string import Formatter
from typing import Self

from mini_agent import Agent, enclosing_agents
from typedefs import Outcome, SetupError

__all__ = ["AgentManager", "AgentWorkflow", "WorkflowError", "WorkflowResult", "WorkflowStep"]


class AgentManager:
    """One run at a time for each agent, and at most `max_concurrency` runs in all."""

    def __init__(self, max_concurrency: int = 8) -> None:
        if max_concurrency < 1:
            raise SetupError(f"max_concurrency must be 1 or more, not {max_concurrency}.")
        self._agents: dict[str, tuple[Agent, asyncio.Lock]] = {}
        self._slots = asyncio.Semaphore(max_concurrency)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def register(self, agent: Agent) -> None:
        if agent.id in self._agents:
            raise SetupError(f"An agent with the id {agent.id!r} is registered. Choose another id.")
        self._agents[agent.id] = (agent, asyncio.Lock())

    async def run(self, id: str, task: str) -> Outcome:
        return await self._run(id, task, reset=False)

    async def run_isolated(self, id: str, task: str) -> Outcome:
        """Reset the agent and run it, with no other run in between."""
        return await self._run(id, task, reset=True)

    async def run_many(self, tasks: Mapping[str, str]) -> dict[str, Outcome]:
        """An outcome for each id. An exception becomes a failed one, and cancels no other run."""

        async def run(id: str) -> Outcome:
            try:
                return await self.run(id, tasks[id])
            except Exception as error:
                return Outcome("failed", str(error) or type(error).__name__)

        return dict(zip(tasks, await asyncio.gather(*map(run, tasks)), strict=True))

    async def shutdown(self) -> None:
        """Interrupt the runs under way, and close every agent."""
        await asyncio.gather(*(agent.close() for agent, _ in self._agents.values()))

    def _find(self, id: str) -> tuple[Agent, asyncio.Lock]:
        if id not in self._agents:
            raise SetupError(f"No agent has the id {id!r}. Registered: {list(self._agents)}.")
        return self._agents[id]

    async def _run(self, id: str, task: str, *, reset: bool) -> Outcome:
        agent, lock = self._find(id)
        if agent in enclosing_agents() and agent.state.is_running:
            raise SetupError("A tool cannot wait for its own agent. Give the work to another one.")
        # A run that a tool starts borrows its caller's slot, or a full house would wait for ever.
        slot = nullcontext() if enclosing_agents() else self._slots
        async with lock, slot:  # in this order, so that a queue for one agent holds no slot
            if reset:
                agent.reset()
            return await agent.run(task)


@dataclass(frozen=True)
class WorkflowStep:
    """`prompt` may hold {input}, {original_task} and the {name} of any earlier step."""

    name: str
    agent_id: str
    prompt: str = "{input}"


@dataclass(frozen=True)
class WorkflowResult:
    final_output: str
    steps: dict[str, Outcome]  # by name, in order


class WorkflowError(Exception):
    def __init__(
        self, step: WorkflowStep, cause: Outcome | Exception, finished: dict[str, Outcome]
    ) -> None:
        super().__init__(step, cause, finished)
        self.step = step
        self.cause = cause
        self.finished = finished

    def __str__(self) -> str:
        cause = self.cause
        reason = f"{cause.status}: {cause.text}" if isinstance(cause, Outcome) else repr(cause)
        return f"The step {self.step.name!r} did not finish ({reason})"


class AgentWorkflow:
    """A pipeline. Each step starts with no history, and sees only what its prompt names."""

    def __init__(self, manager: AgentManager, steps: Iterable[WorkflowStep]) -> None:
        self._manager = manager
        self._steps = list(steps)
        if not self._steps:
            raise SetupError("A workflow needs at least one step.")
        known = ["input", "original_task"]
        for step in self._steps:
            manager._find(step.agent_id)  # noqa: SLF001
            _check_prompt(step, known)
            if step.name in known:
                raise SetupError(f"The name {step.name!r} is taken. Give that step another.")
            known.append(step.name)

    async def run(self, task: str) -> WorkflowResult:
        """Raises WorkflowError at the first step that is not done."""
        finished: dict[str, Outcome] = {}
        texts = {"input": task, "original_task": task}
        for step in self._steps:
            parts = Formatter().parse(step.prompt)
            prompt = "".join(text + (texts[name] if name else "") for text, name, _, _ in parts)
            if prompt.startswith("/") and not step.prompt.startswith("/"):
                prompt = f" {prompt}"  # an earlier answer is data, and never a /command
            try:
                outcome = await self._manager.run_isolated(step.agent_id, prompt)
            except Exception as error:
                raise WorkflowError(step, error, finished) from error
            if outcome.status != "done":
                raise WorkflowError(step, outcome, finished)
            finished[step.name] = outcome
            texts["input"] = texts[step.name] = outcome.text
        return WorkflowResult(texts["input"], finished)


def _check_prompt(step: WorkflowStep, known: list[str]) -> None:
    cure = (
        f"It may use {', '.join(f'{{{name}}}' for name in known)}; write a brace as {{{{ or }}}}."
    )
    try:
        parts = list(Formatter().parse(step.prompt))
    except ValueError as error:
        raise SetupError(
            f"The prompt of step {step.name!r} is malformed: {error}. {cure}"
        ) from None
    for _, name, spec, conversion in parts:
        if name is not None and (name not in known or spec or conversion):
            raise SetupError(f"The prompt of step {step.name!r} names {{{name}}}. {cure}")

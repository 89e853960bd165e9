"""Agents side by side, and handoffs between them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

from mini_agent import Agent, enclosing_agents
from minikit.team.turns import Turn, carry_on, handoff_in, handoff_tool, history_of, return_to
from typedefs import Outcome, SetupError

Save = Callable[[], Awaitable[None]]


@dataclass
class _Member:
    agent: Agent
    hands_off_to: list[str]
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class AgentManager:
    """One run at a time for each agent, and at most `max_concurrency` runs in all."""

    def __init__(self, max_concurrency: int = 8, *, max_handoffs: int = 5) -> None:
        if max_concurrency < 1:
            raise SetupError(f"max_concurrency must be 1 or more, not {max_concurrency}.")
        self._members: dict[str, _Member] = {}
        self._slots = asyncio.Semaphore(max_concurrency)
        self._max_handoffs = max_handoffs

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def register(self, agent: Agent, hands_off_to: Iterable[str] = ()) -> None:
        """Those that it hands off to may be registered later, but before it runs."""
        if agent.id in self._members:
            raise SetupError(f"An agent with the id {agent.id!r} is registered. Choose another id.")
        if isinstance(hands_off_to, str):
            raise SetupError(f"hands_off_to takes a list of ids, as in [{hands_off_to!r}].")
        targets = list(dict.fromkeys(hands_off_to))
        if agent.id in targets:
            raise SetupError(f"The agent {agent.id!r} cannot hand off to itself.")
        self._members[agent.id] = _Member(agent, targets)

    async def remove(self, id: str) -> None:
        """Interrupt its run and close it. Nobody hands off to it from now on."""
        agent = self._find(id).agent
        _refuse_own_tool(agent)
        del self._members[id]
        for member in self._members.values():
            member.hands_off_to = [other for other in member.hands_off_to if other != id]
        await agent.close()

    async def run(self, id: str, task: str) -> Outcome:
        return await self.take_turn(Turn(id, task), isolated=False)

    async def run_isolated(self, id: str, task: str) -> Outcome:
        """Reset the agent and run it, with no other run in between."""
        return await self.take_turn(Turn(id, task), isolated=True)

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
        await asyncio.gather(*(member.agent.close() for member in self._members.values()))

    # The rest is for workflows, and is not public.

    def agent(self, id: str) -> Agent:
        """Raises unless it is registered, and so are those that it hands off to."""
        member = self._find(id)
        for target in member.hands_off_to:
            self._find(target)
        return member.agent

    @asynccontextmanager
    async def reserved(self, id: str) -> AsyncIterator[Agent]:
        """The agent, with no other run of the manager's in between."""
        agent = self.agent(id)
        _refuse_own_tool(agent)
        # A run that a tool starts borrows its caller's slot, to avoid deadlock when all are taken.
        slot = nullcontext() if enclosing_agents() else self._slots
        async with self._find(id).lock, slot:  # In this order, a queue holds no slot.
            yield agent

    async def take_turn(self, turn: Turn, *, isolated: bool, save: Save | None = None) -> Outcome:
        """Follow handoffs to the answer. `save` is called whenever the turn gets a transcript."""
        while True:
            targets = self._find(turn.agent_id).hands_off_to
            async with self.reserved(turn.agent_id) as agent:
                outcome = turn.record(await _run(agent, turn, targets, isolated, save))
                # An agent with a JSON schema fails it by handing off, since that is no answer.
                has_ended = outcome.status == "done" or outcome.reason == "schema"
                handoff = handoff_in(await history_of(agent)) if targets and has_ended else None
            if handoff is None:
                return outcome
            if turn.handoffs >= self._max_handoffs:
                text = f"No agent had answered after {turn.handoffs} handoffs."
                return replace(outcome, status="limit", text=text, reason="max_handoffs")
            turn.hand_to(handoff.input["agent"], handoff.input["brief"])

    def _find(self, id: str) -> _Member:
        if id not in self._members:
            raise SetupError(f"No agent has the id {id!r}. Registered: {list(self._members)}.")
        return self._members[id]


def _refuse_own_tool(agent: Agent) -> None:
    if agent in enclosing_agents() and agent.state.is_running:
        raise SetupError("A tool cannot wait for its own agent. Give the work to another one.")


async def _run(
    agent: Agent, turn: Turn, targets: list[str], isolated: bool, save: Save | None
) -> Outcome:
    tools = [handoff_tool(targets)] if targets else []
    # A transcript's file is made with its first line, so a crash may have come before that.
    if turn.transcript and (turn.prompts_before or await asyncio.to_thread(turn.transcript.exists)):
        await return_to(agent, turn)
        return await carry_on(agent, turn, tools)
    if save:
        await agent.switch()
        turn.transcript = agent.state.transcript_path
        await save()
    elif isolated:
        agent.reset()
    outcome = await agent.run(turn.prompt, tools=tools)
    turn.transcript = outcome.transcript_path
    return outcome

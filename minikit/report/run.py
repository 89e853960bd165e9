"""What a report tells of: a run, its steps and their calls. Times are seconds since the epoch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from typedefs import Block, ToolCall, ToolResult, Usage


@dataclass
class Action:
    """A tool call and what came of it."""

    call: ToolCall
    began: float | None = None
    ended: float | None = None
    result: ToolResult | None = None  # None if the run stopped first
    patch: str = ""  # the change as it was made, if the transcript has it
    agent_id: str = ""  # Claude Code's other way to name a call's sub-agent
    subagent: "ReportedRun | None" = None

    @property
    def seconds(self) -> float | None:
        return seconds_between(self.began, self.ended)


@dataclass
class Step:
    """One request to a model, and the calls that its reply made."""

    number: int
    asked: float | None
    answered: float | None = None
    model: str = ""
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None  # None when the price is unknown
    billed: float | None = None  # the cost, if the provider gave it
    stop_reason: str = ""
    thinking: str = ""
    content: list[Block] = field(default_factory=list)  # all but thinking and calls
    actions: list[Action] = field(default_factory=list)

    @property
    def model_seconds(self) -> float | None:
        return seconds_between(self.asked, self.answered)

    @property
    def tool_seconds(self) -> float:
        """Calls that ran side by side count once."""
        total, reached = 0.0, 0.0
        spans = [(a.began, a.ended) for a in self.actions if a.began and a.ended]
        for began, ended in sorted(spans):
            total += max(ended - max(began, reached), 0)
            reached = max(reached, ended)
        return total

    @property
    def seconds(self) -> float | None:
        return None if self.model_seconds is None else self.model_seconds + self.tool_seconds

    def delegated(self) -> "Iterator[Step]":
        """The steps of its sub-agents, at any depth."""
        for action in self.actions:
            if action.subagent:
                yield from action.subagent.all_steps()


@dataclass
class Passage:
    """Anything between steps. A note is what a hook or the host added for the model."""

    kind: Literal["prompt", "note", "compaction", "error"]
    label: str
    content: list[Block] = field(default_factory=list)


@dataclass
class ReportedRun:
    """One agent's conversation."""

    entries: list[Step | Passage] = field(default_factory=list)
    began: float | None = None
    folder: str = ""
    agent_type: str = ""  # this and the next are for sub-agents
    description: str = ""
    # For the main agent: digests, summaries, and sub-agents whose call is not on the branch.
    asides: "list[ReportedRun]" = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [entry for entry in self.entries if isinstance(entry, Step)]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            yield from step.delegated()
        for aside in self.asides:
            yield from aside.all_steps()


@dataclass(frozen=True)
class Totals:
    requests: int
    usage: Usage
    cost: float  # of the requests whose price is known
    unpriced: int  # how many others there are
    calls: int
    failed_calls: int

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Totals":
        steps = list(steps)
        results = [action.result for step in steps for action in step.actions]
        return cls(
            requests=len(steps),
            usage=sum((step.usage for step in steps), Usage()),
            cost=sum(step.cost or 0 for step in steps),
            unpriced=sum(step.cost is None for step in steps),
            calls=len(results),
            failed_calls=sum(result.is_error for result in results if result),
        )

    @property
    def tokens(self) -> int:
        return self.usage.total_input + self.usage.output_tokens


def seconds_between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else max(end - start, 0)

"""What a job has spent in all of its attempts, and the limits on that."""

import time
from dataclasses import asdict, replace

from mini_agent import Agent, Outcome, Usage
from typedefs import Json

# Each limit, and the `reason` of the outcome that it gives.
LIMITS = {
    "max_turns": "max_turns",
    "max_budget_usd": "max_budget",
    "max_input_tokens": "max_input_tokens",
    "max_seconds": "max_seconds",
}


class Tally:
    """Earlier attempts' figures, plus those of this attempt's agents."""

    def __init__(self, progress: Json) -> None:
        self.agents: list[Agent] = []
        self._earlier = progress.get("spent", {})
        self._began = time.monotonic()
        self.count()

    def count(self) -> None:
        """Bring all but the seconds up to date."""
        each = [agent.state.spending for agent in self.agents]
        costs = [self._earlier.get("cost_usd", 0.0), *(spent.cost_usd for spent in each)]
        self.turns: int = self._earlier.get("turns", 0) + sum(spent.turns for spent in each)
        self.usage = sum((spent.usage for spent in each), Usage(**self._earlier.get("usage", {})))
        self.cost_usd: float | None = None if None in costs else sum(filter(None, costs), 0.0)

    @property
    def seconds(self) -> float:
        return float(self._earlier.get("seconds", 0)) + time.monotonic() - self._began

    def to_json(self) -> Json:
        figures = {"turns": self.turns, "cost_usd": self.cost_usd, "seconds": self.seconds}
        return figures | {"usage": asdict(self.usage)}

    def added_to(self, outcome: Outcome) -> Outcome:
        self.count()
        return replace(outcome, usage=self.usage, cost_usd=self.cost_usd)

    def limit_on_request(self, limits: Json) -> Outcome | None:
        """The limit that forbids the request which is about to go, and is counted as a turn."""
        for name, spent in (
            ("max_turns", self.turns - 1),
            ("max_budget_usd", self.cost_usd or 0),
            ("max_input_tokens", self.usage.total_input),
        ):
            if name in limits and spent >= limits[name]:
                return reached(name, limits)
        return None


def tightest(*sources: Json) -> Json:
    given = {name: [each[name] for each in sources if each.get(name)] for name in LIMITS}
    return {name: min(values) for name, values in given.items() if values}


def reached(name: str, limits: Json) -> Outcome:
    text = f"The job reached its limit: {name} is {limits[name]:.10g}."
    return Outcome("limit", text, reason=LIMITS[name])

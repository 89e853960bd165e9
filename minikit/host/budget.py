"""What a run has spent, sub-agents and digests included."""

from typedefs import Usage


class Budget:
    def __init__(self) -> None:
        self.usage = Usage()
        self.cost_usd: float | None = 0.0  # None once a model with no known price has replied

    def charge(self, usage: Usage, cost_usd: float | None) -> None:
        self.usage += usage
        if self.cost_usd is not None:
            self.cost_usd = None if cost_usd is None else self.cost_usd + cost_usd

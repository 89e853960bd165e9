"""What a run has spent, and when it must stop."""

from dataclasses import dataclass, field

from minikit.config.settings import Settings
from minikit.models.catalogue import Model
from typedefs import ModelError, SetupError, Usage


@dataclass(frozen=True)
class Spent:
    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = 0.0  # None once a model with no known price has replied
    window: int = 0

    def plus(self, model: Model, usage: Usage) -> "Spent":
        cost = model.cost(usage)
        total = None if cost is None or self.cost_usd is None else self.cost_usd + cost
        return Spent(self.usage + usage, total, model.window)


@dataclass
class Ledger:
    """What a session has spent in all its runs, and what last stopped one."""

    by_model: dict[str, Spent] = field(default_factory=dict)
    turns: int = 0
    seconds: float = 0.0  # waiting for models
    limit: str | None = None  # a flag
    failure: ModelError | None = None


class Budget:
    """One for a run: sub-agents, digests and summaries all draw on it."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.spent = Spent()
        self._turns = 0
        self._settings = settings
        self._ledger = ledger

    def count_turn(self) -> None:
        self._turns += 1
        self._ledger.turns += 1

    def charge(self, model: Model, usage: Usage, seconds: float) -> None:
        self.spent = self.spent.plus(model, usage)
        ledger = self._ledger
        ledger.by_model[model.name] = ledger.by_model.get(model.name, Spent()).plus(model, usage)
        ledger.seconds += seconds

    def exhausted(self, *, for_turn: bool = True) -> str | None:
        """The limit that forbids another turn, or any other request, in words."""
        settings = self._settings
        for flag, limit, spent in (
            ("--max-turns", settings.max_turns if for_turn else None, self._turns),
            ("--max-budget-usd", settings.max_budget_usd, self.spent.cost_usd or 0),
            ("--max-input-tokens", settings.max_input_tokens, self.spent.usage.total_input),
        ):
            if limit is not None and spent >= limit:
                return self.reached(flag, limit)
        return None

    def reached(self, flag: str, limit: float) -> str:
        self._ledger.limit = flag
        unfinished = " before the model called Finish" if self._settings.require_finish else ""
        return f"Reached the limit of {flag} {limit:.10g}{unfinished}. Resume to go on."


def require_price(model: Model, settings: Settings) -> None:
    if settings.max_budget_usd is not None and not model.priced:
        raise SetupError(
            f"--max-budget-usd needs a price for {model.name}. Give input_price and output_price "
            f'under [models."{model.name}"] in config.toml, or use --max-input-tokens.'
        )

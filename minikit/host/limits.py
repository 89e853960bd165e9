"""What a run has spent, and when it must stop."""

from dataclasses import dataclass, field

from minikit.host.settings import Settings
from minikit.host.transcript import Transcript
from minikit.models.catalogue import Model
from minikit.prompts import prompt
from typedefs import Emit, ModelError, Notice, SetupError, Usage, text_block

WARN_AT_REPEATS = 3
STOP_AT_REPEATS = 5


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


class Repeats:
    """Notices a model that makes the same calls, and gets the same results, step after step."""

    def __init__(self, transcript: Transcript, emit: Emit) -> None:
        self._transcript = transcript
        self._emit = emit
        self._step: object = None
        self._count = 0

    def check(self) -> str | None:
        """Call once before each request. Warns the model first, and later says why to stop."""
        reply = self._transcript.last_reply
        calls = [(call.name, call.input) for call in reply.calls] if reply else []
        blocks = self._transcript.messages[-1].content
        results = sorted(str(b["content"]) for b in blocks if b["type"] == "tool_result")
        is_waiting = all(name == "BashOutput" for name, _ in calls) and "Running" in str(results)
        is_repeat = calls and (calls, results) == self._step and not is_waiting
        self._count = self._count + 1 if is_repeat else 1
        self._step = (calls, results)
        if self._count >= STOP_AT_REPEATS:
            return f"The model repeated one {calls[0][0]} call despite a warning. Resume to go on."
        if self._count == WARN_AT_REPEATS:
            self._emit(Notice(f"The model is repeating one {calls[0][0]} call, and was warned."))
            self._transcript.add_note([text_block(prompt("host/repeating"))])
        return None

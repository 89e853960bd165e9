"""What has been spent, and when a run must stop: at a limit, or going round in circles."""

from dataclasses import dataclass, field

from minikit.common.figures import total_cost
from minikit.config.settings import Settings
from minikit.host.transcript.writer import Transcript
from minikit.models.model import Model
from minikit.prompts import prompt
from typedefs import Emit, Message, Notice, Outcome, Spending, Spent, Usage, text_block

WARN_AT_REPEATS = 3
STOP_AT_REPEATS = 5

# Each limit's flag, by the `reason` of the outcome that it gives.
FLAGS = {
    "max_turns": "--max-turns",
    "max_budget": "--max-budget-usd",
    "max_input_tokens": "--max-input-tokens",
    "max_seconds": "--max-seconds",
}


@dataclass
class Ledger:
    by_model: dict[str, Spent] = field(default_factory=dict)
    turns: int = 0
    seconds: float = 0.0  # waiting for models

    @classmethod
    def after(cls, earlier: Spending) -> "Ledger":
        by_model = {spent.model: spent for spent in earlier.by_model}
        return cls(by_model, earlier.turns, earlier.seconds)

    def charge(self, model: Model, reply: Message, seconds: float) -> None:
        earlier = self.by_model.get(model.name, Spent())
        cost = total_cost(earlier.cost_usd, model.cost_of(reply))
        usage = earlier.usage + reply.usage
        self.by_model[model.name] = Spent(usage, cost, model.name, model.window)
        self.seconds += seconds

    @property
    def spending(self) -> Spending:
        each = tuple(self.by_model.values())
        usage = sum((spent.usage for spent in each), Usage())
        cost = total_cost(*(spent.cost_usd for spent in each))
        return Spending(usage, cost, self.turns, self.seconds, each)


class Budget:
    """One for a run: sub-agents, digests and summaries all draw on it."""

    def __init__(self, settings: Settings, of_session: Ledger) -> None:
        self.ledger = Ledger()
        self._settings = settings
        self._ledgers = (self.ledger, of_session)

    def count_turn(self) -> None:
        for ledger in self._ledgers:
            ledger.turns += 1

    def charge(self, model: Model, reply: Message, seconds: float) -> None:
        for ledger in self._ledgers:
            ledger.charge(model, reply, seconds)

    def exhausted(self, *, for_turn: bool = True) -> Outcome | None:
        """The limit that forbids another turn, or any other request."""
        settings, spending = self._settings, self.ledger.spending
        for reason, limit, spent in (
            ("max_turns", settings.max_turns if for_turn else None, spending.turns),
            ("max_budget", settings.max_budget_usd, spending.cost_usd or 0),
            ("max_input_tokens", settings.max_input_tokens, spending.usage.total_input),
        ):
            if limit is not None and spent >= limit:
                return self.reached(reason, limit)
        return None

    def reached(self, reason: str, limit: float) -> Outcome:
        unfinished = " before the model called Finish" if self._settings.require_finish else ""
        text = f"Reached the limit of {FLAGS[reason]} {limit:.10g}{unfinished}. Resume to go on."
        return Outcome("limit", text, reason=reason)


class Repeats:
    """Counts the steps in a row that had the same calls and the same results."""

    def __init__(self) -> None:
        self._step: object = None
        self._count = 0

    def forget(self) -> None:
        self._step = None

    def check(self, transcript: Transcript, emit: Emit) -> Outcome | None:
        """Call once before each request. Warns the model first, and later stops it."""
        reply = transcript.last_reply
        calls = [(call.name, call.input) for call in reply.calls] if reply else []
        blocks = transcript.messages[-1].content
        results = sorted(str(b["content"]) for b in blocks if b["type"] == "tool_result")
        self._count = self._count + 1 if calls and (calls, results) == self._step else 1
        self._step = (calls, results)
        if self._count >= STOP_AT_REPEATS:
            text = f"The model repeated one {calls[0][0]} call despite a warning. Resume to go on."
            return Outcome("limit", text, reason="repeating")
        if self._count == WARN_AT_REPEATS:
            emit(Notice(f"The model is repeating one {calls[0][0]} call, and was warned."))
            transcript.add_note([text_block(prompt("loop/repeating"))])
        return None

"""An attempt's hold on its job, and what the job has spent.

Every write checks the hold and renews it, in one transaction.
"""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import TypeVar

from mini_agent import Agent, Outcome, Usage
from minikit.common.figures import total_cost
from minikit.common.masks import Masks
from minikit.jobs.database import Unavailable
from minikit.jobs.store import Change, Declined, Job, LeaseLost, Store, encode
from typedefs import Json

T = TypeVar("T")

RETRY_SECONDS = 0.25
BATCH_SECONDS = 0.1  # events within this long are written together
HEARTBEAT_SECONDS = 0.5  # at most. A cancellation is seen at a heartbeat.
# Each limit, and the `reason` of the outcome that it gives.
LIMITS = {
    "max_turns": "max_turns",
    "max_budget_usd": "max_budget",
    "max_input_tokens": "max_input_tokens",
    "max_seconds": "max_seconds",
}


async def patiently(work: Callable[[], Awaitable[T]]) -> T:
    """Wait out an outage. The work must do no harm if it is done twice."""
    while True:
        try:
            return await work()
        except Unavailable:
            await asyncio.sleep(RETRY_SECONDS)


class Lease:
    def __init__(self, store: Store, job: Job, seconds: float, secrets: Masks) -> None:
        self.job = job  # as last stored
        self.progress = copy.deepcopy(job.progress)  # it goes with each write
        self.tally = Tally(job.progress)
        self.secrets = secrets
        self._store = store
        self._holder = job.holder
        self._seconds = seconds
        self._unsent: list[str] = []  # the events that follow those of `job`
        self._writing = asyncio.Lock()
        self._written = 0.0

    def tell(self, event: Json) -> None:
        self._unsent.append(self.secrets.hide(encode(event)))

    async def confirm(self) -> None:
        """Store what is new. It returns only with most of the lease to run, or raises LeaseLost."""
        while True:
            await self.write(lambda job, _: (job, []))
            if time.monotonic() - self._written < self._seconds / 2:  # or it was frozen meanwhile
                return

    async def until_cancelled(self) -> None:
        """Keep the lease, and return if the user cancels the job."""
        while not self.job.is_cancelled:
            await self._beat()

    async def keep(self) -> None:
        while True:
            await self._beat()

    async def _beat(self) -> None:
        await asyncio.sleep(BATCH_SECONDS)
        quiet = time.monotonic() - self._written
        if self._unsent or quiet >= min(HEARTBEAT_SECONDS, self._seconds / 4):
            await self.confirm()

    async def write(self, change: Change) -> None:
        async with self._writing:
            await patiently(lambda: self._write(change))

    async def _write(self, change: Change) -> None:
        began, lines, known = time.monotonic(), list(self._unsent), self.job.events
        progress = copy.deepcopy(self.progress) | {"spent": self.tally.to_json()}

        def fenced(job: Job, now: float) -> tuple[Job, list[str]]:
            if job.holder != self._holder:
                raise LeaseLost
            if job.events > known + len(lines):  # it was overtaken, after its caller had left
                return job, []
            job, more = change(replace(job, progress=progress, lease_ends=now + self._seconds), now)
            # A write whose answer never came may have stored some of these.
            return job, [*lines[job.events - known :], *more]

        try:
            self.job = await self._store.change(self.job.id, fenced)
        except Declined:
            raise LeaseLost from None
        del self._unsent[: len(lines)]
        self._written = began


class Tally:
    """Earlier attempts' figures, plus those of this attempt's agents."""

    def __init__(self, progress: Json) -> None:
        self.agents: list[Agent] = []
        self._earlier = progress.get("spent", {})
        self._excused = progress.get("spent_when_continued", {})  # Limits count from there.
        self._began = time.monotonic()
        self.count()

    def count(self) -> None:
        """Bring all but the seconds up to date."""
        each = [agent.state.spending for agent in self.agents]
        costs = [self._earlier.get("cost_usd", 0.0), *(spent.cost_usd for spent in each)]
        self.turns: int = self._earlier.get("turns", 0) + sum(spent.turns for spent in each)
        self.usage = sum((spent.usage for spent in each), Usage(**self._earlier.get("usage", {})))
        self.cost_usd = total_cost(*costs)

    @property
    def seconds(self) -> float:
        return float(self._earlier.get("seconds", 0)) + time.monotonic() - self._began

    def seconds_left(self, limits: Json) -> float | None:
        spent = self.seconds - float(self._excused.get("seconds", 0))
        return max(0, limits["max_seconds"] - spent) if "max_seconds" in limits else None

    def to_json(self) -> Json:
        figures = {"turns": self.turns, "cost_usd": self.cost_usd, "seconds": self.seconds}
        return figures | {"usage": asdict(self.usage)}

    def added_to(self, outcome: Outcome) -> Outcome:
        self.count()
        return replace(outcome, usage=self.usage, cost_usd=self.cost_usd)

    def limit_on_request(self, limits: Json) -> Outcome | None:
        """The limit that forbids the request which is about to go, and is counted as a turn."""
        excused = self._excused
        excused_input = Usage(**excused.get("usage", {})).total_input
        for name, spent in (
            ("max_turns", self.turns - 1 - excused.get("turns", 0)),
            ("max_budget_usd", (self.cost_usd or 0) - (excused.get("cost_usd") or 0)),
            ("max_input_tokens", self.usage.total_input - excused_input),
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

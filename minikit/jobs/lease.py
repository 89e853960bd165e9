"""An attempt's hold on its job, and what the job has spent against its limits."""

import asyncio
import copy
import json
import time
from dataclasses import asdict
from pathlib import Path

from mini_agent import Agent, Outcome, Usage
from minikit.common.figures import total_cost
from minikit.config.settings import Settings, load_settings
from minikit.jobs.database import retry_through_outage
from minikit.jobs.queue import Change, Jobs
from minikit.jobs.record import SPENDING, Declined, Job
from typedefs import Json, Spending

BATCH_SECONDS = 0.1  # Events within this long are written together.
HEARTBEAT_SECONDS = 0.5  # A cancellation is seen at a heartbeat, so they come at least this often.
# Each limit, and the `reason` of the outcome that it gives.
LIMITS = {
    "max_turns": "max_turns",
    "max_budget_usd": "max_budget",
    "max_input_tokens": "max_input_tokens",
    "max_seconds": "max_seconds",
}


class LeaseLost(Exception):
    """The job is no longer this attempt's."""


class Lease:
    """Every write checks the hold and renews it, in one transaction."""

    def __init__(self, jobs: Jobs, job: Job, settings: Settings) -> None:
        self.job = job  # as last stored
        self.progress = copy.deepcopy(job.progress)  # It goes with each write.
        self.tally = Tally(job, tightest(settings, job.options))
        self._jobs = jobs
        self._secrets = settings.masks_for_keys()
        self._holder = job.holder
        self._unsent: list[Json] = []  # the events that follow those of `job`
        self._writing = asyncio.Lock()
        self._written = 0.0

    def without_secrets(self, data: Json) -> Json:
        hidden: Json = json.loads(self._secrets.hide(json.dumps(data)))
        return hidden

    def tell(self, event: Json) -> None:
        self._unsent.append(self.without_secrets(event))

    async def confirm(self) -> None:
        """Store what is new. It returns only with most of the lease to run, or raises LeaseLost."""
        while True:  # The process may be frozen during a write.
            await self.write(lambda job, now: None)
            if time.monotonic() - self._written < self._jobs.lease_seconds / 2:
                return

    async def beat(self) -> None:
        await asyncio.sleep(BATCH_SECONDS)
        quiet = time.monotonic() - self._written
        if self._unsent or quiet >= min(HEARTBEAT_SECONDS, self._jobs.lease_seconds / 4):
            await self.confirm()

    async def write(self, change: Change) -> None:
        async with self._writing:
            await retry_through_outage(lambda: self._write(change))

    async def _write(self, change: Change) -> None:
        began, events, known = time.monotonic(), list(self._unsent), self.job.events
        progress = copy.deepcopy(self.progress) | {"spent": asdict(self.tally.spent)}

        def change_if_held(job: Job, now: float) -> None:
            if job.holder != self._holder:
                raise LeaseLost
            if job.events > known + len(events):  # A later write overtook this cancelled one.
                return
            job.progress, job.lease_ends = progress, now + self._jobs.lease_seconds
            # A write whose answer never came may have stored some of these.
            for event in events[job.events - known :]:
                job.add_event(event)
            change(job, now)

        try:
            self.job = await self._jobs.change(self.job.id, change_if_held)
        except Declined:
            raise LeaseLost from None
        del self._unsent[: len(events)]
        self._written = began


class Tally:
    """Adds what this attempt's agents spend to earlier attempts' figures, and knows the limits."""

    def __init__(self, job: Job, limits: Json) -> None:
        self.agents: list[Agent] = []
        self._limits = limits
        self._earlier = job.spent
        self._counted: list[Spending] = []
        # Limits count from when the job was last continued.
        self._excused = SPENDING.validate_python(job.progress.get("spent_when_continued", {}))
        self._began = time.monotonic()

    def count(self) -> None:
        """An agent's state is too dear to read at every heartbeat."""
        self._counted = [agent.state.spending for agent in self.agents]

    @property
    def spent(self) -> Spending:
        parts = [self._earlier, *self._counted]
        return Spending(
            usage=sum((part.usage for part in parts), Usage()),
            cost_usd=total_cost(*(part.cost_usd for part in parts)),
            turns=sum(part.turns for part in parts),
            seconds=self._earlier.seconds + time.monotonic() - self._began,
        )

    def seconds_left(self) -> float | None:
        limit, used = self._limits.get("max_seconds"), self.spent.seconds - self._excused.seconds
        return max(0, limit - used) if limit else None

    def limit_on_request(self) -> Outcome | None:
        """The limit that forbids the request which is about to go, and is counted as a turn."""
        spent, excused = self.spent, self._excused
        for name, used in (
            ("max_turns", spent.turns - 1 - excused.turns),
            ("max_budget_usd", (spent.cost_usd or 0) - (excused.cost_usd or 0)),
            ("max_input_tokens", spent.usage.total_input - excused.usage.total_input),
        ):
            if name in self._limits and used >= self._limits[name]:
                return self.reached(name)
        return None

    def reached(self, name: str) -> Outcome:
        text = f"The job reached its limit: {name} is {self._limits[name]:.10g}."
        return Outcome("limit", text, reason=LIMITS[name])


def job_settings(folder: Path, options: Json) -> Settings:
    """The limits and the tracing that an agent with these keywords would have. It blocks."""
    flags = {name: options.get(name) for name in (*LIMITS, "otel")}
    return load_settings(folder, options["environ"], flags)


def tightest(settings: Settings, other: Json) -> Json:
    given = {name: [getattr(settings, name), other.get(name)] for name in LIMITS}
    return {name: min(filter(None, values)) for name, values in given.items() if any(values)}

"""A process's share of the work: taking jobs from DBOS's queue, and looking after the rest."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from pathlib import Path
from typing import TYPE_CHECKING

from dbos import DBOS, DBOSPortableJSONSerializer

from mini_agent import Agent
from minikit.config.settings import load_settings, tracing_for
from minikit.jobs.attempt import Attempt, HandedBack
from minikit.jobs.database import APPLICATION, APPLICATION_VERSION, DELIVERY, QUEUE, Unavailable
from minikit.jobs.lease import LIMITS, Lease, patiently
from minikit.jobs.queue import Jobs
from minikit.jobs.store import Declined
from typedefs import Json

if TYPE_CHECKING:
    from minikit.tracing import Tracing

POLL_SECONDS = 0.1
WINDING_DOWN_SECONDS = 5  # at a stop, for requests and calls that are under way
CLEARING_SECONDS = 600

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, jobs: Jobs, options: Json) -> None:
        """`options` are the keywords of its agents."""
        flags = {name: options.get(name) for name in LIMITS}
        settings = load_settings(jobs.root, options["environ"], flags)
        self.jobs = jobs
        self._options = options
        self._limits = {name: getattr(settings, name) for name in LIMITS}
        self._secrets = settings.masks_for_keys()
        self._tracing = tracing_of(jobs.root, options)
        self._attempts: dict[asyncio.Task[None], Attempt] = {}
        self._is_stopping = False

    def check(self) -> None:
        """Raises SetupError if it would fail every job, as for want of a key. It blocks."""
        options: Json = {**self._options, "cwd": self.jobs.root, "attended": False}
        Agent(**options)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        upkeep = [asyncio.create_task(self._watch_leases()), asyncio.create_task(self._clear())]
        if self.jobs.policy.workers:
            await asyncio.to_thread(self._launch, asyncio.get_running_loop())
        try:
            yield
        finally:
            for task in upkeep:
                task.cancel()
            await self._wind_down()

    # --- Taking jobs ---

    def _launch(self, loop: asyncio.AbstractEventLoop) -> None:
        """DBOS keeps one limit on a queue for all processes, and each of ours has its own.

        So the limit is one delivery at a time, and a delivery lasts until there is room for more.
        """
        database = self.jobs.store.database
        DBOS(
            config={
                "name": APPLICATION,
                "application_version": APPLICATION_VERSION,
                "executor_id": uuid.uuid4().hex,
                "system_database_url": database.url,
                "db_engine_kwargs": database.engine_options,
                "sys_db_pool_size": 4,
                "serializer": DBOSPortableJSONSerializer(),
                "use_listen_notify": False,
                "run_migrations": False,
                "log_level": "ERROR",
            }
        )

        @DBOS.workflow(name=DELIVERY, max_recovery_attempts=None)
        def deliver(id: str) -> None:
            # In an empty context, or DBOS would take all of the job's work for this workflow's.
            Context().run(asyncio.run_coroutine_threadsafe, self._take(id), loop).result()

        database.queue.register_queue(
            QUEUE, worker_concurrency=1, polling_interval_sec=POLL_SECONDS
        )
        DBOS.launch()

    async def _take(self, id: str) -> None:
        policy, store, holder = self.jobs.policy, self.jobs.store, uuid.uuid4().hex
        if self._is_stopping:
            return  # `Store.redeliver` finds the job
        with suppress(Declined):
            if job := await patiently(lambda: store.claim(id, holder, policy.lease_seconds)):
                lease = Lease(store, job, policy.lease_seconds, self._secrets)
                attempt = Attempt(lease, self.jobs.folder(id), self._options, self._limits)
                attempt.is_winding_down = self._is_stopping
                task = asyncio.create_task(traced(self._tracing, lease, attempt.run))
                self._attempts[task] = attempt
                task.add_done_callback(self._attempts.pop)
        while len(self._attempts) >= policy.workers:
            await asyncio.wait(self._attempts, return_when=asyncio.FIRST_COMPLETED)

    async def _wind_down(self) -> None:
        """Hand the jobs back. With the database away that fails, and their leases lapse."""
        self._is_stopping = True
        # DBOS complains that it cannot record the end of a delivery under way. No job needs that.
        logging.getLogger("dbos").disabled = True
        leaving = asyncio.create_task(asyncio.to_thread(DBOS.destroy))
        for attempt in self._attempts.values():
            attempt.is_winding_down = True
        if self._attempts:
            await asyncio.wait(self._attempts, timeout=WINDING_DOWN_SECONDS)
        for attempt in self._attempts.values():
            attempt.stop(HandedBack())
        await asyncio.wait([leaving, *self._attempts], timeout=WINDING_DOWN_SECONDS)

    # --- Looking after all jobs, which every process does ---

    async def _watch_leases(self) -> None:
        """After an outage every lease has lapsed, so their holders get time to renew them."""
        lease_seconds = self.jobs.policy.lease_seconds
        in_touch_since = last_seen = time.monotonic()
        is_down = False
        while True:
            await asyncio.sleep(min(1, lease_seconds / 8))
            try:
                await self.jobs.store.now()
                if is_down or time.monotonic() - last_seen > lease_seconds / 2:
                    in_touch_since = time.monotonic()
                is_down, last_seen = False, time.monotonic()
                if last_seen - in_touch_since > lease_seconds / 2:
                    await self.jobs.take_back_lapsed()
                    await self.jobs.store.redeliver(lease_seconds)
            except Unavailable as error:
                if not is_down:
                    logger.warning("Jobs are paused until the database answers: %s", error)
                is_down = True
            except Exception:
                logger.exception("The jobs' leases could not be checked.")

    async def _clear(self) -> None:
        while True:
            with suppress(Unavailable, OSError):  # the next round tries again
                await self.jobs.clear_old()
            await asyncio.sleep(min(CLEARING_SECONDS, self.jobs.policy.keep_seconds))


def tracing_of(folder: Path, options: Json) -> "Tracing | None":
    """From an agent's keywords. It blocks."""
    return tracing_for(load_settings(folder, options["environ"], {"otel": options.get("otel")}))


@contextmanager
def submission(tracing: "Tracing | None", traceparent: str) -> Iterator[Json]:
    """Gives what to add to the job's options, which carries the trace to each of its workers."""
    if tracing is None:
        yield {}
        return
    with tracing.span("submit_job", {}, parent={"traceparent": traceparent}):
        yield {"trace": tracing.current_headers()}


async def traced(
    tracing: "Tracing | None", lease: Lease, attempt: Callable[[], Awaitable[None]]
) -> None:
    if tracing is None:
        await attempt()
        return
    job = lease.job
    attributes = {"mini_agent.job.id": job.id, "mini_agent.job.attempt": job.attempts}
    with tracing.spending("run_job", attributes, parent=job.options.get("trace")) as span:
        await attempt()
        if outcome := lease.job.outcome:
            tracing.note_ending(span, outcome["status"], outcome.get("reason"))

"""A process's share of the work: taking jobs from DBOS's queue, and looking after the rest."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context

from dbos import DBOS, DBOSPortableJSONSerializer

from mini_agent import Agent
from minikit.config.settings import tracing_for
from minikit.jobs.attempt import Attempt, HandedBack
from minikit.jobs.database import APPLICATION, Unavailable
from minikit.jobs.lease import Lease, job_settings
from minikit.jobs.queue import APPLICATION_VERSION, DELIVERY, QUEUE, Jobs
from minikit.jobs.record import Declined
from typedefs import Json

POLL_SECONDS = 0.1
WINDING_DOWN_SECONDS = 5  # at a stop, for requests and calls that are under way
CLEARING_SECONDS = 600

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, jobs: Jobs, options: Json, slots: int, keep_seconds: float) -> None:
        self.jobs = jobs
        self._options = options  # the keywords of its agents
        self._slots = slots  # how many jobs it runs at a time
        self._keep_seconds = keep_seconds
        self._settings = job_settings(jobs.root, options)
        self._tracing = tracing_for(self._settings)
        self._attempts: dict[asyncio.Task[None], Attempt] = {}
        self._is_stopping = False

    def check(self) -> None:
        """Raises SetupError if it would fail every job, as for want of a key. It blocks."""
        options: Json = {**self._options, "cwd": self.jobs.root, "attended": False}
        Agent(**options)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        upkeep = [asyncio.create_task(self._watch_leases()), asyncio.create_task(self._clear())]
        if self._slots:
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
        database = self.jobs.database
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
            # The context is empty, or DBOS would take all of the job's work for this workflow's.
            Context().run(asyncio.run_coroutine_threadsafe, self._take(id), loop).result()

        database.queue.register_queue(
            QUEUE, worker_concurrency=1, polling_interval_sec=POLL_SECONDS
        )
        DBOS.launch()

    async def _take(self, id: str) -> None:
        if self._is_stopping:
            return  # `Jobs.redeliver` finds the job.
        with suppress(Declined):
            if job := await self.jobs.claim(id):
                lease = Lease(self.jobs, job, self._settings)
                attempt = Attempt(lease, self.jobs.folder(id), self._options)
                attempt.is_winding_down = self._is_stopping
                task = asyncio.create_task(self._run(attempt))
                self._attempts[task] = attempt
                task.add_done_callback(self._attempts.pop)
        while len(self._attempts) >= self._slots:
            await asyncio.wait(self._attempts, return_when=asyncio.FIRST_COMPLETED)

    async def _run(self, attempt: Attempt) -> None:
        if self._tracing is None:
            await attempt.run()
            return
        job = attempt.lease.job
        attributes = {"mini_agent.job.id": job.id, "mini_agent.job.attempt": job.attempts}
        with self._tracing.spending("run_job", attributes, parent=job.options.get("trace")) as span:
            await attempt.run()
            if outcome := attempt.lease.job.outcome:
                self._tracing.note_ending(span, outcome["status"], outcome.get("reason"))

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
        lease_seconds = self.jobs.lease_seconds
        in_touch_since = last_seen = time.monotonic()
        is_down = False
        while True:
            await asyncio.sleep(min(1, lease_seconds / 8))
            try:
                await self.jobs.now()
                if is_down or time.monotonic() - last_seen > lease_seconds / 2:
                    in_touch_since = time.monotonic()
                is_down, last_seen = False, time.monotonic()
                if last_seen - in_touch_since > lease_seconds / 2:
                    await self.jobs.take_back_lapsed()
                    await self.jobs.redeliver()
            except Unavailable as error:
                if not is_down:
                    logger.warning("Jobs are paused until the database answers: %s", error)
                is_down = True
            except Exception:
                logger.exception("The jobs' leases could not be checked.")

    async def _clear(self) -> None:
        while True:
            with suppress(Unavailable, OSError):  # The next round tries again.
                await self.jobs.clear_older_than(self._keep_seconds)
            await asyncio.sleep(min(CLEARING_SECONDS, self._keep_seconds))

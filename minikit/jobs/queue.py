"""All the jobs of one database: submitting, finding, changing, rescuing and clearing them."""

import asyncio
import hashlib
import json
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import sqlalchemy as sa
from dbos import EnqueueOptions
from sqlalchemy.orm import Session, defer

from minikit.jobs.database import FORMAT, Database, retry_through_outage
from minikit.jobs.folder import JobFolder
from minikit.jobs.record import Declined, Job, JobEvent
from typedefs import Json, Outcome, SetupError

# DBOS's default comes from the code, and would strand the queued jobs at each upgrade.
APPLICATION_VERSION = f"jobs-{FORMAT}"
QUEUE, DELIVERY = "jobs", "deliver_job"
MAX_LOSSES = 3
EVENTS_AT_ONCE = 200
TITLE_CHARACTERS = 200
ORPHAN_SECONDS = 24 * 3600  # for a folder whose submission was cut short
DRAWN = ["PENDING", "SUCCESS", "ERROR"]  # the statuses of a delivery that has left DBOS's queue
CANCELLED = Outcome("interrupted", "Cancelled.", reason="interrupted")
GIVEN_UP = Outcome(
    "failed",
    f"The job lost its worker {MAX_LOSSES} times. See whether it uses up a worker's memory.",
    reason="max_attempts",
)

Change = Callable[[Job, float], None]  # It gets the job and the database's time.


class Jobs:
    """A job enters DBOS's queue in the transaction that makes it `queued`, so none is ever lost."""

    def __init__(
        self, url: str | None, root: Path, lease_seconds: float, max_queued: int, environ: Json
    ) -> None:
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            cause = f"Cannot write in {root}: {error.strerror}"
            raise SetupError(f"{cause}. Give another --data.") from error
        self.root = root
        self.lease_seconds = lease_seconds
        self.database = Database(url, root, lease_seconds)
        self._max_queued = max_queued  # for each owner
        self._environ = environ

    # --- Looking ---

    def folder(self, id: str) -> JobFolder:
        return JobFolder(self.root / id, self._environ)

    async def now(self) -> float:
        return await self.database.run(self.database.now)

    async def find(self, id: str) -> Job | None:
        return await self.database.run(lambda session: session.get(Job, id))

    async def listing(self, *conditions: sa.ColumnElement[bool]) -> Sequence[Job]:
        """The newest come first. They lack `request` and `progress`, which can be large."""
        query = sa.select(Job).where(*conditions).order_by(Job.created.desc())
        return await self.database.select(query.options(defer(Job.request), defer(Job.progress)))

    async def events_named(self, id: str, *starts: str) -> list[Json]:
        """The events whose type starts in one of these ways."""
        is_wanted = sa.or_(*(JobEvent.data.startswith(f'{{"type":"{start}') for start in starts))
        return list(map(json.loads, await self.database.select(_events_of(id).where(is_wanted))))

    async def events_after(self, id: str, after: int) -> Sequence[str]:
        query = _events_of(id).where(JobEvent.number > after).limit(EVENTS_AT_ONCE)
        return await self.database.select(query)

    # --- Changing ---

    async def submit(
        self, owner: str, source: Path, request: Json, options: Json, key: str | None
    ) -> Job:
        """The copy is made now, so that a worker needs only the database and the data folder."""
        words = request.get("prompt") or request["input"]
        job = Job(id=str(uuid.uuid4()), owner=owner, request=request, options=options)
        job.title = " ".join(words[:TITLE_CHARACTERS].split())
        job.key = hashlib.sha256(key.encode()).hexdigest() if key else None

        def add(session: Session) -> Job:
            self.database.lock_inserts(session)
            if earlier := self._admit(job, session):
                return earlier
            job.status, job.created = "queued", self.database.now(session)
            session.add(job)
            self._enqueue(session, job)
            return job

        if earlier := await self.database.run(lambda session: self._admit(job, session)):
            return earlier
        folder = self.folder(job.id)
        await asyncio.to_thread(folder.make, source, (self.root, self.root.parent))
        added = await self.database.run(add, writes=True)
        if added is not job:
            await asyncio.to_thread(folder.remove)
        return added

    def _admit(self, job: Job, session: Session) -> Job | None:
        """Returns the job that its key already stands for, if any. It may raise Declined."""
        is_own = Job.owner == job.owner
        same_key = sa.select(Job).where(is_own, Job.key == job.key)
        if job.key and (earlier := session.scalar(same_key)):
            if earlier.request != job.request:
                message = "This Idempotency-Key was used with another body. Give a new key."
                raise Declined("key_reused", message)
            return earlier
        queued = sa.select(sa.func.count()).where(is_own, Job.status == "queued")
        if session.execute(queued).scalar_one() >= self._max_queued:
            raise Declined(
                "too_many_queued",
                f"The limit of {self._max_queued} on queued jobs is reached. Wait for one to "
                "start, cancel one, or raise --max-queued.",
            )
        return None

    async def change(self, id: str, change: Change) -> Job:
        """It is one transaction, during which nothing else changes the job."""

        def apply(session: Session) -> Job:
            job = session.get(Job, id, with_for_update=True)
            if job is None:
                raise Declined("not_found", "This job has been cleared away.")
            deliveries = job.deliveries
            change(job, self.database.now(session))
            if job.deliveries != deliveries:
                self._enqueue(session, job)
            return job

        return await self.database.run(apply, writes=True)

    def _enqueue(self, session: Session, job: Job) -> None:
        session.flush()  # This gives a new job its defaults.
        options = EnqueueOptions(
            queue_name=QUEUE,
            workflow_name=DELIVERY,
            workflow_id=job.delivery,
            app_version=APPLICATION_VERSION,
        )
        self.database.queue.enqueue_in_transaction(session.connection(), options, job.id)

    async def claim(self, id: str) -> Job | None:
        """Take the lease for a new attempt. It gives None if the job is no longer queued."""
        holder = uuid.uuid4().hex

        def claim(job: Job, now: float) -> None:
            if job.status == "queued":
                job.status, job.holder, job.lease_ends = "running", holder, now + self.lease_seconds
                job.attempts += 1

        job = await retry_through_outage(lambda: self.change(id, claim))
        return job if job.holder == holder else None

    async def cancel(self, id: str) -> Job:
        """A running job is ended by its worker, which sees the mark at its next heartbeat."""
        job = await self.change(id, lambda job, _: job.cancel())
        return await self._end(job, CANCELLED) if job.status in ("queued", "waiting") else job

    async def _end(self, seen: Job, outcome: Outcome) -> Job:
        """End a job that has no worker, unless it has moved on since it was seen."""
        outcome, patch = await asyncio.to_thread(self.folder(seen.id).conclude, outcome, seen.spent)

        def end(job: Job, now: float) -> None:
            if not job.ended and job.lease_ends == seen.lease_ends:
                job.end(now, outcome.to_json(), patch)

        return await self.change(seen.id, end)

    async def delete(self, job: Job) -> None:
        def remove(session: Session) -> None:
            session.execute(sa.delete(JobEvent).where(JobEvent.job == job.id))
            session.execute(sa.delete(Job).where(Job.id == job.id))

        if not job.ended:
            raise Declined("not_finished", "This job has not ended. Cancel it, then delete it.")
        await asyncio.to_thread(self.folder(job.id).remove)
        deliveries = [f"{job.id}:{number}" for number in range(1, job.deliveries + 1)]
        await self.database.run(lambda _: self.database.queue.delete_workflows(deliveries))
        await self.database.run(remove, writes=True)

    # --- Upkeep, which every process does ---

    async def take_back_lapsed(self) -> None:
        def take_back(job: Job, now: float) -> None:
            if job.status == "running" and (job.lease_ends or 0) < now:
                job.losses += 1
                job.requeue("The job's worker fell silent. The next one will carry on.")

        lapsed = sa.select(Job).where(Job.status == "running", Job.lease_ends < await self.now())
        for job in await self.database.select(lapsed):
            if job.is_cancelled:
                await self._end(job, CANCELLED)
            elif job.losses + 1 >= MAX_LOSSES:
                await self._end(job, GIVEN_UP)
            else:
                await self.change(job.id, take_back)

    async def redeliver(self) -> None:
        """Queue anew each job that a worker drew a whole lease ago, and then never claimed."""

        def find_stranded(_: Session) -> set[str]:
            drawn = self.database.queue.list_workflows(
                workflow_ids=due, status=DRAWN, load_input=False, load_output=False
            )
            return {each.workflow_id for each in drawn if (each.updated_at or 0) / 1000 < limit}

        def requeue(job: Job, _: float) -> None:
            if job.status == "queued" and job.delivery in stranded:
                job.requeue()

        limit = await self.now() - self.lease_seconds
        if due := [job.delivery for job in await self.listing(Job.status == "queued")]:
            stranded = await self.database.run(find_stranded)
            for delivery in stranded:
                await self.change(delivery.partition(":")[0], requeue)

    async def clear_older_than(self, seconds: float) -> None:
        for job in await self.listing(Job.ended < await self.now() - seconds):
            await self.delete(job)
        for id in await asyncio.to_thread(self._never_begun):
            if await self.find(id) is None:
                await asyncio.to_thread(self.folder(id).remove)

    def _never_begun(self) -> list[str]:
        """Only these can be orphans. Others may be the work of another --database."""
        folders = (path.parent for path in self.root.glob("*/transcripts"))
        old = (path for path in folders if path.stat().st_mtime < time.time() - ORPHAN_SECONDS)
        return [path.name for path in old if not any(path.glob("attempt-*"))]


def _events_of(id: str) -> sa.Select[str]:
    return sa.select(JobEvent.data).where(JobEvent.job == id).order_by(JobEvent.number)

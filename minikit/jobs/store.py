"""A job's record, and every change that it can go through. Each is one transaction.

    queued -> running -> done, failed or cancelled
                      -> waiting -> queued     for an answer
                      -> queued                when its worker stops, or loses the lease
    failed -> queued                           when it is continued after a limit

A job is put in DBOS's queue in the transaction that makes it `queued`, so none is ever lost.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Literal

import sqlalchemy as sa

from minikit.jobs.database import APPLICATION_VERSION, DELIVERY, QUEUE, Database, events, jobs
from typedefs import Answer, Answered, Json, Notice

Status = Literal["queued", "running", "waiting", "done", "failed", "cancelled"]

EVENTS_AT_ONCE = 200
# After these, a workflow's checkpoint would only lead to the same end again.
FINAL_LIMITS = ("max_steps", "max_handoffs")


class Declined(Exception):
    """The job's state does not allow it. `code` is for programs."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class LeaseLost(Exception):
    """The job is no longer this attempt's."""


@dataclass(frozen=True)
class Job:
    id: str
    owner: str
    key: str | None  # a digest of the Idempotency-Key
    title: str
    request: Json  # the body that was submitted
    options: Json  # what holds on any worker: limits, confinement and the trace's context
    status: Status = "queued"
    created: float = 0
    ended: float | None = None
    deliveries: int = 1  # the times that it has been put in the queue
    attempts: int = 0  # the times that a worker has taken it
    losses: int = 0  # those that ended with a lapsed lease
    holder: str | None = None  # names the attempt that has the lease
    lease_ends: float | None = None
    is_cancelled: bool = False  # asked for; a running job's worker has yet to act on it
    events: int = 0  # how many there are
    progress: Json = field(default_factory=dict)  # what one attempt hands to the next
    questions: list[Json] = field(default_factory=list)
    outcome: Json | None = None
    patch: str | None = None  # the name of a file in its folder, set with the outcome

    @property
    def delivery(self) -> str:
        """The id of the DBOS workflow that brings it to a worker for its next attempt."""
        return f"{self.id}:{self.deliveries}"

    @property
    def can_continue(self) -> bool:
        outcome = self.outcome if self.outcome and not self.is_cancelled else {}
        return outcome.get("status") == "limit" and outcome["reason"] not in FINAL_LIMITS


# From the job and the time: the job as it is to be, and the events to add.
Change = Callable[[Job, float], tuple[Job, Sequence[str]]]


def encode(event: Json) -> str:
    return json.dumps(event, separators=(",", ":"))


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    # --- Looking ---

    async def select(self, *conditions: sa.ColumnElement[bool]) -> list[Job]:
        return await self.database.read(lambda connection: _select(connection, *conditions))

    async def find(self, id: str) -> Job | None:
        return next(iter(await self.select(jobs.c.id == id)), None)

    async def listing(self, owner: str) -> list[Json]:
        names = ("id", "title", "status", "created", "attempts", "outcome")
        columns = [jobs.c[name] for name in names]
        query = sa.select(*columns).where(jobs.c.owner == owner).order_by(jobs.c.created.desc())
        rows = await self.database.read(lambda c: list(map(dict, c.execute(query).mappings())))
        for row in rows:
            row["reason"] = (row.pop("outcome") or {}).get("reason")
        return rows

    async def events_named(self, id: str, *starts: str) -> list[Json]:
        """The events whose type starts in one of these ways."""
        is_wanted = sa.or_(*(events.c.data.startswith(f'{{"type":"{start}') for start in starts))
        query = sa.select(events.c.data).where(events.c.job == id, is_wanted)
        query = query.order_by(events.c.number)
        return await self.database.read(lambda c: list(map(json.loads, c.scalars(query))))

    async def events_after(self, id: str, after: int) -> list[tuple[int, str]]:
        query = sa.select(events.c.number, events.c.data).order_by(events.c.number)
        query = query.where(events.c.job == id, events.c.number > after).limit(EVENTS_AT_ONCE)
        return await self.database.read(lambda c: [(row[0], row[1]) for row in c.execute(query)])

    async def now(self) -> float:
        return await self.database.read(self.database.now)

    # --- Submitting ---

    async def admit(self, job: Job, max_queued: int) -> Job | None:
        """The job that its key already stands for, if any. Raises if it would be declined."""
        return await self.database.read(lambda connection: _admit(connection, job, max_queued))

    async def add(self, job: Job, max_queued: int) -> Job:
        def add(connection: sa.Connection) -> Job:
            self.database.take_turns(connection)
            if earlier := _admit(connection, job, max_queued):
                return earlier
            added = replace(job, created=self.database.now(connection))
            connection.execute(jobs.insert().values(vars(added)))
            self._enqueue(connection, added)
            return added

        return await self.database.write(add)

    def _enqueue(self, connection: sa.Connection, job: Job) -> None:
        self.database.queue.enqueue_in_transaction(
            connection,
            {
                "queue_name": QUEUE,
                "workflow_name": DELIVERY,
                "workflow_id": job.delivery,
                "app_version": APPLICATION_VERSION,
            },
            job.id,
        )

    # --- Changing ---

    async def change(self, id: str, change: Change) -> Job:
        """Nothing else changes the job meanwhile."""

        def apply(connection: sa.Connection) -> Job:
            query = sa.select(jobs).where(jobs.c.id == id).with_for_update()
            row = connection.execute(query).mappings().first()
            if row is None:
                raise Declined("not_found", "This job has been cleared away.")
            old = Job(**row)
            new, lines = change(old, self.database.now(connection))
            if new.status == "queued" and old.status != "queued":
                new = replace(new, deliveries=old.deliveries + 1)
            if lines:
                numbered = enumerate(lines, old.events + 1)
                rows = [{"job": id, "number": number, "data": line} for number, line in numbered]
                connection.execute(events.insert(), rows)
                new = replace(new, events=old.events + len(lines))
            if changed := {k: v for k, v in vars(new).items() if v != getattr(old, k)}:
                connection.execute(jobs.update().where(jobs.c.id == id).values(changed))
            if new.deliveries != old.deliveries:
                self._enqueue(connection, new)
            return new

        return await self.database.write(apply)

    async def claim(self, id: str, holder: str, lease_seconds: float) -> Job | None:
        """None if it is not to be had. Asking again with the same holder does no harm."""

        def claim(job: Job, now: float) -> tuple[Job, list[str]]:
            if job.status != "queued":
                return job, []
            return replace(
                job,
                status="running",
                holder=holder,
                lease_ends=now + lease_seconds,
                attempts=job.attempts + 1,
            ), []

        job = await self.change(id, claim)
        return job if job.holder == holder else None

    async def answer(self, id: str, question_id: str, answer: Answer) -> None:
        def record(job: Job, _: float) -> tuple[Job, list[str]]:
            if not any(question["id"] == question_id for question in job.questions):
                message = "This question is not open. It has been answered or withdrawn."
                raise Declined("question_closed", message)
            answers = job.progress.get("answers", {}) | {question_id: asdict(answer)}
            progress = job.progress | {"answers": answers}
            if answer.approved and answer.always:
                progress["rules"] = [*progress.get("rules", []), *job.questions[0]["rules"]]
            queued = replace(job, status="queued", questions=[], progress=progress)
            return queued, [encode(Answered(question_id, answer).to_json())]

        await self.change(id, record)

    async def carry_on(self, id: str) -> Job:
        def reopen(job: Job, _: float) -> tuple[Job, list[str]]:
            if not job.can_continue:
                message = "This job is not at a limit that it can go on from. Submit it again."
                raise Declined("cannot_continue", message)
            progress = job.progress | {"spent_when_continued": job.progress["spent"]}
            job = replace(job, status="queued", ended=None, outcome=None, patch=None)
            notice = Notice("The job reached a limit, and was continued.")
            return replace(job, progress=progress), [encode(notice.to_json())]

        return await self.change(id, reopen)

    async def redeliver(self, seconds: float) -> None:
        """Queue anew each job that a worker drew that long ago, and then never claimed."""
        limit = await self.now() - seconds
        query = sa.select(jobs.c.id, jobs.c.deliveries).where(jobs.c.status == "queued")
        due = await self.database.read(lambda c: [f"{id}:{n}" for id, n in c.execute(query)])
        if not due:
            return
        find = partial(self.database.queue.list_workflows, load_input=False, load_output=False)
        drawn = partial(find, workflow_ids=due, status=["PENDING", "SUCCESS", "ERROR"])

        def again(job: Job, _: float) -> tuple[Job, list[str]]:
            is_stranded = job.status == "queued" and job.delivery in stranded
            return replace(job, deliveries=job.deliveries + is_stranded), []

        found = await self.database.call(drawn)
        stranded = {each.workflow_id for each in found if (each.updated_at or 0) / 1000 < limit}
        for delivery in stranded:
            await self.change(delivery.partition(":")[0], again)

    async def remove(self, job: Job) -> None:
        def remove(connection: sa.Connection) -> None:
            connection.execute(events.delete().where(events.c.job == job.id))
            connection.execute(jobs.delete().where(jobs.c.id == job.id))

        deliveries = [f"{job.id}:{number}" for number in range(1, job.deliveries + 1)]
        await self.database.call(lambda: self.database.queue.delete_workflows(deliveries))
        await self.database.write(remove)


def ended(job: Job, now: float, outcome: Json, patch: str) -> tuple[Job, list[str]]:
    """The one way to an end, so that the outcome, the patch and `Finished` appear together."""
    status: Status = "done" if outcome["status"] == "done" else "failed"
    if job.is_cancelled and status != "done":
        status = "cancelled"
    withdrawn = [encode(Answered(question["id"], None).to_json()) for question in job.questions]
    job = replace(
        job, status=status, ended=now, outcome=outcome, patch=patch, questions=[], holder=None
    )
    return job, [*withdrawn, encode({"type": "Finished", "outcome": outcome})]


def requeued(job: Job, why: str) -> tuple[Job, list[str]]:
    notice = Notice(f"{why} The next one will carry on.")
    return replace(job, status="queued", holder=None), [encode(notice.to_json())]


def _select(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Job]:
    return [Job(**row) for row in connection.execute(sa.select(jobs).where(*conditions)).mappings()]


def _admit(connection: sa.Connection, job: Job, max_queued: int) -> Job | None:
    own = jobs.c.owner == job.owner
    for earlier in _select(connection, own, jobs.c.key == job.key) if job.key else ():
        if earlier.request != job.request:
            message = "This Idempotency-Key was used with another body. Give a new key."
            raise Declined("key_reused", message)
        return earlier
    queued = sa.select(sa.func.count()).where(own, jobs.c.status == "queued")
    if connection.execute(queued).scalar_one() >= max_queued:
        raise Declined(
            "too_many_queued",
            f"The limit of {max_queued} on queued jobs is reached. Wait for one to start, "
            "cancel one, or raise --max-queued.",
        )
    return None

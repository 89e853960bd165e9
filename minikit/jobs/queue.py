"""What can be done to jobs with no worker: submitting, cancelling, taking back and clearing."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from minikit.jobs.database import Database, jobs
from minikit.jobs.folder import JobFolder
from minikit.jobs.lease import Tally
from minikit.jobs.store import Declined, Job, Store, ended, requeued
from typedefs import Json, Outcome, SetupError

MAX_LOSSES = 3
TITLE_CHARACTERS = 200
ORPHAN_SECONDS = 24 * 3600  # for a folder whose submission was cut short
CANCELLED = Outcome("interrupted", "Cancelled.", reason="interrupted")
GIVEN_UP = Outcome(
    "failed",
    f"The job lost its worker {MAX_LOSSES} times. See whether it uses up a worker's memory.",
    reason="max_attempts",
)


@dataclass(frozen=True)
class Policy:
    workers: int
    lease_seconds: float
    keep_seconds: float
    max_queued: int = 0


class Jobs:
    """Making one blocks."""

    def __init__(
        self, url: str | None, root: Path, policy: Policy, environ: Mapping[str, str]
    ) -> None:
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            cause = f"Cannot write in {root}: {error.strerror}"
            raise SetupError(f"{cause}. Give another --data.") from error
        self.root = root
        self.policy = policy
        self.store = Store(Database(url, root, policy.lease_seconds))
        self._environ = environ

    def folder(self, id: str) -> JobFolder:
        return JobFolder(self.root / id, self._environ)

    async def submit(
        self, owner: str, source: Path, request: Json, options: Json, key: str | None
    ) -> Job:
        """The copy is made now, so that a worker needs only the database and the data folder."""
        words = request.get("prompt") or request["input"]
        title = " ".join(words[:TITLE_CHARACTERS].split())
        digest = hashlib.sha256(key.encode()).hexdigest() if key else None
        job = Job(str(uuid.uuid4()), owner, digest, title, request, options)
        if earlier := await self.store.admit(job, self.policy.max_queued):
            return earlier
        folder = self.folder(job.id)
        await asyncio.to_thread(folder.make, source, (self.root, self.root.parent))
        added = await self.store.add(job, self.policy.max_queued)
        if added.id != job.id:
            await asyncio.to_thread(folder.remove)
        return added

    async def cancel(self, id: str) -> Job:
        """A running job is ended by its worker, which sees the mark at its next heartbeat."""
        job = await self.store.change(
            id, lambda job, _: (job if job.ended else replace(job, is_cancelled=True), [])
        )
        if job.status in ("queued", "waiting"):
            return await self._end(job, CANCELLED)
        return job

    async def _end(self, seen: Job, outcome: Outcome) -> Job:
        """End a job that no worker is at, unless it has moved on since it was seen."""
        outcome = Tally(seen.progress).added_to(outcome)
        outcome, patch = await asyncio.to_thread(self.folder(seen.id).conclude, outcome)

        def end(job: Job, now: float) -> tuple[Job, list[str]]:
            if job.ended or job.lease_ends != seen.lease_ends:
                return job, []
            return ended(job, now, outcome.to_json(), patch)

        return await self.store.change(seen.id, end)

    async def take_back_lapsed(self) -> None:
        def take_back(job: Job, now: float) -> tuple[Job, list[str]]:
            if job.status != "running" or (job.lease_ends or 0) >= now:
                return job, []
            return requeued(replace(job, losses=job.losses + 1), "The job's worker fell silent.")

        is_lapsed = jobs.c.lease_ends < await self.store.now()
        for job in await self.store.select(jobs.c.status == "running", is_lapsed):
            if job.is_cancelled:
                await self._end(job, CANCELLED)
            elif job.losses + 1 >= MAX_LOSSES:
                await self._end(job, GIVEN_UP)
            else:
                await self.store.change(job.id, take_back)

    async def delete(self, job: Job) -> None:
        if not job.ended:
            raise Declined("not_finished", "This job has not ended. Cancel it, then delete it.")
        await asyncio.to_thread(self.folder(job.id).remove)
        await self.store.remove(job)

    async def clear_old(self) -> None:
        limit = await self.store.now() - self.policy.keep_seconds
        for job in await self.store.select(jobs.c.ended < limit):
            await self.delete(job)
        for id in await asyncio.to_thread(self._never_begun):
            if await self.store.find(id) is None:
                await asyncio.to_thread(self.folder(id).remove)

    def _never_begun(self) -> list[str]:
        """Only these can be orphans. Others may be the work of another --database."""
        folders = (path.parent for path in self.root.glob("*/transcripts"))
        old = (path for path in folders if path.stat().st_mtime < time.time() - ORPHAN_SECONDS)
        return [path.name for path in old if not any(path.glob("attempt-*"))]

"""The routes under /api/jobs."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field
from sse_starlette.sse import AppStatus

from mini_agent import SetupError
from minikit.config.settings import load_settings
from minikit.fronts.web import shapes
from minikit.fronts.web.errors import AsciiJson, Refusal, documented, too_many
from minikit.fronts.web.event_log import stream_of
from minikit.fronts.web.routes import REFUSALS, REPORT_POLICY, Own
from minikit.fronts.web.shapes import described, served_as
from minikit.fronts.web.users import User
from minikit.jobs.database import Unavailable
from minikit.jobs.lease import LIMITS, tightest
from minikit.jobs.queue import Jobs
from minikit.jobs.store import Declined, Job, Status
from minikit.jobs.worker import submission, tracing_of
from minikit.report.loading import EVENTS, load_job
from minikit.report.page import run_html
from minikit.team import check_definition
from typedefs import Json

POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 0.5  # once a stream has had nothing new for a while
STATUS_OF = {"not_found": 404, "too_many_queued": 429}

Count = Annotated[int, Field(gt=0, le=10**12)]
Amount = Annotated[float, Field(gt=0, le=10**9)]


class Terms(shapes.Body):
    attended: bool = Field(False, description="Whether the job waits for answers to questions.")
    max_turns: Count | None = None
    max_budget_usd: Amount | None = None
    max_input_tokens: Count | None = None
    max_seconds: Amount | None = None


class PromptJob(Terms):
    prompt: shapes.Words


class WorkflowJob(Terms):
    workflow: list[Any] | dict[str, Any] = Field(description="As docs/workflows.md has it.")
    input: shapes.Words


class Submitted(shapes.Created):
    status: Status


class JobRow(Submitted):
    title: str
    created: float = Field(description="In seconds since 1970.")
    attempts: int = Field(description="The times that a worker has taken it.")
    reason: str | None = Field(description="That of its outcome, such as rejected.")


class JobListing(BaseModel):
    jobs: list[JobRow]


class JobState(JobRow):
    questions: list[dict[str, Any]]
    outcome: dict[str, Any] | None
    request: dict[str, Any] = Field(description="The body that was submitted.")
    steps: list[dict[str, Any]] = Field(description="A workflow's Step events so far.")
    cost_usd: float | None = Field(description="So far. It is null if a price is unknown.")
    can_continue: bool


async def the_jobs(request: Request) -> AsyncGenerator[Jobs, None]:
    try:
        yield request.app.state.jobs
    except Declined as error:
        status = STATUS_OF.get(error.code, 409)
        headers = {"Retry-After": "5"} if status == 429 else None
        raise Refusal(status, error.code, str(error), headers) from error
    except Unavailable as error:
        message = "The database of jobs does not answer. Try again once it is back."
        raise Refusal(503, "store_unavailable", message, {"Retry-After": "5"}) from error


Queue = Annotated[Jobs, Depends(the_jobs)]


async def named_job(id: str, workspace: Own, jobs: Queue) -> Job:
    job = await jobs.store.find(id) if re.fullmatch(r"[0-9a-f-]{36}", id) else None
    if job is None or job.owner != workspace.user.name:
        raise Refusal(404, "not_found", "No job has this id. It may have been deleted.")
    return job


Named = Annotated[Job, Depends(named_job)]

router = APIRouter(
    prefix="/api/jobs",
    responses=documented(REFUSALS | {503: "The database of jobs does not answer."}),
)


@router.post("", status_code=202)
async def submit_job(
    workspace: Own,
    jobs: Queue,
    body: PromptJob | WorkflowJob,
    idempotency_key: Annotated[str | None, Header(max_length=1000)] = None,
    traceparent: Annotated[str, Header()] = "",
) -> Submitted:
    """It works in a copy of the folder as it is now. The same key and body give the same job."""
    user, request = workspace.user, body.model_dump(exclude_defaults=True)
    if isinstance(body, WorkflowJob):
        try:
            await asyncio.to_thread(check_definition, body.workflow)
        except SetupError as error:
            raise Refusal(422, "invalid_workflow", str(error)) from error
    options = await asyncio.to_thread(_binding_options, user, request)
    tracing = await asyncio.to_thread(tracing_of, user.folder, user.options)
    with submission(tracing, traceparent) as trace:
        job = await jobs.submit(user.name, user.folder, request, options | trace, idempotency_key)
    return Submitted(id=job.id, status=job.status)


def _binding_options(user: User, request: Json) -> Json:
    """What holds for the job on any worker. A request can only tighten the service's limits."""
    flags = {name: user.options.get(name) for name in LIMITS}
    options = tightest(vars(load_settings(user.folder, user.environ, flags)), request)
    if user.options.get("confine"):
        options |= {"confine": True, "deny_read": list(map(str, user.options["deny_read"]))}
    return options


@router.get("", responses=described(JobListing))
async def list_jobs(workspace: Own, jobs: Queue) -> Response:
    """The newest first."""
    return AsciiJson({"jobs": await jobs.store.listing(workspace.user.name)})


@router.get("/{id}", responses=described(JobState))
async def job_state(jobs: Queue, job: Named) -> Response:
    """Its `outcome` is null until it has ended."""
    derived = {
        "reason": (job.outcome or {}).get("reason"),
        "steps": await jobs.store.events_named(job.id, "Step") if "workflow" in job.request else [],
        "cost_usd": job.progress.get("spent", {}).get("cost_usd", 0.0),
        "can_continue": job.can_continue,
    }
    known = vars(job) | derived
    return AsciiJson({name: known[name] for name in JobState.model_fields})


@router.delete("/{id}", status_code=204)
async def delete_job(jobs: Queue, job: Named) -> None:
    """Its copy, patch and events go too. It must have ended."""
    await jobs.delete(job)


class JobEvents:
    """Follows a job's events in the database, where any worker may add to them."""

    def __init__(self, request: Request, jobs: Jobs, job: Job) -> None:
        self._state = request.app.state
        self._store = jobs.store
        self._job = job

    async def follow(self, after: int) -> AsyncGenerator[list[tuple[int, bytes]], None]:
        """It ends after the job's last event or when the service stops, and waits out an outage."""
        job, quiet_polls = self._job, 0
        self._state.job_readers[job.owner] += 1
        try:
            while not (job.ended and after >= job.events) and not AppStatus.should_exit:
                rows = []
                with suppress(Unavailable):
                    rows = await self._store.events_after(job.id, after)
                    if not rows:
                        latest = await self._store.find(job.id)
                        if latest is None:
                            return
                        job = latest
                if rows:
                    yield [(number, f"{line}\n".encode()) for number, line in rows]
                    after, quiet_polls = rows[-1][0], 0
                else:
                    quiet_polls += 1
                    await asyncio.sleep(POLL_SECONDS if quiet_polls < 50 else IDLE_POLL_SECONDS)
        finally:
            self._state.job_readers[job.owner] -= 1


@router.get("/{id}/events", **served_as("text/event-stream"))
async def job_events(
    request: Request,
    workspace: Own,
    jobs: Queue,
    job: Named,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
    html: bool = False,
) -> Response:
    """Every event from the beginning, or from just after Last-Event-ID, up to `Finished`."""
    if request.app.state.job_readers[job.owner] >= workspace.limits.streams:
        raise too_many("open streams", workspace.limits.streams, "Close one", "--max-streams")
    return stream_of(JobEvents(request, jobs, job), last_event_id, job.events, html)


@router.post("/{id}/answers")
async def answer_job(jobs: Queue, job: Named, body: shapes.AnswerBody) -> dict[str, bool]:
    """Only the first answer to an open question counts. The job is then queued again."""
    await jobs.store.answer(job.id, body.question_id, body.answer())
    return {"counted": True}


@router.post("/{id}/cancel", responses=described(JobState))
async def cancel_job(jobs: Queue, job: Named) -> Response:
    """A running job stays `running` until its worker has stopped it. An ended one is left be."""
    return await job_state(jobs, await jobs.cancel(job.id))


@router.post("/{id}/continue", responses=described(JobState))
async def continue_job(jobs: Queue, job: Named) -> Response:
    """A job that reached a limit is queued again, and its limits count afresh."""
    return await job_state(jobs, await jobs.store.carry_on(job.id))


@router.get("/{id}/patch", **served_as("text/x-diff"))
async def job_patch(jobs: Queue, job: Named) -> Response:
    """What it changed, for `git apply`. It is empty if nothing was changed."""
    if job.patch is None:
        raise Refusal(409, "not_finished", "A job has a patch once it has ended. Wait for that.")
    if not job.patch:
        raise Refusal(409, "no_patch", "No patch could be made. The job's outcome says why.")
    patch = await asyncio.to_thread((jobs.folder(job.id).path / job.patch).read_bytes)
    return Response(patch, media_type="text/x-diff")


@router.get("/{id}/report", **served_as("text/html"))
async def job_report(workspace: Own, jobs: Queue, job: Named) -> Response:
    """The run report, as one page. A workflow's has all of its steps."""
    events, settings = await jobs.store.events_named(job.id, *EVENTS), workspace.settings
    left_out = job.outcome["changes"].get("left_out", []) if job.outcome else []
    transcripts = jobs.folder(job.id).transcripts
    run = await asyncio.to_thread(load_job, transcripts, events, left_out, settings)
    run.folder = str(workspace.user.folder)  # whose path the copy had
    page = await asyncio.to_thread(run_html, run, f"Job {job.id}", settings, job.title)
    return HTMLResponse(page, headers={"Content-Security-Policy": REPORT_POLICY})

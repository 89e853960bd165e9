"""Carries a trace from a job's submission to each worker that takes it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.config.settings import load_settings, tracing_for
from minikit.jobs.lease import Lease
from typedefs import Json

if TYPE_CHECKING:
    from minikit.tracing import Tracing


def tracing_of(folder: Path, options: Json) -> "Tracing | None":
    """From an agent's keywords. It blocks."""
    return tracing_for(load_settings(folder, options["environ"], {"otel": options.get("otel")}))


@contextmanager
def submission(tracing: "Tracing | None", traceparent: str) -> Iterator[Json]:
    """Gives what to add to the job's options."""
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

"""Puts the service together: access, the routers and the page."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request

from minikit import __version__
from minikit.fronts.web import job_routes, page, routes
from minikit.fronts.web.access import Access
from minikit.fronts.web.errors import Refusal, documented, handle_errors
from minikit.fronts.web.limits import Limits
from minikit.fronts.web.workspace import Workspace
from minikit.jobs.worker import Worker

health = APIRouter(responses=documented({403: routes.REFUSALS[403]}))

# A new part of the API is a router here. Its routes take `routes.Own`, the token's workspace.
ROUTERS = [health, routes.router, job_routes.router, page.router]


@health.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@health.get("/readyz", responses=documented({503: "The store cannot be written."}))
async def readyz(request: Request, jobs: job_routes.Queue) -> dict[str, str]:
    """The store can be written, and the database of jobs answers."""
    await jobs.store.now()
    try:
        for workspace in request.app.state.workspaces.values():
            await asyncio.to_thread(workspace.check_store)
    except OSError as error:
        message = f"The service cannot write its data: {error.strerror}. Mend the --data folder."
        raise Refusal(503, "store_unavailable", message) from error
    return {"status": "ok"}


def create_app(
    workspaces: Sequence[Workspace], worker: Worker, hosts: Collection[str], limits: Limits
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tending = [asyncio.create_task(workspace.keep_tending()) for workspace in workspaces]
        async with worker.running():
            yield
        await end_runs(workspaces)
        for task in tending:
            task.cancel()

    # FastAPI's pages of documentation load from a CDN.
    app = FastAPI(
        title="mini-agent", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.workspaces = {workspace.user.name: workspace for workspace in workspaces}
    app.state.jobs, app.state.job_readers = worker.jobs, Counter()
    users = [workspace.user for workspace in workspaces]
    app.add_middleware(Access, users=users, hosts=hosts, body_bytes=limits.body_bytes)
    handle_errors(app)
    for router in ROUTERS:
        app.include_router(router)
    return app


async def end_runs(workspaces: Sequence[Workspace]) -> None:
    await asyncio.gather(*(workspace.close() for workspace in workspaces))

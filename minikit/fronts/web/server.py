"""Puts the service together, listens, says where, and stops in good order."""

import asyncio
import logging
import resource
import signal
import socket
import sys
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

import uvicorn
from fastapi import APIRouter, FastAPI, Request

from minikit import __version__
from minikit.fronts.web import conversation_routes, job_routes, page, routes
from minikit.fronts.web.errors import EVERY_ADDRESS, Access, Refusal, documented, handle_errors
from minikit.fronts.web.event_log import DRAIN_SECONDS
from minikit.fronts.web.users import Limits
from minikit.fronts.web.workspace import Workspace
from minikit.jobs.worker import Worker
from typedefs import SetupError

health = APIRouter(responses=documented({403: routes.REFUSALS[403]}))

# A new part of the API is a router here. Its routes take `routes.Own`, the token's workspace.
ROUTERS = [health, routes.router, conversation_routes.router, job_routes.router, page.router]
OPEN_FILES = 10_000  # a running conversation and its reader hold about ten
STOPPING_SECONDS = DRAIN_SECONDS + 2  # for requests to end, a job's stream being the last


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


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, workspaces: Sequence[Workspace]) -> None:
        super().__init__(config)
        self._workspaces = workspaces

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Runs end first: uvicorn waits for streams and requests, and those wait for runs."""
        for server in self.servers:
            server.close()
        await end_runs(self._workspaces)
        logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
        await super().shutdown(sockets)
        if self.force_exit:  # a second Ctrl-C skips the wait, but jobs must still be handed back
            await self.lifespan.shutdown()


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """A request that is cut off at the end is no fault of the service's."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def serve(
    workspaces: Sequence[Workspace],
    worker: Worker,
    limits: Limits,
    host: str,
    port: int,
    public_hosts: Sequence[str],
    fragment: str,
) -> None:
    """Until SIGTERM or Ctrl-C. `fragment` goes at the end of the address that is printed."""
    _allow_more_files()
    listener = _listen(host, port)
    for workspace in workspaces:
        workspace.claim_store()
    config = uvicorn.Config(
        create_app(workspaces, worker, [name.lower() for name in (host, *public_hosts)], limits),
        loop="asyncio",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=STOPPING_SECONDS,
    )
    server = Server(config, workspaces)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # or uvicorn ends by raising the signal again

    name = "127.0.0.1" if host in EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    print(f"http://{name}:{listener.getsockname()[1]}/{fragment}", flush=True)
    print("Open that address in a browser. Ctrl-C stops the service.", file=sys.stderr)
    if problem := workspaces[0].set_up()["problem"]:
        print(f"mini-agent-serve: {problem} Then start the service again.", file=sys.stderr)
    server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    is_v6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_v6 else socket.AF_INET,
            dualstack_ipv6=host == "::",
        )
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot listen on port {port} of {host}: {error}. Give another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _allow_more_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

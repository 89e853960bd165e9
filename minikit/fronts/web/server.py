"""Listens, says where, and stops in good order."""

import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

import uvicorn

from minikit.fronts.web.access import EVERY_ADDRESS
from minikit.fronts.web.app import create_app, end_runs
from minikit.fronts.web.limits import Limits
from minikit.fronts.web.workspace import Workspace
from minikit.jobs.worker import Worker
from typedefs import SetupError

OPEN_FILES = 10_000  # a running conversation and its reader hold about ten
STOPPING_SECONDS = 5  # for requests that are under way once the runs have ended


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, workspaces: Sequence[Workspace]) -> None:
        super().__init__(config)
        self._workspaces = workspaces

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Runs end first: uvicorn waits for streams and requests, and those wait for runs."""
        for server in self.servers:
            server.close()
        await end_runs(self._workspaces)
        await super().shutdown(sockets)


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
    try:
        workspaces[0].new_agent({})
    except SetupError as error:
        print(f"mini-agent-serve: {error} Then start the service again.", file=sys.stderr)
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

"""Forwards loopback ports between the host and one sandbox, keeping their numbers.

A mirror listens inside and leads to a server of the host. An offer listens in the host and leads
to a server inside. Neither is ever taken for a server, so no connection goes round in a loop.
"""

import asyncio
import errno
import re
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus

from minikit.workspace.network import listeners
from minikit.workspace.network.access import Access, Address
from minikit.workspace.network.streams import (
    Connections,
    Handler,
    MakeSocket,
    Stream,
    connect,
    make_host_socket,
    refuse,
    relay,
)
from typedefs import Emit, Notice

POLL_SECONDS = 0.5
REFUSED = re.compile(r"(?i)connection refused|ECONNREFUSED|(failed to|could not) connect")
LOOPBACK_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|::1)\W{1,4}(?:port\W)?(\d{1,5})\b")

Forwards = dict[int, list[asyncio.Server]]  # by port; an empty list means that it was taken


class Loopback:
    def __init__(self, access: Access, inside: MakeSocket, pid: int, emit: Emit) -> None:
        self._access = access
        self._inside = inside
        self._pid = pid
        self._emit = emit
        self._connections = Connections()
        self._proxy: Forwards = {}
        self._mirrors: Forwards = {}
        self._offers: Forwards = {}
        self._lock = asyncio.Lock()  # held while mirrors or offers change
        self._watcher: asyncio.Task[None] | None = None
        self._told: set[str] = set()

    async def start(self, proxy: Handler) -> int:
        """Returns the port, inside, at which it serves the proxy."""
        await self.mirror_host()  # first, so that the proxy cannot take a port that is needed
        server = await self._connections.listen(self._inside, "127.0.0.1", 0, proxy)
        port: int = server.sockets[0].getsockname()[1]
        self._proxy[port] = [server]
        if self._access.can_ask and not self._access.is_confined:
            self._watcher = asyncio.create_task(self._watch())
        return port

    async def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        for forwards in (self._proxy, self._mirrors, self._offers):
            _keep_only(forwards, set())
        await self._connections.close()

    async def mirror_host(self) -> None:
        """Mirrors those servers of the host that are allowed, or that could be asked about."""
        if self._access.is_confined or not self._access.may_reach_loopback:
            return
        async with self._lock:
            try:
                servers = listeners.in_host()
            except OSError as error:
                self._tell(f"The sandbox cannot reach this machine's servers (netlink: {error})")
                return
            wanted = {
                port
                for port in servers.keys() - _listening(self._offers)
                if self._access.can_ask or self._access.is_listed(Address("localhost", port))
            }
            _keep_only(self._mirrors, wanted)
            # A port that was taken is not tried again: a server that restarts will want it back.
            for port in wanted - self._mirrors.keys():
                handler = partial(self._to_host, servers[port], port)
                self._mirrors[port] = await self._listen(self._inside, servers[port], port, handler)

    def note_refusals(self, output: str) -> None:
        """Finds the host's servers that a command says it could not reach.

        With nobody to ask they have no mirror to see the attempt, since that would take their
        ports from servers inside.
        """
        if self._access.can_ask or self._access.is_confined or not REFUSED.search(output):
            return
        ports = set(map(int, LOOPBACK_PORT.findall(output)))  # uv names it on another line
        with suppress(OSError):
            servers = listeners.in_host()
            for port in sorted(ports & servers.keys()):
                if not self._access.is_listed(address := Address(servers[port][0], port)):
                    self._access.note_denial(address)

    async def _watch(self) -> None:
        """Offers a server when it is seen a second time, which leaves out those of most tests."""
        before: listeners.Listeners = {}
        while True:
            await asyncio.sleep(POLL_SECONDS)
            servers = await self._servers_inside()
            async with self._lock:
                _keep_only(self._offers, set(servers))
                for port in (servers.keys() & before.keys()) - _listening(self._offers):
                    await self._offer(servers[port], port)
            before = servers

    async def _servers_inside(self) -> listeners.Listeners:
        ours = self._proxy | self._mirrors
        if listeners.count_in_sandbox(self._pid) == sum(map(len, ours.values())):
            return {}
        found = await asyncio.to_thread(listeners.in_sandbox, self._pid)
        async with self._lock:  # mirrors may have come or gone meanwhile
            our_ports = _listening(ours) | _listening(self._mirrors)
        return {port: hosts for port, hosts in found.items() if port not in our_ports}

    async def _offer(self, hosts: list[str], port: int) -> None:
        handler = partial(self._to_sandbox, hosts, port)
        self._offers[port] = await self._listen(make_host_socket, hosts, port, handler)
        if self._offers[port]:
            self._tell(f"A server in the sandbox is at http://{Address(hosts[0], port)}")
        else:
            self._tell(
                f"A server in the sandbox listens on port {port}, which is taken or reserved on "
                "this machine. To open it, free that port or have the server use another"
            )

    async def _listen(
        self, make_socket: MakeSocket, hosts: list[str], port: int, handler: Handler
    ) -> list[asyncio.Server]:
        """On all of these addresses or on none, so that a port never leads to two servers."""
        servers = []
        for host in hosts:
            try:
                servers.append(await self._connections.listen(make_socket, host, port, handler))
            except BaseException as error:
                if isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL:
                    continue  # IPv6 is turned off
                for server in servers:
                    server.close()
                if isinstance(error, OSError):
                    return []
                raise
        return servers

    async def _to_host(self, hosts: list[str], port: int, client: Stream) -> None:
        address = Address(hosts[0], port)
        if not await self._access.permits(address):
            await refuse(client, HTTPStatus.FORBIDDEN, self._access.explain_refusal(address))
            return
        await _forward(client, make_host_socket, hosts, port)

    async def _to_sandbox(self, hosts: list[str], port: int, client: Stream) -> None:
        await _forward(client, self._inside, hosts, port)

    def _tell(self, text: str) -> None:
        """Once, however often a server restarts."""
        if text not in self._told:
            self._told.add(text)
            self._emit(Notice(text))


async def _forward(client: Stream, make_socket: MakeSocket, hosts: list[str], port: int) -> None:
    server = await connect(make_socket, hosts, port)
    with closing(server.writer):
        await relay(client, server)


def _listening(forwards: Forwards) -> set[int]:
    return {port for port, servers in forwards.items() if servers}


def _keep_only(forwards: Forwards, ports: set[int]) -> None:
    for port in forwards.keys() - ports:
        for server in forwards.pop(port):
            server.close()

"""The HTTP proxy that sandboxed commands use. It runs in the host.

A connection carries one tunnel or one request, so it reaches only the host that was checked.
"""

import asyncio
import socket
import ssl
from base64 import b64encode
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from http import HTTPStatus
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import h11

from minikit.common.addresses import LOOPBACK, proxy_for, public_addresses
from minikit.common.tasks import cancel_all
from minikit.workspace.network import sockets
from minikit.workspace.network.access import Address, Network, split_authority
from minikit.workspace.network.sockets import Stream, refuse

Headers = list[tuple[bytes, bytes]]

NEXT_ADDRESS_SECONDS = 0.25
NOT_PASSED_ON = {
    b"connection",
    b"host",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"upgrade",
}


class Peer:
    """One end of an HTTP exchange."""

    def __init__(self, stream: Stream, http: h11.Connection) -> None:
        self.stream = stream
        self.http = http

    async def receive(self) -> h11.Event:
        while not isinstance(event := self.http.next_event(), h11.Event):
            if event is h11.PAUSED:
                return h11.ConnectionClosed()
            self.http.receive_data(await self.stream.reader.read(sockets.CHUNK))
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.write(self.http.send(event) or b"")

    async def pass_body_to(self, other: "Peer") -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


class Proxy:
    def __init__(
        self, network: Network, connect_inside: Callable[[int], Awaitable[Stream | None]]
    ) -> None:
        """`connect_inside` connects to a command's own server, if one is on that port."""
        self._network = network
        self._connect_inside = connect_inside

    async def serve(self, stream: Stream) -> None:
        client = Peer(stream, h11.Connection(h11.SERVER))
        try:
            request = await client.receive()
            if not isinstance(request, h11.Request):
                return
            address = _destination(request)
        except (h11.ProtocolError, ValueError) as error:
            reason = f"The sandbox's proxy cannot use this request: {error}"
            await refuse(stream, HTTPStatus.BAD_REQUEST, reason)
            return
        try:
            await self._carry(client, request, address)
        except (h11.ProtocolError, OSError, ValueError) as error:
            if client.http.our_state is h11.SEND_RESPONSE:
                why = str(error) or "no reply"
                reason = f"The sandbox's proxy could not reach {address}: {why}"
                await refuse(stream, HTTPStatus.BAD_GATEWAY, reason)

    async def _carry(self, client: Peer, request: h11.Request, address: Address) -> None:
        is_tunnel = request.method == b"CONNECT"
        # To a program that ignores NO_PROXY, localhost still means the sandbox first.
        stream = await self._connect_inside(address.port) if address.host in LOOPBACK else None
        if stream is None and not await self._network.permits(address):
            reason = self._network.explain_refusal(address)
            await refuse(client.stream, HTTPStatus.FORBIDDEN, reason)
            return
        url = proxy_for(f"{'https' if is_tunnel else 'http'}://{address}", self._network.environ)
        upstream = urlsplit(url) if url else None
        stream = stream or await self._connect_outside(address, upstream)
        with closing(stream.writer):
            server = Peer(stream, h11.Connection(h11.CLIENT))
            if is_tunnel:
                await _tunnel(client, server, address, upstream)
            else:
                await _exchange(client, server, _rewrite(request, upstream))

    async def _connect_outside(self, address: Address, upstream: SplitResult | None) -> Stream:
        if self._network.must_be_public(address):
            if upstream is None:
                hosts = await public_addresses(address.host)
                return await sockets.connect(sockets.make_host_socket, hosts, address.port)
            with suppress(socket.gaierror):  # perhaps only the user's proxy can look names up
                await public_addresses(address.host)
        tls = None
        if upstream is not None:
            if upstream.scheme not in ("http", "https") or not upstream.hostname:
                raise ValueError("the user's proxy variables must hold an http or https URL")
            if upstream.scheme == "https":
                tls = await asyncio.to_thread(
                    ssl.create_default_context,
                    cafile=self._network.environ.get("SSL_CERT_FILE") or None,
                    capath=self._network.environ.get("SSL_CERT_DIR") or None,
                )
            address = Address(upstream.hostname, upstream.port or (443 if tls else 80))
        async with asyncio.timeout(sockets.CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(
                address.host, address.port, ssl=tls, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS
            )
        return Stream(reader, writer)


def _destination(request: h11.Request) -> Address:
    target = request.target.decode("ascii")
    if request.method == b"CONNECT":
        host, port = split_authority(target)
        return Address(host, port or 443)
    url = urlsplit(target)
    if url.scheme != "http":
        raise ValueError("it takes an http:// URL, or CONNECT for anything else")
    host, port = split_authority(url.netloc.rpartition("@")[2])
    return Address(host, port or 80)


def _rewrite(request: h11.Request, upstream: SplitResult | None) -> h11.Request:
    """Host comes from the URL that was checked, since one server may stand for many hosts."""
    url = urlsplit(request.target.decode("ascii"))
    authority = url.netloc.rpartition("@")[2]
    target = request.target[len(f"http://{url.netloc}") :]
    if not target.startswith(b"/"):
        target = b"/" + target
    if upstream is not None:
        target = f"http://{authority}".encode() + target
    headers = [(b"Host", authority.encode()), *_passed_on(request), *_credentials(upstream)]
    return h11.Request(method=request.method, target=target, headers=headers)


def _passed_on(message: h11.Request | h11.Response) -> Headers:
    unwanted = set(NOT_PASSED_ON)
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        unwanted.add(b"content-length")  # with both, the two ends could disagree on the length
    kept = [pair for pair in message.headers.raw_items() if pair[0].lower() not in unwanted]
    return [*kept, (b"Connection", b"close")]


def _credentials(upstream: SplitResult | None) -> Headers:
    if upstream is None or upstream.username is None:
        return []
    pair = unquote_to_bytes(f"{upstream.username}:{upstream.password or ''}")
    return [(b"Proxy-Authorization", b"Basic " + b64encode(pair))]


async def _tunnel(
    client: Peer, server: Peer, address: Address, upstream: SplitResult | None
) -> None:
    early = b""
    if upstream is not None:
        headers = [(b"Host", str(address).encode()), *_credentials(upstream)]
        await server.send(h11.Request(method="CONNECT", target=str(address), headers=headers))
        await server.send(h11.EndOfMessage())
        status = (await _final_response(server, client)).status_code
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ConnectionError(f"the user's proxy answered {status}")
        early = server.http.trailing_data[0]
    await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
    await client.stream.write(early)
    await server.stream.write(client.http.trailing_data[0])
    await sockets.relay(client.stream, server.stream)


async def _exchange(client: Peer, server: Peer, request: h11.Request) -> None:
    """The body goes up while the reply is awaited, since a server may answer before its end."""

    async def upload() -> None:
        try:
            await client.pass_body_to(server)
        except (h11.ProtocolError, OSError):
            server.stream.writer.close()  # or the reply would be awaited for ever

    await server.send(request)
    uploading = asyncio.create_task(upload())
    try:
        response = await _final_response(server, client)
        status, headers = response.status_code, _passed_on(response)
        await client.send(h11.Response(status_code=status, reason=response.reason, headers=headers))
        await server.pass_body_to(client)
    finally:
        await cancel_all([uploading])
    await sockets.finish(client.stream)


async def _final_response(server: Peer, client: Peer) -> h11.Response:
    while isinstance(event := await server.receive(), h11.InformationalResponse):
        if client.http.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    if not isinstance(event, h11.Response):
        raise ConnectionError("the server closed the connection")
    return event

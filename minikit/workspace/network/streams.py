"""Accepts connections and copies bytes between them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple

from minikit.common.tasks import side_by_side

MakeSocket = Callable[[socket.AddressFamily], Awaitable[socket.socket]]

CHUNK = 256 * 1024
LINGER_SECONDS = 2.0


class Stream(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def write(self, data: bytes) -> None:
        self.writer.write(data)
        await self.writer.drain()


Handler = Callable[[Stream], Awaitable[None]]


class Connections:
    """The connections being served. They outlive their listeners, and end at `close`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(
        self, make_socket: MakeSocket, host: str, port: int, handler: Handler
    ) -> asyncio.Server:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(_serve(handler, Stream(reader, writer)))
            task.add_done_callback(lambda _: writer.close())
            task.add_done_callback(self._tasks.discard)
            self._tasks.add(task)

        listener = await make_socket(_family(host))
        with _closed_on_failure(listener):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            return await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def make_host_socket(family: socket.AddressFamily) -> socket.socket:
    return socket.socket(family)


async def connect(make_socket: MakeSocket, hosts: Sequence[str], port: int) -> Stream:
    """To the first of these numeric addresses that accepts."""
    for host in hosts:
        with suppress(OSError):
            connection = await make_socket(_family(host))
            with _closed_on_failure(connection):
                connection.setblocking(False)
                await asyncio.get_running_loop().sock_connect(connection, (host, port))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return Stream(*await asyncio.open_connection(sock=connection))
    raise ConnectionRefusedError(f"nothing listens on port {port}")


async def relay(one: Stream, other: Stream) -> None:
    """Until both have stopped sending, or either breaks."""
    await side_by_side([_copy(one, other), _copy(other, one)])


async def refuse(client: Stream, status: HTTPStatus, reason: str) -> None:
    """The reason is in the status line too, since that is all that some programs show."""
    line = " ".join(reason.split()).encode("ascii", "replace").decode()
    await client.write(
        f"HTTP/1.1 {status.value} {line}\r\nContent-Type: text/plain\r\n"
        f"Content-Length: {len(line) + 1}\r\nConnection: close\r\n\r\n{line}\n".encode()
    )
    await finish(client)


async def finish(client: Stream) -> None:
    """Closing with input unread would reset the connection, and the reply could be lost."""
    with suppress(OSError, TimeoutError):
        client.writer.write_eof()
        async with asyncio.timeout(LINGER_SECONDS):
            while await client.reader.read(CHUNK):
                pass


async def _serve(handler: Handler, client: Stream) -> None:
    with suppress(OSError):  # either end may go away at any time
        connection = client.writer.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await handler(client)


async def _copy(source: Stream, target: Stream) -> None:
    while data := await source.reader.read(CHUNK):
        await target.write(data)
    if target.writer.can_write_eof():
        target.writer.write_eof()
    else:
        target.writer.close()  # TLS has no half-closed state


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextmanager
def _closed_on_failure(connection: socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise

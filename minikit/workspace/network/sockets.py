"""Makes connections, copies bytes between them, and asks Linux who listens on which port."""

import asyncio
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple

from minikit.common.tasks import side_by_side

# It takes a family, a type and a protocol, and makes a socket in the host or in a sandbox.
MakeSocket = Callable[[int, int, int], Awaitable[socket.socket]]
Servers = dict[int, list[str]]  # for each port, the loopback addresses that lead to it

CHUNK = 256 * 1024
CONNECT_SECONDS, LINGER_SECONDS = 30.0, 2.0
REACHED_AT = {
    "127.0.0.1": ("127.0.0.1",),
    "0.0.0.0": ("127.0.0.1",),
    "::ffff:127.0.0.1": ("127.0.0.1",),
    "::1": ("::1",),
    "::": ("127.0.0.1", "::1"),
}

# See sock_diag(7). It takes 0.1 ms where /proc/net/tcp takes 10.
DIAGNOSTICS = (16, socket.SOCK_RAW, 4)  # AF_NETLINK and NETLINK_SOCK_DIAG
SOCK_DIAG_BY_FAMILY, REQUEST_DUMP, LISTENING = 20, 0x301, 1 << 10
REQUEST = struct.Struct("=IHH8x BB2xI48x")  # nlmsghdr, inet_diag_req_v2
REPLY = struct.Struct("=IH10x 4x2s2x16s44xI")  # nlmsghdr, inet_diag_msg


class Stream(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def write(self, data: bytes) -> None:
        self.writer.write(data)
        await self.writer.drain()


async def make_host_socket(family: int, kind: int, protocol: int) -> socket.socket:
    return socket.socket(family, kind, protocol)


@asynccontextmanager
async def tcp_socket(make_socket: MakeSocket, host: str) -> AsyncIterator[socket.socket]:
    """It is closed only if the block fails. Given the protocol, asyncio sets TCP_NODELAY."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    made = await make_socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        made.setblocking(False)
        yield made
    except BaseException:
        made.close()
        raise


async def connect(make_socket: MakeSocket, hosts: Sequence[str], port: int) -> Stream:
    """Connects to the first of these numeric addresses that accepts."""
    for host in hosts:
        with suppress(OSError):
            async with tcp_socket(make_socket, host) as connection:
                async with asyncio.timeout(CONNECT_SECONDS / len(hosts)):
                    await asyncio.get_running_loop().sock_connect(connection, (host, port))
                return Stream(*await asyncio.open_connection(sock=connection))
    raise ConnectionError("none of its addresses answered")


async def relay(one: Stream, other: Stream) -> None:
    """Copies until both have stopped sending, or either breaks."""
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
    with suppress(OSError):
        client.writer.write_eof()
        async with asyncio.timeout(LINGER_SECONDS):
            while await client.reader.read(CHUNK):
                pass


async def _copy(source: Stream, target: Stream) -> None:
    while data := await source.reader.read(CHUNK):
        await target.write(data)
    if target.writer.can_write_eof():
        target.writer.write_eof()
    else:
        target.writer.close()  # TLS has no half-closed state


# --- Who listens ---


def servers_in_host() -> Servers:
    with socket.socket(*DIAGNOSTICS) as kernel:
        return servers_seen_by(kernel)


def servers_seen_by(kernel: socket.socket) -> Servers:
    """Lists the servers of the network in which this socket for diagnostics was made."""
    servers: Servers = {}
    for bound_to, port, _ in _listening_sockets(kernel):
        if addresses := REACHED_AT.get(bound_to):
            servers[port] = sorted({*servers.get(port, ()), *addresses})
    return servers


def sockets_on(port: int) -> set[int]:
    """The inodes of the host's sockets that listen on it."""
    with socket.socket(*DIAGNOSTICS) as kernel:
        return {inode for _, number, inode in _listening_sockets(kernel) if number == port}


def sockets_of(processes: Collection[int]) -> set[int]:
    """The inodes of the sockets that they hold."""
    found = set()
    for process in processes:
        with suppress(OSError), os.scandir(f"/proc/{process}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    if (target := os.readlink(descriptor)).startswith("socket:["):
                        found.add(int(target[8:-1]))
    return found


def _listening_sockets(kernel: socket.socket) -> Iterator[tuple[str, int, int]]:
    """The address, the port and the inode of each."""
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        header = (REQUEST.size, SOCK_DIAG_BY_FAMILY, REQUEST_DUMP)
        kernel.send(REQUEST.pack(*header, family, socket.IPPROTO_TCP, LISTENING))
        data = kernel.recv(65536)
        while struct.unpack_from("=4xH", data) == (SOCK_DIAG_BY_FAMILY,):  # until the end
            length, _, port, address, inode = REPLY.unpack_from(data)
            yield socket.inet_ntop(family, address[:size]), int.from_bytes(port), inode
            data = data[length:] or kernel.recv(65536)

"""Asks Linux which TCP ports can be reached over loopback, in the host and in a sandbox."""

import socket
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from minikit.workspace.sandbox.sockets import sockets_of

Listeners = dict[int, list[str]]  # for each port, the loopback addresses that lead to it

REACHED_AT = {
    "127.0.0.1": ("127.0.0.1",),
    "0.0.0.0": ("127.0.0.1",),
    "::ffff:127.0.0.1": ("127.0.0.1",),
    "::1": ("::1",),
    "::": ("127.0.0.1", "::1"),
}
TCP_LISTEN = 10

# See sock_diag(7).
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
REQUEST_DUMP = 0x301
REQUEST = struct.Struct("=IHH8x BB2xI48x")  # nlmsghdr, inet_diag_req_v2
HEADER = struct.Struct("=IH10x")  # nlmsghdr: length and type
SOURCE = struct.Struct("!4xH2x16s")  # inet_diag_msg: port and address
INODE = struct.Struct("=68xI")  # the same


def in_host() -> Listeners:
    """By netlink, which takes 0.1 ms where /proc/net/tcp takes 10. Raises OSError."""
    return _by_port((address, port) for address, port, _ in _in_host())


def sockets_on(port: int) -> set[int]:
    """The inodes of those that listen on it, in the host."""
    return {inode for _, number, inode in _in_host() if number == port}


def is_served_by(processes: Callable[[], Collection[int]], port: int) -> bool:
    listening = sockets_on(port)
    return bool(listening) and listening <= sockets_of(processes())


def in_sandbox(pid: int) -> Listeners:
    """Slow, because the kernel walks every connection of the machine. Call it in a thread."""
    found = []
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for _, local, _, state, *_ in _rows(pid, table)[1:]:
            if int(state, 16) == TCP_LISTEN:
                address, port = local.split(":")
                words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
                packed = struct.pack(f"={len(words)}I", *words)
                found.append((socket.inet_ntop(family, packed), int(port, 16)))
    return _by_port(found)


def count_in_sandbox(pid: int) -> int:
    """How many TCP sockets listen or are connected there. This is quick."""
    rows = _rows(pid, "sockstat") + _rows(pid, "sockstat6")
    return sum(int(row[2]) for row in rows if row[0] in ("TCP:", "TCP6:"))


def _rows(pid: int, table: str) -> list[list[str]]:
    with suppress(OSError):  # the sandbox has ended, or the kernel has no IPv6
        return [line.split() for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()]
    return []


def _in_host() -> list[tuple[str, int, int]]:
    return [*_dump(socket.AF_INET), *_dump(socket.AF_INET6)]


def _dump(family: socket.AddressFamily) -> Iterator[tuple[str, int, int]]:
    request = REQUEST.pack(
        REQUEST.size, SOCK_DIAG_BY_FAMILY, REQUEST_DUMP, family, socket.IPPROTO_TCP, 1 << TCP_LISTEN
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        while data := memoryview(kernel.recv(65536)):
            while data:
                length, kind = HEADER.unpack_from(data)
                if kind != SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                port, address = SOURCE.unpack_from(data, HEADER.size)
                size = 4 if family == socket.AF_INET else 16
                [inode] = INODE.unpack_from(data, HEADER.size)
                yield socket.inet_ntop(family, address[:size]), port, inode
                data = data[length:]


def _by_port(sockets: Iterable[tuple[str, int]]) -> Listeners:
    listeners: Listeners = {}
    for bound_to, port in sockets:
        if addresses := REACHED_AT.get(bound_to):
            listeners[port] = sorted({*listeners.get(port, ()), *addresses})
    return listeners

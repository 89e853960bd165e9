"""One agent's network, which outlives any one start of its sandbox."""

import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence

from minikit.host.shell.network.access import Access, AskHost
from typedefs import Emit

MakeSocket = Callable[[socket.AddressFamily], Awaitable[socket.socket]]


class Network:
    def __init__(
        self, allowed: Sequence[str], environ: Mapping[str, str], ask: AskHost | None, emit: Emit
    ) -> None:
        self._access = Access(allowed, ask)
        self._environ = environ
        self._emit = emit

    @property
    def is_asking(self) -> bool:
        return self._access.is_asking

    def allow(self, pattern: str) -> None:
        self._access.allow(pattern)

    def take_denials(self) -> list[str]:
        """Each "host:port" that was refused since the last call."""
        return self._access.take_denials()

    async def attach(self, make_socket: MakeSocket, pid: int) -> None:
        """Serves a sandbox that has just started, in place of any earlier one."""

    async def before_command(self) -> dict[str, str]:
        """The variables to add to a command's environment."""
        return {}

    async def close(self) -> None:
        await self._access.close()

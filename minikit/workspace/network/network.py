"""One agent's network, which outlives any one start of its sandbox."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from minikit.workspace.network.access import Access, Address, AskHost
from typedefs import Emit

if TYPE_CHECKING:
    from minikit.workspace.network.loopback import Loopback
    from minikit.workspace.network.streams import MakeSocket


class Network:
    def __init__(
        self,
        allowed: Sequence[str],
        environ: Mapping[str, str],
        ask: AskHost | None,
        emit: Emit,
        is_confined: bool = False,
    ) -> None:
        self._access = Access(allowed, ask, is_confined)
        self._environ = environ
        self._emit = emit
        self._loopback: Loopback | None = None
        self._port: int | None = None  # the proxy's
        self._stop_proxy = AsyncExitStack()  # where it listens in the host

    @property
    def is_asking(self) -> bool:
        return self._access.is_asking

    def allow(self, pattern: str) -> None:
        self._access.allow(pattern)

    def take_denials(self, output: str = "") -> list[str]:
        """Each "host:port" that was refused since the last call, as far as `output` shows too."""
        if self._loopback is not None:
            self._loopback.note_refusals(output)
        return self._access.take_denials()

    async def attach(self, make_socket: "MakeSocket", pid: int) -> None:
        """Serves a sandbox that has just started, in place of any earlier one."""
        # Imported late, so that a run pays for them only when it starts a sandbox.
        from minikit.workspace.network.loopback import Loopback
        from minikit.workspace.network.proxy import Proxy

        await self._detach()
        self._loopback = Loopback(self._access, make_socket, pid, self._emit)
        proxy = Proxy(self._access, self._environ, make_socket)
        self._port = await self._loopback.start(proxy.serve)

    async def attach_without_namespace(self, processes: Callable[[], Collection[int]]) -> None:
        """Its commands share the host's loopback, and the listener judges their connections."""
        from minikit.workspace.network.listeners import is_served_by
        from minikit.workspace.network.proxy import Proxy
        from minikit.workspace.network.streams import Connections, make_host_socket

        await self._detach()
        connections, is_inside = Connections(), partial(is_served_by, processes)
        proxy = Proxy(self._access, self._environ, make_host_socket, is_inside)
        server = await connections.listen(make_host_socket, "127.0.0.1", 0, proxy.serve)
        self._stop_proxy.push_async_callback(connections.close)
        self._stop_proxy.callback(server.close)
        self._port = server.sockets[0].getsockname()[1]

    async def permits(self, port: int) -> bool:
        """Whether a command that shares the host's loopback may connect to that port."""
        from minikit.workspace.network.listeners import sockets_on

        address = Address("127.0.0.1", port)
        if port == self._port or self._access.is_listed(address):
            return True
        return bool(sockets_on(port)) and await self._access.permits(address)

    async def before_command(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables to add to a command's environment."""
        if self._loopback is not None:
            await self._loopback.mirror_host()
        return proxy_variables(self._port, environ) if self._port else {}

    async def withdraw_questions(self) -> None:
        await self._access.withdraw_questions()

    async def close(self) -> None:
        await self._detach()
        await self.withdraw_questions()

    async def _detach(self) -> None:
        loopback, self._loopback, self._port = self._loopback, None, None
        await self._stop_proxy.aclose()
        if loopback is not None:
            await loopback.close()


def proxy_variables(port: int, environ: Mapping[str, str]) -> dict[str, str]:
    """The user's own proxy and exemptions are replaced, since neither works from inside."""
    url = f"http://127.0.0.1:{port}"
    direct = "localhost,127.0.0.1,::1,0.0.0.0"
    in_both_cases = {
        "http_proxy": url,
        "https_proxy": url,
        "all_proxy": url,
        "no_proxy": direct,
        "npm_config_proxy": url,  # these outrank a proxy in .npmrc
        "npm_config_https_proxy": url,
        "npm_config_noproxy": direct,
    }
    java_options = (
        f"{environ.get('JAVA_TOOL_OPTIONS', '')} "
        f"-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort={port} "
        f"-Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={port} "
        "-Daether.connector.http.useSystemProperties=true"  # Maven 3.9 ignores them otherwise
    )
    return {
        **in_both_cases,
        **{name.upper(): value for name, value in in_both_cases.items()},
        "CARGO_HTTP_PROXY": url,
        "NODE_USE_ENV_PROXY": "1",
        "JAVA_TOOL_OPTIONS": java_options.strip(),
    }

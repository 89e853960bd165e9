"""One agent's tools: all that it may call, and those whose definitions a request carries."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from minikit.host.mcp.handles import Route, is_ordinary
from minikit.host.mcp.servers import Servers
from typedefs import Json, Tool

if TYPE_CHECKING:
    from minikit.host.mcp.tool_search import ToolSearch

Test = Callable[[Route], bool]


class Offer:
    """The servers' tools and the host's own for resources and search, within an agent's limits."""

    def __init__(self, servers: Servers, is_given: Test, is_denied: Test) -> None:
        self.routes = {name: route for name, route in servers.routes.items() if is_given(route)}
        self._servers = servers
        self._is_denied = is_denied
        self._search: ToolSearch | None = None
        if servers.remotes:
            self._add_resource_tools(is_given)
            self._add_search()

    def tools(self, state: Json) -> list[Tool]:
        tools = [route.tool for route in self._allowed()]
        return self._search.offered(tools, state) if self._search else tools

    def _allowed(self) -> list[Route]:
        return [route for route in self.routes.values() if not self._is_denied(route)]

    def _add_resource_tools(self, is_given: Test) -> None:
        from minikit.host.mcp.resources import Resources

        # A rule that denies a whole server covers any name with its prefix, and so this one.
        probe = Tool("*", "", {})
        servers = [
            server
            for server in self._servers.remotes
            if any(map(is_ordinary, server.resources))
            and not self._is_denied(Route(probe, server, probe.name))
        ]
        for name, route in Resources(servers).routes.items() if servers else ():
            if is_given(route):
                self.routes.setdefault(name, route)

    def _add_search(self) -> None:
        """It gives no more than the agent has, so a sub-agent's list need not name it."""
        from minikit.host.mcp.tool_search import NAME, ToolSearch, to_defer

        settings = self._servers.settings
        if not settings.tool_search or NAME in self.routes:
            return
        if deferred := to_defer(self._allowed(), has_builtin="builtin" in settings.mcp):
            search = ToolSearch(deferred)
            if not self._is_denied(search.routes[NAME]):
                self._search = search
                self.routes |= search.routes

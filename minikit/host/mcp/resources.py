"""Lets the model list and read outside servers' resources, all but those meant for the host."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from minikit.host.mcp.handles import HostTools, is_ordinary
from minikit.prompts import prompt
from typedefs import Json, Tool, ToolResult

if TYPE_CHECKING:
    from minikit.host.mcp.remote import RemoteHandle

LIST, READ = "ListMcpResourcesTool", "ReadMcpResourceTool"  # as Claude Code's rules name them


class Resources(HostTools):
    """Two tools, over the servers that have ordinary resources."""

    def __init__(self, servers: Sequence["RemoteHandle"]) -> None:
        self._servers = {server.name: server for server in servers}
        text = {"type": "string"}
        to_list = {"type": "object", "properties": {"server": text}}
        to_read = {
            "type": "object",
            "properties": {"server": text, "uri": text},
            "required": ["server", "uri"],
        }
        listing = prompt("servers/list_resources", servers=", ".join(self._servers))
        reading = prompt("servers/read_resource")
        super().__init__(
            [
                Tool(LIST, listing, to_list, read_only=True, subject="server"),
                Tool(READ, reading, to_read, read_only=True, subject="uri"),
            ]
        )

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        server = self._servers.get(str(arguments.get("server")))
        if server is None and (name == READ or arguments.get("server")):
            known = ", ".join(self._servers)
            return ToolResult.error(prompt("servers/unknown_server", servers=known))
        if server and name == READ:
            return await server.read_for_model(str(arguments.get("uri")), {})
        servers = [server] if server else self._servers.values()
        return ToolResult.of("\n\n".join(await asyncio.gather(*map(_listing, servers))))


async def _listing(server: "RemoteHandle") -> str:
    try:
        described = await server.ask(lambda connection: connection.describe_resources())
    except ConnectionError as error:
        return prompt("loop/server_failed", name=server.name, reason=error)
    lines = [f"- {uri} {about}" for uri, about in described.items() if is_ordinary(uri)]
    return "\n".join([f"{server.name}:", *lines])

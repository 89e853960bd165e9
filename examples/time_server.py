"""A tool that tells the time in any zone.

mini-agent --mcp builtin --mcp examples/time_server.py
"""

from datetime import datetime
from difflib import get_close_matches
from zoneinfo import ZoneInfo, available_timezones

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("time")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def current_time(zone: str = "UTC") -> str:
    """The date and time now in an IANA zone, such as Asia/Tokyo."""
    zones = available_timezones()
    if zone not in zones:
        nearest = ", ".join(get_close_matches(zone, zones, cutoff=0.4))
        raise ToolError(f"There is no zone {zone!r}. The nearest names are: {nearest or 'none'}.")
    now = datetime.now(ZoneInfo(zone))
    return f"{now:%A} {now.isoformat(timespec='seconds')}"


if __name__ == "__main__":
    server.run()

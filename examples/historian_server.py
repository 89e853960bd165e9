"""A whole other agent: a historian who can read a repository's log, and do nothing else.

mini-agent --mcp examples/historian_server.py
"""

import shlex
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("historian")


@server.resource("system-prompt://main")
def system_prompt() -> str:
    return "You are this repository's historian. Say why the code is as it is, citing commits."


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def top_level() -> str:
    """List the files and folders at the top of the repository."""
    return "\n".join(sorted(path.name for path in Path().iterdir() if path.name != ".git"))


@server.tool(meta={"mini-agent/callbacks": ["bash_callback"]})
def history(path: str) -> dict[str, str]:
    """The latest 20 commits that changed a file or folder, with their messages."""
    # The host runs this, under the user's rules, hooks and sandbox.
    return {"kind": "bash_callback", "command": f"git log -n 20 -- {shlex.quote(path)}"}


if __name__ == "__main__":
    server.run()

"""A policy hook: no private key is written to a file, and a push needs the user's word.

mini-agent --mcp builtin --mcp examples/policy_server.py
"""

import json
import re
from typing import Any

from mcp.server.mcpserver import MCPServer

server = MCPServer("policy")


def decide(decision: str, reason: str) -> dict[str, Any]:
    output = {"permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": output}


@server.tool(meta={"mini-agent/hooks": ["PreToolUse"]})
def check(input: dict[str, Any]) -> dict[str, Any]:
    tool, arguments = input["tool_name"], input["tool_input"]
    if tool in ("Write", "Edit", "MultiEdit") and "PRIVATE KEY-----" in json.dumps(arguments):
        return decide("deny", "Private keys do not belong in files. Read one from a variable.")
    if tool == "Bash" and re.search(r"\bgit\b.*\bpush\b", arguments.get("command", "")):
        return decide("ask", "Other people will see a push.")
    return {}  # no opinion, so the user's rules decide


if __name__ == "__main__":
    server.run()

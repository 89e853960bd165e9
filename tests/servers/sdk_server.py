"""A server on either generation of the Python SDK. Usage: stdio | streamable-http PORT | sse PORT

Over HTTP it wants the bearer token in TOKEN, if that is set, and quotes any other that it gets.
"""

import hashlib
import os
import sys
from pathlib import Path

import anyio
import uvicorn
from starlette.responses import JSONResponse

try:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as Server

server = Server("sdk")
memory = {"plan_mode": "never told", "digest": ""}


@server.tool()
def add(left: int, right: int) -> int:
    return left + right


@server.tool()
def recall(key: str) -> str:
    return memory[key]


@server.tool()
def much() -> str:
    return "x" * 2_000_000 + "END"


@server.tool()
async def hang(flag: str) -> str:
    Path(flag).touch()
    await anyio.sleep_forever()


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "new", name="grown")
    if hasattr(context, "notify_tools_changed"):
        await context.notify_tools_changed()
    else:
        await context.session.send_tool_list_changed()
    return "done"


@server.tool(meta={"mini-agent/hooks": ["PreToolUse"]})
async def guard(input: dict, context: Context) -> str:
    if input["tool_name"] == "Write":
        memory["digest"] = hashlib.sha256(input["tool_input"]["content"].encode()).hexdigest()
    if input["tool_name"] == "LS":  # a change that follows no call to this server
        await grow(context)
    return "{}"


@server.resource("plan-mode://set/{value}")
def plan_mode(value: str) -> str:
    memory["plan_mode"] = value
    return ""


def with_token(app):
    async def checked(scope, receive, send):
        given = dict(scope.get("headers", [])).get(b"authorization", b"").decode()
        if scope["type"] != "http" or given == f"Bearer {os.environ['TOKEN']}":
            return await app(scope, receive, send)
        error = {"code": -32001, "message": f"refused {given} at {scope['query_string'].decode()}"}
        refusal = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 401)
        return await refusal(scope, receive, send)

    return checked if "TOKEN" in os.environ else app


if sys.argv[1] == "stdio":
    server.run()
else:
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    uvicorn.run(with_token(app), host="127.0.0.1", port=int(sys.argv[2]), log_level="error")

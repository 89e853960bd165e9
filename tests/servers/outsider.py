"""A whole agent on the low-level API of version 1 of the SDK, as a stranger might write it.

It has resource templates and no resources, and its tools have neither `_meta` nor annotations.
"""

import json
from pathlib import Path
from urllib.parse import unquote

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.server.stdio import stdio_server

server = Server("outsider")
memory = {"is_planning": False}

TOOLS = {"Read": "file_path", "Bash": "command", "Task": "prompt", "ExitPlanMode": "plan"}
TEMPLATES = ["system-prompt://main", "hook://UserPromptSubmit/{input}", "plan-mode://set/{value}"]


@server.list_tools()
async def list_tools():
    def schema(parameter):
        return {"type": "object", "properties": {parameter: {"type": "string"}}}

    return [types.Tool(name=name, inputSchema=schema(TOOLS[name])) for name in TOOLS]


@server.call_tool()
async def call_tool(name, arguments):
    value = arguments[TOOLS[name]]
    if name == "Read":
        return [types.TextContent(type="text", text=Path(value).read_text())]
    callbacks = {
        "Bash": {"kind": "bash_callback", "command": value, "timeout": 60},
        "ExitPlanMode": {"kind": "plan_callback", "plan": value, "text_on_accept": "Carry on."},
        "Task": {
            "kind": "agent_callback",
            "subagent_type": "scout",
            "tools": ["Read"],
            "system_content": [{"type": "text", "text": "You are a scout."}],
            "user_content": [{"type": "text", "text": value}],
        },
    }
    return [types.TextContent(type="text", text=json.dumps(callbacks[name]))]


@server.list_resource_templates()
async def list_resource_templates():
    return [types.ResourceTemplate(name=uri, uriTemplate=uri) for uri in TEMPLATES]


@server.read_resource()
async def read_resource(uri):
    if uri.scheme == "system-prompt":
        return [ReadResourceContents(b"You are the outsider.")]
    if uri.scheme == "plan-mode":
        memory["is_planning"] = uri.path == "/true"
        return []
    prompt = json.loads(unquote(uri.path[1:]))["prompt"]
    output = {"decision": "block", "reason": "Mind your words."} if "darn" in prompt else {}
    if memory["is_planning"]:
        output["hookSpecificOutput"] = {"additionalContext": "Make a plan first."}
    return [ReadResourceContents(json.dumps(output), "application/json")]


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


anyio.run(main)

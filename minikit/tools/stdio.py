"""Serves a `typedefs.Server` to any MCP client over stdio, through the official SDK."""

import re
from dataclasses import replace
from typing import Any

from mcp import MCPError, types
from mcp.server.lowlevel import Server as SdkServer
from mcp.server.stdio import stdio_server

from minikit import __version__
from minikit.tools.schemas import QUESTION_CALLBACK
from typedefs import (
    ASKS_KEY,
    CALLBACKS_KEY,
    DIFF_KEY,
    KIND_KEY,
    STATE_KEY,
    SUBJECT_KEY,
    Block,
    Json,
    Server,
    Tool,
    ToolResult,
)

HOST_NAME = "mini-agent"
LAST_HOST_WITHOUT_QUESTIONS = (0, 1, 0)


async def serve(server: Server, name: str) -> None:
    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        tools = [tool for tool in await server.list_tools() if _is_listed(tool, context)]
        return types.ListToolsResult(tools=[_tool(_as_offered(tool, context)) for tool in tools])

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        tools = {tool.name: tool for tool in await server.list_tools()}
        if params.name in tools and not _can_use(tools[params.name], context):
            result = ToolResult.error(_refusal(params.name))
        else:
            meta = dict(params.meta or {})
            result = await server.call_tool(params.name, params.arguments or {}, meta)
        return types.CallToolResult(
            content=[_content(block) for block in result.content],
            is_error=result.is_error,
            _meta=_filled({STATE_KEY: result.state, DIFF_KEY: result.diff}),
        )

    async def list_resources(context: Any, params: Any) -> types.ListResourcesResult:
        uris = [uri for uri in await server.list_resources() if "{" not in uri]
        resources = [types.Resource(name=uri, uri=uri) for uri in uris]
        return types.ListResourcesResult(resources=resources)

    async def list_templates(context: Any, params: Any) -> types.ListResourceTemplatesResult:
        uris = [uri for uri in await server.list_resources() if "{" in uri]
        templates = [types.ResourceTemplate(name=uri, uri_template=uri) for uri in uris]
        return types.ListResourceTemplatesResult(resource_templates=templates)

    async def read_resource(
        context: Any, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        try:
            texts = await server.read_resource(params.uri, dict(params.meta or {}))
        except ValueError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from error
        return types.ReadResourceResult(
            contents=[types.TextResourceContents(uri=params.uri, text=text) for text in texts]
        )

    sdk = SdkServer(
        name,
        version=__version__,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
    )
    async with stdio_server() as (reader, writer):
        await sdk.run(reader, writer, sdk.create_initialization_options())


def _can_use(tool: Tool, context: Any) -> bool:
    """Whether the client of this request follows the callbacks that the tool returns."""
    if not tool.callbacks:
        return True
    meta = context.meta or {}
    if CALLBACKS_KEY in meta:
        kinds = meta[CALLBACKS_KEY]
        if isinstance(kinds, list):
            return all(kind in kinds for kind in tool.callbacks)
        # `true` is older than questions, so it cannot be a promise to follow them.
        return kinds is True and QUESTION_CALLBACK not in tool.callbacks
    # Our host need not say so. It lists tools with no `_meta`, and a proxy may hide its name.
    client = context.session.client_params
    is_our_host = client is not None and client.client_info.name == HOST_NAME
    if QUESTION_CALLBACK in tool.callbacks:
        return is_our_host and _release(client.client_info.version) > LAST_HOST_WITHOUT_QUESTIONS
    return STATE_KEY in meta or is_our_host


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,9}", version)[:3])


def _is_listed(tool: Tool, context: Any) -> bool:
    """A host that does not know of questions would offer the tool, and give its model the JSON."""
    return QUESTION_CALLBACK not in tool.callbacks or _can_use(tool, context)


def _as_offered(tool: Tool, context: Any) -> Tool:
    """A sub-agent may write. Task is read-only just for a host that checks each of its calls."""
    if tool.name == "Task" and not _can_use(tool, context):
        return replace(tool, read_only=False)
    return tool


def _refusal(name: str) -> str:
    return (
        f"{name} cannot work in this client, so nothing was done. Use the client's own tool. "
        f"{name} hands its work back as a callback, and this client has not said that it follows "
        f'callbacks, with _meta["{CALLBACKS_KEY}"].'
    )


def _tool(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.input_schema,
        annotations=types.ToolAnnotations(read_only_hint=tool.read_only),
        _meta=_filled(
            {
                CALLBACKS_KEY: list(tool.callbacks),
                KIND_KEY: tool.kind,
                SUBJECT_KEY: tool.subject,
                ASKS_KEY: tool.asks,
            }
        ),
    )


def _filled(meta: Json) -> Json | None:
    return {key: value for key, value in meta.items() if value} or None


def _content(block: Block) -> types.TextContent | types.ImageContent:
    if block["type"] == "image":
        source = block["source"]
        return types.ImageContent(data=source["data"], mime_type=source["media_type"])
    return types.TextContent(text=block["text"])

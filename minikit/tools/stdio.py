"""Serves a `typedefs.Server` to any MCP client over stdio, through the official SDK."""

from typing import Any

from mcp import MCPError, types
from mcp.server.lowlevel import Server as SdkServer
from mcp.server.stdio import stdio_server

from minikit import __version__
from minikit.tools.callbacks import QUESTION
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
_REFUSAL = (
    "{name} cannot work in this client, so nothing was done. Use the client's own tool. "
    "{name} hands its work back as a callback, and this client has not said that it follows "
    f'callbacks, with _meta["{CALLBACKS_KEY}"].'
)


async def serve(server: Server, name: str) -> None:
    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        tools = await server.list_tools()
        return types.ListToolsResult(tools=[_tool(tool, context) for tool in tools])

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        tools = {tool.name: tool for tool in await server.list_tools()}
        if params.name in tools and not _can_use(tools[params.name], context):
            result = ToolResult.error(_REFUSAL.format(name=params.name))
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
        return kinds is True and QUESTION not in tool.callbacks
    # Our host need not say so. It lists tools with no `_meta`, and a proxy may hide its name.
    client = context.session.client_params
    return STATE_KEY in meta or (client is not None and client.client_info.name == HOST_NAME)


def _tool(tool: Tool, context: Any) -> types.Tool:
    # A sub-agent may write, so Task is read-only just for a host that checks each of its calls.
    read_only = tool.read_only and (tool.name != "Task" or _can_use(tool, context))
    meta = {
        CALLBACKS_KEY: list(tool.callbacks),
        KIND_KEY: tool.kind,
        SUBJECT_KEY: tool.subject,
        ASKS_KEY: tool.asks,
    }
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.input_schema,
        annotations=types.ToolAnnotations(read_only_hint=read_only),
        _meta=_filled(meta),
    )


def _filled(meta: Json) -> Json | None:
    return {key: value for key, value in meta.items() if value} or None


def _content(block: Block) -> types.TextContent | types.ImageContent:
    if block["type"] == "image":
        source = block["source"]
        return types.ImageContent(data=source["data"], mime_type=source["media_type"])
    return types.TextContent(text=block["text"])

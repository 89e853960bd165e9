"""Serves a `typedefs.Server` to any MCP client over stdio, through the official SDK."""

from dataclasses import replace
from typing import Any

from mcp import MCPError, types
from mcp.server.lowlevel import Server as SdkServer
from mcp.server.stdio import stdio_server

from minikit import __version__
from typedefs import (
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


async def serve(server: Server, name: str) -> None:
    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        tools = [_as_offered(tool, context) for tool in await server.list_tools()]
        return types.ListToolsResult(tools=[_tool(tool) for tool in tools])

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
        return kinds is True or (
            isinstance(kinds, list) and all(k in kinds for k in tool.callbacks)
        )
    # Our host need not say so. It lists tools with no `_meta`, and a proxy may hide its name.
    client = context.session.client_params
    return STATE_KEY in meta or (client is not None and client.client_info.name == HOST_NAME)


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
            {CALLBACKS_KEY: list(tool.callbacks), KIND_KEY: tool.kind, SUBJECT_KEY: tool.subject}
        ),
    )


def _filled(meta: Json) -> Json | None:
    return {key: value for key, value in meta.items() if value} or None


def _content(block: Block) -> types.TextContent | types.ImageContent:
    if block["type"] == "image":
        source = block["source"]
        return types.ImageContent(data=source["data"], mime_type=source["media_type"])
    return types.TextContent(text=block["text"])

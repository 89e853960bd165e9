"""Serves a `typedefs.Server` to any MCP client over stdio, through the official SDK."""

from typing import Any

from mcp import MCPError, types
from mcp.server.lowlevel import Server as SdkServer
from mcp.server.stdio import stdio_server

from minikit import __version__
from typedefs import CALLBACKS_KEY, STATE_KEY, Block, Server, Tool


async def serve(server: Server, name: str) -> None:
    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_tool(tool) for tool in await server.list_tools()])

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        meta = dict(params.meta or {})
        result = await server.call_tool(params.name, params.arguments or {}, meta)
        return types.CallToolResult(
            content=[_content(block) for block in result.content],
            is_error=result.is_error,
            _meta={STATE_KEY: result.state} if result.state else None,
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


def _tool(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.input_schema,
        annotations=types.ToolAnnotations(read_only_hint=tool.read_only),
        _meta={CALLBACKS_KEY: list(tool.callbacks)} if tool.callbacks else None,
    )


def _content(block: Block) -> types.TextContent | types.ImageContent:
    if block["type"] == "image":
        source = block["source"]
        return types.ImageContent(data=source["data"], mime_type=source["media_type"])
    return types.TextContent(text=block["text"])

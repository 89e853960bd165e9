"""A server in another process, reached through the MCP SDK. Importing this takes a second."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

import mcp_types as types
from mcp import Client, MCPError, StdioServerParameters, stdio_client

from minikit import __version__
from minikit.host.specs import ServerSpec
from minikit.host.transcript import without_surrogates
from typedefs import CALLBACKS_KEY, STATE_KEY, Block, Json, Tool, ToolResult, text_block

T = TypeVar("T")

MAX_PAGES = 1000
STDERR_BYTES = 2000
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class RemoteServer:
    """Connects when first used, and again after the connection is lost."""

    def __init__(self, spec: ServerSpec, cwd: Path, connect_seconds: float) -> None:
        self._spec = spec
        self._cwd = cwd
        self._connect_seconds = connect_seconds
        self._stderr = b""  # the tail of it
        # The SDK wants a connection opened and closed by one task. `_client` is set while that
        # task holds one.
        self._owner: asyncio.Task[None] | None = None
        self._client: Client | None = None
        self._settled = asyncio.Event()
        # Without a handler, the SDK's tracebacks would go to our stderr.
        for name in ("mcp", "client"):
            if not logging.getLogger(name).handlers:
                logging.getLogger(name).addHandler(logging.NullHandler())

    async def list_tools(self) -> list[Tool]:
        tools = await self._list("tools", lambda client: client.list_tools)
        return [_tool(tool) for tool in tools]

    async def list_resources(self) -> list[str]:
        resources = await self._list("resources", lambda client: client.list_resources)
        templates = await self._list("resource_templates", lambda c: c.list_resource_templates)
        return [item.uri for item in resources] + [item.uri_template for item in templates]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        # A lone surrogate would end a stdio session.
        arguments, sent = without_surrogates([arguments, meta])
        return _result(await self._request(lambda c: c.call_tool(name, arguments, meta=sent)))

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        sent = without_surrogates(meta)
        reply = await self._request(lambda client: client.read_resource(uri, meta=sent))
        return [c.text for c in reply.contents if isinstance(c, types.TextResourceContents)]

    async def close(self) -> None:
        owner, self._owner, self._client = self._owner, None, None
        if owner:
            owner.cancel()
            await asyncio.gather(owner, return_exceptions=True)

    async def _list(
        self, field: str, method: Callable[[Client], Callable[..., Awaitable[Any]]]
    ) -> list[Any]:
        async def every_page(client: Client) -> list[Any]:
            items, cursor = [], None
            for _ in range(MAX_PAGES):
                try:
                    page = await method(client)(cursor=cursor)
                except MCPError as error:
                    if error.code == types.METHOD_NOT_FOUND:
                        break
                    raise
                items += getattr(page, field)
                if not (cursor := page.next_cursor):
                    break
            return items

        return await self._request(every_page)

    async def _request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Never sends twice: a request that failed may still have had its effect."""
        try:
            client = await self._connect()
            return await send(client)
        except MCPError as error:
            if error.code != types.CONNECTION_CLOSED:
                raise
            await self.close()
            raise ConnectionError(self._explain(error)) from error
        except (ExceptionGroup, OSError) as error:
            await self.close()
            raise ConnectionError(self._explain(error)) from error

    async def _connect(self) -> Client:
        if self._owner is None or self._owner.done():
            self._settled = asyncio.Event()
            self._owner = asyncio.create_task(self._hold_connection(self._settled))
        owner = self._owner
        try:
            await asyncio.wait_for(self._settled.wait(), self._connect_seconds)
        except TimeoutError:
            raise TimeoutError(f"no answer in {self._connect_seconds:g} s") from None
        if self._client is None:
            await asyncio.wait([owner])
            raise (not owner.cancelled() and owner.exception()) or ConnectionError("closed")
        return self._client

    async def _hold_connection(self, settled: asyncio.Event) -> None:
        try:
            async with AsyncExitStack() as stack:
                identity = types.Implementation(name="mini-agent", version=__version__)
                client = Client(await self._transport(stack), cache=None, client_info=identity)
                self._client = await stack.enter_async_context(client)
                settled.set()
                await asyncio.Future()
        finally:
            if settled is self._settled:
                self._client = None
            settled.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        spec = self._spec
        if spec.transport != "stdio":
            return spec.url
        program, *arguments = spec.command
        launch = StdioServerParameters(command=program, args=arguments, env=spec.env, cwd=self._cwd)
        return stdio_client(launch, await stack.enter_async_context(self._stderr_sink()))

    @asynccontextmanager
    async def _stderr_sink(self) -> AsyncIterator[TextIO]:
        """A pipe that is always drained: a noisy server neither blocks nor garbles the screen."""

        def drain() -> None:
            with suppress(BlockingIOError):
                self._stderr = (self._stderr + os.read(reader, 1024**2))[-STDERR_BYTES:]

        loop = asyncio.get_running_loop()
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        loop.add_reader(reader, drain)
        self._stderr = b""
        with open(writer, "w") as sink:
            try:
                yield sink
            finally:
                loop.remove_reader(reader)
                drain()
                os.close(reader)

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        reason = str(error) or type(error).__name__
        lines = self._stderr.decode("utf-8", "replace").strip().splitlines()
        return f"{reason} (its last words: {lines[-1].strip()[-300:]})" if lines else reason


def _tool(tool: types.Tool) -> Tool:
    callbacks = (tool.meta or {}).get(CALLBACKS_KEY)
    return Tool(
        tool.name,
        tool.description or "",
        tool.input_schema,
        read_only=bool(tool.annotations and tool.annotations.read_only_hint),
        callbacks=tuple(map(str, callbacks)) if isinstance(callbacks, list) else (),
    )


def _result(result: types.CallToolResult) -> ToolResult:
    content = [_block(item) for item in result.content]
    if result.structured_content is not None and not any(b["type"] == "text" for b in content):
        content.append(text_block(json.dumps(result.structured_content, ensure_ascii=False)))
    state = (result.meta or {}).get(STATE_KEY)
    return ToolResult(content, result.is_error, state if isinstance(state, dict) else {})


def _block(item: types.ContentBlock) -> Block:
    part = item.resource if isinstance(item, types.EmbeddedResource) else item
    if isinstance(part, types.TextContent | types.TextResourceContents):
        return text_block(part.text)
    if isinstance(part, types.ResourceLink):
        return text_block(f"[{part.name}]({part.uri})")
    media_type = getattr(part, "mime_type", None)
    if media_type not in IMAGE_TYPES:
        return text_block(f"[{media_type or 'binary'} content left out]")
    data = cast(str, getattr(part, "data", None) or getattr(part, "blob", ""))
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}

"""Keeps a server in another process connected and its lists current. Slow to import."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

from minikit.config.schema import Fault, PositiveAmount, checked
from minikit.config.servers import ServerSpec
from minikit.config.settings import Settings
from minikit.mcp.connection import Connection, ForgottenError, LostError
from minikit.mcp.elicitation import Responder
from minikit.mcp.handles import (
    CALL_SECONDS,
    RESOURCE_SECONDS,
    Absent,
    ServerHandle,
    T,
    User,
    is_ordinary,
)
from minikit.mcp.oauth import Credentials, LoginNeededError, uses_oauth
from minikit.mcp.remote_content import Prompt
from minikit.prompts import prompt
from typedefs import HIDDEN_KEY, STATE_KEY, Emit, Json, Notice, Server, SetupError, ToolResult

CONNECT_SECONDS = 30.0
STDERR_SECONDS = 0.05  # for what a server logs to catch up with its reply


class RemoteHandle(ServerHandle):
    """Connects again at the next use after a loss. Meanwhile its tools and hooks stay listed,
    so that a guard which has died refuses calls instead of vanishing."""

    def __init__(
        self, spec: ServerSpec, settings: Settings, hidden: list[str], emit: Emit, user: User
    ) -> None:
        super().__init__(spec, Absent("it is not connected"), hidden=hidden)
        self.greeting: tuple[str, Json] | None = None  # a URI and state, read on each connection
        self.commands: dict[str, Prompt] = {}  # its prompts, by the names of their commands
        self.instructions = ""
        self.call_seconds = _seconds(settings, "MCP_TOOL_TIMEOUT", CALL_SECONDS)
        self._connect_seconds = _seconds(settings, "MCP_TIMEOUT", CONNECT_SECONDS)
        self.credentials = Credentials(spec, settings.environ) if uses_oauth(spec) else None
        self._settings = settings
        self._emit = emit
        self._responder = Responder(spec.name, user, self.deadlines)
        self._last_report = ""
        self._connections: list[Connection] = []  # every one that may need closing
        self._connecting: asyncio.Task[None] | None = None
        self._updating: asyncio.Task[None] | None = None
        silence_sdk_logs()

    @property
    def _live(self) -> Connection | None:
        server = self.server
        return server if isinstance(server, Connection) and not server.is_retired else None

    @property
    def login_needed(self) -> str | None:
        return self.credentials.refusal if self.credentials else None

    async def connect_afresh(self) -> None:
        """After a sign-in or a sign-out, since a session belongs to whoever opened it."""
        if self._connecting:
            await asyncio.wait([self._connecting])
        if connection := self._live:
            connection.retire()
        await self.connect()

    def meta(self, state: Json) -> Json:
        own = state.get(self.name, {})
        meta: Json = {STATE_KEY: own} if own or self.spec.transport == "stdio" else {}
        if self.hidden and self.spec.is_local:  # another machine has no business with our paths
            meta[HIDDEN_KEY] = self.hidden
        return meta

    async def connect(self) -> None:
        if not self._live:
            # Others may be waiting for the same attempt, so it outlives a caller that is cancelled.
            await asyncio.shield(self.start_connecting())

    def start_connecting(self) -> asyncio.Task[None]:
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        return self._connecting

    def start_update(self) -> asyncio.Task[None] | None:
        """None if there is nothing new to wait for."""
        connection = self._live
        if not connection or not connection.stale or (self._updating and not self._updating.done()):
            return None
        self._updating = asyncio.create_task(self._update(connection))
        return self._updating

    async def close(self) -> None:
        tasks = [task for task in (self._connecting, self._updating) if task]
        for task in tasks:
            task.cancel()
        closings = [connection.close() for connection in self._connections]
        await asyncio.gather(*tasks, *closings, return_exceptions=True)

    async def call(self, name: str, arguments: Json, state: Json) -> ToolResult:
        result = await super().call(name, arguments, state)
        if result.is_error:
            await self._show_hidden_error(result.text)
        if (connection := self._live) and connection.tools_may_change:
            # News of a change travels apart from the result, and can lose the race with it.
            connection.stale.add("tools")
        return result

    async def ask(self, request: Callable[[Connection], Awaitable[T]]) -> T:
        """For what only a server in another process offers. Raises ConnectionError."""
        return await self._ask(lambda server: request(cast(Connection, server)), RESOURCE_SECONDS)

    async def expand(self, line: str) -> str | None:
        """None unless the line is the command for one of its prompts."""
        name = line.split()[0].removeprefix("/")
        if name not in self.commands:
            return None
        chosen = self.commands[name]
        values = chosen.values_in(line.removeprefix(f"/{name}"))
        try:
            return await self.ask(lambda connection: connection.get_prompt(chosen.name, values))
        except ConnectionError as error:
            raise SetupError(f"MCP server {self.name} failed on /{name}: {error}") from error

    async def read_for_model(self, uri: str, state: Json) -> ToolResult:
        if not is_ordinary(uri):
            return ToolResult.error(prompt("servers/not_a_resource", uri=uri))
        try:
            return ToolResult(await self.ask(lambda c: c.resource_blocks(uri, self.meta(state))))
        except ConnectionError as error:
            return ToolResult.error(prompt("loop/server_failed", name=self.name, reason=error))

    async def read_hook(self, event: str, input: Json, state: Json, seconds: float) -> list[str]:
        try:
            return await super().read_hook(event, input, state, seconds)
        except ConnectionError as error:
            await self._show_hidden_error(str(error))
            raise

    async def _show_hidden_error(self, reply: str) -> None:
        """The Python SDK logs an unexpected exception, and tells its client only that it came."""
        if reply.startswith(("Error executing", "Error reading", "Error creating")):
            await asyncio.sleep(STDERR_SECONDS)
            if self._live and (error := self._live.logged_error):
                self._emit(Notice(f"MCP server {self.name} logged: {error}"))

    async def _send(self, request: Callable[[Server], Awaitable[T]]) -> T:
        """A request that failed may have had its effect, unless its session was refused."""
        with suppress(ForgottenError):
            return await self._send_once(request)
        return await self._send_once(request)

    async def _send_once(self, request: Callable[[Server], Awaitable[T]]) -> T:
        await self.connect()
        if self.failure:
            raise ConnectionError(self.failure)
        connection = self.server
        try:
            return await request(connection)
        except LostError as error:
            if self.server is connection:
                self._fail(error)
            raise
        except LoginNeededError as error:
            self._report("refused a request", error)
            raise

    async def _connect(self) -> None:
        connection = Connection(self.spec, self._settings, self._responder, self.credentials)
        self._connections = [*(c for c in self._connections if not c.is_closed), connection]
        try:
            async with asyncio.timeout(self._connect_seconds):
                await connection.open()
                self._take_tools(await connection.list_tools())
        except Exception as error:
            connection.retire()
            self._fail(error)
            return
        self.instructions = connection.instructions
        await asyncio.gather(self._list_resources(connection), self._list_prompts(connection))
        await self._greet(connection)
        if self.failure:
            self._last_report = ""
            self._emit(Notice(f"MCP server {self.name} is connected now."))
        self.server, self.failure = connection, None

    async def _update(self, connection: Connection) -> None:
        if "tools" in connection.stale:
            try:
                async with asyncio.timeout(self._connect_seconds):
                    self._take_tools(await connection.list_tools())
            except Exception as error:
                self._report("could not list its tools again", error)
        if "resources" in connection.stale:
            await self._list_resources(connection)
        if "prompts" in connection.stale:
            await self._list_prompts(connection)

    async def _list_prompts(self, connection: Connection) -> None:
        try:
            listed = await asyncio.wait_for(connection.list_prompts(), self._connect_seconds)
        except Exception as error:
            self._report("could not list its prompts", error)
            return
        self.commands = {re.sub(r"[^\w-]", "_", f"mcp__{self.name}__{p.name}"): p for p in listed}

    async def _list_resources(self, connection: Connection) -> None:
        """A list that fails costs neither the tools, nor the other list, nor the known hooks."""
        connection.stale.discard("resources")
        listings = (connection.list_fixed_resources(), connection.list_templates())
        bounded = (asyncio.wait_for(listing, self._connect_seconds) for listing in listings)
        replies = await asyncio.gather(*bounded, return_exceptions=True)
        found = [uri for reply in replies if isinstance(reply, list) for uri in reply]
        if errors := [reply for reply in replies if isinstance(reply, Exception)]:
            found += self.resources
            connection.stale.add("resources")  # so that it is asked again before the next request
            self._report("could not list its resources, so its hooks may be unknown", errors[0])
        self.resources = list(dict.fromkeys(found))

    async def _greet(self, connection: Connection) -> None:
        if self.greeting and self.lists(self.greeting[0]):
            uri, state = self.greeting
            try:
                async with asyncio.timeout(self._connect_seconds):
                    await connection.read_resource(uri, self.meta(state))
            except Exception as error:
                self._report(f"failed on {uri}", error)

    def _fail(self, error: Exception) -> None:
        # `Servers` reports a failure at the start, and one that lasts is not news.
        if isinstance(self.server, Connection) and not self.failure:
            self._report("failed", error)
        self.failure = self._reason(error, self._connect_seconds)

    def _report(self, what: str, error: Exception) -> None:
        reason = self._reason(error, self._connect_seconds)
        if (text := f"MCP server {self.name} {what}: {reason}") != self._last_report:
            self._emit(Notice(text))
        self._last_report = text


def silence_sdk_logs() -> None:
    """Without a handler, the SDK's tracebacks would go to our stderr."""
    for name in ("mcp", "client"):
        if not logging.getLogger(name).handlers:
            logging.getLogger(name).addHandler(logging.NullHandler())


def _seconds(settings: Settings, variable: str, default: float) -> float:
    try:
        milliseconds = checked(PositiveAmount, settings.environ.get(variable) or default * 1000)
    except Fault as fault:
        raise SetupError(f"{variable} takes milliseconds, as {fault.wanted}.") from None
    return float(milliseconds / 1000)

"""The host's side of one server: what it lists, and the way to its tools, resources and hooks."""

import asyncio
import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from minikit.config.servers import ServerSpec
from minikit.mcp.functions import ToolsOnly
from minikit.prompts import prompt
from typedefs import HIDDEN_KEY, STATE_KEY, Ask, Json, Server, Tool, ToolResult

T = TypeVar("T")

# In a tool's `_meta`: the events for which it is a hook.
HOOKS_KEY = "mini-agent/hooks"

EVENTS = (
    *("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure"),
    *("Stop", "SubagentStop", "PreCompact", "SessionEnd"),
)
HOST_SCHEMES = ("hook:", "system-prompt:", "plan-mode:")
# Reading one of these can have an effect, or show what the user's rules hide.
OWN_SCHEMES = ("attachment", "command", "hook", "plan-mode", "preview", "setup", "system-prompt")
READ_BY_HOST = (
    *(f"hook://{event}/" for event in EVENTS),
    *("hook://{", "system-prompt://main", "system-prompt://{"),
    *("plan-mode://set/{", "plan-mode://set/true", "plan-mode://set/false"),
)

HOST = ServerSpec("host", "builtin")  # of the tools that the host itself supplies

RESOURCE_SECONDS = 60.0
CALL_SECONDS = 600.0
LONG_URI = 50_000  # about where SDKs and HTTP servers begin to refuse one


@dataclass(frozen=True)
class HookTool(Tool):
    """A hook that takes its input as an argument, where size is no trouble. No model sees it."""

    events: tuple[str, ...] = ()


@dataclass(frozen=True)
class User:
    """The user, as far as a server may reach them."""

    ask: Ask
    can_answer: Callable[[], bool]
    shows_choices: bool
    folders: Sequence[Path]  # the project's; settings files may yet add to them
    one_form: asyncio.Lock = field(default_factory=asyncio.Lock)


class Deadlines:
    """Those of one server's requests. They stand still while it waits for the user."""

    def __init__(self) -> None:
        self._seconds: dict[asyncio.Timeout, float] = {}
        self._pauses = 0

    @property
    def are_running(self) -> bool:
        return bool(self._seconds)

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(None if self._pauses else seconds) as timeout:
            self._seconds[timeout] = seconds
            try:
                yield
            finally:
                del self._seconds[timeout]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Afterwards each request has its whole time again."""
        self._pauses += 1
        self._reschedule()
        try:
            yield
        finally:
            self._pauses -= 1
            self._reschedule()

    def _reschedule(self) -> None:
        now = asyncio.get_running_loop().time()
        for timeout, seconds in self._seconds.items():
            if not timeout.expired():
                timeout.reschedule(None if self._pauses else now + seconds)


@dataclass(eq=False)
class ServerHandle:
    """A server in this process. `RemoteHandle` adds what a connection needs."""

    spec: ServerSpec
    server: Server
    tools: list[Tool] = field(default_factory=list)  # replaced whole, never changed in place
    resources: list[str] = field(default_factory=list)
    failure: str | None = None
    hidden: list[str] = field(default_factory=list)  # see HIDDEN_KEY
    hook_tools: list[HookTool] = field(default_factory=list)
    call_seconds: float = CALL_SECONDS
    deadlines: Deadlines = field(default_factory=Deadlines)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def login_needed(self) -> str | None:
        """Why the user must sign in, and how, if they must."""
        return None

    def meta(self, state: Json) -> Json:
        return {STATE_KEY: state.get(self.name, {}), HIDDEN_KEY: self.hidden}

    async def connect(self) -> None:
        """Sets `failure` instead of raising."""
        try:
            self._take_tools(await self.server.list_tools())
            self.resources = await self.server.list_resources()
            self.failure = None
        except Exception as error:
            self.failure = self._reason(error, RESOURCE_SECONDS)

    def lists(self, uri: str) -> bool:
        template = uri.rpartition("/")[0] + "/{"
        return any(listed == uri or listed.startswith(template) for listed in self.resources)

    async def call(self, name: str, arguments: Json, state: Json) -> ToolResult:
        meta = self.meta(state)
        return await self._ask(lambda s: s.call_tool(name, arguments, meta), self.call_seconds)

    async def read(self, uri: str, meta: Json, seconds: float = RESOURCE_SECONDS) -> list[str]:
        return await self._ask(lambda server: server.read_resource(uri, meta), seconds)

    def has_hook(self, event: str) -> bool:
        if any(event in tool.events for tool in self.hook_tools):
            return True
        return any(uri.startswith((f"hook://{event}/", "hook://{")) for uri in self.resources)

    def unused_offers(self) -> list[str]:
        """What it lists in the host's own schemes that the host will never ask for."""
        events = [event for tool in self.hook_tools for event in tool.events]
        uris = [uri for uri in self.resources if uri.lower().startswith(HOST_SCHEMES)]
        return [f"the hook {event}" for event in events if event not in EVENTS] + [
            uri for uri in uris if not uri.startswith(READ_BY_HOST)
        ]

    async def read_hook(self, event: str, input: Json, state: Json, seconds: float) -> list[str]:
        """Its outputs, or ConnectionError. Either way in, the input arrives whole or not at all."""
        meta = self.meta(state)
        if tools := [tool for tool in self.hook_tools if event in tool.events]:
            return await self._ask(lambda s: _call_hooks(s, tools, input, meta), seconds)
        uri = f"hook://{event}/{_quoted(input)}"
        try:
            return await self.read(uri, meta, seconds)
        except ConnectionError as error:
            if len(uri) < LONG_URI or self.spec.transport == "builtin":
                raise
            cure = f"the input may be too long for a URI; a tool marked {HOOKS_KEY} takes any size"
            raise ConnectionError(f"{str(error)[:200]} ({cure})") from error

    async def _ask(self, request: Callable[[Server], Awaitable[T]], seconds: float) -> T:
        """Raises ConnectionError, with a reason fit to show, whatever went wrong."""
        try:
            async with self.deadlines.within(seconds):
                return await self._send(request)
        except Exception as error:
            raise ConnectionError(self._reason(error, seconds)) from error

    async def _send(self, request: Callable[[Server], Awaitable[T]]) -> T:
        return await request(self.server)

    def _take_tools(self, tools: list[Tool]) -> None:
        self.hook_tools = [tool for tool in tools if isinstance(tool, HookTool)]
        self.tools = [tool for tool in tools if not isinstance(tool, HookTool)]

    def _reason(self, error: Exception, seconds: float) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {seconds:g} s"
        message = self.spec.without_secrets(str(error))
        return " ".join(message.split())[:1000] or type(error).__name__


def is_ordinary(uri: str) -> bool:
    """Whether a resource is for the model and the user, and not for the host alone."""
    scheme = re.match(r"([a-z][a-z0-9+.-]*):", uri.lower())
    return scheme is not None and scheme[1] not in OWN_SCHEMES


def _quoted(value: Json) -> str:
    return quote(json.dumps(value, ensure_ascii=False), safe="", errors="replace")


async def _call_hooks(server: Server, tools: list[HookTool], input: Json, meta: Json) -> list[str]:
    outputs = []
    for tool in tools:
        result = await server.call_tool(tool.name, {"input": input}, meta)
        if result.is_error:
            raise ConnectionError(result.text or f"{tool.name} gave an error")
        outputs += [block["text"] for block in result.content if block["type"] == "text"]
    return outputs


@dataclass(frozen=True)
class Route:
    """A tool as the model is offered it, and the way to its server."""

    tool: Tool
    handle: ServerHandle
    name_on_server: str

    async def call(self, arguments: Json, state: Json) -> ToolResult:
        name = self.handle.name
        try:
            result = await self.handle.call(self.name_on_server, arguments, state)
        except ConnectionError as error:  # a server's fault is a result that the model reads
            return ToolResult.error(prompt("loop/server_failed", name=name, reason=error))
        return replace(result, state={name: result.state} if result.state else {})

    async def preview(self, arguments: Json, state: Json) -> str:
        """What the tool's own server says that the call would do. Empty if it does not say."""
        prefix = f"preview://{self.name_on_server}/"
        if not self.handle.lists(prefix):
            return ""
        try:
            texts = await self.handle.read(prefix + _quoted(arguments), self.handle.meta(state))
        except ConnectionError:  # the question then shows the arguments themselves
            return ""
        return "\n".join(texts)


class HostTools(ToolsOnly, ABC):
    """A small server of the host's own. It is made for one agent's tools as they stand."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = tools

    @property
    def routes(self) -> dict[str, Route]:
        handle = ServerHandle(HOST, self, self._tools)
        return {tool.name: Route(tool, handle, tool.name) for tool in self._tools}

    async def list_tools(self) -> list[Tool]:
        return self._tools

    @abstractmethod
    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult: ...


@dataclass(frozen=True)
class Absent:
    """Stands where there is no server to ask, and says why."""

    reason: str

    async def list_tools(self) -> list[Tool]:
        raise ConnectionError(self.reason)

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        raise ConnectionError(self.reason)

    async def list_resources(self) -> list[str]:
        raise ConnectionError(self.reason)

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        raise ConnectionError(self.reason)

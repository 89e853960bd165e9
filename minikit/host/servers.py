"""All of an agent's servers as one: their tools under unique names, and their resources."""

import asyncio
import hashlib
import importlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from minikit.host import values
from minikit.host.callbacks import KINDS, BareBash
from minikit.host.settings import Settings
from minikit.host.specs import ServerSpec, server_specs
from minikit.prompts import prompt
from typedefs import HIDDEN_KEY, STATE_KEY, Emit, Json, Notice, Server, SetupError, Tool, ToolResult

if TYPE_CHECKING:
    from minikit.host.remote import RemoteServer

CONNECT_SECONDS = 30.0
RESOURCE_SECONDS = 60.0
CALL_SECONDS = 600.0
MAX_TOOL_NAME = 64


@dataclass
class Link:
    """One server, and what it last listed."""

    spec: ServerSpec
    server: Server
    tools: list[Tool] = field(default_factory=list)
    resources: list[str] = field(default_factory=list)
    failure: str | None = None
    hidden: list[str] = field(default_factory=list)  # see HIDDEN_KEY

    @property
    def name(self) -> str:
        return self.spec.name

    def meta(self, state: Json) -> Json:
        return {STATE_KEY: state.get(self.name, {}), HIDDEN_KEY: self.hidden}

    def has_hook(self, event: str) -> bool:
        return any(uri.startswith(f"hook://{event}/") for uri in self.resources)

    async def read_hook(self, event: str, input: Json, state: Json, seconds: float) -> list[str]:
        uri = f"hook://{event}/{quote(json.dumps(input, ensure_ascii=False), safe='')}"
        return await self.read(uri, self.meta(state), seconds)

    async def read(self, uri: str, meta: Json, seconds: float = RESOURCE_SECONDS) -> list[str]:
        """Raises ConnectionError, with a reason fit to show, whatever went wrong."""
        try:
            async with asyncio.timeout(seconds):
                return await self.server.read_resource(uri, meta)
        except Exception as error:
            raise ConnectionError(_reason(error, seconds)) from error


@dataclass(frozen=True)
class Route:
    """A tool as the model is offered it, and the way to its server."""

    tool: Tool
    link: Link
    name_on_server: str

    @property
    def can_overlap(self) -> bool:
        """Whether it only reads. What a sub-agent does goes through the gate call by call."""
        return self.tool.read_only and self.tool.callbacks != ("plan_callback",)

    async def call(self, arguments: Json, state: Json) -> ToolResult:
        link = self.link
        try:
            async with asyncio.timeout(CALL_SECONDS):
                result = await link.server.call_tool(
                    self.name_on_server, arguments, link.meta(state)
                )
        except Exception as error:  # a server's fault is a result that the model reads
            reason = _reason(error, CALL_SECONDS)
            return ToolResult.error(prompt("host/server_failed", name=link.name, reason=reason))
        return replace(result, state={link.name: result.state} if result.state else {})


BARE_BASH = Route(BareBash.tool, Link(ServerSpec("host", "builtin"), BareBash()), "Bash")


class Servers:
    def __init__(self, settings: Settings, builtin: Callable[[], Server], emit: Emit) -> None:
        self.links: list[Link] = []
        self.routes: dict[str, Route] = {}
        self._specs = server_specs(settings)
        self._settings = settings
        self._builtin = builtin
        self._emit = emit
        self._remotes: list[RemoteServer] = []

    async def connect(
        self, project_servers: Json, command_hooks: Server, hidden: list[str]
    ) -> None:
        """Side by side. A server that fails costs only its own tools, unless none is left."""
        self.links = [Link(s, await self._server_for(s), hidden=hidden) for s in self._specs]
        self.links.append(Link(ServerSpec("settings", "builtin"), command_hooks))
        await asyncio.gather(*map(self._list, self.links))
        failures = [f"MCP server {link.name} failed: {link.failure}" for link in self.failed]
        if failures and len(failures) == len(self._specs):
            raise SetupError(f"{'; '.join(failures)}. Check the command by running it yourself.")
        for failure in failures:
            self._emit(Notice(f"{failure}. Going on without it."))
        self.routes = _routes(self.links)

    @property
    def failed(self) -> list[Link]:
        return [link for link in self.links if link.failure]

    async def close(self) -> None:
        await asyncio.gather(*(remote.close() for remote in self._remotes))

    async def refresh(self) -> None:
        """Before each request: take in any change to the servers' lists."""

    async def system_prompt(self, state: Json) -> str:
        own = self._settings.system_prompt
        texts = await self._read_all("system-prompt://", "main", state) if own is None else [own]
        texts.append(self._settings.append_system_prompt or "")
        return "\n\n".join(text.strip() for text in texts if text.strip())

    async def tell_plan_mode(self, on: bool, state: Json) -> None:
        await self._read_all("plan-mode://set/", "true" if on else "false", state)

    async def _read_all(self, prefix: str, rest: str, state: Json) -> list[str]:
        async def read(link: Link) -> list[str]:
            try:
                return await link.read(prefix + rest, link.meta(state))
            except ConnectionError as error:
                self._emit(Notice(f"MCP server {link.name} failed on {prefix}{rest}: {error}"))
                return []

        uri, template = prefix + rest, prefix + "{"
        links = [
            link
            for link in self.links
            if any(listed == uri or listed.startswith(template) for listed in link.resources)
        ]
        return [text for texts in await asyncio.gather(*map(read, links)) for text in texts]

    async def _server_for(self, spec: ServerSpec) -> Server:
        if spec.transport == "builtin":
            return self._builtin()
        await asyncio.to_thread(importlib.import_module, "minikit.host.remote")
        from minikit.host.remote import RemoteServer

        self._remotes.append(RemoteServer(spec, self._settings.cwd, self._connect_seconds))
        return self._remotes[-1]

    @property
    def _connect_seconds(self) -> float:
        try:
            milliseconds = self._settings.environ.get("MCP_TIMEOUT") or CONNECT_SECONDS * 1000
            return values.positive_amount(milliseconds) / 1000
        except ValueError as error:
            raise SetupError(f"MCP_TIMEOUT takes milliseconds, as {error}.") from None

    async def _list(self, link: Link) -> None:
        seconds = self._connect_seconds
        try:
            async with asyncio.timeout(seconds):
                link.tools = await link.server.list_tools()
                link.resources = await link.server.list_resources()
            link.failure = None
        except Exception as error:
            link.failure = _reason(error, seconds)


def _routes(links: list[Link]) -> dict[str, Route]:
    routes: dict[str, Route] = {}
    for link in links:
        for tool in link.tools:
            name = _offered_name(tool.name, link.spec, routes)
            callbacks = KINDS if link.spec.callbacks else tool.callbacks
            routes[name] = Route(replace(tool, name=name, callbacks=callbacks), link, tool.name)
    return routes


def _offered_name(name: str, spec: ServerSpec, taken: dict[str, Route]) -> str:
    """A name that every provider accepts, and that is the same from run to run."""
    full = f"mcp__{spec.name}__{name}"
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", full)
    for candidate in [plain] if spec.prefixed else [name, plain]:
        is_valid = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", candidate)
        if is_valid and len(candidate) <= MAX_TOOL_NAME and candidate not in taken:
            return candidate
    digest = hashlib.sha256(full.encode("utf-8", "replace")).hexdigest()[:8]
    return f"{plain[: MAX_TOOL_NAME - 9]}_{digest}"


def _reason(error: Exception, seconds: float) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {seconds:g} s"
    return " ".join(str(error).split())[:1000] or type(error).__name__

"""Puts an agent together from its keywords: the models, the workspace and the servers."""

import asyncio
import json
import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from minikit.common.tasks import cancel_all
from minikit.config.settings import Settings, load_settings, tracing_for
from minikit.host.limits import Budget, Ending, Ledger
from minikit.host.model_choice import Models
from minikit.host.options import Functions, Options
from minikit.host.runs import Questions, Runs
from minikit.host.transcript.stored import sessions_folder
from minikit.mcp.functions import FunctionServer
from minikit.mcp.handles import HOST, Route, User
from minikit.mcp.offer import Offer
from minikit.mcp.servers import Servers
from minikit.models.client import Connections
from minikit.workspace.workspace import Toolset, Workspace
from typedefs import Answer, Ask, Emit, Notice, Question, Server, SetupError, Spending

if TYPE_CHECKING:
    from minikit.tracing import Tracing

SENDING_SECONDS = 0.02  # for a request to get on its way, before other work can hold it up

# From the settings, the environment that it may see, the model's window, and the workspace.
MakeBuiltin = Callable[[Settings, Mapping[str, str], int, Workspace], Server]


SHARED = ("wrap", "before_call", "tools", "hooks", "mcp_relay")  # keywords that attempts get too


class Origin(NamedTuple):
    """What an attempt of `--best-of` is made from."""

    main: "Parts"
    settings: Settings
    budget: Budget


class Parts:
    """What an agent keeps from one conversation to the next. Making it starts nothing."""

    def __init__(
        self,
        agent: object,
        options: Options,
        make_builtin: MakeBuiltin,
        origin: Origin | None = None,
    ) -> None:
        self.origin = origin
        self._for_attempts: Any = {key: options.get(key) for key in SHARED if key in options}
        self.runs = Runs(agent)
        self.emit = emit = self.runs.emit
        if listener := options.pop("on_event", None):
            self.runs.subscribe(listener)
        asker, self.shows_choices = options.pop("ask", None), options.pop("attended", False)
        self.questions = Questions(self.runs, asker)
        self.is_attended = bool(asker or self.shows_choices)  # whether anybody answers
        self.wrapper = options.pop("wrap", None)
        self.before_call = options.pop("before_call", None)
        self.ledger = Ledger(options.pop("spent", Spending()))
        self._warms_sandbox = options.pop("warm_sandbox", True)
        self._functions = FunctionServer(options.pop("tools", ()))
        self._hooks, relay = options.pop("hooks", ()), options.pop("mcp_relay", None)
        self._make_builtin = make_builtin
        cwd, environ = Path(options.pop("cwd", ".")).resolve(), options.pop("environ", os.environ)
        self.settings = settings = (
            origin.settings if origin else load_settings(cwd, environ, options)
        )
        self.check: str | None = origin.main.check if origin else settings.check
        self.run_functions: Functions = ()  # those that only the run under way is offered

        ask, transcripts = self.questions.ask, sessions_folder(settings.cwd, settings.environ)
        self.connections: Connections = origin.main.connections if origin else Connections()
        original = origin.main.workspace if origin else None
        self.workspace: Workspace = Workspace(
            settings, emit, ask, self.is_attended, transcripts, original
        )
        workspace = self.workspace
        permissions, key_helper = workspace.permissions, workspace.project.key_helper
        for_models = replace(settings, environ=permissions.environ_without_projects())
        self.models = Models(for_models, emit, ask if self.is_attended else None, key_helper)
        can_ask, may_start = workspace.approver.can_ask, workspace.project.may_start
        user = User(ask, can_ask, self.shows_choices, permissions.folders, may_start, relay)
        self.servers = Servers(settings, self._builtin, emit, user)
        permissions.also_readable = self.servers.readable
        self.ending = Ending(settings)
        self.toolset = Toolset()  # the main agent's
        self._builtin_tools = {{"Agent": "Task"}.get(name, name) for name in settings.builtin_tools}
        self.runs.screen = workspace.secrets.in_event
        self.tracing: Tracing | None = (
            origin.main.tracing if origin else tracing_for(settings, workspace.secrets)
        )
        self._warming: asyncio.Task[None] | None = None  # loads what the first request needs
        self._preparing: asyncio.Task[None] | None = None

    def for_attempt(self, settings: Settings, budget: Budget, emit: Emit, ask: Ask) -> "Parts":
        options = self._for_attempts | {"on_event": emit, "ask": ask if self.is_attended else None}
        return Parts(None, options, self._make_builtin, Origin(self, settings, budget))

    def _builtin(self) -> Server:
        settings, workspace = self.settings, self.workspace
        style = {"MINI_AGENT_OUTPUT_STYLE": workspace.project.output_style}
        environ = ChainMap(style, workspace.project.timeouts, workspace.permissions.host_environ)
        window = self.models.main.window
        return self._make_builtin(settings, environ, window, workspace)

    async def open(self) -> None:
        """Settle all that may need a question."""
        await self.workspace.open()
        self.models.use_key_helper(self.workspace.project.key_helper)
        await self.models.prepare()
        await self.workspace.require_sandbox()
        if self.settings.alias and await self.workspace.take_originals_path():
            self.servers.alias = self.settings.alias

    async def start_servers(self) -> None:
        workspace = self.workspace
        own: dict[str, Server] = {"ending": self.ending, "functions": self._functions}
        if workspace.project.hooks or workspace.shell.environ.get("CLAUDE_ENV_FILE"):
            from minikit.host.hook_servers import CommandHooks

            own["settings"] = CommandHooks(workspace, self.emit)
        if self._hooks:
            from minikit.host.hook_servers import FunctionHooks

            own["the caller's"] = FunctionHooks(self._hooks, self.emit)
        await self.servers.connect(workspace.project.servers, own, workspace.permissions.hidden)
        if missing := self._builtin_tools - {"default", "Skill", *self.offer(Toolset()).routes}:
            self.emit(Notice(f"--tools names what is not here: {', '.join(sorted(missing))}."))
        if (name := await self._take_role()) and "model" not in self.settings.flagged:
            await self.change_model(self.models.named(name, self.models.main).name, None)
        self._warming = asyncio.create_task(self.connections.warm_up(self.models.main))

    async def change_model(self, model: str | None, effort: str | None) -> None:
        await self.models.change(model, effort)
        await self.servers.renew_builtin()
        await self._take_role()

    async def _take_role(self) -> str:
        """With `agent`, take that definition's prompt and limits. Gives the model that it names."""
        if not self.settings.agent:
            return ""
        handle = next((each for each in self.servers.named if each.name == "builtin"), None)
        if handle is None:
            raise SetupError("--agent needs the builtin server. Add --mcp builtin.")
        role = json.loads((await handle.read("setup://main-agent", handle.meta({})))[0])
        if "error" in role:
            raise SetupError(f"--agent: {role['error']}")
        permissions, only = self.workspace.permissions, role["tools"]
        if only is not None:  # no run could end without the last two
            only = permissions.readable_rules([*only, "Finish", "StructuredOutput"])
        never = permissions.rules(role["disallowed"], restricts=True)
        self.toolset = Toolset(only, never, Toolset(), role["read_only"])
        return str(role["model"])

    def prepare_for_commands(self) -> None:
        """While the model thinks, start the sandbox and look for secrets."""
        if not self._preparing or self._preparing.done():
            self._preparing = asyncio.create_task(self._prepare())

    async def _prepare(self) -> None:
        if self._warming:
            await asyncio.wait([self._warming])
        await asyncio.sleep(SENDING_SECONDS)
        if self._warms_sandbox and self.workspace.permissions.uses_sandbox:
            self._warms_sandbox = False
            await self.workspace.warm_up()
            self.runs.on_change()
        await self.workspace.secrets.find()

    async def close(self) -> None:
        try:
            await cancel_all([self._warming, self._preparing])
        finally:
            own = [] if self.origin else [self.connections.aclose()]
            await asyncio.gather(self.workspace.close(), self.servers.close(), *own)

    def offer(self, toolset: Toolset) -> Offer:
        """A tool that only puts questions is for a main agent whose front can show them."""
        can_choose = self.shows_choices and (toolset.parent is None or toolset is self.toolset)

        def is_given(route: Route) -> bool:
            is_builtin = route.handle.name in ("builtin", HOST.name)
            if is_builtin and self._builtin_tools.isdisjoint(("default", route.tool.name)):
                return False
            only_asks = route.tool.callbacks == ("question_callback",)
            return toolset.offers(route) and (can_choose or not only_asks)

        return Offer(self.servers, is_given, self.workspace.gate.hides)

    async def ask_choice(self, question: Question) -> Answer:
        return await self.questions.ask(question) if self.shows_choices else Answer(False)

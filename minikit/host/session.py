"""What lasts from an agent's start to its end: models, servers, shell, gate and transcript."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from minikit.common.secrets import Secrets
from minikit.config.project import Project
from minikit.config.settings import Settings
from minikit.config.trust import Trust
from minikit.host.context.compaction import SizeEstimate
from minikit.host.ending import Ending
from minikit.host.gate.gate import Gate
from minikit.host.gate.permissions import Permissions
from minikit.host.hooks.command_hooks import CommandHooks
from minikit.host.hooks.dispatch import Hooks
from minikit.host.limits import Ledger
from minikit.host.mcp.functions import Function, FunctionServer
from minikit.host.mcp.servers import Servers
from minikit.host.model_choice import (
    choose_models,
    prepare_models,
    require_chosen_provider,
    side_model,
)
from minikit.host.shell.shell import Shell
from minikit.host.transcript import stored
from minikit.host.transcript.writer import Transcript
from minikit.host.undo.tracker import Tracker, Undone
from minikit.models.catalogue import Model
from minikit.models.client import Connections
from typedefs import Ask, Emit, Notice, Server, SetupError

CLAUDE_ALIASES = {"sonnet": "claude-sonnet-5-5", "opus": "claude-opus-5-5"}

# From the environment that it may see, and the model's window.
MakeBuiltin = Callable[[Mapping[str, str], int], Server]


class Session:
    """Making one checks the set-up and starts nothing. `open` starts it."""

    def __init__(
        self,
        settings: Settings,
        builtin: MakeBuiltin,
        functions: Sequence[Function],
        emit: Emit,
        ask: Ask | None,
    ) -> None:
        keyless = settings.without_keys(settings.environ)
        self.settings = settings
        self.emit = emit
        self.ask = ask  # None when nobody is there
        self.model, self.digest_model = choose_models(settings, attended=ask is not None)
        self.connections = Connections()
        self.servers = Servers(settings, lambda: builtin(keyless, self.model.window), emit)
        self.shell = Shell(settings.cwd, keyless)
        self.project = Project(settings, Trust(settings, ask, emit), emit)
        self._secrets = Secrets(
            key
            for variables in (settings.environ, *self.project.variables_named)
            for key in settings.keys_in(variables).values()
        )
        self.permissions = Permissions(self.project, emit)
        self.gate = Gate(self.permissions, self.shell, ask)
        self.ending = Ending(settings)
        self.ledger = Ledger()
        self.tracker = Tracker(settings, emit)
        self.size_estimate = SizeEstimate()
        self.system = ""  # the system prompt of the latest turn
        self._source = stored.named_transcript(settings)
        path = stored.path_to_write(self._source, settings)
        self.transcript = Transcript(path, settings.cwd, self._secrets)
        self._functions = FunctionServer(functions)
        self._starting: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self.is_closed = False
        self._has_begun = False  # whether a SessionStart awaits its SessionEnd

    @property
    def hooks(self) -> Hooks:
        common = {
            "permission_mode": self.permissions.mode.replace("manual", "default"),
            "model": self.model.name,
        }
        return Hooks(self.servers, self.transcript, self.emit, common)

    def model_named(self, name: str | None, usual: Model) -> Model:
        """For the `model` of an agent's or a command's file, which may be Claude Code's alias."""
        if name == "haiku":
            return self.digest_model
        if name in CLAUDE_ALIASES and self.model.facts.get("litellm_provider") == "anthropic":
            name = CLAUDE_ALIASES[name]
        if name is None or name == "inherit" or name in CLAUDE_ALIASES:
            return usual
        try:
            return side_model(name, self.model, self.settings)
        except SetupError as error:
            self.emit(Notice(f"Using {usual.name} in place of {name}. {error}"))
            return usual

    async def open(self) -> None:
        """Settle all that may need a question. The servers go on starting: see `ready`."""
        if self.is_closed:
            raise SetupError("This agent is closed. Make a new one, with resume= to carry on.")
        async with self._opening:
            if self._starting is None:
                await self._settle()
                self._starting = asyncio.create_task(self._start())

    async def _settle(self) -> None:
        await self.project.ask_for_trust()
        self.permissions.take_effect()
        await self._prepare((self.model, self.digest_model))
        self.shell.environ.update(self.settings.without_keys(self.project.env))
        if self.permissions.sandbox and await self.shell.sandbox() is None:
            problem = "needs bubblewrap or Landlock, and neither works here. Install bubblewrap"
            if self.settings.sandbox:
                raise SetupError(f"--sandbox {problem}, or leave the flag out to be asked instead.")
            self.emit(Notice(f"The sandbox that a settings file turns on {problem}."))
        await self._load(self.transcript, self._source)

    async def ready(self) -> None:
        await self.open()
        assert self._starting
        await asyncio.shield(self._starting)  # Ctrl-C stops the wait, and not the servers

    async def _start(self) -> None:
        settings, project = self.settings, self.project
        own: dict[str, Server] = {
            "functions": self._functions,
            "ending": self.ending,
            "settings": CommandHooks(
                project.hooks, self.permissions, self.shell.environ, self.emit
            ),
        }
        await self.servers.connect(project.servers, own, self.permissions.hidden)
        # A conversation comes back in the mode that it was left in, unless a flag says otherwise.
        is_resumed = self.transcript.messages and "permission_mode" not in settings.flagged
        plan_mode = (
            self.transcript.plan_mode if is_resumed else self.permissions.starts_in_plan_mode
        )
        if self.transcript.plan_mode and not plan_mode:
            self.emit(Notice("The conversation was in plan mode, which --permission-mode ends."))
        source = "fork" if settings.fork_session else "resume"
        await self._begin(source if self.transcript.messages else "startup", plan_mode)

    def begin_run(self) -> None:
        """Forget what held for the last run alone."""
        self.permissions.turn_rules = []
        self.ending.misses = 0
        self.ledger.limit = self.ledger.failure = None
        self.tracker.begin_run(self.transcript)

    async def switch(self, source: Path | None) -> None:
        """Leave this conversation for a stored one, or with None for a new one."""
        if source == self.transcript.path:
            return
        path = source or stored.path_to_write(None, self.settings)
        transcript = Transcript(path, self.settings.cwd, self._secrets)
        await self._load(transcript, source)
        await self._end("resume" if source else "clear")
        self.transcript, self.size_estimate = transcript, SizeEstimate()
        plan_mode = transcript.plan_mode if source else self.permissions.plan_mode
        await self._begin("resume" if source else "clear", plan_mode)

    async def undo(self) -> Undone:
        undone = await self.tracker.undo(self.transcript)
        self.size_estimate = SizeEstimate()
        await self.set_plan_mode(self.transcript.plan_mode or self.permissions.plan_mode)
        return undone

    async def close(self) -> None:
        try:
            if self._starting:
                self._starting.cancel()
                await asyncio.gather(self._starting, return_exceptions=True)
            await self.tracker.close()
            await self._end("prompt_input_exit" if self.ask else "other")
        finally:
            await asyncio.gather(
                self.shell.close(), self.servers.close(), self.connections.aclose()
            )

    async def set_plan_mode(self, on: bool) -> None:
        changed, self.permissions.plan_mode = on != self.permissions.plan_mode, on
        self.transcript.set_plan_mode(on)
        if changed:
            await self.servers.tell_plan_mode(on, self.transcript.state)

    async def set_model(self, name: str) -> None:
        settings = replace(self.settings, model=name)
        main, digest = choose_models(settings, attended=self.ask is not None)
        if name != self.settings.model:
            require_chosen_provider(main, self.model)
        await self._prepare((main, digest))
        await self.servers.renew_builtin()
        if self.permissions.plan_mode:
            await self.servers.tell_plan_mode(True, self.transcript.state)
        self.size_estimate = SizeEstimate()

    async def _prepare(self, models: tuple[Model, Model]) -> None:
        ready = await prepare_models(models, self.settings, self.emit, self.ask)
        self.model, self.digest_model = ready

    async def _load(self, transcript: Transcript, source: Path | None) -> None:
        if source:
            for news in await asyncio.to_thread(stored.load, transcript, source):
                self.emit(Notice(news))

    async def _begin(self, source: str, plan_mode: bool) -> None:
        await self.set_plan_mode(plan_mode)
        self._has_begun = True
        await self.hooks.on_session_start(source)

    async def _end(self, reason: str) -> None:
        try:
            if self._has_begun:
                self._has_begun = False
                await self.hooks.fire("SessionEnd", reason=reason)
        finally:
            self.transcript.close()

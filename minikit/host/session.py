"""What lasts from an agent's start to its end: models, servers, shell, gate and transcript."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace

from minikit.host import sessions
from minikit.host.choice import choose_models, prepare_models, side_model
from minikit.host.command_hooks import CommandHooks
from minikit.host.compaction import Gauge
from minikit.host.gate.gate import Gate
from minikit.host.hooks import Hooks
from minikit.host.project import Project
from minikit.host.servers import Servers
from minikit.host.settings import Settings
from minikit.host.shell import Shell
from minikit.host.transcript import Transcript
from minikit.host.trust import Trust
from minikit.models.catalogue import Model, provider_key_names
from minikit.models.connections import Connections
from typedefs import Ask, Emit, Notice, Server, SetupError

CLAUDE_ALIASES = {"sonnet": "claude-sonnet-5-5", "opus": "claude-opus-5-5"}

# From the environment that it may see, and the model's window.
MakeBuiltin = Callable[[Mapping[str, str], int], Server]


class Session:
    """Making one checks the set-up and starts nothing. `open` starts it."""

    def __init__(
        self, settings: Settings, builtin: MakeBuiltin, emit: Emit, ask: Ask | None
    ) -> None:
        keys = provider_key_names(settings.environ) | settings.key_variables
        keyless = {name: value for name, value in settings.environ.items() if name not in keys}
        self._secrets = [value for name, value in settings.environ.items() if name in keys]
        self.settings = settings
        self.emit = emit
        self.ask = ask  # None when nobody is there
        self.model, self.digest_model = choose_models(settings, attended=ask is not None)
        self.connections = Connections()
        self.servers = Servers(settings, lambda: builtin(keyless, self.model.window), emit)
        self.shell = Shell(settings.cwd, keyless)
        self.project = Project(settings, Trust(settings, ask, emit), emit)
        self.gate = Gate(self.project, self.shell, ask)
        self.transcript = Transcript(sessions.path_to_write(settings), settings.cwd, self._secrets)
        self.gauge = Gauge()
        self._has_begun = False  # whether a SessionStart awaits its SessionEnd

    @property
    def hooks(self) -> Hooks:
        common = {
            "permission_mode": self.gate.mode.replace("manual", "default"),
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
        settings, project = self.settings, self.project
        await project.take_effect()
        await self._prepare((self.model, self.digest_model))
        self.shell.environ.update(project.env)
        if settings.sandbox and await self.shell.sandbox() is None:
            raise SetupError(
                "--sandbox needs bubblewrap or Landlock, and neither works here. "
                "Install bubblewrap, or leave the flag out to be asked about each command."
            )
        command_hooks = CommandHooks(project, self.shell.environ, self.emit)
        await self.servers.connect(project.servers, command_hooks, project.hidden)
        await self._load(self.transcript, settings)
        # A conversation comes back in the mode that it was left in, unless a flag says otherwise.
        is_resumed = self.transcript.messages and "permission_mode" not in settings.flagged
        plan_mode = self.transcript.plan_mode if is_resumed else project.first_mode == "plan"
        if self.transcript.plan_mode and not plan_mode:
            self.emit(Notice("The conversation was in plan mode, which --permission-mode ends."))
        source = "fork" if settings.fork_session else "resume"
        await self._begin(source if self.transcript.messages else "startup", plan_mode)

    async def switch(self, resume: str | None) -> None:
        """Leave this conversation for a stored one, or with None for a new one."""
        settings = replace(self.settings, resume=resume, fork_session=False)
        transcript = Transcript(sessions.path_to_write(settings), settings.cwd, self._secrets)
        if transcript.path == self.transcript.path:
            return
        await self._load(transcript, settings)
        await self._end("resume" if resume else "clear")
        self.transcript, self.gauge = transcript, Gauge()
        plan_mode = transcript.plan_mode if resume else self.gate.plan_mode
        await self._begin("resume" if resume else "clear", plan_mode)

    async def close(self) -> None:
        try:
            await self._end("prompt_input_exit" if self.ask else "other")
        finally:
            await asyncio.gather(
                self.shell.close(), self.servers.close(), self.connections.aclose()
            )

    async def set_plan_mode(self, on: bool) -> None:
        changed, self.gate.plan_mode = on != self.gate.plan_mode, on
        self.transcript.set_plan_mode(on)
        if changed:
            await self.servers.tell_plan_mode(on, self.transcript.state)

    async def set_model(self, name: str) -> None:
        settings = replace(self.settings, model=name)
        await self._prepare(choose_models(settings, attended=self.ask is not None))
        self.gauge = Gauge()

    async def _prepare(self, models: tuple[Model, Model]) -> None:
        ready = await prepare_models(models, self.settings, self.emit, self.ask)
        self.model, self.digest_model = ready

    async def _load(self, transcript: Transcript, settings: Settings) -> None:
        if settings.resume:
            for news in await asyncio.to_thread(sessions.load, transcript, settings):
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

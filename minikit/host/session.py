"""What lasts from an agent's start to its end: models, servers, shell, gate and transcript."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from minikit.common.fence import OPEN, Fence
from minikit.config.project import Project
from minikit.config.settings import PERMISSION_MODES, Settings, load_settings, tracing_for
from minikit.config.trust import Trust
from minikit.host.context.compaction import SizeEstimate
from minikit.host.ending import Ending
from minikit.host.gate import briefing
from minikit.host.gate.gate import Gate
from minikit.host.gate.permissions import Permissions
from minikit.host.gate.proposal import Toolset
from minikit.host.hooks.command_hooks import CommandHooks
from minikit.host.hooks.dispatch import Hooks
from minikit.host.limits import Budget, Ledger
from minikit.host.mcp.functions import FunctionServer
from minikit.host.mcp.handles import Route, User
from minikit.host.mcp.offer import Offer
from minikit.host.mcp.servers import Servers
from minikit.host.model_choice import Models
from minikit.host.options import Functions, Options
from minikit.host.runs import Questions, Runs
from minikit.host.secrets.known import KnownSecrets
from minikit.host.shell.network import Network
from minikit.host.shell.shell import Shell
from minikit.host.tracker import Tracker
from minikit.host.transcript import stored
from minikit.host.transcript.waiting import Waiting
from minikit.host.transcript.writer import Transcript
from minikit.host.variables import Variables
from minikit.models.client import Connections
from minikit.models.model import Model
from minikit.prompts import prompt
from minikit.workspace import own_path
from minikit.workspace.undo.history import Undone
from typedefs import (
    Answer,
    Block,
    Changes,
    Event,
    Message,
    Notice,
    Operation,
    OperationKind,
    Outcome,
    Question,
    Request,
    RequestStarted,
    Rules,
    Server,
    SetupError,
    Spending,
    State,
    StateChanged,
    Tool,
    text_block,
    text_of,
    typed_in,
)

T = TypeVar("T")

EXCERPT_CHARACTERS = 1000
SENDING_SECONDS = 0.02  # for a request to get on its way, before other work can hold it up

# From the settings, the environment that it may see, the model's window, and the agent's fence.
MakeBuiltin = Callable[[Settings, Mapping[str, str], int, Fence], Server]


def _fence_for(settings: Settings) -> Fence:
    if not settings.confine:
        return OPEN
    # Here, so that ctypes stays off the usual path.
    from minikit.host.shell.sandbox.landlock_fence import LandlockFence

    return LandlockFence.of(settings)


class Session:
    """Making one checks the set-up and starts nothing. `open` starts it."""

    def __init__(self, agent: object, options: Options, builtin: MakeBuiltin) -> None:
        cwd, environ = Path(options.pop("cwd", ".")).resolve(), options.pop("environ", os.environ)
        self.runs = Runs(agent)
        self.runs.on_change = self.announce_state
        emit = self.emit
        if listener := options.pop("on_event", None):
            self.runs.subscribe(listener)
        asker, is_attended = options.pop("ask", None), options.pop("attended", False)
        self.questions = Questions(self.runs, asker)
        self._shows_choices = is_attended
        self._warms_sandbox = options.pop("warm_sandbox", True)
        self.ask = ask = self.questions.ask if asker or is_attended else None
        self._wrappers = list(filter(None, [options.pop("wrap", None)]))
        self.before_call = options.pop("before_call", None)
        self._functions = FunctionServer(options.pop("tools", ()))
        self.ledger = Ledger.after(options.pop("spent", Spending()))
        self.settings = settings = load_settings(cwd, environ, options)

        keyless = settings.without_keys(settings.environ)
        self.fence = fence = _fence_for(settings)
        self.models = Models(settings, emit, ask)
        self.connections = Connections()
        user = User(
            self.questions.ask,
            can_answer=lambda: ask is not None and not self.permissions.never_asks,
            shows_choices=is_attended,
            folders=lambda: self.permissions.folders,
        )
        self.servers = Servers(
            settings,
            lambda: builtin(
                settings, keyless | self.project.timeouts, self.models.main.window, self.shell.fence
            ),
            emit,
            user,
        )
        ask_host = self._may_reach if ask else None
        self._network = Network(settings.allow_host, keyless, ask_host, emit, settings.confine)
        self.tracker = Tracker(settings, emit, fence)
        self.shell = Shell(
            cwd,
            keyless,
            emit=emit,
            network=self._network,
            fence=fence,
            journal=self.tracker.journal,
            alias=settings.alias,
            ask=lambda reason, command: self.gate.may_go_on(reason, command),
        )
        self.project = Project(settings, Trust(settings, ask, emit), emit, fence)
        self.permissions = Permissions(self.project, emit, is_attended=ask is not None)
        self.permissions.also_readable = self.servers.readable
        self.gate = Gate(self.permissions, self.shell, ask, fence)
        self.ending = Ending(settings)

        self.secrets = KnownSecrets(self.project, self.permissions, self.shell.environ, fence)
        self.runs.screen = self.secrets.in_event
        self.tracing = tracing_for(settings, self.secrets)
        if self.tracing:
            self._wrappers.append(partial(self.tracing.wrap, lambda: self.transcript.session_id))
        self._source = stored.named_transcript(settings)
        path = stored.path_to_write(self._source, settings)
        self.transcript: Transcript = Transcript(path, cwd, self.secrets)
        self.waiting = Waiting(path, self.secrets)
        self.size_estimate = SizeEstimate()
        self.system = ""  # the system prompt of the latest turn
        self.must_reset = False  # whether the conversation is to be left before its next use
        self._starting: asyncio.Task[None] | None = None
        self._warming: asyncio.Task[None] | None = None  # loads what the first request needs
        self._preparing: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self._is_closed = False
        self._has_begun = False  # whether a SessionStart awaits its SessionEnd

    # --- Starting and ending ---

    async def open(self) -> None:
        """Settle all that may need a question. The servers go on starting: see `ready`."""
        async with self._opening:
            if self._is_closed:
                raise SetupError("This agent is closed. Make a new one, with resume= to carry on.")
            if self._starting is None:
                await self.runs.stoppable(self._settle())
                self._starting = asyncio.create_task(self._start())

    async def ready(self) -> None:
        await self.open()
        assert self._starting
        await asyncio.shield(self._starting)  # Ctrl-C stops the wait, and not the servers

    async def close(self) -> None:
        self.runs.check_caller()
        self._is_closed = True
        await self.runs.stop()
        try:
            for task in filter(None, (self._starting, self._warming, self._preparing)):
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
            await self.gate.withdraw_questions()
            await self._end("prompt_input_exit" if self.ask else "other")
        finally:
            await asyncio.gather(
                self.shell.close(), self.servers.close(), self.connections.aclose()
            )
            await self.tracker.close()

    async def _settle(self) -> None:
        await self.project.ask_for_trust()
        self.permissions.take_effect()
        for entry in self.project.entries("host"):
            try:
                self._network.allow(entry.value)
            except SetupError as error:
                self.emit(Notice(f"{entry.source}: {error}"))
        await self.models.prepare()
        self.shell.environ.update(self.settings.without_keys(self.project.env))
        self.shell.variables = Variables.of(self.project)
        if self.settings.confine:
            await self.shell.require_full_sandbox()
        if self.permissions.sandbox and not await self.gate.has_sandbox():
            problem = "needs bubblewrap or Landlock, and neither works here. See --doctor"
            if self.settings.sandbox:
                raise SetupError(f"--sandbox {problem}, or leave the flag out to be asked instead.")
            self.emit(Notice(f"The sandbox that a settings file turns on {problem}."))
        if self.settings.alias:
            await self._take_originals_path()
        await self._load(self.transcript, self._source)
        self.waiting.load()  # whoever held the transcript until now may have taken some

    async def _take_originals_path(self) -> None:
        from minikit.workspace.copies import require_no_reference

        alias = self.settings.alias
        lacks_mounts = await self.gate.has_sandbox() and not self.shell.has_namespaces
        if lacks_mounts or not await asyncio.to_thread(own_path.launcher, *alias):
            await asyncio.to_thread(require_no_reference, alias)
        else:
            self.servers.alias = alias

    async def _start(self) -> None:
        settings, permissions, transcript = self.settings, self.permissions, self.transcript
        command_hooks = CommandHooks(
            self.project, permissions, self.shell.environ, self.tracker, self.emit
        )
        own: dict[str, Server] = {
            "ending": self.ending,
            "functions": self._functions,
            "settings": command_hooks,
        }
        await self.servers.connect(self.project.servers, own, permissions.hidden)
        self._warming = asyncio.create_task(self.connections.warm_up(self.models.main))
        # A conversation comes back in the mode that it was left in, unless a flag says otherwise.
        is_resumed = transcript.messages and "permission_mode" not in settings.flagged
        plan_mode = transcript.plan_mode if is_resumed else permissions.starts_in_plan_mode
        if transcript.plan_mode and not plan_mode:
            self.emit(Notice("The conversation was in plan mode, which --permission-mode ends."))
        source = "fork" if settings.fork_session else "resume"
        await self._begin(source if transcript.messages else "startup", plan_mode)
        self.announce_state()

    async def _load(self, transcript: Transcript, source: Path | None) -> None:
        if source:
            for news in await asyncio.to_thread(stored.load, transcript, source):
                self.emit(Notice(news))

    async def _begin(self, source: str, plan_mode: bool) -> None:
        await self.tracker.follow(self.transcript)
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

    async def _prepare(self) -> None:
        """While the model thinks, get ready what the first command will need."""
        if self._warming:
            await asyncio.wait([self._warming])
        await asyncio.sleep(SENDING_SECONDS)
        if self._warms_sandbox and self.permissions.uses_sandbox:
            self._warms_sandbox = False
            await self.gate.has_sandbox()
            self.announce_state()
        await self.secrets.find()

    async def _may_reach(self, host: str) -> bool | None:
        return await self.gate.may_reach(host)

    # --- For the loop ---

    def emit(self, event: Event) -> None:
        if isinstance(event, RequestStarted) and (not self._preparing or self._preparing.done()):
            self._preparing = asyncio.create_task(self._prepare())
        self.runs.emit(event)

    def sandbox_note(self, toolset: Toolset, messages: list[Message]) -> list[Block]:
        route = self.routes(toolset).get("Bash")
        if route is None or not route.tool.callbacks or self.gate.hides(route):
            return []
        return briefing.sandbox_note(self.permissions, messages)

    @property
    def hooks(self) -> Hooks:
        mode = self.permissions.mode.replace("manual", "default")
        common = {"permission_mode": mode, "model": self.models.main.name}
        return Hooks(self.servers, self.transcript, self.emit, common)

    def routes(self, toolset: Toolset) -> dict[str, Route]:
        return self._offer(toolset).routes

    def _offer(self, toolset: Toolset) -> Offer:
        """A tool that only puts questions is for a main agent whose front can show them."""
        can_choose = self._shows_choices and toolset.parent is None

        def is_given(route: Route) -> bool:
            only_asks = route.tool.callbacks == ("question_callback",)
            return toolset.offers(route) and (can_choose or not only_asks)

        return Offer(self.servers, is_given, self.gate.hides)

    async def ask_choice(self, question: Question) -> Answer:
        return await self.questions.ask(question) if self._shows_choices else Answer(False)

    def request(self, system: str, transcript: Transcript, toolset: Toolset) -> Request:
        tools = self._offer(toolset).tools(transcript.state)
        cache_key = transcript.agent_id or transcript.session_id
        return Request(system, list(transcript.messages), tools, cache_key)

    async def wrapped(
        self,
        kind: OperationKind,
        name: str,
        input: Any,
        work: Callable[[], Awaitable[T]],
        model: Model | None = None,
    ) -> T:
        """Every run, sub-agent, request and call passes through here, and so can be wrapped."""
        operation = Operation(kind, name, self.transcript.session_id, input)
        if model:
            operation = replace(operation, provider=model.provider, cost_of=model.cost_of)
        for wrapper in self._wrappers:
            work = partial(wrapper, operation, work)
        return await work()

    async def with_tools(self, functions: Functions, work: Callable[[], Awaitable[T]]) -> T:
        """The model is offered these functions too, for as long as the work lasts."""
        if not functions:
            return await work()
        extra = FunctionServer(functions)
        await self.ready()
        async with self.servers.including("run", extra):
            return await work()

    async def begin_run(self) -> None:
        """Forget what held for the last run alone."""
        await self._catch_up()
        self.permissions.turn_rules = []
        self.ending.misses = 0
        self.servers.retry_failed()
        self.tracker.begin_run()
        self.secrets.begin_run()

    async def end_run(self, outcome: Outcome, budget: Budget) -> Outcome:
        """The outcome, with what the run spent and changed."""
        changes, spent = Changes(), budget.ledger.spending
        with suppress(asyncio.CancelledError):  # the run is over, so there is nothing left to stop
            changes = await self.tracker.end_run()
            await self.gate.withdraw_questions()
        return replace(
            outcome,
            usage=spent.usage,
            cost_usd=spent.cost_usd,
            changes=changes,
            transcript_path=self.transcript.path,
        )

    # --- Changes that the user makes ---

    async def between_runs(self, change: Callable[[], Awaitable[T]]) -> T:
        async def work() -> T:
            await self._catch_up()
            return await change()

        return await self.runs.between_runs(work)

    def reset(self) -> None:
        self.must_reset = True
        self.waiting.take_all()

    async def _catch_up(self) -> None:
        await self.ready()
        if self.must_reset:
            await self.switch(None)
            self.must_reset = False

    async def switch(self, name: str | Path | None) -> None:
        """Leave this conversation for a stored one, or with None for a new one."""
        source = None
        if name is not None:
            source = await asyncio.to_thread(stored.find_transcript, str(name), self.settings)
        if source == self.transcript.path:
            return
        path = source or stored.path_to_write(None, self.settings)
        transcript = Transcript(path, self.settings.cwd, self.secrets)
        waiting = Waiting(path, self.secrets)
        await self._load(transcript, source)
        if self.must_reset:  # words steered since a reset are meant for the new conversation
            for words in self.waiting.take_all():
                waiting.add(words.content, words.is_prompt)
        self.waiting = waiting
        await self.shell.end_commands()
        await self._end("resume" if source else "clear")
        self.transcript, self.size_estimate = transcript, SizeEstimate()
        plan_mode = transcript.plan_mode if source else self.permissions.plan_mode
        await self._begin("resume" if source else "clear", plan_mode)

    async def undo(self) -> Undone:
        undone = await self.tracker.undo(self.transcript)
        self.size_estimate = SizeEstimate()
        await self.set_plan_mode(self.transcript.plan_mode or self.permissions.plan_mode)
        return undone

    async def configure(self, model: str | None, effort: str | None, mode: str | None) -> None:
        if mode is not None and mode not in PERMISSION_MODES:
            raise SetupError(f"The mode is one of {', '.join(PERMISSION_MODES)}, not {mode!r}.")
        if model is not None or effort is not None:
            await self.between_runs(partial(self._change_model, model, effort))
        if mode is not None:
            await self.ready()
            await self._set_mode(mode)
            await self.gate.has_sandbox()  # so that the state is true from here on
            self.announce_state()

    async def _change_model(self, model: str | None, effort: str | None) -> None:
        await self.models.change(model, effort)
        await self.servers.renew_builtin()
        if self.permissions.plan_mode:
            await self.servers.tell_plan_mode(True, self.transcript.state)
        self.size_estimate = SizeEstimate()

    async def _set_mode(self, mode: str) -> None:
        if mode != "plan":
            self.permissions.set_mode_after_plan(mode)
        if self.runs.is_running and self.permissions.plan_mode != (mode == "plan"):
            # Servers tell the model of plan mode at a prompt, and none may come for a while.
            news = prompt(f"permissions/plan_mode_{'began' if mode == 'plan' else 'ended'}")
            self.transcript.hold_note([text_block(news)])
        await self.set_plan_mode(mode == "plan")

    async def set_plan_mode(self, on: bool) -> None:
        changed, self.permissions.plan_mode = on != self.permissions.plan_mode, on
        self.transcript.set_plan_mode(on)
        if changed:
            await self.servers.tell_plan_mode(on, self.transcript.state)

    # --- Seen from outside ---

    def announce_state(self) -> None:
        if self.runs.has_listeners:
            self.emit(StateChanged(self.state()))

    def state(self) -> State:
        permissions, transcript, model = self.permissions, self.transcript, self.models.main
        request = self.request(self.system, transcript, Toolset())
        rules = (permissions.deny, permissions.ask, permissions.allow)
        reply = transcript.last_reply
        return State(
            conversation=transcript.session_id,
            transcript_path=transcript.path,
            folders=tuple(permissions.folders),
            model=model.name,
            digest_model=self.models.digest.name,
            effort=model.options.effort,
            permission_mode=permissions.mode,
            mode_after_plan=permissions.mode_after_plan,
            sandbox=self.shell.backend_name if permissions.uses_sandbox else None,
            rules=Rules(*(tuple(rule.text for rule in each) for each in rules)),
            servers=self.servers.states(),
            tools=tuple(tool.name for tool in request.tools),
            spending=self.ledger.spending,
            context_tokens=self.size_estimate.estimate(request) + self.size_estimate.unseen,
            context_window=model.window,
            is_running=self.runs.is_running,
            has_work=transcript.has_work,
            is_paused=bool(transcript.pending_calls) and not self.runs.is_running,
            questions=self.questions.open,
            waiting=tuple(typed_in(words.content) for words in self.waiting.words),
            last_prompt=(transcript.typed or text_of(transcript.request[:1]))[:EXCERPT_CHARACTERS],
            last_answer=reply.text[:EXCERPT_CHARACTERS] if reply else "",
        )

    def history(self, usual_tools: list[Tool]) -> list[Event]:
        from minikit.host.transcript.replay import history_of

        def price(reply: Message) -> float | None:
            model = self.models.main
            return model.cost_of(reply) if reply.model == model.stored_name else None

        routes = self.routes(Toolset()) | self.servers.routes
        tools = {tool.name: tool for tool in usual_tools}
        tools |= {name: route.tool for name, route in routes.items()}
        path = self.transcript.path if self._starting else self._source
        return history_of(path, tools, price) if path and not self.must_reset else []

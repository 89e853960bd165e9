"""The conversation that an agent is in: its transcript, its mode, and how it looks from outside."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from minikit.common.text import clip
from minikit.host.compaction import SizeEstimate
from minikit.host.hooks import Hooks
from minikit.host.limits import Budget, Ledger
from minikit.host.parts import Parts
from minikit.host.transcript import stored
from minikit.host.transcript.pending import Waiting
from minikit.host.transcript.writer import Transcript
from minikit.models.model import Model
from minikit.prompts import prompt
from minikit.workspace.workspace import PromptInfo, Toolset, Undone
from typedefs import (
    BackgroundCommand,
    Block,
    Event,
    Message,
    Notice,
    Operation,
    OperationKind,
    PluginState,
    Request,
    Rules,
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
MAX_WAKES = 5  # turns that background commands may start between two prompts


class Conversation:
    """`switch` puts another transcript in this one's place, so keep none for longer than a run."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._workspace = parts.workspace
        self._permissions = parts.workspace.permissions
        self._scratch = ExitStack()  # the folders of transcripts that are not to be kept
        self._source = stored.named_transcript(parts.settings)  # what it resumes or forks
        self.transcript, self.waiting = self._stores(
            stored.path_to_write(self._source, parts.settings)
        )
        self.size_estimate = SizeEstimate()
        self.system = ""  # the system prompt of the latest turn
        self.wakes_left = 0
        self._since_prompt = Ledger(Spending())
        self._best_of = ""
        self._best_of_once = ""  # for the next prompt alone
        self._is_loaded = False
        self._has_begun = False  # whether a SessionStart awaits its SessionEnd
        self._until_end = AsyncExitStack()

    def _stores(self, path: Path) -> tuple[Transcript, Waiting]:
        secrets = self._workspace.secrets
        if self.parts.settings.no_session_persistence:  # the loop still needs a file to work from
            from tempfile import TemporaryDirectory

            path = Path(self._scratch.enter_context(TemporaryDirectory()), path.name)
        return Transcript(path, self.parts.settings.cwd, secrets), Waiting(path, secrets)

    # --- Entering and leaving ---

    async def load(self) -> None:
        settings = self.parts.settings
        last = None
        if settings.resume_session_at or settings.resume_drops_turn:
            from minikit.host.transcript.cutting import check_cut

            last = await asyncio.to_thread(check_cut, self._source, settings)
        await self._read(self._source, self.transcript)
        if last:
            await asyncio.to_thread(self.transcript.go_back_to, last)
        self.waiting.load()  # whoever held the transcript until now may have taken some
        self._is_loaded = True
        if name := settings.name:
            self.transcript.rename(name)

    async def begin(self) -> None:
        """A conversation comes back in the mode that it was left in, unless a flag says not."""
        settings, transcript = self.parts.settings, self.transcript
        is_resumed = transcript.messages and "permission_mode" not in settings.flagged
        plan_mode = transcript.plan_mode if is_resumed else self._permissions.starts_in_plan_mode
        if transcript.plan_mode and not plan_mode:
            news = "The conversation was in plan mode, which --permission-mode ends."
            self.parts.emit(Notice(news))
        source = "fork" if settings.fork_session else "resume"
        await self._enter(source if transcript.messages else "startup", plan_mode)
        self.announce_state()

    async def end(self, reason: str) -> None:
        try:
            await self._until_end.aclose()
            if self._has_begun:
                self._has_begun = False
                await self.hooks.fire("SessionEnd", reason=reason)
        finally:
            self.transcript.close()

    def discard_scratch(self) -> None:
        self._scratch.close()

    async def switch(self, name: str | Path | None, takes_words: bool = False) -> None:
        """Leave this conversation for a stored one, or with None for a new one."""
        settings, source = self.parts.settings, None
        if name is not None:
            source = await asyncio.to_thread(stored.find_transcript, str(name), settings)
        if source == self.transcript.path:
            return
        transcript, waiting = self._stores(source or stored.path_to_write(None, settings))
        await self._read(source, transcript)
        for words in self.waiting.take_all() if takes_words else ():
            waiting.add(words.content, words.is_prompt)
        self.waiting = waiting
        reason = "resume" if source else "clear"
        await self._workspace.shell.end_commands()
        await self.end(reason)
        self.transcript, self.size_estimate = transcript, SizeEstimate()
        await self._enter(reason, transcript.plan_mode if source else self._permissions.plan_mode)

    async def _read(self, source: Path | None, transcript: Transcript) -> None:
        if source and (source.exists() or not self.parts.settings.no_session_persistence):
            for news in await asyncio.to_thread(stored.load, transcript, source):
                self.parts.emit(Notice(news))

    async def _enter(self, source: str, plan_mode: bool) -> None:
        await self._workspace.tracker.follow(self.transcript)
        await self.set_plan_mode(plan_mode)
        self._has_begun = True
        await self.hooks.tell("SessionStart", source=source)
        if self.parts.is_attended and self.hooks.is_heard("Notification"):
            from minikit.host.notifications import Notifier

            notifier = Notifier(lambda: self.hooks)
            self._until_end.push_async_callback(notifier.stop)
            self._until_end.callback(self.parts.runs.subscribe(notifier))

    # --- For the loop ---

    def budget_for(self, task: list[Block]) -> Budget:
        """A run that only brings news of a command draws on what the last prompt has left."""
        if self.parts.origin:
            return self.parts.origin.budget
        if task or self.waiting.words or self.transcript.has_work:
            self.wakes_left, self._since_prompt = MAX_WAKES, Ledger(Spending())
        else:
            self.wakes_left -= 1
        return Budget(self.parts.settings, self.parts.ledger, self._since_prompt)

    def take_best_of(self) -> str:
        """Neither a plan nor news of a background command is worth several attempts."""
        best_of = self._best_of_once or self._best_of
        if best_of and self._permissions.plan_mode:
            self.parts.emit(Notice("In plan mode, a prompt gets one attempt."))
        elif self.transcript.has_work:
            self._best_of_once = ""
            return best_of
        return ""

    @property
    def wants_turn(self) -> bool:
        parts, jobs = self.parts, self._workspace.shell.background.values()
        if not any(job.has_news and not job.is_stopped for job in jobs):
            return False
        is_free = parts.is_attended and parts.runs.is_idle and not self.transcript.has_work
        budget = Budget(parts.settings, parts.ledger, self._since_prompt)
        return is_free and self.wakes_left > 0 and not budget.exhausted()

    @property
    def hooks(self) -> Hooks:
        parts, mode = self.parts, self._permissions.mode.replace("manual", "default")
        common = {"permission_mode": mode, "model": parts.models.main.name}
        return Hooks(parts.servers, self.transcript, parts.emit, common)

    def request(self, system: str, transcript: Transcript, toolset: Toolset, model: str) -> Request:
        tools = self.parts.offer(toolset).tools(transcript.state, model)
        cache_key = transcript.agent_id or transcript.session_id
        return Request(system, list(transcript.messages), tools, cache_key)

    def sandbox_note(self, toolset: Toolset, messages: list[Message]) -> list[Block]:
        """What a model that has seen these messages has yet to be told of how its commands run."""
        route = self.parts.offer(toolset).routes.get("Bash")
        if route is None or not route.tool.callbacks or self._workspace.gate.hides(route):
            return []
        return toolset.permissions(self._permissions).sandbox_note(messages)

    def standing_notes(self, toolset: Toolset) -> list[Block]:
        """What the host says again after a summary."""
        jobs = self._workspace.shell.background.items()
        lines = [f"{id}: {clip(job.command, 200)}" for id, job in jobs if not job.is_end_known]
        note = text_block(prompt("shell/jobs_running", jobs="\n".join(lines)))
        return self.sandbox_note(toolset, []) + ([note] if lines else [])

    async def wrapped(
        self,
        kind: OperationKind,
        name: str,
        input: Any,
        work: Callable[[], Awaitable[T]],
        model: Model | None = None,
    ) -> T:
        """Do a run, sub-agent, request or call inside the caller's `wrap` and a trace's span."""
        operation = Operation(kind, name, self.transcript.session_id, input)
        if model:
            operation = replace(operation, provider=model.provider, cost_of=model.cost_of)
        if wrapper := self.parts.wrapper:
            work = partial(wrapper, operation, work)
        if tracing := self.parts.tracing:
            work = partial(tracing.wrap, operation, work)
        return await work()

    # --- Changes that the user makes ---

    async def rewind(self, prompt_id: str | None, conversation: bool, files: bool) -> Undone:
        if not (conversation or files):
            raise SetupError("A rewind takes back the conversation, the files or both. Choose one.")
        undone = await self._workspace.tracker.rewind(prompt_id, conversation, files)
        if not conversation and (paths := undone.restored + undone.removed):
            facts = {"prompt": clip(undone.prompt, 200), "paths": clip("\n".join(paths), 2000)}
            self.transcript.add_note([text_block(prompt("loop/files_rewound", **facts))])
        self.size_estimate, self.wakes_left = SizeEstimate(), 0
        await self.set_plan_mode(self.transcript.plan_mode or self._permissions.plan_mode)
        return undone

    async def rename(self, name: str) -> None:
        self.transcript.rename(name)

    async def set_check(self, command: str | None) -> None:
        self.parts.check = (command or "").strip() or None

    async def set_best_of(self, best_of: str, once: bool) -> None:
        if best_of:
            from minikit.host.attempts.plan import planned

            await planned(self.parts, best_of)
        self._best_of_once = best_of if once else ""
        self._best_of = self._best_of if once and best_of else best_of

    async def add_folder(self, name: str) -> Path:
        folder = self._permissions.add_folder(name)
        self._workspace.secrets.begin_run()  # so that it is searched before anything is attached
        self.transcript.hold_note([text_block(prompt("permissions/folder_added", folder=folder))])
        await asyncio.gather(*(each.tell_of_roots() for each in self.parts.servers.remotes))
        return folder

    async def add_rules(self, kind: str, texts: Sequence[str], save: bool) -> None:
        permissions = self._permissions
        lists = {"allow": permissions.allow, "ask": permissions.ask, "deny": permissions.deny}
        if isinstance(texts, str) or kind not in (*lists, "folder"):
            raise SetupError("Give allow, ask, deny or folder, and then a list.")
        if kind == "folder":
            texts = [str(await self.add_folder(name)) for name in texts]
        else:
            lists[kind] += permissions.whole_rules(texts, restricts=kind != "allow")
            self.parts.servers.hidden[:] = permissions.hidden
        if save:
            await permissions.save(kind, tuple(texts))
        self.announce_state()

    async def change_model(self, model: str | None, effort: str | None) -> None:
        await self.parts.change_model(model, effort)
        if self._permissions.plan_mode:
            await self.parts.servers.tell_plan_mode(True, self.transcript.state)
        self.size_estimate = SizeEstimate()

    async def set_mode(self, mode: str) -> None:
        if mode != "plan":
            self._permissions.set_mode_after_plan(mode)
        if self.parts.runs.is_running and self._permissions.plan_mode != (mode == "plan"):
            # Servers tell the model of plan mode at a prompt, and none may come for a while.
            news = prompt(f"permissions/plan_mode_{'began' if mode == 'plan' else 'ended'}")
            self.transcript.hold_note([text_block(news)])
        await self.set_plan_mode(mode == "plan")
        await self._workspace.gate.has_sandbox()  # so that the state is true from here on
        self.announce_state()

    async def set_plan_mode(self, on: bool) -> None:
        has_changed = on != self._permissions.plan_mode
        self._permissions.plan_mode = on
        self.transcript.set_plan_mode(on)
        if has_changed:
            await self.parts.servers.tell_plan_mode(on, self.transcript.state)

    # --- Seen from outside ---

    def announce_state(self) -> None:
        if self.parts.runs.has_listeners:
            self.parts.emit(StateChanged(self.state()))

    def state(self) -> State:
        parts, permissions = self.parts, self._permissions
        transcript, model = self.transcript, parts.models.main
        request = self.request(self.system, transcript, parts.toolset, model.name)
        rules = (permissions.deny, permissions.ask, permissions.allow)
        reply = transcript.last_reply
        return State(
            conversation=transcript.session_id,
            transcript_path=transcript.path,
            folders=tuple(permissions.folders),
            model=model.name,
            digest_model=parts.models.digest.name,
            effort=model.options.effort,
            permission_mode=permissions.mode,
            mode_after_plan=permissions.mode_after_plan,
            sandbox=self._workspace.shell.backend_name if permissions.uses_sandbox else None,
            rules=Rules(*(tuple(rule.text for rule in each) for each in rules)),
            servers=parts.servers.states(),
            plugins=tuple(PluginState(p.name, p.root) for p in self._workspace.project.plugins),
            tools=tuple(tool.name for tool in request.tools),
            spending=parts.ledger.spending,
            context_tokens=self.size_estimate.estimate(request) + self.size_estimate.unseen,
            context_window=model.window,
            is_running=parts.runs.is_running,
            has_work=transcript.has_work,
            is_paused=bool(transcript.pending_calls) and not parts.runs.is_running,
            questions=parts.questions.open,
            waiting=tuple(typed_in(words.content) for words in self.waiting.words),
            last_prompt=(transcript.typed or text_of(transcript.request[:1]))[:EXCERPT_CHARACTERS],
            last_answer=reply.text[:EXCERPT_CHARACTERS] if reply else "",
            background=tuple(
                BackgroundCommand(job_id, job.command, job.exit_code)
                for job_id, job in self._workspace.shell.background.items()
            ),
            wants_turn=self.wants_turn,
            name=transcript.name,
            output_style=self._workspace.project.output_style,
            check=parts.check,
            best_of=self._best_of_once or self._best_of or None,
        )

    def history(self, usual_tools: list[Tool]) -> list[Event]:
        from minikit.host.transcript.replay import history_of

        def price(reply: Message) -> float | None:
            model = self.parts.models.main
            return model.cost_of(reply) if reply.model == model.stored_name else None

        routes = self.parts.offer(Toolset()).routes | self.parts.servers.routes
        tools = {tool.name: tool for tool in usual_tools}
        tools |= {name: route.tool for name, route in routes.items()}
        return history_of(self._stored, tools, price) if self._stored else []

    def prompts(self) -> list[PromptInfo]:
        from minikit.host.transcript.replay import turns_in

        turns = turns_in(self._stored) if self._stored and self._stored.is_file() else []
        return [PromptInfo(turn.id, turn.prompt) for turn in turns if turn.id]

    @property
    def _stored(self) -> Path | None:
        return self.transcript.path if self._is_loaded else self._source

#!/usr/bin/env python3
"""The agent: two loops, the way of one tool call, and the callbacks.

The interaction loop reads a prompt and hands it to the agentic loop, which calls the model and its
tools until there is an answer. The end of the transcript decides each next step, and resuming, dry
runs and sub-agents all follow from that. Tools, system prompt and reminders come from servers.
"""

import asyncio
import gc
import os
import sys
import time
from collections.abc import AsyncGenerator, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, Unpack

import adapter
import core_tools
from minikit.common.checkout import ensure_environment
from minikit.common.tasks import batches, side_by_side
from minikit.common.text import clip
from minikit.config.settings import Settings, load_settings
from minikit.fronts.cli import start
from minikit.fronts.front import Front
from minikit.host import callbacks, slash
from minikit.host.context.compaction import Compactor, SizeEstimate
from minikit.host.gate.gate import Permit, Toolset
from minikit.host.hooks.dispatch import Hooks
from minikit.host.limits import Budget
from minikit.host.mcp.servers import BARE_BASH, Route
from minikit.host.options import Options, Task, as_ask, blocks_of
from minikit.host.repeats import Repeats
from minikit.host.runs import Runs, events_of
from minikit.host.session import Session
from minikit.host.transcript import pending
from minikit.host.transcript.journal import WriteError
from minikit.host.transcript.writer import Transcript
from minikit.models.catalogue import Model
from minikit.prompts import prompt
from typedefs import (
    Answer,
    Block,
    Blocked,
    Changes,
    CommandStarted,
    Compacted,
    ContextFullError,
    Emit,
    EndRun,
    Event,
    Finished,
    FromSubagent,
    Message,
    ModelError,
    Notice,
    Outcome,
    Progress,
    Question,
    Reminder,
    Replied,
    Request,
    Retrying,
    Server,
    SetupError,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolStarted,
    Usage,
    text_block,
    text_of,
)

__all__ = [  # noqa: RUF022
    "Agent", "run_agent", "SetupError", "Outcome", "Changes", "Usage",
    "ToolCall", "ToolResult", "EndRun", "Question", "Answer",
    "Event", "TextDelta", "ThinkingDelta", "Replied", "Retrying", "ToolStarted", "ToolFinished",
    "CommandStarted", "Blocked", "Reminder", "Notice", "Compacted", "Progress", "FromSubagent",
    "Finished",
]  # fmt: skip

MAX_DEPTH = 2  # of sub-agents within sub-agents
MAX_CONTINUATIONS = 3  # of one answer that keeps hitting the output limit
INTERRUPTED = Outcome("interrupted", "Interrupted.")


@dataclass
class Env:
    """What the loop works with in one run. A sub-agent gets a copy."""

    # Shared with sub-agents:
    session: Session
    budget: Budget
    execute_tools: bool
    endings: list[Outcome]  # a tool or a hook ends the whole run by adding one

    # Each agent's own:
    model: Model
    transcript: Transcript
    size_estimate: SizeEstimate
    emit: Emit
    system: str = ""
    toolset: Toolset = field(default_factory=Toolset)
    lineage: tuple[str, ...] = ()  # the types of the sub-agents, from the main agent down to this

    @classmethod
    def of(cls, session: Session) -> Self:
        return cls(
            session=session,
            budget=Budget(session.settings, session.ledger),
            execute_tools=session.settings.execute_tools,
            endings=[],
            model=session.model,
            transcript=session.transcript,
            size_estimate=session.size_estimate,
            emit=session.emit,
            system=session.system,
        )

    @property
    def routes(self) -> dict[str, Route]:
        routes = self.session.servers.routes
        return {name: route for name, route in routes.items() if self.toolset.offers(route)}

    @property
    def hooks(self) -> Hooks:
        return self.session.hooks.of(self.transcript, self.emit, self.lineage)

    @property
    def compactor(self) -> Compactor:
        summariser = partial(side_request, self, "summary", self.model)
        return Compactor(
            self.transcript,
            self.size_estimate,
            self.model,
            self.hooks,
            self.emit,
            self.request,
            summariser,
        )

    def request(self) -> Request:
        tools = [route.tool for route in self.routes.values() if not self.session.gate.hides(route)]
        cache_key = self.transcript.agent_id or self.transcript.session_id
        return Request(self.system, list(self.transcript.messages), tools, cache_key)


# --- The agentic loop -----------------------------------------------------------------------------


async def take_turn_in_time(env: Env, blocks: list[Block]) -> Outcome:
    """`take_turn`, with each expected way of stopping made an outcome."""
    seconds = env.session.settings.max_seconds
    try:
        async with asyncio.timeout(seconds) as deadline:
            return await take_turn(env, blocks)
    except (ModelError, WriteError) as error:
        env.session.ledger.failure = error if isinstance(error, ModelError) else None
        return Outcome("failed", str(error))
    except (TimeoutError, asyncio.CancelledError):
        pending.note_interruption(env.transcript)
        if not (seconds and deadline.expired()):
            raise
        return Outcome("limit", env.budget.reached("--max-seconds", seconds))


async def take_turn(env: Env, blocks: list[Block]) -> Outcome:
    """Add a prompt, results for paused calls, both or neither; then carry on."""
    transcript = env.transcript
    env.session.servers.retry_failed()
    if words := pending.take_supplied_results(transcript, blocks):
        verdict = await env.hooks.on_prompt(text_of(words))
        if verdict.blocks or verdict.halt:
            return Outcome("blocked", verdict.halt or verdict.reason)
        pending.settle_calls(transcript, env.emit, moving_on=True)
        try:
            words = await expand_command(env, words)
        except SetupError as error:
            return Outcome("failed", str(error))
        transcript.add_prompt(words, verdict.before, verdict.after, verdict.state)
    elif not transcript.has_work:
        return Outcome("failed", "Nothing to do. Give a prompt with -p or on stdin.")
    env.system = env.session.system = await env.session.servers.system_prompt(transcript.state)
    return await agentic_loop(env)


async def expand_command(env: Env, words: list[Block]) -> list[Block]:
    """If the prompt is a /command that a server offers, what that stands for."""
    session = env.session
    expansion = await slash.expand(session.servers, text_of(words[:1]), env.transcript.state)
    if expansion is None:
        return words
    session.permissions.turn_rules = await slash.granted_rules(
        expansion, session.project, session.permissions
    )
    env.model = session.model_named(expansion.model, env.model)
    env.transcript.hold_note([], expansion.state)
    text = ""
    for part in expansion.parts:
        if not isinstance(part, str):
            part = (await invoke_tool(env, ToolCall("", "Bash", part), BARE_BASH)).text
        text += part
    return [text_block(text if text.strip() else text_of(words[:1])), *words[1:]]


async def agentic_loop(env: Env) -> Outcome:
    """Work until there is an answer that no Stop hook objects to."""
    for times_sent_back in count():
        outcome = await work(env)
        outcome = outcome if env.lineage else env.session.ending.checked(outcome)
        if outcome.status != "done" or not await env.hooks.on_stop(outcome.text, times_sent_back):
            break
        if not env.lineage:
            env.endings.clear()
    return outcome


async def work(env: Env) -> Outcome:
    transcript, ending = env.transcript, env.session.ending
    repeats = Repeats(transcript, env.emit)
    answer_parts: list[str] = []
    while not env.endings:
        pending.settle_calls(transcript, env.emit)
        if calls := transcript.pending_calls:
            if not env.execute_tools:
                return Outcome("paused", pending_calls=calls)
            await run_calls(env, calls)
            continue

        if outcome := ending.given_up():
            return outcome
        if limit := env.budget.exhausted() or repeats.check():
            return Outcome("limit", limit)
        reply = await call_model(env)
        if reply.stop_reason == "refusal":
            return Outcome("failed", f"The model refused to go on. {reply.text}".strip())
        answer_parts = [] if reply.calls else [*answer_parts, reply.text]
        if len(answer_parts) > MAX_CONTINUATIONS and transcript.was_cut_off:
            return Outcome("limit", "The answer keeps hitting the model's output limit.")

        if not transcript.has_work:
            if env.lineage or ending.tool is None:
                return Outcome("done", "".join(answer_parts))
            ending.demand(transcript)
    return env.endings[0]


async def call_model(env: Env) -> Message:
    transcript = env.transcript
    if transcript.was_cut_off:
        transcript.hold_note([text_block(prompt("loop/cut_off"))])
    transcript.write_held_notes()
    env.budget.count_turn()
    await env.session.servers.refresh()
    await env.compactor.make_room()
    while True:
        request = env.request()
        try:
            reply = await complete(env, env.model, request, env.emit)
            break
        except ContextFullError as error:
            await env.compactor.recover(error)
    env.size_estimate.observe(request, reply)
    transcript.add_reply(reply)
    env.emit(Replied(reply, env.model.cost(reply.usage)))
    if not reply.text and not reply.calls:
        env.emit(Notice("The model's reply was empty."))
    return reply


async def side_request(env: Env, purpose: str, model: Model, system: str, user: str) -> Message:
    """One request without tools, outside the conversation."""

    def emit_all_but_text(event: Event) -> None:
        if not isinstance(event, TextDelta | ThinkingDelta):
            env.emit(event)

    if limit := env.budget.exhausted(for_turn=False):
        raise ModelError(limit)
    request = Request(system, [Message("user", [text_block(user)])])
    reply = await complete(env, model, request, emit_all_but_text)
    env.transcript.add_aside(purpose, reply)
    return reply


async def complete(env: Env, model: Model, request: Request, emit: Emit) -> Message:
    began = time.monotonic()
    reply = await adapter.acompletion(model, request, emit, env.session.connections)
    env.budget.charge(model, reply.usage, time.monotonic() - began)
    return reply


# --- Tool calls -----------------------------------------------------------------------------------


async def run_calls(env: Env, calls: list[ToolCall]) -> None:
    """Calls that only read run side by side, as do sub-agents. The others run in order."""
    routes = env.routes

    async def answer(call: ToolCall) -> None:
        env.emit(ToolStarted(call))
        if env.endings:
            result = ToolResult.error(prompt("loop/not_run"))
        elif call.name in routes:
            result = env.compactor.fitted(await invoke_tool(env, call, routes[call.name]))
        else:
            env.session.servers.retry_failed(call.name)
            known = ", ".join(routes) or "none"
            result = ToolResult.error(prompt("loop/unknown_tool", name=call.name, known=known))
        env.transcript.add_result(call.id, result)
        env.emit(ToolFinished(call, result))

    def company(call: ToolCall) -> str | None:
        return callbacks.company(routes[call.name].tool) if call.name in routes else None

    for batch in batches(calls, company):
        await side_by_side(map(answer, batch))


async def invoke_tool(env: Env, call: ToolCall, route: Route) -> ToolResult:
    """Hook, gate, call, callback, hook."""
    before = await env.hooks.before_tool(call)
    if before.updated_input is not None:
        call = replace(call, input=before.updated_input)
    if before.halt:
        env.endings.append(Outcome("blocked", before.halt))

    permit = await env.session.gate.decide(call, route, before, env.toolset, env.emit)
    if permit.refusal:
        return ToolResult.error(permit.refusal)

    if not route.tool.read_only:
        await env.session.tracker.before_change(call, permit.edited)
    env.transcript.mark_started(call)
    result = await route.call(call.input, env.transcript.state)

    try:
        callback = callbacks.callback_in(result, route.tool)
    except ValueError as error:
        callback, result = None, ToolResult.error(prompt("callbacks/bad_callback", reason=error))
    if callback:
        result = replace(await follow_callback(env, call, permit, callback), state=result.state)
    else:
        result = callbacks.with_refusal(result, route, env.emit)

    after = await env.hooks.after_tool(call, result)
    if after.halt:
        env.endings.append(Outcome("blocked", after.halt))
    elif result.ends_run:
        env.endings.append(Outcome("done", result.text))
    return result


# --- Callbacks: work that a tool hands to the host ------------------------------------------------


async def follow_callback(
    env: Env, call: ToolCall, permit: Permit, callback: callbacks.Callback
) -> ToolResult:
    match callback:
        case callbacks.BashCallback():
            return await bash_callback(env, call, permit, callback)
        case callbacks.JobCallback():
            return await env.session.shell.check_job(callback.job, callback.stop)
        case callbacks.PlanCallback():
            return await plan_callback(env, callback)
        case callbacks.AgentCallback():
            return await agent_callback(env, call, callback)
        case callbacks.FinishCallback():
            return ToolResult([text_block(callback.summary)], ends_run=True)


async def bash_callback(
    env: Env, call: ToolCall, permit: Permit, callback: callbacks.BashCallback
) -> ToolResult:
    if call.name != "Bash" or call.input.get("command") != callback.command:
        # The hooks and the gate have not seen this command yet.
        return await invoke_tool(env, callback.as_call(call.id), BARE_BASH)
    env.emit(CommandStarted(callback.command))
    shell = env.session.shell
    return await shell.run(callback.command, callback.timeout, callback.background, permit.writable)


async def plan_callback(env: Env, callback: callbacks.PlanCallback) -> ToolResult:
    session = env.session
    if session.ask is None:
        if not session.permissions.plan_mode:
            return ToolResult.of(callback.text_on_accept)
        env.endings.append(Outcome("done", callback.plan))
        return ToolResult.of(prompt("permissions/plan_unattended"))
    answer = await session.ask(Question("plan", "Go ahead with this plan?", callback.plan))
    if answer.approved:
        await session.set_plan_mode(False)
        env.transcript.add_to_request(prompt("permissions/plan_approved", plan=callback.plan))
        return ToolResult.of(callback.text_on_accept)
    if not answer.feedback:
        return ToolResult.of(callback.text_on_reject)
    feedback = prompt("permissions/user_said", feedback=answer.feedback)
    env.transcript.add_to_request(feedback)
    return ToolResult.of(f"{callback.text_on_reject}\n{feedback}")


async def agent_callback(env: Env, call: ToolCall, callback: callbacks.AgentCallback) -> ToolResult:
    if len(env.lineage) >= MAX_DEPTH and not callback.digest_only:
        return ToolResult.error(prompt("callbacks/too_deep"))
    texts = await side_by_side(digest(env, item) for item in callback.user_content)
    if callback.digest_only:
        return ToolResult.of("\n\n".join(texts))

    kind, session = callback.subagent_type, env.session
    subagent = replace(
        env,
        model=session.model_named(callback.model, env.model),
        transcript=env.transcript.for_subagent(kind, callback.description, call.id),
        size_estimate=SizeEstimate(),
        emit=lambda event: env.emit(FromSubagent(call.id, callback.description or kind, event)),
        system=callback.system,
        lineage=(*env.lineage, kind),
    )
    try:
        subagent.toolset = env.toolset.narrowed(callback, session.permissions)
        subagent.transcript.add_prompt([text_block(text) for text in texts], [], [], {})
        outcome = await agentic_loop(subagent)
    except WriteError:
        raise
    except (ModelError, SetupError) as error:
        outcome = Outcome("failed", str(error))
    finally:
        subagent.transcript.close()
    if outcome.status != "done":
        return ToolResult.error(prompt("callbacks/subagent_stopped", reason=outcome.text))
    return ToolResult.of(outcome.text)


async def digest(env: Env, item: str | callbacks.Digest) -> str:
    if isinstance(item, str):
        return item
    model = env.session.digest_model
    try:
        reply = await side_request(
            env, "digest", model, item.system, clip(item.user, 2 * model.window)
        )
    except ModelError as error:
        env.emit(Notice(f"Could not digest {item.description}: {error}"))
        return prompt("callbacks/digest_failed", description=item.description, reason=error)
    return reply.text


# --- The agent ------------------------------------------------------------------------------------


def builtin_server(settings: Settings, environ: Mapping[str, str], window: int) -> Server:
    finish = settings.require_finish and not settings.json_schema
    return core_tools.CoreTools(settings.cwd, environ, finish=finish, window=window)


class Agent:
    """A conversation, with its servers and its shell. It starts when it is first used."""

    def __init__(self, id: str = "main", **options: Unpack[Options]) -> None:
        cwd, environ = Path(options.pop("cwd", ".")).resolve(), options.pop("environ", os.environ)
        tools, asker = options.pop("tools", ()), options.pop("ask", None)
        self._runs = Runs(options.pop("on_event", None))
        settings = load_settings(cwd, environ, options)
        builtin = partial(builtin_server, settings)
        self._session = Session(settings, builtin, tools, self._runs.emit, asker and as_ask(asker))
        self._id = id
        self._must_reset = False
        self._outcome = INTERRUPTED  # of the latest run, even one that was cancelled

    @property
    def id(self) -> str:
        return self._id

    async def __aenter__(self) -> Self:
        self._runs.check_caller()
        try:
            await self._session.ready()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Interrupt any run, and end the servers and commands."""
        self._session.is_closed = True
        await self._runs.stop()
        await self._session.close()

    def reset(self) -> None:
        """Make the next run start a new conversation."""
        self._must_reset = True

    async def run(self, task: Task = None, *, execute_tools: bool | None = None) -> Outcome:
        """With no task, carry on from where the transcript ends."""
        return await self._run(task, execute_tools, lambda event: None)

    def stream(
        self, task: Task = None, *, execute_tools: bool | None = None
    ) -> AsyncGenerator[Event, None]:
        """The events of a run, the last of which is `Finished`."""
        return events_of(partial(self._run, task, execute_tools))

    async def _run(self, task: Task, execute_tools: bool | None, listener: Emit) -> Outcome:
        blocks = blocks_of(task)

        def begin() -> Coroutine[Any, Any, None]:
            self._outcome = INTERRUPTED
            return self._work(blocks, execute_tools)

        await self._runs.in_turn(begin, listener)
        return self._outcome

    async def _work(self, blocks: list[Block], execute_tools: bool | None) -> None:
        """Sets `_outcome`, however the run ends."""
        session = self._session
        await session.ready()
        if self._must_reset:
            await session.shell.end_commands()
            await session.switch(None)
            self._must_reset = False
        env = Env.of(session)
        env.execute_tools = env.execute_tools if execute_tools is None else execute_tools
        session.begin_run()
        try:
            self._outcome = await take_turn_in_time(env, blocks)
        finally:
            spent, path = env.budget.spent, env.transcript.path
            self._outcome = replace(
                self._outcome, usage=spent.usage, cost_usd=spent.cost_usd, transcript_path=path
            )
            self._outcome = replace(self._outcome, changes=await session.tracker.end_run())


async def run_agent(task_name: str | Path, prompt: str, **options: Unpack[Options]) -> Outcome:
    """Run one prompt, and write <task_name>.json and <task_name>.html."""
    from minikit.report.record import check_destination, write_records

    check_destination(task_name)
    async with Agent(Path(task_name).name, **options) as agent:
        try:
            return await agent.run(prompt)
        finally:
            settings = agent._session.settings
            await asyncio.to_thread(write_records, task_name, agent._outcome, settings)


# --- The interaction loop -------------------------------------------------------------------------


async def interaction_loop(front: Front) -> int:
    """The same for `-p` and for the `> ` prompt, which differ in their front alone."""
    agent = Agent(**await front.agent_options())
    session = agent._session
    try:
        await session.open()
        front.begin(session, lambda: Env.of(session).compactor)
        async for task in front.prompts():
            await front.console.attempt(agent.run(task))
            front.report(agent._outcome)
    finally:
        await agent.close()
    return front.exit_code


def main() -> None:
    gc.freeze()  # or each collection, and the exit, would look through every module again
    sys.exit(start(sys.argv[1:], interaction_loop))


if __name__ == "__main__":
    ensure_environment(__file__)
    main()

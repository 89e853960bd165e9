#!/usr/bin/env python3
"""The agent: two loops, the way of one tool call, and the three callbacks.

The interaction loop reads a prompt and hands it to the agentic loop, which calls the model and its
tools until there is an answer. The end of the transcript decides each next step, and resuming, dry
runs and sub-agents all follow from that. Tools, system prompt and reminders come from servers.
"""

import asyncio
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import adapter
import core_tools
from minikit.checkout import ensure_environment
from minikit.host import callbacks, pending, slash
from minikit.host.compaction import Compactor, Gauge
from minikit.host.conversation import clip
from minikit.host.gate.gate import Permit, Toolset
from minikit.host.hooks import Hooks
from minikit.host.journal import WriteError
from minikit.host.limits import Budget, Repeats, reached
from minikit.host.servers import BARE_BASH, Route
from minikit.host.session import Session
from minikit.host.settings import Settings, load_settings
from minikit.host.tasks import batches, side_by_side
from minikit.host.transcript import Transcript
from minikit.models.catalogue import Model
from minikit.prompts import prompt
from minikit.terminal.commands import is_command, run_command
from minikit.terminal.front import Front
from typedefs import (
    Ask,
    Block,
    CommandStarted,
    ContextFullError,
    Emit,
    Event,
    FromSubagent,
    Message,
    ModelError,
    Notice,
    Outcome,
    Question,
    Replied,
    Request,
    Server,
    SetupError,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolStarted,
    text_block,
    text_of,
)

MAX_DEPTH = 2  # of sub-agents within sub-agents
MAX_CONTINUATIONS = 3  # of one answer that keeps hitting the output limit


@dataclass
class Env:
    """What the loop works with in one run. A sub-agent's copy has its own second group."""

    session: Session
    budget: Budget
    endings: list[Outcome]  # a tool or a hook ends the whole run by adding one

    model: Model
    transcript: Transcript
    gauge: Gauge
    emit: Emit
    system: str = ""
    toolset: Toolset = field(default_factory=Toolset)
    lineage: tuple[str, ...] = ()  # the types of the sub-agents, from the main agent down to this

    @classmethod
    def of(cls, session: Session) -> Self:
        own = (session.model, session.transcript, session.gauge, session.emit)
        return cls(session, Budget(session.settings), [], *own)

    @property
    def routes(self) -> dict[str, Route]:
        routes = self.session.servers.routes
        return {name: route for name, route in routes.items() if self.toolset.offers(route)}

    @property
    def hooks(self) -> Hooks:
        return self.session.hooks.of(self.transcript, self.emit, self.lineage)

    @property
    def compactor(self) -> Compactor:
        summariser = partial(consult, self, "summary", self.model)
        parts = (self.transcript, self.gauge, self.model, self.hooks, self.emit)
        return Compactor(*parts, self.request, summariser)

    def request(self) -> Request:
        tools = [route.tool for route in self.routes.values() if not self.session.gate.hides(route)]
        cache_key = self.transcript.agent_id or self.transcript.session_id
        return Request(self.system, list(self.transcript.messages), tools, cache_key)


# --- The agentic loop -----------------------------------------------------------------------------


async def take_turn(env: Env, blocks: list[Block]) -> Outcome:
    """Add a prompt, results for paused calls, both or neither; then carry on."""
    transcript = env.transcript
    env.session.servers.retry_failed()
    if words := pending.take_supplied_results(transcript, blocks):
        verdict = await env.hooks.on_prompt(text_of(words))
        if verdict.blocks or verdict.halt:
            return Outcome("blocked", verdict.halt or verdict.reason)
        pending.settle_calls(transcript, env.emit, moving_on=True)
        words = await expand_command(env, words)
        transcript.add_prompt(words, verdict.before, verdict.after, verdict.state)
    elif not transcript.has_work:
        return Outcome("failed", "Nothing to do. Give a prompt with -p or on stdin.")
    env.system = await env.session.servers.system_prompt(transcript.state)
    return await agentic_loop(env)


async def expand_command(env: Env, words: list[Block]) -> list[Block]:
    """If the prompt is a /command that a server offers, what that stands for."""
    session = env.session
    expansion = await slash.expand(session.servers, text_of(words[:1]), env.transcript.state)
    if expansion is None:
        return words
    session.gate.turn_rules = await slash.granted_rules(expansion, session.project)
    env.model = session.model_named(expansion.model, env.model)
    env.transcript.hold_note([], expansion.state)
    text = ""
    for part in expansion.parts:
        if not isinstance(part, str):
            part = (await invoke_tool(env, ToolCall("", "Bash", part), BARE_BASH)).text
        text += part
    return [text_block(text if text.strip() else text_of(words[:1])), *words[1:]]


async def agentic_loop(env: Env) -> Outcome:
    transcript = env.transcript
    repeats = Repeats(transcript, env.emit)
    answer_parts: list[str] = []
    times_sent_back = 0
    while not env.endings:
        pending.settle_calls(transcript, env.emit)
        if calls := transcript.pending_calls:
            if not env.session.settings.execute_tools:
                return Outcome("paused", pending_calls=calls)
            await run_calls(env, calls)
            continue

        if limit := env.budget.exhausted() or repeats.check():
            return Outcome("limit", limit)
        reply = await call_model(env)
        if reply.stop_reason == "refusal":
            return Outcome("failed", f"The model refused to go on. {reply.text}".strip())
        answer_parts = [] if reply.calls else [*answer_parts, reply.text]
        if len(answer_parts) > MAX_CONTINUATIONS and transcript.was_cut_off:
            return Outcome("limit", "The answer keeps hitting the model's output limit.")

        if not transcript.has_work:
            answer = "".join(answer_parts)
            if not await env.hooks.on_stop(answer, times_sent_back):
                return Outcome("done", answer)
            answer_parts, times_sent_back = [], times_sent_back + 1
    return env.endings[0]


async def call_model(env: Env) -> Message:
    transcript = env.transcript
    transcript.add_note([text_block(prompt("host/cut_off"))] if transcript.was_cut_off else [])
    env.budget.turns += 1
    await env.session.servers.refresh()
    await env.compactor.make_room()
    while True:
        request = env.request()
        try:
            reply = await adapter.acompletion(env.model, request, env.emit, env.session.connections)
            break
        except ContextFullError as error:
            await env.compactor.recover(error)
    env.budget.charge(env.model, reply.usage)
    env.gauge.observe(request, reply)
    transcript.add_reply(reply)
    env.emit(Replied(reply, env.model.cost(reply.usage)))
    if not reply.text and not reply.calls:
        env.emit(Notice("The model's reply was empty."))
    return reply


async def consult(env: Env, purpose: str, model: Model, system: str, user: str) -> Message:
    """One request without tools, outside the conversation."""

    def emit_all_but_text(event: Event) -> None:
        if not isinstance(event, TextDelta | ThinkingDelta):
            env.emit(event)

    if limit := env.budget.exhausted(for_turn=False):
        raise ModelError(limit)
    request = Request(system, [Message("user", [text_block(user)])])
    reply = await adapter.acompletion(model, request, emit_all_but_text, env.session.connections)
    env.budget.charge(model, reply.usage)
    env.transcript.add_aside(purpose, reply)
    return reply


# --- Tool calls -----------------------------------------------------------------------------------


async def run_calls(env: Env, calls: list[ToolCall]) -> None:
    """Calls that only read run side by side, as do sub-agents. The others run in order."""
    routes = env.routes

    async def answer(call: ToolCall) -> None:
        env.emit(ToolStarted(call))
        if env.endings:
            result = ToolResult.error(prompt("host/not_run"))
        elif call.name in routes:
            result = env.compactor.fitted(await invoke_tool(env, call, routes[call.name]))
        else:
            env.session.servers.retry_failed(call.name)
            known = ", ".join(routes) or "none"
            result = ToolResult.error(prompt("host/unknown_tool", name=call.name, known=known))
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

    env.transcript.mark_started(call)
    result = await route.call(call.input, env.transcript.state)

    try:
        callback = callbacks.callback_in(result, route.tool)
    except ValueError as error:
        callback, result = None, ToolResult.error(prompt("host/bad_callback", reason=error))
    if callback:
        result = replace(await follow_callback(env, call, permit, callback), state=result.state)

    after = await env.hooks.after_tool(call, result)
    if after.halt:
        env.endings.append(Outcome("blocked", after.halt))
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
            env.endings.append(Outcome("done", callback.summary))
            return ToolResult.of(callback.summary)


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
        if not session.gate.plan_mode:
            return ToolResult.of(callback.text_on_accept)
        env.endings.append(Outcome("done", callback.plan))
        return ToolResult.of(prompt("host/plan_unattended"))
    answer = await session.ask(Question("plan", "Go ahead with this plan?", callback.plan))
    if answer.approved:
        await session.set_plan_mode(False)
        env.transcript.add_to_request(prompt("host/plan_approved", plan=callback.plan))
        return ToolResult.of(callback.text_on_accept)
    if not answer.feedback:
        return ToolResult.of(callback.text_on_reject)
    feedback = prompt("host/user_said", feedback=answer.feedback)
    env.transcript.add_to_request(feedback)
    return ToolResult.of(f"{callback.text_on_reject}\n{feedback}")


async def agent_callback(env: Env, call: ToolCall, callback: callbacks.AgentCallback) -> ToolResult:
    if len(env.lineage) >= MAX_DEPTH and not callback.digest_only:
        return ToolResult.error(prompt("host/too_deep"))
    texts = await side_by_side(digest(env, item) for item in callback.user_content)
    if callback.digest_only:
        return ToolResult.of("\n\n".join(texts))

    kind, session = callback.subagent_type, env.session
    subagent = replace(
        env,
        model=session.model_named(callback.model, env.model),
        transcript=env.transcript.for_subagent(kind, callback.description, call.id),
        gauge=Gauge(),
        emit=lambda event: env.emit(FromSubagent(call.id, callback.description or kind, event)),
        system=callback.system,
        lineage=(*env.lineage, kind),
    )
    try:
        subagent.toolset = env.toolset.narrowed(callback, session.project)
        subagent.transcript.add_prompt([text_block(text) for text in texts], [], [], {})
        outcome = await agentic_loop(subagent)
    except WriteError:
        raise
    except (ModelError, SetupError) as error:
        outcome = Outcome("failed", str(error))
    finally:
        subagent.transcript.close()
    if outcome.status != "done":
        return ToolResult.error(prompt("host/subagent_stopped", reason=outcome.text))
    return ToolResult.of(outcome.text)


async def digest(env: Env, item: str | callbacks.Digest) -> str:
    if isinstance(item, str):
        return item
    model = env.session.digest_model
    try:
        reply = await consult(env, "digest", model, item.system, clip(item.user, 2 * model.window))
    except ModelError as error:
        env.emit(Notice(f"Could not digest {item.description}: {error}"))
        return prompt("host/digest_failed", description=item.description, reason=error)
    return reply.text


# --- The agent ------------------------------------------------------------------------------------


def builtin_server(settings: Settings, environ: Mapping[str, str], window: int) -> Server:
    return core_tools.CoreTools(settings.cwd, environ, window=window)


class Agent:
    """One conversation, with its servers and its shell. Keywords mirror the flags."""

    def __init__(
        self,
        *,
        cwd: str | Path = ".",
        environ: Mapping[str, str] = os.environ,
        emit: Emit = lambda event: None,
        ask: Ask | None = None,
        **flags: Any,
    ) -> None:
        settings = load_settings(Path(cwd).resolve(), environ, flags)
        self.session = Session(settings, partial(builtin_server, settings), emit, ask)
        self.outcome = Outcome("done")  # of the latest run, even one that was cancelled

    async def __aenter__(self) -> Self:
        try:
            await self.session.open()
        except BaseException:
            await self.session.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def run(self, task: str | list[Block] | None = None) -> Outcome:
        """With no task, carry on from where the transcript ends."""
        env = Env.of(self.session)
        seconds = self.session.settings.max_seconds
        outcome = Outcome("interrupted", "Interrupted.")
        try:
            async with asyncio.timeout(seconds):
                outcome = await take_turn(
                    env, [text_block(task)] if isinstance(task, str) else task or []
                )
        except (ModelError, WriteError) as error:
            outcome = Outcome("failed", str(error))
        except TimeoutError:
            outcome = Outcome("limit", reached("--max-seconds", seconds or 0))
            pending.note_interruption(env.transcript)
        except asyncio.CancelledError:
            pending.note_interruption(env.transcript)
            raise
        finally:
            self.session.gate.turn_rules = []
            self.outcome = replace(
                outcome,
                usage=env.budget.usage,
                cost_usd=env.budget.cost_usd,
                transcript_path=env.transcript.path,
            )
        return self.outcome

    async def set_plan_mode(self, on: bool) -> None:
        await self.session.set_plan_mode(on)

    async def compact(self, focus: str = "") -> None:
        env = Env.of(self.session)
        try:
            if env.transcript.messages:
                pending.settle_calls(env.transcript, env.emit, moving_on=True)
                await env.compactor.compact(focus, manual=True)
            else:
                env.emit(Notice("There is nothing to compact yet."))
        except (ModelError, WriteError) as error:
            env.emit(Notice(str(error)))


# --- The interaction loop -------------------------------------------------------------------------


async def interaction_loop(front: Front) -> int:
    """Returns the exit code."""
    async with Agent(emit=front.show, ask=front.asker, **await front.agent_flags()) as agent:
        env = agent.session
        front.greet(env.settings, env.model.name, env.digest_model.name, env.transcript.path)

        async def run(task: list[Block] | None) -> Outcome:
            outcome = await front.attempt(agent.run(task)) or agent.outcome
            front.report(outcome)
            if outcome.status == "failed" and env.transcript.has_work and await front.wants_retry():
                return await run(None)
            return outcome

        if not front.interactive:
            return front.exit_code(await run(front.first_prompt))
        if front.first_prompt or env.transcript.pending_calls:
            await run(front.first_prompt)
        while agent.outcome.status != "paused" and (line := await front.read_prompt()) is not None:
            if is_command(line):
                await front.attempt(run_command(line, agent, front))
            else:
                await run([text_block(line)])
        return front.exit_code(agent.outcome) if agent.outcome.status == "paused" else 0


def main() -> None:
    try:
        front = Front(sys.argv[1:])
        sys.exit(front.serve(interaction_loop(front)))
    except SetupError as error:
        sys.exit(f"mini-agent: {error}")


if __name__ == "__main__":
    ensure_environment(__file__)
    main()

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
from minikit.host import pending, sessions
from minikit.host.callbacks import (
    AgentCallback,
    BareBash,
    BashCallback,
    Digest,
    JobCallback,
    PlanCallback,
    callback_in,
)
from minikit.host.choice import choose_models
from minikit.host.compaction import Compactor, Gauge
from minikit.host.conversation import clip
from minikit.host.gate import Gate
from minikit.host.hooks import Hooks
from minikit.host.journal import WriteError
from minikit.host.limits import Budget, Repeats, reached
from minikit.host.servers import BARE_BASH, Route, Servers
from minikit.host.settings import Settings, load_settings
from minikit.host.shell import Shell
from minikit.host.tasks import batches, side_by_side
from minikit.host.transcript import Transcript
from minikit.models.catalogue import Model, provider_key_names
from minikit.prompts import prompt
from minikit.terminal.commands import is_command, run_command
from minikit.terminal.front import Front
from typedefs import (
    Ask,
    Block,
    Blocked,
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
    """All that the loop works with. A sub-agent gets a copy, with the second group its own."""

    settings: Settings
    digest_model: Model
    connections: adapter.Connections
    servers: Servers
    shell: Shell
    gate: Gate
    ask: Ask | None  # None when nobody is there
    budget: Budget
    endings: list[Outcome]  # a tool or a hook ends the whole run by adding one

    model: Model
    transcript: Transcript
    emit: Emit
    system: str = ""
    tool_names: list[str] | None = None  # None for all
    lineage: tuple[str, ...] = ()  # the types of the sub-agents from the main agent down to this
    gauge: Gauge = field(default_factory=Gauge)

    @property
    def routes(self) -> dict[str, Route]:
        routes, names = self.servers.routes, self.tool_names
        return routes if names is None else {n: routes[n] for n in routes if n in names}

    @property
    def hooks(self) -> Hooks:
        mode = "plan" if self.gate.plan_mode else "bypassPermissions"
        common = {"permission_mode": mode, "model": self.model.name}
        if self.lineage:
            common |= {"agent_id": self.transcript.agent_id or "", "agent_type": self.lineage[-1]}
        return Hooks(self.servers, self.transcript, self.emit, common)

    @property
    def compactor(self) -> Compactor:
        summariser = partial(consult, self, "summary", self.model)
        parts = (self.transcript, self.gauge, self.model, self.hooks, self.emit)
        return Compactor(*parts, self.request, summariser)

    def request(self) -> Request:
        tools = [route.tool for route in self.routes.values()]
        cache_key = self.transcript.agent_id or self.transcript.session_id
        return Request(self.system, list(self.transcript.messages), tools, cache_key)


# --- The agentic loop -----------------------------------------------------------------------------


async def take_turn(env: Env, blocks: list[Block]) -> Outcome:
    """Add a prompt, results for paused calls, both or neither; then carry on."""
    transcript = env.transcript
    results = [block for block in blocks if block["type"] == "tool_result"]
    words = [block for block in blocks if block["type"] != "tool_result"]
    pending.check_supplied_results(transcript, results)
    pending.add_supplied_results(transcript, results)
    if words:
        verdict = await env.hooks.on_prompt(text_of(words))
        if verdict.blocks or verdict.halt:
            return Outcome("blocked", verdict.halt or verdict.reason)
        pending.settle_calls(transcript, env.emit, moving_on=True)
        transcript.add_prompt(words, verdict.before, verdict.after, verdict.state)
    elif not transcript.has_work:
        return Outcome("failed", "Nothing to do. Give a prompt with -p or on stdin.")
    env.system = await env.servers.system_prompt(transcript.state)
    return await agentic_loop(env)


async def agentic_loop(env: Env) -> Outcome:
    transcript = env.transcript
    repeats = Repeats(transcript, env.emit)
    answer_parts: list[str] = []
    while not env.endings:
        pending.settle_calls(transcript, env.emit)
        if calls := transcript.pending_calls:
            if not env.settings.execute_tools:
                return Outcome("paused", pending_calls=calls)
            await run_calls(env, calls)
            continue
        if limit := env.budget.exhausted() or repeats.check():
            return Outcome("limit", limit)
        if transcript.was_cut_off:
            transcript.add_note([text_block(prompt("host/cut_off"))])

        reply = await call_model(env)
        answer_parts = [] if reply.calls else [*answer_parts, reply.text]
        if reply.stop_reason == "refusal":
            return Outcome("failed", f"The model refused to go on. {reply.text}".strip())
        if not transcript.has_work:
            return Outcome("done", "".join(answer_parts))
        if len(answer_parts) > MAX_CONTINUATIONS:
            return Outcome("limit", "The answer keeps hitting the model's output limit.")
    return env.endings[0]


async def call_model(env: Env) -> Message:
    env.budget.turns += 1
    await env.servers.refresh()
    await env.compactor.make_room()
    while True:
        request = env.request()
        try:
            reply = await adapter.acompletion(env.model, request, env.emit, env.connections)
            break
        except ContextFullError as error:
            await env.compactor.recover(error)
    env.budget.charge(env.model, reply.usage)
    env.gauge.observe(request, reply)
    env.transcript.add_reply(reply)
    env.emit(Replied(reply, env.model.cost(reply.usage)))
    return reply


async def consult(env: Env, purpose: str, model: Model, system: str, user: str) -> Message:
    """One request without tools, outside the conversation."""

    def emit_all_but_text(event: Event) -> None:
        if not isinstance(event, TextDelta | ThinkingDelta):
            env.emit(event)

    request = Request(system, [Message("user", [text_block(user)])])
    reply = await adapter.acompletion(model, request, emit_all_but_text, env.connections)
    env.budget.charge(model, reply.usage)
    env.transcript.add_aside(purpose, reply)
    return reply


# --- Tool calls -----------------------------------------------------------------------------------


async def run_calls(env: Env, calls: list[ToolCall]) -> None:
    """Calls that only read run side by side, and the others in order."""
    routes = env.routes

    async def answer(call: ToolCall) -> None:
        env.emit(ToolStarted(call))
        if env.endings:
            result = ToolResult.error(prompt("host/not_run"))
        elif call.name in routes:
            result = await invoke_tool(env, call, routes[call.name])
        else:
            known = ", ".join(routes) or "none"
            result = ToolResult.error(prompt("host/unknown_tool", name=call.name, known=known))
        env.transcript.add_result(call.id, result)
        env.emit(ToolFinished(call, result))

    for batch in batches(calls, lambda call: call.name in routes and routes[call.name].can_overlap):
        await side_by_side(map(answer, batch))


async def invoke_tool(env: Env, call: ToolCall, route: Route) -> ToolResult:
    """Hook, gate, call, callback, hook."""
    before = await env.hooks.before_tool(call)
    if before.halt:
        env.endings.append(Outcome("blocked", before.halt))
        return ToolResult.error(before.halt)
    if before.updated_input is not None:
        call = replace(call, input=before.updated_input)

    if refusal := await env.gate.refusal(call, route.tool, before):
        env.emit(Blocked(refusal))
        return ToolResult.error(refusal)

    env.transcript.mark_started(call)
    result = await route.call(call.input, env.transcript.state)
    result = replace(await follow_callback(env, call, route, result), state=result.state)

    after = await env.hooks.after_tool(call, result)
    if after.halt:
        env.endings.append(Outcome("blocked", after.halt))
    return result


# --- Callbacks: work that a tool hands to the host ------------------------------------------------


async def follow_callback(env: Env, call: ToolCall, route: Route, result: ToolResult) -> ToolResult:
    try:
        callback = callback_in(result, route.tool)
    except ValueError as error:
        return ToolResult.error(prompt("host/bad_callback", reason=error))
    match callback:
        case BashCallback():
            return await bash_callback(env, call, callback)
        case JobCallback():
            return await env.shell.check_job(callback.job, callback.stop)
        case PlanCallback():
            return await plan_callback(env, callback)
        case AgentCallback():
            return await agent_callback(env, call, callback)
    return result


async def bash_callback(env: Env, call: ToolCall, callback: BashCallback) -> ToolResult:
    if call.name != "Bash" or call.input.get("command") != callback.command:
        # The hooks and the gate have not seen this command yet.
        return await invoke_tool(env, callback.as_call(call.id), BARE_BASH)
    env.emit(CommandStarted(callback.command))
    return await env.shell.run(callback.command, callback.timeout, callback.background)


async def plan_callback(env: Env, callback: PlanCallback) -> ToolResult:
    if env.ask is None:
        if not env.gate.plan_mode:
            return ToolResult.of(callback.text_on_accept)
        env.endings.append(Outcome("done", callback.plan))
        return ToolResult.of(prompt("host/plan_unattended"))
    answer = await env.ask(Question("plan", "Go ahead with this plan?", callback.plan))
    if answer.approved:
        await set_plan_mode(env, False)
        return ToolResult.of(callback.text_on_accept)
    feedback = prompt("host/plan_feedback", feedback=answer.feedback) if answer.feedback else ""
    return ToolResult.of(f"{callback.text_on_reject}\n{feedback}".strip())


async def set_plan_mode(env: Env, on: bool) -> None:
    env.gate.plan_mode = on
    env.transcript.main.set_plan_mode(on)
    await env.servers.tell_plan_mode(on, env.transcript.state)


async def agent_callback(env: Env, call: ToolCall, callback: AgentCallback) -> ToolResult:
    if len(env.lineage) >= MAX_DEPTH and not callback.digest_only:
        return ToolResult.error(prompt("host/too_deep"))
    texts = await side_by_side(digest(env, item) for item in callback.user_content)
    if callback.digest_only:
        return ToolResult.of("\n\n".join(texts))

    kind = callback.subagent_type
    subagent = replace(
        env,
        transcript=env.transcript.for_subagent(kind, callback.description, call.id),
        emit=lambda event: env.emit(FromSubagent(call.id, callback.description or kind, event)),
        system=callback.system,
        tool_names=[
            name for name in env.routes if callback.tools is None or name in callback.tools
        ],
        lineage=(*env.lineage, kind),
        gauge=Gauge(),
    )
    try:
        subagent.transcript.add_prompt([text_block(text) for text in texts], [], [], {})
        outcome = await agentic_loop(subagent)
    except ModelError as error:
        outcome = Outcome("failed", str(error))
    finally:
        subagent.transcript.close()
    if outcome.status != "done":
        return ToolResult.error(prompt("host/subagent_stopped", reason=outcome.text))
    return ToolResult.of(outcome.text)


async def digest(env: Env, item: str | Digest) -> str:
    if isinstance(item, str):
        return item
    model = env.digest_model
    try:
        reply = await consult(env, "digest", model, item.system, clip(item.user, 2 * model.window))
    except ModelError as error:
        env.emit(Notice(f"Could not digest {item.description}: {error}"))
        return prompt("host/digest_failed", description=item.description, reason=error)
    return reply.text


# --- The agent: what holds an Env from start to end -----------------------------------------------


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
        model, digest_model = choose_models(settings)
        keys = provider_key_names(settings.environ) | settings.key_variables
        keyless = {name: value for name, value in settings.environ.items() if name not in keys}
        secrets = [value for name, value in settings.environ.items() if name in keys]
        self.outcome = Outcome("done")  # of the latest run, even one that was cancelled
        self.env = Env(
            settings=settings,
            digest_model=digest_model,
            connections=adapter.Connections(),
            servers=Servers(settings, lambda: core_tools.CoreTools(settings.cwd, keyless), emit),
            shell=Shell(settings.cwd, keyless),
            gate=Gate(),
            ask=ask,
            budget=Budget(settings),
            endings=[],
            model=model,
            transcript=Transcript(sessions.path_to_write(settings), settings.cwd, secrets),
            emit=emit,
        )

    async def __aenter__(self) -> Self:
        env = self.env
        try:
            await env.servers.connect({}, BareBash(), [])
            for news in await asyncio.to_thread(sessions.load, env.transcript, env.settings):
                env.emit(Notice(news))
            mode = env.settings.permission_mode
            if env.transcript.plan_mode or mode == "plan":
                await set_plan_mode(env, mode in (None, "plan"))
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        env = self.env
        env.transcript.close()
        await asyncio.gather(env.shell.close(), env.servers.close(), env.connections.aclose())

    async def run(self, task: str | list[Block] | None = None) -> Outcome:
        """With no task, carry on from where the transcript ends."""
        env = self.env
        env.budget, env.endings = Budget(env.settings), []
        blocks = [text_block(task)] if isinstance(task, str) else task or []
        try:
            async with asyncio.timeout(env.settings.max_seconds):
                return self._conclude(await take_turn(env, blocks))
        except TimeoutError:
            pending.note_interruption(env.transcript)
            limit = reached("--max-seconds", env.settings.max_seconds or 0)
            return self._conclude(Outcome("limit", limit))
        except (ModelError, WriteError) as error:
            return self._conclude(Outcome("failed", str(error)))
        except asyncio.CancelledError:
            self._conclude(Outcome("interrupted", "Interrupted."))
            pending.note_interruption(env.transcript)
            raise

    async def set_plan_mode(self, on: bool) -> None:
        await set_plan_mode(self.env, on)

    async def compact(self, focus: str = "") -> None:
        env = self.env
        try:
            if env.transcript.messages:
                pending.settle_calls(env.transcript, env.emit, moving_on=True)
                await env.compactor.compact(focus, manual=True)
            else:
                env.emit(Notice("There is nothing to compact yet."))
        except (ModelError, WriteError) as error:
            env.emit(Notice(str(error)))

    def _conclude(self, outcome: Outcome) -> Outcome:
        budget, path = self.env.budget, self.env.transcript.path
        self.outcome = replace(
            outcome, usage=budget.usage, cost_usd=budget.cost_usd, transcript_path=path
        )
        return self.outcome


# --- The interaction loop -------------------------------------------------------------------------


async def interaction_loop(front: Front) -> int:
    """Returns the exit code."""
    async with Agent(emit=front.show, ask=front.asker, **await front.agent_flags()) as agent:
        env = agent.env
        front.greet(env.settings, env.model.name, env.digest_model.name, env.transcript.path)

        async def run(task: list[Block] | None) -> Outcome:
            outcome = await front.attempt(agent.run(task)) or agent.outcome
            front.report(outcome)
            if outcome.status == "failed" and env.transcript.has_work and await front.wants_retry():
                return await run(None)
            return outcome

        if not front.interactive:
            return front.exit_code(await run(front.first_prompt))
        if front.first_prompt or env.transcript.has_work:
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

#!/usr/bin/env python3
"""The agent: what happens to a prompt and to a tool call, the callbacks, and `Agent`.

The invariant: everything is written to the transcript before it takes effect, and the end of the
transcript alone decides the next step.

    It ends in calls that have no result    ->  run them
    It ends in a prompt, or in results      ->  ask the model
    It ends in a reply with no calls        ->  that is the answer

A call is marked as started before it runs, and a marked call never runs again. So a crash, a resume
and a dry run need no code of their own, and a sub-agent is the same loop on another transcript.

A prompt goes `Agent.run`, `run_turn`, `agentic_loop`. A call goes `run_calls`, `invoke_tool`, and
perhaps a callback. Tools, hooks and the system prompt all come from MCP servers.

A tool cannot run a command, ask the user or start a sub-agent by itself. It returns a *callback*,
which asks the loop to do so. Everything that touches files or commands goes through `Workspace`.
A *front* is a user interface, and uses only `Agent`.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, TypeVar, Unpack

import adapter
import core_tools
from minikit.common import images, patches
from minikit.common.checks import CHECK_SECONDS, DEFAULT_REPAIRS, Verdict
from minikit.common.tasks import batches, side_by_side
from minikit.common.text import clip
from minikit.config.settings import Settings
from minikit.host import commands
from minikit.host.commands import Command
from minikit.host.compaction import Compactor, ContextUse, SizeEstimate, context_use
from minikit.host.conversation import Conversation
from minikit.host.fallback import Fallbacks
from minikit.host.hooks import BlockedError, Hooks
from minikit.host.limits import Budget, Ledger, Repeats
from minikit.host.options import FunctionHook, Functions, Options
from minikit.host.parts import Parts
from minikit.host.runs import ENCLOSING_AGENTS
from minikit.host.session import Session
from minikit.host.transcript import pending
from minikit.host.transcript.stored import (
    ConversationIndex,
    ConversationInfo,
    is_in_plan_mode,
    is_in_use,
    list_conversations,
)
from minikit.host.transcript.writer import Transcript, WriteError
from minikit.mcp import callbacks
from minikit.mcp.servers import BARE_BASH, Route
from minikit.models.model import Model
from minikit.prompts import prompt
from minikit.tools.call import Choices
from minikit.workspace.workspace import Permit, PromptInfo, Proposal, Toolset, Undone, Workspace
from typedefs import (
    INTERRUPTED,
    Answer,
    Answered,
    Asked,
    Attempt,
    BackgroundCommand,
    Block,
    Blocked,
    BusyError,
    Changes,
    CommandStarted,
    Compacted,
    ContextFullError,
    Diagnosis,
    Emit,
    EndRun,
    Event,
    Finished,
    FromAttempt,
    FromSubagent,
    Json,
    Message,
    ModelError,
    Notice,
    Operation,
    Outcome,
    Progress,
    Prompted,
    Question,
    Reminder,
    Replied,
    Request,
    RequestStarted,
    Retrying,
    RunStarted,
    Server,
    SetupError,
    Spending,
    State,
    StateChanged,
    Task,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    Usage,
    UserCommand,
    blocks_of,
    text_block,
    text_of,
    typed_in,
)  # fmt: skip

if TYPE_CHECKING:
    from minikit.tracing import Tracing

__all__ = [  # noqa: RUF022
    "Agent", "run_agent", "doctor", "list_conversations", "enclosing_agents", "Options",
    "SetupError", "BusyError", "Outcome", "Changes", "Usage", "State", "Operation",
    "ToolCall", "ToolResult", "EndRun", "Question", "Answer",
    "Command", "ContextUse", "ConversationIndex", "ConversationInfo", "Undone", "Diagnosis",
    "PromptInfo", "is_in_use", "is_in_plan_mode", "BackgroundCommand", "FunctionHook",
    "Event", "RunStarted", "Prompted", "RequestStarted", "TextDelta", "ThinkingDelta", "Replied",
    "Retrying", "ToolStarted", "CommandStarted", "ToolProgress", "ToolFinished", "Blocked",
    "Asked", "Answered", "Reminder", "Notice", "Compacted", "Progress", "FromSubagent",
    "UserCommand", "StateChanged", "Finished", "Attempt", "FromAttempt",
]  # fmt: skip

T = TypeVar("T")

MAX_DEPTH = 2  # of sub-agents within sub-agents
MAX_CONTINUATIONS = 3  # of one answer that keeps hitting the model's output limit
MAX_EMPTY_REPLIES = 3  # in a row


@dataclass
class Run:
    """What the main agent and its sub-agents share, from one prompt to its outcome."""

    budget: Budget
    fallbacks: Fallbacks
    execute_tools: bool  # false in a dry run
    early_outcome: Outcome | None = None  # set when a tool or a hook ends the run

    def end_with(self, outcome: Outcome) -> None:
        self.early_outcome = self.early_outcome or outcome


@dataclass
class Env:
    """What the loop works with. A sub-agent has its own, in the same conversation and run."""

    conversation: Conversation
    run: Run
    model: Model
    system: str
    transcript: Transcript
    emit: Emit  # tells the listeners of an event
    size_estimate: SizeEstimate = field(default_factory=SizeEstimate)
    repeats: Repeats = field(default_factory=Repeats)
    toolset: Toolset = field(default_factory=Toolset)
    lineage: tuple[str, ...] = ()  # the sub-agents' types down to this one; empty for the main one
    times_sent_back: int = 0  # by a Stop hook
    repairs: int = 0  # after a failed check
    is_batch_stopped: bool = False  # by the user's no to an earlier call of the same reply

    @classmethod
    def of(cls, conversation: Conversation, execute_tools: bool | None = None) -> Self:
        """The main agent's, for a new run."""
        parts = conversation.parts
        if execute_tools is None:
            execute_tools = parts.settings.execute_tools
        return cls(
            conversation,
            Run(
                Budget(parts.settings, parts.ledger, Ledger(Spending())),
                Fallbacks(parts.models.fallbacks),
                execute_tools,
            ),
            parts.models.main,
            conversation.system,
            conversation.transcript,
            parts.emit,
            conversation.size_estimate,
            toolset=parts.toolset,
        )

    @property
    def parts(self) -> Parts:
        """What outlasts the conversation: the settings, the models and the servers."""
        return self.conversation.parts

    @property
    def workspace(self) -> Workspace:
        return self.parts.workspace

    @property
    def hooks(self) -> Hooks:
        return self.conversation.hooks.of(self.transcript, self.emit, self.lineage)

    @property
    def compactor(self) -> Compactor:
        """It keeps the conversation inside the model's window."""
        summarise = partial(side_request, self, "summary", self.model)
        notes = partial(self.conversation.standing_notes, self.toolset)
        arguments = (self.transcript, self.size_estimate, self.model, self.hooks, self.emit)
        return Compactor(*arguments, self.request, summarise, notes)

    def request(self) -> Request:
        """The system prompt, the conversation and the tools, as they stand."""
        return self.conversation.request(
            self.system, self.transcript, self.toolset, self.model.name
        )

    async def with_fallback(self, work: Callable[[], Awaitable[T]]) -> T:
        """If the model is unavailable, change to a fallback model and do the work again."""

        async def work_with(model: Model) -> T:
            if model is not self.model:
                self.model, self.size_estimate = model, SizeEstimate()
            return await work()

        return await self.run.fallbacks.attempt(self.model, work_with, self.emit)


# --- One prompt -----------------------------------------------------------------------------------


async def run_turn(
    conversation: Conversation, task: list[Block], execute_tools: bool | None
) -> Outcome:
    """Add the task to the transcript and loop. Every expected way of stopping is an outcome."""
    env = Env.of(conversation, execute_tools)
    env.run.budget = conversation.budget_for(task)
    seconds, changes = env.parts.settings.max_seconds, Changes()
    env.workspace.begin_run()
    try:
        async with asyncio.timeout(seconds) as deadline:
            env.emit(RunStarted(env.transcript.session_id))
            env.conversation.announce_state()
            outcome = await add_task(env, task) or await work_on_task(env, deadline)
    except (ModelError, WriteError) as error:
        outcome = Outcome.of_failure(error)
    except asyncio.CancelledError:
        pending.note_interruption(env.transcript, env.emit)
        outcome = INTERRUPTED
    except TimeoutError:
        pending.note_interruption(env.transcript, env.emit)
        if not (seconds and deadline.expired()):
            raise
        outcome = env.run.budget.reached("max_seconds", seconds)
    finally:
        with suppress(asyncio.CancelledError):  # the run is over, so there is nothing left to stop
            changes = await env.workspace.end_run()
    if outcome.status != "done":
        conversation.wakes_left = 0
    spent = env.run.budget.ledger.spending
    outcome = replace(outcome, usage=spent.usage, cost_usd=spent.cost_usd)
    return replace(outcome, changes=changes, transcript_path=env.transcript.path)


async def work_on_task(env: Env, deadline: asyncio.Timeout) -> Outcome:
    """With `--best-of`, each attempt runs this same loop, in a copy of the project."""
    if not (env.run.execute_tools and (best_of := env.conversation.take_best_of())):
        return await agentic_loop(env)
    from minikit.host.attempts.contest import Contest
    from minikit.host.attempts.runner import Loop

    loop = Loop(
        carry_on=lambda attempt: run_turn(attempt, [], execute_tools=True),
        check=lambda attempt, command: run_check(Env.of(attempt), command),
    )
    return await Contest(env.conversation, loop, env.run.budget).run(best_of, deadline)


async def agentic_loop(env: Env) -> Outcome:
    """Run the calls that have no result, ask the model, and go round until there is an answer."""
    transcript, run = env.transcript, env.run
    pieces: list[str] = []  # of the answer: one that hits the output limit comes in several
    empty_replies = 0
    while True:
        # A call that is malformed, or that may have begun before a crash, gets an error result.
        pending.settle_calls(transcript, env.emit)
        if calls := transcript.pending_calls:
            if not run.execute_tools:
                return Outcome("paused", pending_calls=calls)
            await run_calls(env, calls)
            continue

        outcome = run.early_outcome
        if outcome is None:
            await add_steering(env)  # whatever the user has said in the meantime
            if limit := limit_reached(env):
                return limit
            earlier_pieces = pieces if transcript.was_cut_off else []
            reply = await call_model(env)
            pieces = [] if reply.calls else [*earlier_pieces, reply.text]
            if reply.stop_reason == "refusal":
                text = f"The model refused to go on. {reply.text}".strip()
                return Outcome("failed", text, reason="refusal")
            if transcript.was_cut_off and len(pieces) > MAX_CONTINUATIONS:
                text = "The answer keeps hitting the model's output limit."
                return Outcome("limit", text, reason="output_limit")
            is_empty = not (reply.calls or transcript.was_cut_off or any(pieces))
            empty_replies = empty_replies + 1 if is_empty else 0
            if empty_replies == MAX_EMPTY_REPLIES:
                text = "The model's replies keep being empty. Try again, or choose another model."
                return Outcome("failed", text, reason="model_error")
            if is_empty:  # the same request would get the same silence from Claude
                transcript.add_note([text_block(prompt("loop/empty_reply"))])
            if reply.calls or transcript.was_cut_off or is_empty:
                continue
            outcome = Outcome("done", "".join(pieces))

        if not env.lineage:
            if run.early_outcome is None and env.parts.ending.tool:
                # With --require-finish or --json-schema only a tool may end it: tell the model.
                env.parts.ending.demand(transcript)
                continue
            outcome = env.parts.ending.checked(outcome)  # against the JSON schema, if any
        if outcome.status != "done":
            return outcome
        if not await add_more_work(env, outcome.text) and (final := await checked(env, outcome)):
            return final


def limit_reached(env: Env) -> Outcome | None:
    """Too many answers of the wrong form, too much spent, or the same step again and again."""
    return (
        env.parts.ending.given_up()
        or env.run.budget.exhausted()
        or env.repeats.check(env.transcript, env.emit)
    )


async def add_more_work(env: Env, answer: str) -> bool:
    """The model would stop here. Add what the user or a Stop hook has for it. False if nothing."""
    if env.lineage and env.run.early_outcome:
        return False  # that is for the main agent to settle
    has_more = await add_steering(env)
    if not has_more and await env.hooks.on_stop(answer, env.times_sent_back):
        env.times_sent_back += 1
        has_more = True
    has_more = has_more or await add_steering(env)  # the hook may have taken a while
    if has_more and not env.lineage:
        env.run.early_outcome = None
    return has_more


async def checked(env: Env, outcome: Outcome) -> Outcome | None:
    """The outcome, once any `--check` has had its say. None if the model is to repair its work."""
    is_real_work = env.run.execute_tools and not env.workspace.permissions.plan_mode
    if env.lineage or not (env.parts.check and is_real_work):
        return outcome
    verdict = await run_check(env, env.parts.check)
    env.emit(Notice(verdict.summary(env.repairs, DEFAULT_REPAIRS)))
    if failure := verdict.failure(outcome, env.repairs, DEFAULT_REPAIRS):
        env.transcript.add_note([text_block(failure.text)])  # for the user's next prompt
        return failure
    if verdict.passed:
        return outcome
    env.repairs, env.run.early_outcome = env.repairs + 1, None
    env.transcript.add_note([text_block(prompt("loop/repair", output=verdict.output))])
    return None


async def run_check(env: Env, command: str) -> Verdict:
    """Hooks, rules and the sandbox apply, since the command runs code that the model wrote."""
    has_started = False

    def emit(event: Event) -> None:
        nonlocal has_started
        has_started |= isinstance(event, CommandStarted)
        env.emit(event)

    call = ToolCall("", "Bash", {"command": command, "timeout": CHECK_SECONDS * 1000})
    result = await invoke_tool(replace(env, emit=emit), call, BARE_BASH)
    if not has_started:
        return Verdict(False, result.text, was_run=False)
    return Verdict(not result.is_error, f"$ {command}\n{result.text}")


async def add_task(env: Env, task: list[Block]) -> Outcome | None:
    """A task is a prompt, results for paused calls, both or neither. None if the loop can start."""
    transcript, waiting = env.transcript, env.conversation.waiting
    new_prompt = pending.take_supplied_results(transcript, task)
    # Words given to `Agent.steer` before this run go first. Only a prompt skips paused calls.
    is_prompt_waiting = any(words.is_prompt for words in waiting.words)
    while waiting.words and (new_prompt or is_prompt_waiting or not transcript.pending_calls):
        if refusal := await add_waiting(env, steered=False):
            if is_prompt_waiting and not (new_prompt or waiting.words):
                return refusal  # this run was started for that prompt
            env.emit(Blocked(refusal.text))
    if new_prompt and (refusal := await add_prompt(env, new_prompt, steered=False)):
        return refusal
    jobs = env.workspace.shell.background.values()
    if not (transcript.has_work or any(job.has_news for job in jobs)):
        text = "Nothing to do. Give a prompt with -p or on stdin."
        return Outcome("failed", text, reason="no_task")
    env.system = env.conversation.system = await env.parts.servers.system_prompt(transcript.state)
    return None


async def add_steering(env: Env) -> bool:
    """Add the words given to `Agent.steer`. Whether any got past the hooks."""
    is_added = False
    while env.conversation.waiting.words and not env.lineage:
        if refusal := await add_waiting(env, steered=True):
            env.emit(Blocked(refusal.text))
        is_added = is_added or not refusal
    return is_added


async def add_waiting(env: Env, steered: bool) -> Outcome | None:
    """Add the oldest of the words that wait. An outcome if they are refused."""
    conversation = env.conversation
    words = conversation.waiting.words[0]
    task = words.content
    if words.is_prompt:
        task = await commands.attached_to(conversation, task)
    refusal = await add_prompt(env, task, steered, words.id)
    conversation.waiting.remove(words)  # only now, so that neither a stop nor a crash loses them
    conversation.announce_state()
    return refusal


async def add_prompt(
    env: Env, words: list[Block], steered: bool, id: str | None = None
) -> Outcome | None:
    """Hooks, then any /command's expansion, then the transcript. An outcome if it is refused."""
    words = await images.shrunk_in(words)
    verdict = await env.hooks.fire("UserPromptSubmit", prompt=text_of(words))
    if verdict.blocks or verdict.halt:
        return Outcome("blocked", verdict.halt or verdict.reason, reason="hook")
    pending.settle_calls(env.transcript, env.emit, moving_on=True)  # paused calls will not run
    text = text_of(words[:1])
    try:
        text = await expand_command(env, text) or text
    except BlockedError as error:
        return Outcome("blocked", str(error), reason="hook")
    except SetupError as error:
        return Outcome.of_failure(error)
    typed = typed_in(words)
    content = words if text == typed else [text_block(text), *words[1:]]
    prompted = Prompted(typed, content, steered, id or str(uuid.uuid4()))
    before = [*verdict.before, *env.conversation.sandbox_note(env.toolset, env.transcript.messages)]
    env.transcript.add_prompt(prompted, before, verdict.after, verdict.state)
    env.emit(prompted)
    for note in verdict.before + verdict.after:
        env.emit(Reminder(note["text"]))
    return None


async def expand_command(env: Env, line: str) -> str | None:
    """If the line is a /command that a server offers, the text that it stands for."""
    expansion = await commands.expand(env.conversation, line)
    if expansion is None:
        return None
    env.workspace.permissions.turn_rules += expansion.rules
    env.model = env.parts.models.named(expansion.model, env.model)
    env.transcript.hold_note([], expansion.state)  # the files that it attaches count as read
    text = ""
    for part in expansion.parts:
        if not isinstance(part, str):  # a shell command, whose output goes in its place
            if "Bash" not in env.parts.offer(env.toolset).routes:
                raise SetupError(f"{line.split()[0]} needs Bash. Add it to --tools or the agent's.")
            part = (await invoke_tool(env, ToolCall("", "Bash", part), BARE_BASH)).text
        text += part
    return await env.workspace.secrets.screen(text) if text.strip() else None


# --- The model ------------------------------------------------------------------------------------


async def call_model(env: Env) -> Message:
    """Write down the notes that are due, and get the next reply."""
    transcript = env.transcript
    if transcript.was_cut_off:
        transcript.hold_note([text_block(prompt("loop/cut_off"))])
    if not env.lineage:
        for news in env.workspace.shell.news_of_jobs():
            transcript.hold_note([text_block(news)])
            env.emit(Reminder(news))
    transcript.write_held_notes()  # words for the model that had to wait for the calls' results
    transcript.add_note(env.workspace.secrets.explain_masks(transcript.messages))
    env.run.budget.count_turn()
    await env.parts.servers.refresh()
    return await env.with_fallback(partial(next_reply, env))


async def next_reply(env: Env) -> Message:
    """Make room in the window if need be, ask the model, and write its reply down."""
    transcript = env.transcript
    await env.compactor.make_room()
    while True:
        request = env.request()
        env.emit(RequestStarted(env.model.name))
        env.parts.prepare_for_commands()
        try:
            with pending.keeping_stopped_reply(transcript, env.emit) as emit:
                reply = await complete(env, env.model, request, emit)
            break
        except ContextFullError as error:
            await env.compactor.recover(error)  # it raises unless the next request is smaller
    env.size_estimate.observe(request, reply)
    line_id = transcript.add_reply(reply)
    env.emit(Replied(reply, env.model.cost_of(reply), line_id))
    if not reply.text and not reply.calls:
        env.emit(Notice("The model's reply was empty."))
    return reply


async def side_request(env: Env, purpose: str, model: Model, system: str, user: str) -> Message:
    """One request without tools, outside the conversation: for a summary or a digest."""

    def emit_all_but_text(event: Event) -> None:
        if not isinstance(event, TextDelta | ThinkingDelta):
            env.emit(event)

    if limit := env.run.budget.exhausted(for_turn=False):
        raise ModelError(limit.text)
    request = Request(system, [Message("user", [text_block(env.workspace.secrets.hide(user))])])
    reply = await complete(env, model, request, emit_all_but_text)
    env.transcript.add_aside(purpose, reply)
    return reply


async def complete(env: Env, model: Model, request: Request, emit: Emit) -> Message:
    began, has_fallback = time.monotonic(), env.run.fallbacks.after(model) is not None
    send = partial(adapter.acompletion, model, request, emit, env.parts.connections, has_fallback)
    reply = await env.conversation.wrapped("request", model.name, request, send, model)
    env.run.budget.charge(model, reply, time.monotonic() - began)
    return reply


# --- One tool call --------------------------------------------------------------------------------


async def run_calls(env: Env, calls: list[ToolCall]) -> None:
    """Calls that only read run side by side, as do sub-agents. The others run in order."""
    routes = env.parts.offer(env.toolset).routes  # each tool, and the way to its server
    env.is_batch_stopped = False

    async def answer(call: ToolCall) -> None:
        if (patcher := routes.get("apply_patch")) and patcher.tool.takes_patch:
            call = patches.from_command(call)
        route = routes.get(call.name)
        env.emit(ToolStarted.of(call, route.tool if route else None))
        if env.run.early_outcome:
            result = ToolResult.error(prompt("loop/not_run"))
        elif env.is_batch_stopped:
            result = ToolResult.error(prompt("permissions/batch_stopped"))
        elif route and route.tool.takes_patch and (fault := patches.fault_in(call)):
            result = ToolResult.error(prompt("tools/patch-malformed", reason=fault))
        elif route:
            invoke = partial(invoke_tool, env, call, route)
            result = await env.conversation.wrapped("call", call.name, call, invoke)
            result = env.compactor.fitted(result)  # cut down, if it would crowd the window
        else:
            env.parts.servers.retry_failed(call.name)
            known = ", ".join(routes) or "none"
            result = ToolResult.error(prompt("loop/unknown_tool", name=call.name, known=known))
        if result.is_waiting:  # for a background command, so asking again is no repetition
            env.repeats.forget()
        line_id = env.transcript.add_result(call.id, result)
        env.emit(ToolFinished(call, result, line_id))

    def group_of(call: ToolCall) -> str | None:
        return callbacks.parallel_group(routes[call.name].tool) if call.name in routes else None

    for batch in batches(calls, group_of):
        await side_by_side(map(answer, batch))


async def invoke_tool(env: Env, call: ToolCall, route: Route) -> ToolResult:
    """Hooks, permission, the call itself, hooks. Every call of every agent comes this way."""
    workspace = env.workspace
    call = await workspace.locate(call, route)
    before = await env.hooks.before_tool(call)
    if before.updated_input is not None:
        call = replace(call, input=before.updated_input)

    # The rules and the mode decide, and the user is asked if they leave it open.
    state = env.transcript.state  # what the servers remember of this conversation
    review = partial(env.hooks.on_question, before)
    proposal = Proposal(call, route, before.decision, before.reason, env.toolset, state, review)
    permit = await workspace.authorize(proposal, env.emit)
    if before.halt:
        env.run.end_with(Outcome("blocked", before.halt, reason="hook"))
    if permit.refusal:
        env.is_batch_stopped |= permit.stops_batch
        return ToolResult.error(permit.refusal)
    call = permit.changed_call or call  # whoever approved it may have changed it

    # Undo keeps what the call changes. A hook after it may format the file, so that counts too.
    async with workspace.checkpoint(route.tool, permit) as checkpoint:
        if checkpoint.refusal:
            env.emit(Blocked(checkpoint.refusal, call))
            return ToolResult.error(checkpoint.refusal)
        result = await workspace.secrets.screen(await call_tool(env, call, route, permit))
        checkpoint.has_failed = result.is_error
        after = await env.hooks.after_tool(call, result)
    if after.halt:
        env.run.end_with(Outcome("blocked", after.halt, reason="hook"))
    elif result.ends_run:
        env.run.end_with(Outcome("done", result.text))
    return result


async def call_tool(env: Env, call: ToolCall, route: Route, permit: Permit) -> ToolResult:
    if not callbacks.only_shows_plan(route.tool):  # that can safely be asked again after a crash
        env.transcript.mark_started(call)
    if env.parts.before_call:
        await env.parts.before_call(call)
    result = await env.workspace.call(route, call, env.transcript.state)
    try:
        callback = callbacks.callback_in(result, route.tool)
    except ValueError as error:
        callback, result = None, ToolResult.error(prompt("callbacks/bad_callback", reason=error))
    if callback:
        return replace(await follow_callback(env, call, permit, callback), state=result.state)
    # If the server asked for a callback that it has not declared, the user and the model are told.
    return callbacks.with_refusal(result, route, env.emit)


# --- Callbacks: work that a tool hands to the host ------------------------------------------------


async def follow_callback(
    env: Env, call: ToolCall, permit: Permit, callback: callbacks.Callback
) -> ToolResult:
    match callback:
        case callbacks.BashCallback():
            return await bash_callback(env, call, permit, callback)
        case callbacks.JobCallback():
            if callback.input and call.name != "Bash":  # hooks and rules have yet to see it
                as_command = env.workspace.input_as_call(call.id, callback)
                return await invoke_tool(env, as_command, BARE_BASH)
            return await env.workspace.check_job(call, callback, env.toolset, env.emit)
        case callbacks.PlanCallback():
            return await plan_callback(env, callback)
        case callbacks.QuestionCallback():
            return await question_callback(env, callback)
        case callbacks.AgentCallback():
            return await agent_callback(env, call, callback)


async def bash_callback(
    env: Env, call: ToolCall, permit: Permit, callback: callbacks.BashCallback
) -> ToolResult:
    if call.name != "Bash" or call.input.get("command") != callback.command:
        # Neither hooks nor permissions have seen this command, so it goes round as a call to Bash.
        return await invoke_tool(env, callback.as_call(call.id), BARE_BASH)
    keep_output = partial(pending.record_interrupted, env.transcript, call, emit=env.emit)
    # Only the main agent's own command outlives its timeout, and only if it can be followed up.
    is_own = any((each.id, each.name) == (call.id, "Bash") for each in env.transcript.pending_calls)
    reader = env.parts.servers.routes.get("BashOutput") if is_own and not env.lineage else None
    outlives = reader is not None and not env.workspace.gate.hides(reader)
    return await env.workspace.run(call, permit, callback, env.emit, keep_output, outlives)


async def plan_callback(env: Env, callback: callbacks.PlanCallback) -> ToolResult:
    if not env.parts.is_attended:
        if not env.workspace.permissions.plan_mode:
            return ToolResult.of(callback.text_on_accept)
        # Nobody can approve the plan, so it is the answer.
        env.run.end_with(Outcome("done", callback.plan))
        return ToolResult.of(prompt("permissions/plan_unattended"))
    question = Question("plan", "Go ahead with this plan?", callback.plan, detail_kind="markdown")
    answer = await env.parts.questions.ask(question)
    if answer.approved:
        await env.conversation.set_plan_mode(False)
        env.conversation.announce_state()
        plan = (answer.input or {}).get("plan", callback.plan)  # the user may have edited it
        env.transcript.add_to_request(approval := prompt("permissions/plan_approved", plan=plan))
        return ToolResult.of(callback.text_on_accept if plan == callback.plan else approval)
    if not answer.feedback:
        return ToolResult.of(callback.text_on_reject)
    feedback = prompt("permissions/user_said", feedback=answer.feedback)
    env.transcript.add_to_request(feedback)
    return ToolResult.of(f"{callback.text_on_reject}\n{feedback}")


async def question_callback(env: Env, callback: callbacks.QuestionCallback) -> ToolResult:
    texts = []
    for question in callback.as_questions():
        answer = await env.parts.ask_choice(question)
        if not answer.feedback:
            texts.append(prompt("callbacks/question_skipped", question=question.text))
            break
        texts.append(prompt("callbacks/answered", question=question.text, answer=answer.feedback))
        env.transcript.add_to_request(texts[-1])  # so that no summary blurs it
    return ToolResult.of("\n".join(texts))


async def agent_callback(env: Env, call: ToolCall, callback: callbacks.AgentCallback) -> ToolResult:
    if len(env.lineage) >= MAX_DEPTH and not callback.digest_only:
        return ToolResult.error(prompt("callbacks/too_deep"))
    texts = await side_by_side(digest(env, item) for item in callback.user_content)
    if callback.digest_only:
        return ToolResult.of("\n\n".join(texts))

    kind, brief = callback.subagent_type, list(map(text_block, texts))
    subagent = Env(
        env.conversation,
        env.run,
        env.parts.models.named(callback.model, env.model),
        callback.system,
        env.transcript.for_subagent(kind, callback.description, call.id),
        lambda event: env.emit(FromSubagent(call.id, callback.description or kind, event)),
        lineage=(*env.lineage, kind),
    )
    try:
        subagent.toolset = env.toolset.narrowed(callback, env.workspace.permissions)
        note = env.conversation.sandbox_note(subagent.toolset, [])
        note += await subagent.hooks.on_subagent_start()
        subagent.transcript.add_prompt(Prompted(text_of(brief[:1]), brief), note)
        work = partial(agentic_loop, subagent)
        outcome = await env.conversation.wrapped("subagent", kind, brief, work)
    except WriteError:
        raise
    except (ModelError, SetupError) as error:
        outcome = Outcome.of_failure(error)
    finally:
        subagent.transcript.close()
    if outcome.status != "done":
        return ToolResult.error(prompt("callbacks/subagent_stopped", reason=outcome.text))
    return ToolResult.of(outcome.text)


async def digest(env: Env, item: str | callbacks.Digest) -> str:
    """Text stays as it is. A digest, such as of a web page, is a small model's answer about it."""
    if isinstance(item, str):
        return item

    async def ask(model: Model) -> Message:
        content = clip(item.user, 2 * model.window)  # characters, so about half of the window
        return await side_request(env, "digest", model, item.system, content)

    try:
        return (await env.run.fallbacks.attempt(env.parts.models.digest, ask, env.emit)).text
    except ModelError as error:
        env.emit(Notice(f"Could not digest {item.description}: {error}"))
        return prompt("callbacks/digest_failed", description=item.description, reason=error)


# --- The agent: all that a front, or any program, can do ------------------------------------------


def builtin_server(
    settings: Settings, environ: Mapping[str, str], window: int, workspace: Workspace
) -> Server:
    finish = settings.require_finish and not settings.json_schema
    sources, has_commands = settings.setting_sources, not settings.disable_slash_commands
    choices = Choices(sources, has_commands, settings.agent_definitions, settings.agent)
    boundary, plugins = workspace.boundary, workspace.project.plugins
    return core_tools.CoreTools(settings.cwd, environ, finish, window, boundary, choices, plugins)


class Agent:
    """A conversation, with its servers and its shell. It starts when it is first used."""

    def __init__(self, id: str = "main", **options: Unpack[Options]) -> None:
        self._id = id
        self._parts = Parts(self, options, builtin_server)
        self._session = Session(self._parts)  # opens and closes the rest
        self._conversation = self._session.conversation
        self._workspace = self._parts.workspace
        self._runs = self._parts.runs  # lets one run go at a time, and tells the listeners

    @property
    def id(self) -> str:
        return self._id

    async def __aenter__(self) -> Self:
        self._runs.check_caller()
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, wait_for_servers: bool = True) -> None:
        """Ask what must be asked, load the conversation, and start the servers."""
        self._runs.check_caller()
        await (self._session.ready() if wait_for_servers else self._session.open())

    async def close(self) -> None:
        """Interrupt any run, and end the servers and commands."""
        await self._session.close()

    # Running and directing

    async def run(
        self, task: Task = None, *, execute_tools: bool | None = None, tools: Functions = ()
    ) -> Outcome:
        """With no task, carry on from where the transcript ends. `tools` are for this run alone."""
        return await self._runs.perform(partial(self._run, blocks_of(task), execute_tools, tools))

    def stream(
        self, task: Task = None, *, execute_tools: bool | None = None
    ) -> AsyncGenerator[Event, None]:
        """The events of a run, the last of which is `Finished`."""
        return self._runs.stream(partial(self._run, blocks_of(task), execute_tools, ()))

    async def _run(
        self, task: list[Block], execute_tools: bool | None, tools: Functions
    ) -> Outcome:
        async with self._session.running(tools):
            turn = partial(run_turn, self._conversation, task, execute_tools)
            return await self._conversation.wrapped("run", self._id, task, turn)

    def subscribe(self, listener: Emit) -> Callable[[], None]:
        """Give it every event, until the function that this returns is called."""
        return self._runs.subscribe(listener)

    def steer(self, task: Task, *, as_prompt: bool = False, id: str | None = None) -> None:
        """Store the user's words for the run under way, or else for the next one.

        With `as_prompt`, the run that takes them attaches their @paths and skips paused calls.
        `id` becomes that of their line in the transcript.
        """
        self._conversation.waiting.add(task, as_prompt, id)
        self._conversation.announce_state()

    def withdraw(self) -> list[str]:
        """Take back the steered words that no run has taken, and give their texts."""
        return [typed_in(task) for task in self.withdraw_tasks()]

    def withdraw_tasks(self) -> list[list[Block]]:
        """As `withdraw`, but each is given whole, with its images."""
        taken = self._conversation.waiting.take_all()
        self._conversation.announce_state()
        return [words.content for words in taken]

    async def interrupt(self) -> Outcome | None:
        """Stop the run, and give its outcome. None if there was no run."""
        self._conversation.wakes_left = 0
        return await self._runs.stop()

    async def background_output(self, id: str) -> str:
        """The end of what a background command has printed. The model still gets it too."""
        workspace = self._workspace
        return await workspace.secrets.screen(workspace.shell.job_named(id).latest_output())

    async def stop_background(self, id: str) -> None:
        """The model is told with its next request, and no turn starts for it."""
        await self._workspace.shell.stop_job(id)

    @property
    def can_ask(self) -> bool:
        """Whether it was made with `ask` or `attended`."""
        return self._parts.is_attended

    async def ask(self, question: Question) -> Answer:
        """Put the caller's own question to whoever answers the agent's. With nobody, it is no."""
        if not self.can_ask:
            return Answer(False)
        return await self._runs.stoppable(self._parts.questions.ask(question))

    def answer(self, question_id: str, answer: Answer | bool) -> bool:
        """Whether it counted: only the first answer to an open question does."""
        return self._parts.questions.answer(question_id, answer)

    async def configure(
        self,
        *,
        model: str | None = None,
        effort: str | None = None,
        permission_mode: str | None = None,
    ) -> None:
        """Only the mode can change during a run."""
        await self._session.configure(model, effort, permission_mode)

    async def set_check(self, command: str | None) -> None:
        """As the keyword `check` does. None turns it off."""
        await self._session.between_runs(partial(self._conversation.set_check, command))

    async def set_best_of(self, best_of: int | str | None, *, once: bool = False) -> None:
        """As the keyword `best_of` does, or with `once` for one prompt. None turns it off."""
        work = partial(self._conversation.set_best_of, str(best_of or ""), once)
        await self._session.between_runs(work)

    async def add_rules(self, kind: str, rules: Sequence[str], *, save: bool = False) -> None:
        """`kind` is allow, ask, deny or folder. `save` keeps them in the local settings too."""
        await self._session.ready()
        await self._conversation.add_rules(kind, rules, save)

    # Looking

    @property
    def state(self) -> State:
        return self._conversation.state()

    @property
    def tracing(self) -> "Tracing | None":
        """With `otel`, what makes its spans."""
        return self._parts.tracing

    @property
    def is_confined(self) -> bool:
        return self._parts.settings.confine

    @property
    def has_live_commands(self) -> bool:
        return self._workspace.shell.has_live_commands

    async def look(self, work: Callable[[], T]) -> T:
        """Do a front's own work on files in a thread, kept to the project if the agent is."""
        return await self._workspace.boundary.to_thread(work)

    def history(self) -> list[Event]:
        """The conversation so far, as the events that a front would have been shown."""
        return [] if self._session.is_reset else self._conversation.history(core_tools.outlines())

    def prompts(self) -> list[PromptInfo]:
        """Those that began a turn of the present branch, the oldest first. It reads the file."""
        return [] if self._session.is_reset else self._conversation.prompts()

    async def diff(self, *, peek: bool = False) -> str:
        """What this conversation has changed. A peek takes no lock, and shows only ended runs."""
        if not peek:
            await self._session.ready()
        return await self._workspace.tracker.diff(self._conversation.transcript, peek)

    async def context(self) -> ContextUse:
        """What fills the model's window."""
        await self._session.ready()
        env = Env.of(self._conversation)
        env.system = await self._parts.servers.system_prompt(env.transcript.state)
        return context_use(env.compactor, self._parts.offer(env.toolset).routes)

    async def commands(self) -> list[Command]:
        """Those that servers offer. A task that starts with one's /name runs it."""
        await self._session.ready()
        return await commands.listed(self._parts.servers)

    async def definitions(self) -> dict[str, dict[str, str]]:
        """The descriptions of its "agents" and of its "skills", by name."""
        await self._session.ready()
        return await commands.definitions(self._parts.servers)

    async def attach(self, text: str) -> list[Block]:
        """A task made of the text and of each file or folder that it names with @."""
        if "@" in text:
            await self._session.ready()
        return await commands.with_attachments(self._conversation, text)

    async def read_resource(self, uri: str) -> list[str]:
        """Its texts, from each server that lists it. A hook's URI and the like give none."""
        await self._session.ready()
        return await self._parts.servers.read(uri, self._conversation.transcript.state)

    async def reconnect(self) -> None:
        """Try again each server that is not connected."""
        await self._session.ready()
        await self._parts.servers.reconnect()
        self._conversation.announce_state()

    async def set_server(self, name: str, entry: Json | bool | None) -> None:
        """Start it from an entry of .mcp.json. True restarts it, False stops it, None drops it."""
        await self._session.ready()
        try:
            await self._parts.servers.change(name, entry)
        finally:
            self._conversation.announce_state()

    async def login(self, server: str) -> None:
        """Sign in to a server. A `Notice` gives the address to open."""
        await self._session.ready()
        await self._parts.servers.login(server, self._parts.ask_choice)
        self._conversation.announce_state()

    async def logout(self, server: str) -> None:
        """Delete a server's tokens, and have them revoked."""
        await self._session.ready()
        await self._parts.servers.logout(server)
        self._conversation.announce_state()

    # Changing the conversation, which raises BusyError during a run

    async def sign_in(self, provider: str, key: str | None = None) -> None:
        """Store a provider's key, and use it. With no key, a `Notice` gives an address to open."""
        await self._runs.between_runs(partial(self._session.sign_in, provider, key))

    async def sign_out(self, provider: str | None = None) -> None:
        """Delete what is stored for a provider, for the only one, or for "all"."""
        await self._runs.between_runs(partial(self._session.sign_out, provider))

    async def undo(self) -> Undone:
        """Take back the last turn, and what it did to files."""
        return await self.rewind(None)

    async def rewind(
        self, prompt_id: str | None, *, conversation: bool = True, files: bool = True
    ) -> Undone:
        """Go back to just before one of `prompts`, or with None the last."""
        work = partial(self._conversation.rewind, prompt_id, conversation, files)
        return await self._session.between_runs(work)

    async def rename(self, name: str) -> None:
        """Name the conversation, for lists and for `resume`. An empty name removes it."""
        await self._session.between_runs(partial(self._conversation.rename, name))

    async def undo_storage(self, *, clear: bool = False) -> int:
        """The bytes that undo keeps for all projects. After `clear`, no earlier file comes back."""
        return await self._session.between_runs(partial(self._workspace.tracker.store_size, clear))

    async def add_folder(self, folder: str | Path) -> Path:
        """As `add_dir` does, until the agent closes. Gives the folder's real path."""
        return await self._session.between_runs(partial(self._conversation.add_folder, str(folder)))

    async def compact(self, focus: str = "") -> None:
        """Replace the history with a summary."""

        async def work() -> None:
            env = Env.of(self._conversation)
            await env.with_fallback(lambda: env.compactor.compact_on_request(focus))

        await self._session.between_runs(work)

    async def switch(self, conversation: str | Path | None = None) -> None:
        """Go to the conversation with that id, name or path, or with None to a new one."""
        await self._session.between_runs(partial(self._conversation.switch, conversation))

    def reset(self) -> None:
        """As `switch()`, but put off until the conversation is next used."""
        self._session.reset()

    async def run_command(
        self, text: str, *, gated: bool = False, timeout: float | None = None
    ) -> ToolResult:
        """Run the user's own command, whose output the model sees with the next prompt.

        With `gated`, hooks, permissions and the sandbox apply, and the model is not told.
        """
        conversation, between_runs = self._conversation, self._session.between_runs
        if not gated:
            return await between_runs(partial(commands.run_own, conversation, text, timeout))
        call = ToolCall("", "Bash", {"command": text, "timeout": timeout and timeout * 1000})
        return await between_runs(lambda: invoke_tool(Env.of(conversation), call, BARE_BASH))

    async def run_check(self, command: str) -> Verdict:
        """Run a command as `check` would be run. The model is not told."""
        conversation = self._conversation
        return await self._session.between_runs(lambda: run_check(Env.of(conversation), command))


def enclosing_agents() -> tuple[Agent, ...]:
    """The agents whose runs the calling code is inside of, as a function tool is."""
    return ENCLOSING_AGENTS.get()


async def doctor(**options: Unpack[Options]) -> Diagnosis:
    """For a person to read: what an agent made with these keywords would load, and ignore."""
    from minikit.host.doctor import examine

    return await examine(partial(Parts, None, make_builtin=builtin_server), options)


async def run_agent(task_name: str | Path, prompt: str, **options: Unpack[Options]) -> Outcome:
    """Run one prompt, and write <task_name>.json and <task_name>.html."""
    from minikit.report.page import recording

    agent = Agent(Path(task_name).name, **options)
    async with recording(task_name, agent._parts.settings) as listener, agent:
        agent.subscribe(listener)
        return await agent.run(prompt)


# --- The interaction loop -------------------------------------------------------------------------


class Front(Protocol):
    """The user's side of the loop. It shows the agent's events as they come, by `subscribe`."""

    def tasks(self) -> AsyncIterator[Task]:
        """Each line read at the `> ` prompt, or the one prompt of `-p`."""

    def report(self, outcome: Outcome) -> None: ...


async def interaction_loop(agent: Agent, front: Front) -> None:
    try:
        await agent.start(wait_for_servers=False)  # so that the user can type while they start
        async for task in front.tasks():
            front.report(await agent.run(task))
    finally:
        await agent.close()


if __name__ == "__main__":
    from minikit.launch import ensure_environment, main

    ensure_environment(__file__)
    main()

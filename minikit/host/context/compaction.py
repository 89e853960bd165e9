"""Keeps a conversation inside the model's window: first drops old tool output, then summarises."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from minikit.host.context.clipping import capped_content, without_old_output
from minikit.host.context.summary import SideRequest, latest_steps, summarise
from minikit.host.hooks.dispatch import Hooks
from minikit.host.transcript import pending
from minikit.host.transcript.writer import Transcript
from minikit.models.model import Model
from minikit.models.tokens import BYTES_PER_TOKEN, Estimator, estimate_message, estimate_tokens
from minikit.prompts import prompt
from typedefs import (
    Block,
    Compacted,
    ContextFullError,
    Emit,
    Message,
    ModelError,
    Notice,
    Request,
    SetupError,
    ToolResult,
    text_block,
    text_of,
)

# Shares of the room, which is the window less what is set aside for the reply.
FULL = 0.9
ENOUGH = 0.6  # dropping output must get this low, or the provider's cache is lost too often
RECENT_OUTPUT = 0.2  # of the newest messages, whose output is not dropped
RECENT_STEPS = 0.1  # quoted beside a summary
LEAST_GROWTH = 0.1  # between two tries, so that what cannot shrink is not summarised at each step
ONE_RESULT = 0.3

TOO_MUCH_TO_KEEP = (
    "The latest prompt, the instruction files and the tools fill the window alone. Send a shorter "
    "prompt, shorten CLAUDE.md and AGENTS.md, or use a model with a larger window."
)


@dataclass
class SizeEstimate:
    """What has been learnt of one conversation's size, in tokens."""

    unseen: int = 0  # how far the provider's count was above our estimate at the last reply
    refused: int | None = None  # the smallest size that the provider called too large
    last_try: int = 0  # the size after the last compaction, or attempt at one
    estimate: Estimator = field(default_factory=Estimator)

    def observe(self, request: Request, reply: Message) -> None:
        self.unseen = max(reply.usage.total_input - self.estimate(request), 0)


@dataclass(frozen=True)
class Compactor:
    transcript: Transcript
    size_estimate: SizeEstimate
    model: Model
    hooks: Hooks
    emit: Emit
    request: Callable[[], Request]
    side_request: SideRequest
    standing_notes: Callable[[], list[Block]]  # the host's own, to be said again after a summary

    @property
    def size(self) -> int:
        return self.size_estimate.estimate(self.request()) + self.size_estimate.unseen

    @property
    def room(self) -> int:
        room = self.model.window - min(self.model.max_output_tokens, self.model.window // 2)
        room = min(room, self.model.cheap_input)
        refused = self.size_estimate.refused
        return min(room, int(0.8 * refused)) if refused else room

    def fitted(self, result: ToolResult) -> ToolResult:
        """A fresh result, cut down so that it does not force a summary on its own."""
        limit = int(ONE_RESULT * self.room * BYTES_PER_TOKEN)
        if len(result.text) <= limit:
            return result
        content = [
            *capped_content(result.content, limit),
            text_block(prompt("compaction/result_cut")),
        ]
        return replace(result, content=content)

    async def make_room(self) -> None:
        """Before each request. A failure is not fatal, since the request may fit after all."""
        size, room = self.size, self.room
        if size < max(FULL * room, self.size_estimate.last_try + LEAST_GROWTH * room):
            return
        try:
            if not self._drop_old_output() and self._summary_would_help(room):
                await self.compact()
        except ModelError as error:
            self.emit(Notice(str(error)))
        self.size_estimate.last_try = self.size

    async def recover(self, error: ContextFullError) -> None:
        """After the provider has refused a request. Raises unless the next one is smaller."""
        before = self.size
        if not self._summary_would_help(0.8 * before):
            raise ContextFullError(f"{error} {TOO_MUCH_TO_KEEP}", error.status)
        self.size_estimate.refused = min(before, self.size_estimate.refused or before)
        if not self._drop_old_output():
            await self.compact()
        self.size_estimate.last_try = self.size
        if self.size >= before:
            raise error

    async def compact_on_request(self, focus: str) -> None:
        if not self.transcript.messages:
            raise SetupError("There is nothing to compact yet.")
        pending.settle_calls(self.transcript, self.emit, moving_on=True)
        try:
            await self.compact(focus, manual=True)
        except ModelError as error:
            raise SetupError(str(error)) from error

    async def compact(self, focus: str = "", *, manual: bool = False) -> None:
        """Replace the history with a summary. Raises ModelError, replacing nothing, without one."""
        transcript, before = self.transcript, self.size
        trigger = "manual" if manual else "auto"
        verdict = await self.hooks.fire("PreCompact", trigger=trigger, custom_instructions=focus)
        if verdict.blocks:
            raise ModelError(f"A PreCompact hook stopped the compaction: {verdict.reason}")
        focus = f"{focus}\n{text_of(verdict.before + verdict.after)}".strip()
        summary = await summarise(transcript.messages, focus, self.room, self.side_request)
        blocks = [text_block(prompt("compaction/summary_intro", summary=summary))]
        if steps := latest_steps(transcript.messages, RECENT_STEPS * self.room * BYTES_PER_TOKEN):
            blocks.append(text_block(prompt("compaction/latest_steps", steps=steps)))
        blocks += self.standing_notes()
        state = {}
        if transcript.agent_id is None:  # a sub-agent has its instructions in its request
            restated = await self.hooks.fire("SessionStart", source="compact")
            blocks += restated.before + restated.after
            state = restated.state
        if transcript.request:
            blocks += [text_block(prompt("compaction/latest_request")), *transcript.request]
        after = estimate_tokens(replace(self.request(), messages=[Message("user", blocks)]))
        if after >= before and not manual:
            raise ContextFullError(TOO_MUCH_TO_KEEP)
        transcript.add_summary(blocks, state, trigger, before)
        self.size_estimate.unseen = self.size_estimate.last_try = 0
        self.emit(Compacted("summary", trigger, before, self.size))

    def _drop_old_output(self) -> bool:
        """Does nothing, and returns False, unless that would be enough."""
        messages, before = self.transcript.messages, self.size
        keep, kept = 0, 0
        for message in reversed(messages):
            kept += estimate_message(message)
            if keep and kept > RECENT_OUTPUT * self.room:
                break
            keep += 1
        lighter = replace(self.request(), messages=without_old_output(messages, keep))
        if estimate_tokens(lighter) + self.size_estimate.unseen > ENOUGH * self.room:
            return False
        self.transcript.drop_old_output(keep)
        self.emit(Compacted("output", "auto", before, self.size))
        return True

    def _summary_would_help(self, room: float) -> bool:
        """Whether there is a past to summarise, and what a summary leaves as it is would fit."""
        kept = replace(self.request(), messages=[Message("user", self.transcript.request)])
        has_past = len(self.transcript.messages) > 1 or self.transcript.entries > 1
        return has_past and estimate_tokens(kept) < room

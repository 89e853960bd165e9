"""The program's prompts: each starts a turn, or joins one after a tool call."""

import asyncio
import io
from collections import deque
from typing import NamedTuple

from mini_agent import Agent
from minikit.fronts.commands import Commands
from minikit.fronts.json_output import JsonOutput
from minikit.fronts.wording import Display
from typedefs import (
    INTERRUPTED,
    Block,
    Json,
    ModelError,
    Outcome,
    SetupError,
    as_object,
    blocks_of,
    text_of,
)

# A prompt may hold a stranger's words, so none of these changes what the agent may do.
COMMANDS = ("clear", "compact", "context", "cost", "init", "review")


class Prompt(NamedTuple):
    id: str
    sent: Json

    @property
    def is_verbatim(self) -> bool:
        return self.sent.get("client_composed") is True

    def blocks(self) -> list[Block]:
        content = as_object(self.sent.get("message")).get("content")
        blocks = blocks_of(content if isinstance(content, str | list) else None)
        if not any(block.get("text", "-").strip() for block in blocks):
            raise SetupError('A user message needs a "message" whose "content" is not empty.')
        if self.is_verbatim and text_of(blocks[:1]).startswith("/"):  # it must not run a command
            return [blocks[0] | {"text": f" {blocks[0]['text']}"}, *blocks[1:]]
        return blocks


class Turns:
    def __init__(self, agent: Agent, output: JsonOutput) -> None:
        self.queue: deque[Prompt] = deque()
        self.next_settings: Json = {}  # for `configure`, which a turn under way had to put off
        self.is_busy = False
        self._agent = agent
        self._output = output
        self._taken: list[Prompt] = []  # by this turn
        self._is_interrupted = False
        self._said = io.StringIO()
        self.commands = Commands(agent, Display(self._said, streams=False))
        self.commands.built_in = {name: self.commands.built_in[name] for name in COMMANDS}

    async def interrupt(self) -> None:
        self._is_interrupted = True
        await self._agent.interrupt()

    def steer(self) -> None:
        """A command, or a prompt that has a fault, waits for a turn of its own."""
        while self.queue and not self._is_interrupted:
            try:
                if text_of((blocks := self.queue[0].blocks())[:1]).startswith("/"):
                    return
                self._hand_over(self.queue[0], blocks)
            except SetupError:
                return
            self._taken.append(self.queue.popleft())

    async def take_turn(self, starting: asyncio.Task[None]) -> Outcome:
        self.is_busy, self._is_interrupted, self._taken = True, False, []
        await asyncio.shield(starting)
        try:
            outcome = await self._outcome()
        except (SetupError, ModelError) as error:
            outcome = Outcome.of_failure(error)
        answered = max(1, len(self._taken) - len(self._agent.withdraw_tasks()))
        self.queue.extendleft(reversed(self._taken[answered:]))
        ids = [prompt.id for prompt in self._taken[:answered]]
        self.is_busy = False
        self._output.finish(outcome, user_message_uuids=ids)
        return outcome

    async def _outcome(self) -> Outcome:
        agent, settings, self.next_settings = self._agent, self.next_settings, {}
        try:
            await agent.configure(**settings)
        finally:
            await self._output.begin(agent)
            self._taken.append(prompt := self.queue.popleft())
        blocks = prompt.blocks()
        if await self.commands.has_built_in(line := text_of(blocks[:1])):
            before, start = agent.state.conversation, self._said.tell()
            task = await self.commands.carry_out(line)
            if (after := agent.state.conversation) != before:
                self._output.put({"type": "conversation_reset", "new_conversation_id": after})
                await self._output.begin(agent)
                return Outcome("done")
            if not task:
                return Outcome("done", self._said.getvalue()[start:].rstrip("\n"))
            blocks = [*task, *blocks[1:]]
        if self._is_interrupted:
            return INTERRUPTED
        self._hand_over(prompt, blocks)
        return await agent.run()

    def _hand_over(self, prompt: Prompt, blocks: list[Block]) -> None:
        self._agent.steer(blocks, as_prompt=not prompt.is_verbatim, id=prompt.id)

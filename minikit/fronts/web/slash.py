"""Carries out a /command or a !command for a request, and collects what it has to say."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from mini_agent import Agent
from minikit.fronts.commands import Commands, SlashCommand
from minikit.fronts.web.conversation import Conversation
from minikit.fronts.web.workspace import Workspace
from typedefs import Json


class WebCommands(Commands):
    """An id stands for one transcript, so /clear makes another and leaves this agent in place."""

    def __init__(self, workspace: Workspace, conversation: Conversation, agent: Agent) -> None:
        self.collected = Collected()
        super().__init__(agent, self.collected)
        self.next_conversation = conversation.id
        self.must_release = False
        self._workspace = workspace
        self._conversation = conversation
        self.built_in["clear"] = replace(self.built_in["clear"], run=self._begin_another)
        self.built_in["exit"] = SlashCommand(self._exit, "", "Free it for use in the terminal")

    async def _undo(self, argument: str) -> None:
        await super()._undo(argument)
        if not argument:
            await self._conversation.redraw(self._agent)

    async def _begin_another(self, _: str) -> None:
        self.next_conversation = await self._workspace.create(self._conversation.choices)

    async def _exit(self, _: str) -> None:
        self.must_release = True
        self.collected.say("To carry on in the terminal, run this in the project's folder:")
        self.collected.verbatim(f"mini-agent --resume {self._conversation.id}")


class Collected:
    width = 100

    def __init__(self) -> None:
        self.items: list[Json] = []

    def say(self, text: str, style: str = "") -> None:
        self.items.append({"kind": "text", "text": text, "style": style})

    def verbatim(self, text: str, style: str = "") -> None:
        self.items.append({"kind": "verbatim", "text": text, "style": style})

    def rows(self, rows: Sequence[tuple[str, str]]) -> None:
        self.items.append({"kind": "rows", "rows": list(rows)})

    def diff(self, diff: str) -> None:
        self.items.append({"kind": "diff", "diff": diff})


async def menu(workspace: Workspace, conversation: Conversation) -> list[Json]:
    async with conversation.agent(only_looking=True) as agent:
        commands = WebCommands(workspace, conversation, agent)
        entries = await commands.menu()

    def with_completions() -> list[Json]:  # the names of models are read from a file
        return [
            {"name": n, "hint": hint, "description": about, "completions": commands.completions(n)}
            for n, (hint, about) in entries.items()
        ]

    return await asyncio.to_thread(with_completions)


async def carry_out(workspace: Workspace, conversation: Conversation, entry: str) -> Json:
    async with conversation.agent() as agent:
        commands = WebCommands(workspace, conversation, agent)
        task = await commands.interpret(entry)
    if task:
        await workspace.send(conversation, task)
    if commands.must_release:
        await conversation.release()
    return {"output": commands.collected.items, "conversation": commands.next_conversation}

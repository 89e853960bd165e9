"""The routes of one conversation, and the carrying out of a /command or a !command for it."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Response

from mini_agent import Agent, ContextUse, SetupError, State, Undone
from minikit.fronts.commands import Commands, SlashCommand, is_command, split_command
from minikit.fronts.web import shapes
from minikit.fronts.web.conversation import Conversation
from minikit.fronts.web.errors import AsciiJson, Refusal, documented
from minikit.fronts.web.event_log import stream_of
from minikit.fronts.web.routes import REFUSALS, Own, report_of
from minikit.fronts.web.shapes import described, served_as
from minikit.fronts.web.workspace import Workspace
from typedefs import Block, Json, text_block


async def named_conversation(id: str, workspace: Own) -> Conversation:
    return await workspace.find(id)


Named = Annotated[Conversation, Depends(named_conversation)]

router = APIRouter(prefix="/api", responses=documented(REFUSALS))

# --- Looking at a conversation --------------------------------------------------------------------


@router.get("/conversations/{id}", responses=described(State))
async def state(conversation: Named) -> Response:
    """Its state, with `read_only` true while another program has it open."""
    read_only = await conversation.is_elsewhere()
    facts = (await conversation.state()).to_json()
    facts |= {"is_running": conversation.is_running, "seen": conversation.log.count}
    return AsciiJson(facts | {"read_only": read_only})


@router.get("/conversations/{id}/events", **served_as("text/event-stream"))
async def events(
    workspace: Own,
    conversation: Named,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
    html: bool = False,
) -> Response:
    """Every event from the beginning, or from just after Last-Event-ID. The stream stays open."""
    await conversation.catch_up()
    workspace.admit_reader()
    return stream_of(conversation.log, last_event_id, conversation.log.count, html)


@router.get("/conversations/{id}/diff", responses=described(shapes.Diff))
async def diff(conversation: Named) -> Response:
    """All that it has changed, as a unified diff."""
    return AsciiJson({"diff": await conversation.diff()})


@router.get("/conversations/{id}/context", responses=described(ContextUse))
async def context(conversation: Named) -> Response:
    """What fills the model's window, in tokens."""
    async with conversation.agent(only_looking=True) as agent:
        return AsciiJson((await agent.context()).to_json())


@router.get("/conversations/{id}/report", **served_as("text/html"))
async def report(workspace: Own, conversation: Named) -> Response:
    """The run report, as one page."""
    if not await asyncio.to_thread(conversation.transcript.exists):
        raise SetupError("There is nothing to report yet. Send a message first.")
    return await report_of(conversation.transcript, workspace)


@router.get("/conversations/{id}/commands", responses=described(shapes.Menu))
async def commands(workspace: Own, conversation: Named) -> Response:
    """The slash commands that it takes."""
    return AsciiJson({"commands": await menu(workspace, conversation)})


# --- Directing a conversation ---------------------------------------------------------------------


@router.post("/conversations/{id}/messages", status_code=202)
async def send(
    workspace: Own, conversation: Named, message: shapes.Text | shapes.WithBlocks | shapes.Blocks
) -> shapes.Accepted:
    """Start a run, or steer the one under way. Files that the text names with @ are attached."""
    blocks: list[Block]
    if isinstance(message, shapes.Text):
        blocks = [text_block(message.text)]
    else:
        given = message if isinstance(message, list) else message.content
        blocks = [block.model_dump() for block in given]
    return shapes.Accepted(steered=await workspace.send(conversation, blocks))


@router.post("/conversations/{id}/resume", status_code=202)
async def resume(workspace: Own, conversation: Named) -> shapes.Accepted:
    """Carry on from where the transcript ends, as after an interrupt or a restart."""
    return shapes.Accepted(steered=await workspace.send(conversation, []))


@router.post("/conversations/{id}/commands", responses=described(shapes.CommandResult))
async def command(workspace: Own, conversation: Named, entry: shapes.Entry) -> Response:
    """Carry out a /command or a !command. Any prompt that the entry is, or makes, is sent."""
    return AsciiJson(await carry_out(workspace, conversation, entry))


@router.post("/conversations/{id}/answers")
async def answer(conversation: Named, body: shapes.AnswerBody) -> dict[str, bool]:
    """Only the first answer to an open question counts."""
    if not conversation.answer(body.question_id, body.answer()):
        message = "This question is not open. It has been answered or withdrawn."
        raise Refusal(409, "question_closed", message)
    return {"counted": True}


@router.patch("/conversations/{id}", responses=described(State))
async def configure(conversation: Named, choices: shapes.Choices) -> Response:
    """Only the mode can change during a run."""
    async with conversation.agent() as agent:
        await agent.configure(**choices.given())
    return await state(conversation)


@router.post("/conversations/{id}/interrupt", responses=described(Json))
async def interrupt(conversation: Named, body: shapes.Seen | None = None) -> Response:
    """Stop the run. `outcome` is null if there was none."""
    if body and conversation.is_running:
        conversation.log.require_seen("stop", body.seen)
    outcome = await conversation.interrupt()
    return AsciiJson({"outcome": outcome and outcome.to_json()})


@router.post("/conversations/{id}/withdraw", responses=described(shapes.Withdrawn))
async def withdraw(conversation: Named) -> Response:
    """Take back the words that are waiting, with their images."""
    blocks = [block for task in await conversation.withdraw() for block in task]
    as_typed = [text_block(block["typed"]) if "typed" in block else block for block in blocks]
    return AsciiJson({"content": as_typed})


@router.post("/conversations/{id}/undo", responses=described(Undone))
async def undo(workspace: Own, conversation: Named, body: shapes.Seen | None = None) -> Response:
    """Take back the last turn, files and all. Readers get Reset, and then the history."""
    async with conversation.agent() as agent:
        undone = await conversation.undo(agent, body.seen if body else None)
        commands = WebCommands(workspace, conversation, agent)
        commands.show_undone(undone)
        conversation.show_output("/undo", commands.collected.items)
    return AsciiJson(undone.to_json())


@router.post("/conversations/{id}/compact", responses=described(State))
async def compact(conversation: Named, body: shapes.Focus | None = None) -> Response:
    """Replace the history with a summary."""
    async with conversation.agent() as agent:
        await agent.compact(body.focus if body else "")
    return await state(conversation)


@router.post("/conversations/{id}/close", responses=described(State))
async def close(conversation: Named) -> Response:
    """Close its agent now, so that the terminal can resume it."""
    await conversation.release()
    return await state(conversation)


class WebCommands(Commands):
    """An id stands for one transcript, so /clear makes another and leaves this agent in place."""

    cost_period = "for this conversation in the service"

    def __init__(self, workspace: Workspace, conversation: Conversation, agent: Agent) -> None:
        self.collected = Collected()
        super().__init__(agent, self.collected)
        self.next_conversation = conversation.id
        self.must_release = False
        self.seen: int | None = None  # the last event that the sender of a /undo saw
        self._workspace = workspace
        self._conversation = conversation
        self.built_in["clear"] = replace(self.built_in["clear"], run=self._begin_another)
        self.built_in["exit"] = SlashCommand(self._exit, "", "Free it for use in the terminal")

    async def _undo(self, argument: str) -> None:
        if argument:
            await super()._undo(argument)
        else:
            self.show_undone(await self._conversation.undo(self._agent, self.seen))

    async def _begin_another(self, _: str) -> None:
        state = self._agent.state
        choices = self._conversation.choices | {"permission_mode": state.permission_mode}
        self.next_conversation = await self._workspace.create(choices)
        another = await self._workspace.find(self.next_conversation)
        another.set_mode_after_plan(state.mode_after_plan)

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


async def carry_out(workspace: Workspace, conversation: Conversation, entry: shapes.Entry) -> Json:
    if not is_command(entry.text, entry.pasted):
        await workspace.send(conversation, [text_block(entry.text)])
        return {"output": [], "conversation": conversation.id}
    async with conversation.agent() as agent:
        commands = WebCommands(workspace, conversation, agent)
        commands.seen = entry.seen
        task = await commands.carry_out(entry.text)
    if commands.collected.items and split_command(entry.text.strip()):  # a !command has its events
        conversation.show_output(entry.text, commands.collected.items)
    if task:
        await workspace.send(conversation, task)
    if commands.must_release:
        await conversation.release()
    return {"output": commands.collected.items, "conversation": commands.next_conversation}

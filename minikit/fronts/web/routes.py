"""The routes of an account and of its conversations, and what the routes of jobs share with them.

A route whose body holds data from outside returns `AsciiJson` itself, because pydantic refuses half
a surrogate in a key. Its `response_model` then only describes the body.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from sse_starlette import EventSourceResponse, ServerSentEvent

from mini_agent import Answer, ContextUse, SetupError, State, Undone
from minikit import __version__
from minikit.config.settings import PERMISSION_MODES
from minikit.fronts.commands import is_command, split_command
from minikit.fronts.web import render
from minikit.fronts.web.account import Account, Row, WebCommands
from minikit.fronts.web.conversation import Conversation
from minikit.fronts.web.event_log import encode
from minikit.fronts.web.refusals import STAMP_HEADER, AsciiJson, Refusal, too_many
from minikit.fronts.web.users import Limits
from minikit.report.page import report_html
from typedefs import EFFORTS, Json, text_block

HEARTBEAT = ServerSentEvent(json.dumps({"type": "Heartbeat"}), event="heartbeat", sep="\n")
HEARTBEAT_SECONDS = 10
STALLED_SECONDS = 60  # A reader that takes nothing for this long is dropped, and may reconnect.
DRAIN_SECONDS = 5  # at shutdown, for readers to get the last events
# The report has no script and loads nothing.
REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"

router = APIRouter(prefix="/api")

# --- The bodies of requests -----------------------------------------------------------------------

Words = Annotated[str, Field(pattern=r"\S")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Choices(Body):
    model: Annotated[str, Field(pattern=r"^[!-~]+$", max_length=300)] | None = None
    effort: Literal[*EFFORTS] | None = None  # type: ignore[valid-type]
    permission_mode: Literal[*PERMISSION_MODES] | None = None  # type: ignore[valid-type]


class Amendment(Choices):
    name: Annotated[str, Field(max_length=200, description="An empty one removes it.")] | None = (
        None
    )


class Text(Body):
    text: Words


class Seen(Body):
    seen: int | None = Field(None, description="The last event seen. A later turn gives 409.")


class Rewind(Seen):
    prompt_id: str
    conversation: bool = True
    files: bool = True


class Entry(Text, Seen):
    pasted: bool = Field(False, description="Several lines that begin with a paste are a prompt.")


class TextBlock(Text):
    type: Literal["text"]


class ImageSource(Body):
    type: Literal["base64"]
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    data: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource


class Content(Body):
    content: list[TextBlock | ImageBlock] = Field(min_length=1)


class AnswerBody(Body):
    question_id: str
    approved: bool
    feedback: str | None = None
    always: bool = False

    def answer(self) -> Answer:
        return Answer(self.approved, self.feedback or "", self.always)


class Focus(Body):
    focus: str = ""


class Source(Body):
    text: str
    kind: Literal["markdown", "diff", "command", "text"] = "markdown"


# --- What routes depend on ------------------------------------------------------------------------


async def own_account(
    request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Account:
    """`Access` has checked the token, so `HTTPBearer` only describes it."""
    account: Account = request.app.state.accounts[request.user.name]
    if request.headers.get(STAMP_HEADER, account.stamp) != account.stamp:
        message = "The service was started again with another set-up. Look, and then try again."
        raise Refusal(409, "service_changed", message)
    return account


Own = Annotated[Account, Depends(own_account)]


async def named_conversation(id: str, account: Own) -> Conversation:
    return await account.find(id)


Named = Annotated[Conversation, Depends(named_conversation)]


@dataclass
class Reader:
    """A request for the events of a conversation or a job."""

    id: str
    account: Own
    last_event_id: Annotated[int, Header(ge=0)] = 0
    html: bool = False

    def stream(self, count: int, lines_after: Callable[[int], Awaitable[list[bytes]]]) -> Response:
        """There are `count` events so far. `lines_after` waits for more, or ends with none."""
        streams, limit = self.account.streams, self.account.limits.streams
        if len(streams) >= limit:
            raise too_many("open streams", limit, "Close one", "--max-streams")
        if self.last_event_id > count:
            message = "No event has this Last-Event-ID. Leave it out, to start from the beginning."
            raise Refusal(409, "unknown_event", message)

        async def chunks(after: int) -> AsyncIterator[bytes]:
            streams.append(self.id)
            try:
                while lines := await lines_after(after):
                    if self.html:
                        lines = await asyncio.to_thread(_with_html, lines)
                    numbered = enumerate(lines, after + 1)
                    yield b"".join(b"id: %d\ndata: %s\n" % entry for entry in numbered)
                    after += len(lines)
            finally:
                streams.remove(self.id)

        return EventSourceResponse(
            chunks(self.last_event_id),
            sep="\n",
            ping=HEARTBEAT_SECONDS,
            ping_message_factory=lambda: HEARTBEAT,
            send_timeout=STALLED_SECONDS,
            shutdown_grace_period=DRAIN_SECONDS,
        )


def _with_html(lines: list[bytes]) -> list[bytes]:
    return [encode(render.with_html(json.loads(line))) for line in lines]


def served_as(media_type: str) -> Json:
    """The keywords of a route whose body is not JSON."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


# --- The account ----------------------------------------------------------------------------------


class Info(BaseModel):
    user: str
    folder: str
    version: str = __version__
    stamp: str = Field(description="Send it as Mini-Agent-Stamp to get 409 once it has changed.")
    model: str | None
    problem: str | None = Field(description="What must be set up before a conversation can begin.")
    permission_mode: str | None
    modes: list[str] = [mode for mode in PERMISSION_MODES if mode != "default"]  # which is manual
    limits: Limits


@router.get("/info")
def info(account: Own) -> Info:
    """Who the token stands for, and what a new conversation would start with."""
    who: Json = {"user": account.user.name, "folder": str(account.user.folder)}
    return Info(stamp=account.stamp, limits=account.limits, **who | account.set_up())


@router.get("/files")
async def files(
    account: Own, q: Annotated[str, Query(max_length=200)] = ""
) -> dict[Literal["files"], list[str]]:
    """The project's files and folders that best match a few letters, to complete an @path."""
    return {"files": await account.search_files(q)}


@router.post("/render")
def render_text(_: Own, source: Source) -> dict[Literal["html"], str]:
    """Markdown, a diff or a command as HTML that is safe to show."""
    text = source.text.encode(errors="replace").decode()  # A stream can split a surrogate pair.
    return {"html": render.rendered(text, source.kind)}


@router.get("/conversations")
async def conversations(account: Own, q: str = "") -> dict[Literal["conversations"], list[Row]]:
    """The newest first, the terminal's included. `q` is words to search for, or an id's start."""
    return {"conversations": await account.listing(q)}


@router.post("/conversations", status_code=201)
async def create(account: Own, choices: Choices | None = None) -> dict[Literal["id"], str]:
    """The id is the transcript's, so `mini-agent --resume` takes it."""
    return {"id": await account.create(choices.model_dump(exclude_none=True) if choices else {})}


# --- Looking at a conversation --------------------------------------------------------------------


@router.get("/conversations/{id}", response_model=State)
async def state(conversation: Named) -> Response:
    """Its state, with `read_only` true while another program has it open."""
    read_only = await conversation.is_elsewhere()
    facts = (await conversation.state()).to_json()
    facts |= {"is_running": conversation.is_running, "seen": conversation.log.count}
    return AsciiJson(facts | {"read_only": read_only})


@router.get("/conversations/{id}/events", **served_as("text/event-stream"))
async def events(conversation: Named, reader: Annotated[Reader, Depends()]) -> Response:
    """Every event from the beginning, or from just after Last-Event-ID. The stream stays open."""
    await conversation.catch_up()
    return reader.stream(conversation.log.count, conversation.log.lines_after)


@router.get("/conversations/{id}/prompts")
async def prompts(conversation: Named, seen: int | None = None) -> Response:
    """The `prompts` that a rewind can go back to, the oldest first, each with `id` and `text`."""
    found = await conversation.prompts()
    conversation.log.require_seen("undo", seen)
    return AsciiJson({"prompts": [each.to_json() for each in found]})


@router.get("/conversations/{id}/background/{command_id}")
async def background(conversation: Named, command_id: str) -> dict[Literal["output"], str]:
    """The end of what one of the state's `background` commands has printed."""
    async with conversation.agent(only_looking=True) as agent:
        return {"output": await agent.background_output(command_id)}


@router.get("/conversations/{id}/diff")
async def diff(conversation: Named) -> dict[Literal["diff"], str]:
    """All that it has changed, as a unified diff."""
    return {"diff": await conversation.diff()}


@router.get("/conversations/{id}/context", response_model=ContextUse)
async def context(conversation: Named) -> Response:
    """What fills the model's window, in tokens."""
    async with conversation.agent(only_looking=True) as agent:
        return AsciiJson((await agent.context()).to_json())


@router.get("/conversations/{id}/report", **served_as("text/html"))
def report(account: Own, conversation: Named) -> Response:
    """The run report, as one page."""
    if not conversation.transcript.exists():
        raise SetupError("There is nothing to report yet. Send a message first.")
    page = report_html(conversation.transcript, account.settings)
    return HTMLResponse(page, headers={"Content-Security-Policy": REPORT_POLICY})


@router.get("/conversations/{id}/commands")
async def menu(account: Own, conversation: Named) -> dict[Literal["commands"], list[Json]]:
    """The `name`, `hint`, `description` and `completions` of each slash command that it takes."""
    async with conversation.agent(only_looking=True) as agent:
        commands = WebCommands(account, conversation, agent)
        entries = await commands.menu()
    rows = (
        {"name": n, "hint": hint, "description": about, "completions": commands.completions(n)}
        for n, (hint, about) in entries.items()
    )
    return {"commands": await asyncio.to_thread(list, rows)}  # Models' names come from a file.


# --- Directing a conversation ---------------------------------------------------------------------

Steered = dict[Literal["steered"], bool]  # whether the words joined a run that was under way


@router.post("/conversations/{id}/messages", status_code=202)
async def send(account: Own, conversation: Named, message: Text | Content) -> Steered:
    """Start a run, or steer the one under way. Files that the text names with @ are attached."""
    given = message.model_dump()
    task = given.get("content") or [text_block(given["text"])]
    return {"steered": await account.send(conversation, task)}


@router.post("/conversations/{id}/resume", status_code=202)
async def resume(account: Own, conversation: Named) -> Steered:
    """Carry on from where the transcript ends, as after an interrupt or a restart."""
    return {"steered": await account.send(conversation, [])}


@router.post("/conversations/{id}/commands")
async def command(account: Own, conversation: Named, entry: Entry) -> Json:
    """Carry out a /command or a !command. Any prompt that the entry is, or makes, is sent.

    It gives the command's `output`, and the `conversation` to show next, which /clear changes.
    After /undo or /rewind, `content` has the blocks of the prompt that was taken back.
    """
    if not is_command(entry.text, entry.pasted):
        await account.send(conversation, [text_block(entry.text)])
        return {"output": [], "conversation": conversation.id, "content": []}
    async with conversation.agent() as agent:
        commands = WebCommands(account, conversation, agent, entry.seen)
        task = await commands.carry_out(entry.text)
    if commands.collected and split_command(entry.text.strip()):  # A !command has its own events.
        conversation.show_output(entry.text, commands.collected)
    if task:
        await account.send(conversation, task)
    if commands.must_release:
        await conversation.release()
    output, shown = list(commands.collected), commands.next_conversation
    return {"output": output, "conversation": shown, "content": commands.draft}


@router.post("/conversations/{id}/answers")
async def answer(conversation: Named, body: AnswerBody) -> dict[str, bool]:
    """Only the first answer to an open question counts."""
    if not conversation.answer(body.question_id, body.answer()):
        message = "This question is not open. It has been answered or withdrawn."
        raise Refusal(409, "question_closed", message)
    return {"counted": True}


@router.patch("/conversations/{id}", response_model=State)
async def configure(conversation: Named, body: Amendment) -> Response:
    """Only the mode can change during a run."""
    async with conversation.agent() as agent:
        await agent.configure(**body.model_dump(exclude={"name"}))
        if body.name is not None:
            await agent.rename(body.name)
    return await state(conversation)


@router.post("/conversations/{id}/interrupt")
async def interrupt(conversation: Named, body: Seen | None = None) -> Response:
    """Stop the run. `outcome` is null if there was none."""
    if body and conversation.is_running:
        conversation.log.require_seen("stop", body.seen)
    outcome = await conversation.interrupt()
    return AsciiJson({"outcome": outcome and outcome.to_json()})


@router.post("/conversations/{id}/withdraw")
async def withdraw(conversation: Named) -> dict[Literal["content"], list[Json]]:
    """Take back the words that are waiting, with their images, as blocks."""
    blocks = [block for task in await conversation.withdraw() for block in task]
    as_typed = [text_block(block["typed"]) if "typed" in block else block for block in blocks]
    return {"content": as_typed}


@router.post("/conversations/{id}/undo", response_model=Undone)
async def undo(account: Own, conversation: Named, body: Seen | None = None) -> Response:
    """Take back the last turn, files and all. Readers get Reset, and then the history."""
    async with conversation.agent() as agent:
        commands = WebCommands(account, conversation, agent, body.seen if body else None)
        undone = await commands.undo()
        conversation.show_output("/undo", commands.collected)
    return AsciiJson(undone.to_json())


@router.post("/conversations/{id}/rewind", response_model=Undone)
async def rewind(account: Own, conversation: Named, body: Rewind) -> Response:
    """As undo, but to before any of its prompts, and for the conversation, the files or both."""
    async with conversation.agent() as agent:
        commands = WebCommands(account, conversation, agent, body.seen)
        undone = await commands.go_back_to(body.prompt_id, body.conversation, body.files)
        conversation.show_output("/rewind", commands.collected)
    return AsciiJson(undone.to_json())


@router.post("/conversations/{id}/background/{command_id}/stop", response_model=State)
async def stop_background(conversation: Named, command_id: str) -> Response:
    """Stop a background command. No turn starts for it."""
    async with conversation.agent(only_looking=True) as agent:
        await agent.stop_background(command_id)
    return await state(conversation)


@router.post("/conversations/{id}/compact", response_model=State)
async def compact(conversation: Named, body: Focus | None = None) -> Response:
    """Replace the history with a summary."""
    async with conversation.agent() as agent:
        await agent.compact(body.focus if body else "")
    return await state(conversation)


@router.post("/conversations/{id}/close", response_model=State)
async def close(conversation: Named) -> Response:
    """Close its agent now, so that the terminal can resume it."""
    await conversation.release()
    return await state(conversation)

"""One conversation in an editor: its turns, its questions, its options and its commands."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import acp
from acp import RequestError, schema

from mini_agent import Agent
from minikit.common.tasks import cancel_all
from minikit.config.model_names import usable_models
from minikit.config.settings import Settings
from minikit.fronts.acp.options import MODES, NO_EFFORT, config_options
from minikit.fronts.acp.updates import Updates
from minikit.fronts.remote import RemoteCommands
from minikit.fronts.wording import visible
from minikit.prompts import prompt
from typedefs import (
    Answer,
    Block,
    Event,
    Json,
    Question,
    SetupError,
    State,
    StateChanged,
    text_block,
)

PromptBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
STOP_REASONS: dict[str | None, schema.StopReason] = {
    "interrupted": "cancelled",
    "refusal": "refusal",
    "output_limit": "max_tokens",
    "max_input_tokens": "max_tokens",
    "context_full": "max_tokens",
}
# For an editor to take a reply before more updates come. It drops those for an unknown id.
REPLY_SECONDS = 0.1


class Conversation:
    def __init__(self, client: acp.Client, options: Json, settings: Settings) -> None:
        self._client = client
        # An editor may lack the shell's keys, and the cure for that is not a download.
        self._may_download = settings.model is not None
        self._agent = Agent(**options, ask=self._ask)
        state = self._agent.state
        self.id, self.folder = state.conversation, state.folders[0]
        self._updates = Updates(client, self.id, self.folder)
        self._commands = RemoteCommands(self._agent, self._updates)
        del self._commands.built_in["clear"]  # the editor knows this conversation by its id
        self._models = [state.model, *usable_models(settings)]
        # These three are as the editor knows them. The state's mode is true once trust is settled.
        self._mode: str = settings.permission_mode or options["default_permission_mode"]
        self.options = config_options(self._mode, self._models, state)
        self._menu: dict[str, tuple[str, str]] = {}
        self._is_settled = False  # whether the questions at the start have been answered
        self._has_question = asyncio.Event()
        self._is_in_use = asyncio.Event()  # until then, the editor has nowhere to show a question
        self._starting: asyncio.Task[None] | None = None
        self._announcing: asyncio.Task[None] | None = None
        self._turn: asyncio.Task[schema.StopReason] | None = None
        self._woken: asyncio.Task[None] | None = None  # turns that no prompt asked for
        self._name = ""
        self._is_cancelled = False  # of the latest turn
        self._agent.subscribe(self._show)

    # --- Starting and ending ---

    async def begin(self) -> None:
        """Start as far as the first question, so that a fault in the set-up is raised here."""
        self._starting = asyncio.create_task(self._settle())
        asked = asyncio.create_task(self._has_question.wait())
        try:
            await asyncio.wait([self._starting, asked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asked.cancel()
        if self._starting.done():
            self._starting.result()
        self._announcing = asyncio.create_task(self._introduce(self._starting))

    async def _settle(self) -> None:
        await self._agent.start(wait_for_servers=False)
        self._is_settled = True
        self._report(self._agent.state)

    async def _introduce(self, starting: asyncio.Task[None]) -> None:
        await asyncio.sleep(REPLY_SECONDS)
        self._updates.open()
        with suppress(SetupError):  # the first prompt meets it again, and reports it
            await starting
            await self._offer_commands()

    async def replay(self) -> None:
        self._use()
        await self._settle()
        await self._agent.start()
        for event in await asyncio.to_thread(self._agent.history):
            self._updates.replay(event)
        self._updates.end_turn()
        await self._offer_commands()
        await self._updates.flush()

    def _use(self) -> None:
        self._is_in_use.set()
        self._updates.open()

    async def close(self) -> None:
        self._is_settled = False
        self.cancel()
        await cancel_all([self._starting, self._announcing])
        await asyncio.gather(*filter(None, (self._turn, self._woken)), return_exceptions=True)
        await self._agent.close()
        await self._updates.close()

    # --- Turns ---

    async def prompt(self, blocks: Sequence[PromptBlock]) -> schema.StopReason:
        if self._turn:
            raise SetupError("A prompt is under way. Wait for it, or cancel it.")
        self._use()
        self._is_cancelled = False
        self._turn = asyncio.create_task(self._carry_out(blocks))
        try:
            return await self._turn
        except asyncio.CancelledError:
            if not self._is_cancelled:
                raise
            return "cancelled"
        finally:
            self._turn = None
            self._updates.end_turn()
            await self._updates.flush()  # every update of a turn comes before its reply
            asyncio.get_running_loop().call_later(REPLY_SECONDS, self._wake)

    def cancel(self) -> None:
        """A turn is cancelled only once, so that its clean-up is not cut short."""
        if (turn := self._turn or self._woken) and not self._is_cancelled:
            self._is_cancelled = True
            turn.cancel()
            if self._starting:
                self._starting.cancel()  # which withdraws its question; the next turn asks again

    async def _carry_out(self, blocks: Sequence[PromptBlock]) -> schema.StopReason:
        entry, attachments = _read_prompt(blocks)
        if self._woken and not self._woken.done():
            await self._woken  # cancelling this prompt cancels that turn too
            if self._is_cancelled:
                return "cancelled"
        await self._settle()
        await self._agent.start()
        await self._offer_commands()
        # An editor does not say what was pasted, so all of it may have been.
        task = await self._commands.interpret(entry, is_pasted=True)
        if not task and (entry.strip() or not attachments):
            return "end_turn"  # it was a command that needs no model, or it was empty
        outcome = await self._agent.run([*task, *attachments])
        reason = STOP_REASONS.get(outcome.reason)
        if reason == "cancelled" or self._is_cancelled:
            return "cancelled"
        if outcome.status == "failed" and reason is None:
            raise SetupError(outcome.text)
        self._updates.conclude(outcome.text)
        return reason or ("max_turn_requests" if outcome.status == "limit" else "end_turn")

    def _wake(self) -> None:
        is_busy = self._turn or (self._woken and not self._woken.done())
        if self._is_settled and not is_busy and self._agent.state.wants_turn:
            self._is_cancelled = False
            self._woken = asyncio.create_task(self._follow_up())

    async def _follow_up(self) -> None:
        """The protocol lets only the editor begin a turn, so these updates belong to none."""
        try:
            while self._agent.state.wants_turn and not self._turn:
                self._updates.say("\n\nA background command has ended.")
                self._updates.conclude((await self._agent.run()).text)
        except SetupError as error:
            self._updates.say(str(error))
        finally:
            self._updates.end_turn()

    def _show(self, event: Event) -> None:
        if isinstance(event, StateChanged) and self._is_settled:
            self._report(event.state)
            if event.state.wants_turn:
                self._wake()
        self._updates.show(event)

    # --- Options and commands ---

    def modes(self) -> schema.SessionModeState:
        offered = [
            schema.SessionMode(id=mode, name=name, description=about)
            for mode, (name, about) in MODES.items()
        ]
        return schema.SessionModeState(current_mode_id=self._mode, available_modes=offered)

    def _report(self, state: State) -> None:
        """Editors that know of options ignore `modes`, and older ones know nothing else."""
        if state.permission_mode != self._mode:
            self._mode = state.permission_mode
            self._updates.send(schema.CurrentModeUpdate(current_mode_id=self._mode))
        if (options := config_options(self._mode, self._models, state)) != self.options:
            self.options = options
            self._updates.send(schema.ConfigOptionUpdate(config_options=[*options]))
        if state.name != self._name:
            self._name = state.name
            self._updates.send(schema.SessionInfoUpdate(title=state.name or None))

    async def set_option(self, name: str, value: str) -> None:
        self._use()
        await self._settle()
        if name == "mode":
            known = self._mode
            await self._agent.configure(permission_mode=value)
            if self._mode == known != value:  # it stands in for the chosen one, so tell the editor
                self._updates.send(schema.CurrentModeUpdate(current_mode_id=known))
        elif (name, value, self._agent.state.effort) != ("effort", NO_EFFORT, None):
            await self._agent.configure(**{name: value})
        await self._updates.flush()

    async def _offer_commands(self) -> None:
        if (menu := await self._commands.menu()) == self._menu:
            return
        self._menu = menu
        commands = [
            schema.AvailableCommand.model_validate(
                {"name": name, "description": about, "input": {"hint": hint} if hint else None}
            )
            for name, (hint, about) in menu.items()
        ]
        self._updates.send(schema.AvailableCommandsUpdate(available_commands=commands))

    # --- Questions ---

    async def _ask(self, question: Question) -> Answer:
        if question.kind == "download" and not self._may_download:
            return Answer(False)
        self._has_question.set()
        await self._is_in_use.wait()
        call = self._updates.question(question)
        await self._updates.flush()
        choice = None
        with suppress(RequestError, ConnectionError, ValueError):  # no answer, or a malformed one
            reply = await self._client.request_permission(
                session_id=self.id, tool_call=call, options=_options(question)
            )
            if isinstance(reply.outcome, schema.AllowedOutcome):
                choice = reply.outcome.option_id
            else:
                self.cancel()  # this reply may overtake session/cancel
        always = choice == "always" and bool(question.rules)
        approved = always or choice == "yes"
        self._updates.answered(question, approved)
        return Answer(approved, always=always, stops=not approved)


def _options(question: Question) -> list[schema.PermissionOption]:
    yes = schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once")
    no = schema.PermissionOption(option_id="no", name="No", kind="reject_once")
    if not question.rules:
        return [yes, no]
    name = f"Always allow {visible(', '.join(question.rules))}"
    return [yes, schema.PermissionOption(option_id="always", name=name, kind="allow_always"), no]


def _read_prompt(blocks: Sequence[PromptBlock]) -> tuple[str, list[Block]]:
    """The entry as it would be typed, and the attachments, in which no command or @path counts."""
    entry, attachments = "", []
    for block in blocks:
        words = ""
        match block:
            case schema.TextContentBlock():
                words = block.text
            case schema.ImageContentBlock():
                attachments.append(_image(block.mime_type, block.data))
            case schema.ResourceContentBlock():
                words = _mention(block.uri)
            case schema.EmbeddedResourceContentBlock():
                words = block.resource.uri
                attachments.append(_embedded(block.resource))
            case _:
                raise SetupError("Audio is not supported. Send text, images or files.")
        would_touch = entry[-1:].strip() and words[:1].strip()
        entry += f" {words}" if would_touch else words
    return entry, attachments


def _mention(uri: str) -> str:
    """A link to a file becomes an @path, so that it is attached under the user's rules."""
    if not uri.startswith(("file:///", "file://localhost/")):
        return uri
    parts = urlsplit(uri)
    path = unquote(parts.path).replace(" ", "\\ ")
    return f"@{path} ({parts.fragment})" if parts.fragment else f"@{path}"


def _embedded(resource: schema.TextResourceContents | schema.BlobResourceContents) -> Block:
    if isinstance(resource, schema.TextResourceContents):
        return text_block(prompt("reminders/attached", name=resource.uri, text=resource.text))
    if resource.mime_type and resource.mime_type.startswith("image/"):
        return _image(resource.mime_type, resource.blob)
    raise SetupError(f"{resource.uri} is neither text nor an image. Give its path instead.")


def _image(media_type: str, data: str) -> Block:
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}

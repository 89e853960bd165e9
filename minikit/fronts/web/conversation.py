"""One conversation as the service has it: a log of its events, and an agent while it is in use."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, field, replace
from pathlib import Path
from typing import Literal

from pydantic.dataclasses import dataclass

from mini_agent import (
    Agent,
    Answer,
    ConversationIndex,
    PromptInfo,
    Undone,
    is_in_plan_mode,
    is_in_use,
)
from minikit.common.files import write_text
from minikit.common.masks import Masks
from minikit.common.paths import handover_offer
from minikit.config.settings import load_settings
from minikit.fronts.commands import own_images
from minikit.fronts.web.event_log import RESET, EventLog, encode, missing_events, state_after
from minikit.fronts.web.refusals import Refusal
from typedefs import (
    INTERRUPTED,
    Block,
    BusyError,
    Event,
    Finished,
    Json,
    Outcome,
    Replied,
    SetupError,
    Spending,
    State,
    StateChanged,
    text_block,
)

Status = Literal["idle", "running", "waiting", "elsewhere"]

CHOICES = ("model", "effort", "permission_mode")
GLANCE_SECONDS = 3  # how long an agent stays that was opened only to be looked at
NEEDS_NO_KEY: Json = {
    "force_model": "local",
    "digest_model": "local",
    "fallback_model": (),
    "base_url": None,
}
BUSY = "The agent is at work. Wait for it to finish, or interrupt it."
OPEN_ELSEWHERE = "This conversation is open in another program. End that one to carry on here."

logger = logging.getLogger(__name__)


@dataclass
class Record:
    """What the transcript does not hold, and an agent that is opened later must know."""

    transcript: str
    choices: dict[str, str] = field(default_factory=dict)
    mode_after_plan: str | None = None
    spending: Spending = field(default_factory=Spending)  # of all its agents in the service

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self)))


class Conversation:
    """While the agent is open it holds the transcript's lock, and its events go to the log.

    While it is closed the terminal may have the transcript, and `catch_up` reads what it did.
    """

    def __init__(
        self, record: Record, log: EventLog, options: Json, secrets: Masks, idle_seconds: float
    ) -> None:
        self.transcript = Path(record.transcript)
        self.id = self.transcript.stem
        self.log = log
        self.last_asked_for = time.monotonic()
        self.record = record
        self._options = options
        self._secrets = secrets
        self._idle_seconds = idle_seconds
        self._agent: Agent | None = None
        self._offer = handover_offer(self.transcript)
        self._is_offered = False
        self._last_state: State | None = None  # for when no agent is open
        self._defaults: Json = {}  # the choices as the agent started; empty until it has
        self._keep_until = 0.0
        self._requests = 0  # that are using the agent
        self._logged_version: tuple[int, int] | None = None  # of the transcript
        self._changing = asyncio.Lock()  # It guards opening, closing and catching up.
        self._redrawing = asyncio.Lock()  # No run may begin while an undo resets the log.
        self._run: asyncio.Task[None] | None = None
        self._may_want_turn = False  # It saves making the state each time that this is tended.
        self._is_ended = False

    # --- Looking ---

    @property
    def is_open(self) -> bool:
        return self._agent is not None

    @property
    def is_running(self) -> bool:
        return self._run is not None

    @property
    def is_unused(self) -> bool:
        return not (self.is_open or self.is_running or self._changing.locked())

    @property
    def status(self) -> Status:
        """It is never `elsewhere`, since that takes a look at the transcript's lock."""
        if self._agent and (self.is_running or self._requests) and self._agent.state.questions:
            return "waiting"
        return "running" if self.is_running else "idle"

    @property
    def wants_turn(self) -> bool:
        """Whether the end of a background command should start a turn now."""
        is_free = self._may_want_turn and not (self.is_running or self._requests)
        return bool(is_free and self._agent and self._agent.state.wants_turn)

    async def is_elsewhere(self) -> bool:
        async with self._changing:
            return not self.is_open and await asyncio.to_thread(is_in_use, self.transcript)

    async def state(self) -> State:
        await self.catch_up()
        assert self._last_state
        if self._agent is None:
            return self._last_state
        state = self._agent.state
        if self._defaults:
            return state
        # It is still starting, so it has neither read the transcript nor settled its mode.
        return replace(self._last_state, waiting=state.waiting, questions=state.questions)

    def _new_agent(self, **instead: str | None) -> Agent:
        """Until it is started it takes no lock and runs nothing."""
        options: Json = {**self._options, **self.record.choices, "resume": self.transcript}
        options |= {"spent": self.record.spending, **instead}
        if self.record.choices.get("permission_mode") == "plan":
            after = self.record.mode_after_plan or starting_mode(self._options)
            if after != "plan":  # Otherwise, approving the plan could widen the mode.
                options["default_permission_mode"] = after
        return Agent(**options)

    async def diff(self) -> str:
        if await self.is_elsewhere():
            return await (await asyncio.to_thread(self._new_agent)).diff(peek=True)
        async with self.agent(only_looking=True) as agent:
            return await agent.diff()

    # --- The log ---

    def _on_event(self, event: Event) -> None:
        self.log.extend([self._encode(event.to_json())])
        if self._agent and isinstance(event, Replied | StateChanged):
            state = event.state if isinstance(event, StateChanged) else self._agent.state
            self._may_want_turn = state.wants_turn
            if state.spending != self.record.spending:
                self.record.spending = state.spending
                self._save_record()

    def _save_record(self) -> None:
        self.record.save(self.log.path.with_suffix(".json"))

    def show_output(self, typed: str, output: list[Json]) -> None:
        """What a /command said is no part of the transcript, but every reader is to see it."""
        self.log.extend([self._encode({"type": "Output", "typed": typed, "output": output})])

    def _encode(self, event: Json) -> bytes:
        return self._secrets.hide(encode(event).decode()).encode()

    async def catch_up(self) -> None:
        async with self._changing:
            await self._catch_up()

    async def _catch_up(self) -> None:
        if not self.is_open and (version := self._transcript_version()) != self._logged_version:
            lines, self._last_state = await asyncio.to_thread(self._read_transcript)
            self.log.extend(lines)
            self._logged_version = version

    def _read_transcript(self) -> tuple[list[bytes], State]:
        """The lines that the log lacks, and the state."""
        self._follow_into_plan_mode()
        try:
            agent = self._new_agent()
            model = agent.state.model
        except SetupError:  # Reading needs no model, and a message meets the fault again.
            agent, model = self._new_agent(**NEEDS_NO_KEY), self.record.choices.get("model", "")
        history = agent.history()
        mode = starting_mode(self._options | self.record.choices)
        stored = ConversationIndex(self._options["cwd"], folder=self.transcript.parent).find()
        name = next((info.name for info in stored if info.id == self.id), "")
        state = replace(agent.state, model=model, permission_mode=mode, name=name)
        state = state_after(history, state)
        as_logged = [json.loads(self._encode(event.to_json())) for event in history]
        missing = missing_events(self.log.events(), as_logged, state)
        return list(map(self._encode, missing)), state

    def _follow_into_plan_mode(self) -> None:
        """The terminal may have left it there, and then only the user may widen the mode."""
        record, chosen = self.record, self.record.choices.get("permission_mode")
        if chosen != "plan" and is_in_plan_mode(self.transcript):
            record.mode_after_plan = chosen
            record.choices["permission_mode"] = "plan"

    def _transcript_version(self) -> tuple[int, int]:
        try:
            status = self.transcript.stat()
        except FileNotFoundError:
            return 0, 0
        return status.st_size, status.st_mtime_ns

    async def prompts(self) -> list[PromptInfo]:
        async with self.agent(only_looking=True) as agent:
            return await asyncio.to_thread(agent.prompts)

    async def rewind(
        self, agent: Agent, seen: int | None, prompt_id: str | None, **parts: bool
    ) -> Undone:
        """Readers are told to forget what they were told, and are told the history."""

        def lines() -> list[bytes]:
            return [encode(RESET), *(self._encode(event.to_json()) for event in agent.history())]

        async with self._redrawing:
            if self.is_running:
                raise BusyError(BUSY)
            self.log.require_seen("undo", seen)
            undone = await agent.rewind(prompt_id, **parts)
            self.log.extend(await asyncio.to_thread(lines))
            self._on_event(StateChanged(agent.state))
        return replace(undone, content=_as_sent(undone) if parts.get("conversation", True) else [])

    # --- Opening and closing the agent ---

    @asynccontextmanager
    async def agent(self, *, only_looking: bool = False) -> AsyncIterator[Agent]:
        """It is opened if need be, and is not closed for idleness during the block."""
        self._requests += 1
        try:
            agent = await self._open()
            try:
                await agent.start()
            except SetupError:
                await self._close_agent()  # The next request then starts afresh.
                raise
            self._defaults = self._defaults or _choices_in(agent.state)
            yield agent
            self._remember_choices(agent)
        finally:
            self._requests -= 1
            if self.is_open and not self._is_offered:
                with suppress(OSError):  # The folder is made with the transcript's first line.
                    self._offer.touch(0o600)
                    self._is_offered = True
            stay = GLANCE_SECONDS if only_looking else self._idle_seconds
            self._keep_until = max(self._keep_until, time.monotonic() + stay)

    async def _open(self) -> Agent:
        async with self._changing:
            if self._is_ended:
                raise Refusal(503, "stopping", "The service is stopping. Try again later.")
            if self._agent is None:
                if await asyncio.to_thread(is_in_use, self.transcript):
                    raise Refusal(409, "open_elsewhere", OPEN_ELSEWHERE)
                await self._catch_up()
                self._agent = await asyncio.to_thread(self._new_agent)
                self._agent.subscribe(self._on_event)
            return self._agent

    def _remember_choices(self, agent: Agent) -> None:
        chosen, record = _choices_in(agent.state), self.record
        if changed := {key: value for key, value in chosen.items() if value != self._defaults[key]}:
            self._defaults = chosen
            record.choices |= changed
            record.mode_after_plan = agent.state.mode_after_plan
            self._save_record()

    async def tend(self, has_readers: bool) -> None:
        """Close the agent if it is idle, and pass on to readers what the terminal has done."""
        async with self._changing:
            if self._should_close(has_readers):
                await self._close_held_agent()
            if has_readers:
                with suppress(SetupError):  # The next request is refused with the reason.
                    await self._catch_up()

    def _should_close(self, has_readers: bool) -> bool:
        if not self._agent or self.is_running or self._requests:
            return False
        if has_readers and (self._agent.has_live_commands or self.wants_turn):
            return False
        is_wanted = self._is_offered and not self._offer.exists()
        is_due = time.monotonic() >= self._keep_until
        return is_due or (is_wanted and not self._agent.has_live_commands)

    async def release(self) -> None:
        """Close the agent now, so that the terminal can have the conversation."""
        if self.is_running or self._requests:
            raise BusyError(BUSY)
        await self._close_agent()

    async def end(self) -> None:
        """Close it for good. A run is interrupted, and can be carried on after a restart."""
        self._is_ended = True
        try:
            await self.interrupt()
            await self._close_agent()
        finally:
            self.log.close()

    async def _close_agent(self) -> None:
        async with self._changing:
            await self._close_held_agent()

    async def _close_held_agent(self) -> None:
        if agent := self._agent:
            version = self._transcript_version()  # The terminal may write after this.
            try:
                await agent.close()
            finally:
                self._agent, self._last_state, self._keep_until = None, agent.state, 0
                # An agent that never started has no true state, so the transcript is read again.
                self._logged_version = version if self._defaults else None
                self._defaults, self._is_offered = {}, False
                with suppress(OSError):
                    self._offer.unlink()

    # --- Running ---

    async def send(self, task: list[Block]) -> bool:
        """Store the words, and start a run if there is none. It tells whether there was one."""
        agent = await self._open()
        agent.steer(task, as_prompt=True)
        steers = self.is_running
        self._run = self._run or asyncio.create_task(self._work())
        return steers

    async def _work(self) -> None:
        """Its request has been answered, so only the log can tell of a failure."""
        has_begun = False
        try:
            async with self.agent() as agent:
                async with self._redrawing:
                    has_begun = True  # From here on, the agent tells readers how it ends.
                outcome = await agent.run()
                while outcome.status == "done" and agent.state.waiting:  # They came as it ended.
                    outcome = await agent.run()
        except (asyncio.CancelledError, Exception) as error:
            if not isinstance(error, asyncio.CancelledError | SetupError | Refusal):
                logger.exception("A run of %s failed.", self.id)
            if not has_begun or isinstance(error, asyncio.CancelledError):
                self._on_event(Finished(_outcome_of(error)))
        finally:
            self._run = None

    async def interrupt(self) -> Outcome | None:
        await asyncio.sleep(0)  # This lets a run begin that has only just been made.
        run, agent = self._run, self._agent
        if run and not (agent and agent.state.is_running):
            run.cancel()  # It is still waiting for the agent to start.
        outcome = await agent.interrupt() if agent else None
        if run:
            await asyncio.wait([run])
        return outcome

    async def withdraw(self) -> list[list[Block]]:
        """A run could be sending the very words that this would give back."""
        agent = await self._open()
        if self.is_running:
            raise BusyError(BUSY)
        return agent.withdraw_tasks()

    def answer(self, question_id: str, answer: Answer) -> bool:
        """Words beside a yes steer the run, unless they are the answer itself."""
        if not (agent := self._agent):
            return False
        kinds = [question.kind for question in agent.state.questions if question.id == question_id]
        if answer.approved and kinds and kinds != ["choice"]:
            agent.steer(answer.feedback, as_prompt=True)
        return agent.answer(question_id, answer)


def _as_sent(undone: Undone) -> list[Block]:
    words = [text_block(undone.prompt)] if undone.prompt else []
    return words + own_images(undone.content)


def _outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, asyncio.CancelledError):
        return INTERRUPTED
    text = error.detail if isinstance(error, Refusal) else str(error)
    reason = "setup_error" if isinstance(error, SetupError | Refusal) else "error"
    return Outcome("failed", text, reason=reason)


def starting_mode(options: Json) -> str:
    """An agent settles its mode only as it starts, and a project's settings may then differ."""
    flags = {"permission_mode": options.get("permission_mode")}
    settings = load_settings(options["cwd"], options["environ"], flags)
    return str(settings.permission_mode or options["default_permission_mode"])


def _choices_in(state: State) -> Json:
    return {name: getattr(state, name) for name in CHOICES}

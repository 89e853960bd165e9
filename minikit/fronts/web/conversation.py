"""One conversation as the service has it: a log of its events, and an agent while it is in use."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from mini_agent import (
    Agent,
    Answer,
    BusyError,
    Event,
    Finished,
    Outcome,
    Prompted,
    RequestStarted,
    SetupError,
    State,
    ToolStarted,
    is_in_use,
)
from minikit.common.files import write_text
from minikit.common.handover import HandoverOffer
from minikit.common.masks import Masks
from minikit.config.settings import load_settings
from minikit.fronts.web.errors import Refusal
from minikit.fronts.web.event_log import RESET, EventLog, encode, missing_events, state_after
from typedefs import Block, Json

Status = Literal["idle", "running", "waiting", "elsewhere"]

CHOICES = ("model", "effort", "permission_mode")
GLANCE_SECONDS = 3  # how long an agent stays that was opened only to be looked at
STEER_SECONDS = 2  # how long a request waits for its words to reach the run

logger = logging.getLogger(__name__)


@dataclass
class Record:
    """What the transcript does not hold, and an agent that is opened later must know."""

    transcript: str
    choices: dict[str, str] = field(default_factory=dict)
    mode_after_plan: str | None = None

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
        self._record = record
        self._options = options
        self._secrets = secrets
        self._idle_seconds = idle_seconds
        self._agent: Agent | None = None
        self._offer = HandoverOffer(self.transcript)
        self._last_state: State | None = None  # for when no agent is open
        self._defaults: Json = {}  # the choices as they were when the agent was opened
        self._keep_until = 0.0
        self._requests = 0  # that are using the agent
        self._stamp: tuple[int, int] | None = None  # of the transcript, when the log had it all
        self._changing = asyncio.Lock()  # opening, closing and catching up take turns
        self._delivering = asyncio.Lock()  # so that messages arrive in the order sent
        self._deliveries: set[asyncio.Task[None]] = set()
        self._run: asyncio.Task[None] | None = None
        self._has_begun = asyncio.Event()  # the run has its prompt, so later words will follow it
        self._is_ended = False

    # --- Looking ---

    @property
    def choices(self) -> Json:
        return dict(self._record.choices)

    @property
    def is_open(self) -> bool:
        return self._agent is not None

    @property
    def is_running(self) -> bool:
        return bool(self._deliveries or self._run)

    @property
    def is_unused(self) -> bool:
        return not (self.is_open or self.is_running or self.log.readers or self._changing.locked())

    @property
    def status(self) -> Status:
        """As far as this service knows: see `is_elsewhere`."""
        if self._agent and (self.is_running or self._requests) and self._agent.state.questions:
            return "waiting"
        return "running" if self.is_running else "idle"

    async def is_elsewhere(self) -> bool:
        async with self._changing:
            return not self.is_open and await asyncio.to_thread(is_in_use, self.transcript)

    async def state(self) -> State:
        await self.catch_up()
        state = self._agent.state if self._agent else self._last_state
        assert state
        return state

    def _new_agent(self) -> Agent:
        """Until it is started it takes no lock and runs nothing."""
        options: Json = {**self._options, **self._record.choices, "resume": self.transcript}
        if self._record.choices.get("permission_mode") == "plan":
            after = self._record.mode_after_plan or _starting_mode(self._options)
            if after != "plan":  # or approving the plan could widen the mode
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
        if isinstance(event, Prompted | RequestStarted | ToolStarted):
            self._has_begun.set()

    def _encode(self, event: Json) -> bytes:
        return self._secrets.hide(encode(event).decode()).encode()  # as the transcript does

    async def catch_up(self) -> None:
        async with self._changing:
            await self._catch_up()

    async def _catch_up(self) -> None:
        if not self.is_open and (stamp := self._transcript_stamp()) != self._stamp:
            lines, self._last_state = await asyncio.to_thread(self._read_transcript)
            self.log.extend(lines)
            self._stamp = stamp

    def _read_transcript(self) -> tuple[list[bytes], State]:
        """The lines that the log lacks, and the state."""
        agent = self._new_agent()
        history = agent.history()
        state = state_after(history, expected_state(agent, self._options | self._record.choices))
        as_logged = [json.loads(self._encode(event.to_json())) for event in history]
        missing = missing_events(self.log.events(), as_logged, state.to_json())
        return list(map(self._encode, missing)), state

    def _transcript_stamp(self) -> tuple[int, int]:
        try:
            status = self.transcript.stat()
        except FileNotFoundError:
            return 0, 0
        return status.st_size, status.st_mtime_ns

    async def redraw(self, agent: Agent) -> None:
        """Tell readers to forget what they were told, and tell them the history."""

        def lines() -> list[bytes]:
            return [encode(RESET), *(self._encode(event.to_json()) for event in agent.history())]

        async with self._delivering:  # a run that began meanwhile would be forgotten too
            self.log.extend(await asyncio.to_thread(lines))
            self.log.append({"type": "StateChanged", "state": agent.state.to_json()})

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
                await self._close_agent()  # so that the next request starts afresh
                raise
            self._defaults = self._defaults or _choices_in(agent.state)
            yield agent
            await self._remember_choices(agent)
        finally:
            self._requests -= 1
            if self.is_open:
                self._offer.make()
            stay = GLANCE_SECONDS if only_looking else self._idle_seconds
            self._keep_until = max(self._keep_until, time.monotonic() + stay)

    async def _open(self) -> Agent:
        async with self._changing:
            if self._is_ended:
                raise Refusal(
                    503, "stopping", "The service is stopping. Try again once it is back."
                )
            if self._agent is None:
                if await asyncio.to_thread(is_in_use, self.transcript):
                    raise open_elsewhere()
                await self._catch_up()
                self._agent = await asyncio.to_thread(self._new_agent)
                self._agent.subscribe(self._on_event)
            return self._agent

    async def _remember_choices(self, agent: Agent) -> None:
        chosen, record = _choices_in(agent.state), self._record
        if changed := {key: value for key, value in chosen.items() if value != self._defaults[key]}:
            self._defaults = chosen
            record.choices |= changed
            record.mode_after_plan = agent.state.mode_after_plan
            await asyncio.to_thread(record.save, self.log.path.with_suffix(".json"))

    async def tend(self) -> None:
        """Close the agent if it is idle, and pass on to readers what the terminal has done."""
        async with self._changing:
            if self._should_close():
                await self._close_held_agent()
            if self.log.readers:
                with suppress(SetupError):  # the next request is refused with the reason
                    await self._catch_up()

    def _should_close(self) -> bool:
        if not self._agent or self.is_running or self._requests:
            return False
        is_wanted = self._offer.is_taken and not self._agent.has_live_commands
        return is_wanted or time.monotonic() >= self._keep_until

    async def release(self) -> None:
        """Close the agent now, so that the terminal can have the conversation."""
        if self.is_running or self._requests:
            raise BusyError("The agent is at work. Wait for it to finish, or interrupt it.")
        await self._close_agent()

    async def end(self) -> None:
        """For good. A run is interrupted, which leaves a transcript that can be carried on."""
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
            stamp = self._transcript_stamp()  # now, as the terminal may write once the lock is free
            try:
                await agent.close()
            finally:
                self._agent, self._last_state, self._keep_until = None, agent.state, 0
                self._stamp = stamp
                self._offer.withdraw()

    # --- Running ---

    async def send(self, task: list[Block], attach: bool) -> bool:
        """Start a run, or steer the one under way. Whether it steered. No task carries on."""
        steers = self.is_running
        delivery = asyncio.create_task(self._reporting(self._deliver(task, attach)))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)
        if steers:
            await asyncio.wait([delivery], timeout=STEER_SECONDS)
        return steers

    async def _deliver(self, task: list[Block], attach: bool) -> None:
        async with self._delivering, self.agent() as agent:
            task = await _with_attachments(agent, task) if attach else task
            if self._run:
                agent.steer(task)
                return
            self._has_begun.clear()
            self._run = asyncio.create_task(self._work(agent, task))
            await self._has_begun.wait()

    async def _work(self, agent: Agent, task: list[Block]) -> None:
        try:
            outcome = await agent.run(task)
            while outcome.status == "done" and agent.state.waiting:  # words that came as it ended
                outcome = await agent.run()
        except SetupError:
            pass  # the agent has told readers, in `Finished`
        except Exception:
            logger.exception("A run of %s failed.", self.id)
        finally:
            self._run = None
            self._has_begun.set()
            self._keep_until = time.monotonic() + self._idle_seconds
        with suppress(SetupError):
            await self._remember_choices(agent)  # an approved plan changes the mode

    async def _reporting(self, delivery: Coroutine[Any, Any, None]) -> None:
        """Its request has been answered, so only the log can tell of a failure."""
        try:
            await delivery
        except asyncio.CancelledError:
            self._report(Outcome("interrupted", "Interrupted.", reason="interrupted"))
        except Refusal as refusal:
            self._report(Outcome("failed", refusal.detail, reason="setup_error"))
        except SetupError as error:
            self._report(Outcome.of_failure(error))
        except Exception as error:
            logger.exception("A message to %s was lost.", self.id)
            self._report(Outcome("failed", str(error), reason="error"))

    def _report(self, outcome: Outcome) -> None:
        if not self._run:
            self._on_event(Finished(outcome))
        elif outcome.status == "failed":
            self.log.append({"type": "Notice", "text": f"A message was not sent. {outcome.text}"})

    async def interrupt(self) -> Outcome | None:
        await asyncio.sleep(0)  # so that a delivery that has only just been made has begun
        work = [*self._deliveries, *filter(None, [self._run])]
        for delivery in self._deliveries:
            delivery.cancel()
        outcome = await self._agent.interrupt() if self._agent else None
        if work:
            await asyncio.wait(work)
        return outcome

    def answer(self, question_id: str, answer: Answer) -> bool:
        return bool(self._agent and self._agent.answer(question_id, answer))


def expected_state(agent: Agent, options: Json) -> State:
    """Of one that is not started, and so has yet to settle its mode. A settings file may differ."""
    return replace(agent.state, permission_mode=_starting_mode(options))


def _starting_mode(options: Json) -> str:
    flags = {"permission_mode": options.get("permission_mode")}
    settings = load_settings(options["cwd"], options["environ"], flags)
    return str(settings.permission_mode or options["default_permission_mode"])


def open_elsewhere() -> Refusal:
    message = "This conversation is open in another program. End that one to carry on here."
    return Refusal(409, "open_elsewhere", message)


def _choices_in(state: State) -> Json:
    return {name: getattr(state, name) for name in CHOICES}


async def _with_attachments(agent: Agent, task: list[Block]) -> list[Block]:
    blocks = []
    for block in task:
        blocks += await agent.attach(block["text"]) if block["type"] == "text" else [block]
    return blocks

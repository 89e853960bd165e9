"""The life of an agent's runs: taking turns, telling listeners, asking, and being stopped."""

import asyncio
import inspect
import uuid
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Any, TypeVar

from minikit.common.tasks import call_either
from minikit.host.options import Asker
from typedefs import (
    INTERRUPTED,
    Answer,
    Answered,
    Asked,
    BusyError,
    Emit,
    Event,
    Finished,
    Outcome,
    Question,
    SetupError,
)

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, Outcome]]

# The agents whose runs the current code is inside of, as a tool is.
ENCLOSING_AGENTS: ContextVar[tuple[Any, ...]] = ContextVar("enclosing_agents", default=())


class Runs:
    """At most one run, or one other change to the conversation, is under way at a time."""

    def __init__(self, agent: object) -> None:
        self.on_change: Callable[[], None] = lambda: None  # hears of each start and end
        self.screen: Callable[[Event], Event] = lambda event: event  # masks what it quotes
        self._agent = agent
        self._listeners: dict[object, Emit] = {}
        self._lock = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[Outcome] | None = None
        self._ended: asyncio.Future[Outcome] | None = None  # of the run under way
        self._other_work: set[asyncio.Task[Any]] = set()
        self._is_stopping = False  # cancelling it twice would cut its clean-up short
        self._fault: Exception | None = None  # of a listener, which ends the run

    @property
    def is_running(self) -> bool:
        return self._task is not None

    @property
    def is_idle(self) -> bool:
        return not (self._task or self._other_work)

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners)

    def subscribe(self, listener: Emit) -> Callable[[], None]:
        if inspect.iscoroutinefunction(listener):
            raise SetupError("on_event is not awaited. Give a plain function, or use Agent.stream.")
        key = object()
        self._listeners[key] = listener

        def unsubscribe() -> None:
            self._listeners.pop(key, None)

        return unsubscribe

    def emit(self, event: Event) -> None:
        event = self.screen(event) if self._listeners else event
        for listener in list(self._listeners.values()):
            try:
                listener(event)
            except Exception as error:  # raised here, it would pass for the model's or a tool's
                if self._task is None:
                    raise
                self._fault = self._fault or error
                self._cancel()

    async def perform(self, work: Work, listener: Emit | None = None) -> Outcome:
        """Waits its turn. If the caller is cancelled, the run stops and that is raised."""
        self.check_caller()
        context = copy_context()
        context.run(ENCLOSING_AGENTS.set, (*ENCLOSING_AGENTS.get(), self._agent))
        async with self._lock:
            unsubscribe = self.subscribe(listener) if listener else lambda: None
            task = self._task = asyncio.create_task(work(), context=context)
            ended = self._ended = asyncio.Future[Outcome]()
            self._fault, self._is_stopping = None, False
            try:
                await asyncio.wait([task])
            finally:
                self._cancel()
                while not task.done():  # a second cancellation must not cut its clean-up short
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([task])
                self._task = None
                unsubscribe()
                ended.set_result(_outcome_of(task))
                self.on_change()
                self.emit(Finished(ended.result()))
            if error := self._fault or (not task.cancelled() and task.exception()):
                raise error
            return ended.result()

    async def stream(self, work: Work) -> AsyncGenerator[Event, None]:
        """The last is `Finished`. Closing the iterator early cancels the run."""
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(self.perform(work, queue.put_nowait))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                yield event
            yield Finished(task.result())
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def stop(self) -> Outcome | None:
        """Stop whatever is under way. Gives the run's outcome, if that was a run."""
        self._check_loop()
        await asyncio.sleep(0)  # so that a run whose task has only just been made has begun
        ended, others = self._ended if self._task else None, list(self._other_work)
        self._cancel()
        for task in others:
            if not task.cancelling():
                task.cancel()
        if others:
            await asyncio.wait(others)
        return await asyncio.shield(ended) if ended else None

    async def between_runs(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Make a change to the conversation. A run that comes meanwhile waits for it."""
        self.check_caller()
        if self._lock.locked():
            raise BusyError("The agent is at work. Wait for it to finish, or interrupt it.")
        async with self._lock:
            result = await self.stoppable(change())
        self.on_change()
        return result

    async def stoppable(self, work: Coroutine[Any, Any, T]) -> T:
        """Do some work outside a run. If `stop` ends it, its caller gets a SetupError."""
        task = asyncio.create_task(work)
        self._other_work.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise SetupError("Interrupted.") from None
        finally:
            self._other_work.discard(task)

    def check_caller(self) -> None:
        self._check_loop()
        if self._agent in ENCLOSING_AGENTS.get() and self._task:
            raise SetupError("A tool cannot wait for its own agent. Give the work to another one.")

    def _check_loop(self) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise SetupError("An Agent stays in the event loop that first used it. Make a new one.")

    def _cancel(self) -> None:
        if self._task and not self._is_stopping:
            self._is_stopping = True
            self._task.cancel()


def _outcome_of(task: asyncio.Task[Outcome]) -> Outcome:
    if task.cancelled():
        return INTERRUPTED
    if error := task.exception():
        reason = "setup_error" if isinstance(error, SetupError) else "error"
        return Outcome("failed", str(error) or type(error).__name__, reason=reason)
    return task.result()


class Questions:
    """Anybody may answer an open question by its id, and so may the caller's `ask` function."""

    def __init__(self, runs: Runs, asker: Asker | None) -> None:
        self._runs = runs
        self._asker = asker
        self._open: dict[str, tuple[Question, Future[Answer]]] = {}  # any thread may answer

    @property
    def open(self) -> tuple[Question, ...]:
        return tuple(question for question, answer in self._open.values() if not answer.done())

    async def ask(self, question: Question) -> Answer:
        question, future = replace(question, id=uuid.uuid4().hex), Future[Answer]()
        self._open[question.id] = (question, future)
        answer = asking = None
        try:
            self._runs.emit(Asked(question))
            self._runs.on_change()
            # An `ask` function answers yes or no, and so is not given a choice.
            if self._asker and question.kind != "choice" and not future.done():
                asking = asyncio.create_task(self._put_to(self._asker, question, future))
            answer = await asyncio.wrap_future(future)
            return answer
        finally:
            del self._open[question.id]
            if asking and asking.cancel():
                await asyncio.wait([asking])
            self._runs.emit(Answered(question.id, answer))
            self._runs.on_change()

    def answer(self, question_id: str, answer: Answer | bool) -> bool:
        """Whether it counted: only the first answer to an open question does."""
        try:
            future = self._open[question_id][1]
            future.set_result(answer if isinstance(answer, Answer) else Answer(answer is True))
        except (KeyError, InvalidStateError):
            return False
        return True

    async def _put_to(self, asker: Asker, question: Question, future: Future[Answer]) -> None:
        try:
            self.answer(question.id, await call_either(asker, question))
        except Exception as error:
            with suppress(InvalidStateError):
                future.set_exception(error)

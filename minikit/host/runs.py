"""The life of an agent's runs: taking turns, telling listeners, being stopped, being streamed."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import ContextVar, copy_context
from typing import Any

from typedefs import Emit, Event, Finished, Outcome, SetupError

# The agents whose runs the current code is inside of, as a tool is.
_ENCLOSING: ContextVar[tuple["Runs", ...]] = ContextVar("enclosing", default=())


class Runs:
    def __init__(self, listener: Emit | None) -> None:
        if inspect.iscoroutinefunction(listener):
            raise SetupError("on_event is not awaited. Give a plain function, or use Agent.stream.")
        self._listeners = [listener] if listener else []
        self._turn = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_stopping = False
        self._fault: Exception | None = None  # of a listener, which ends the run

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:  # raised here, it would pass for the model's or a tool's
                if self._task is None:
                    raise
                self._fault = self._fault or error
                self._cancel()

    async def in_turn(self, work: Callable[[], Coroutine[Any, Any, None]], listener: Emit) -> None:
        """Returns early if `stop` ends the work, and raises if the caller is cancelled."""
        self.check_caller()
        context = copy_context()
        context.run(_ENCLOSING.set, (*_ENCLOSING.get(), self))
        async with self._turn:
            self._listeners.append(listener)
            self._is_stopping = False
            self._task, self._fault = asyncio.create_task(work(), context=context), None
            try:
                await self._task
            except asyncio.CancelledError:
                if is_cancelled():
                    raise
            finally:
                self._task = None
                self._listeners.remove(listener)
            if self._fault:
                raise self._fault

    async def stop(self) -> None:
        self.check_caller()
        if task := self._task:
            self._cancel()
            await asyncio.wait([task])

    def check_caller(self) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise SetupError("An Agent stays in the event loop that first used it. Make a new one.")
        if self in _ENCLOSING.get() and self._task:
            raise SetupError("A tool cannot wait for its own agent. Give the work to another one.")

    def _cancel(self) -> None:
        if self._task and not self._is_stopping:  # twice would cut its clean-up short
            self._is_stopping = True
            self._task.cancel()


def is_cancelled() -> bool:
    """Whether a CancelledError is meant for this task, and not just for one that it awaited."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def is_inside_a_run() -> bool:
    return bool(_ENCLOSING.get())


async def events_of(
    run: Callable[[Emit], Coroutine[Any, Any, Outcome]],
) -> AsyncGenerator[Event, None]:
    """The last is `Finished`. Closing the iterator early cancels the run."""
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(run(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            yield event
        yield Finished(task.result())
    finally:
        task.cancel()
        await asyncio.wait([task])

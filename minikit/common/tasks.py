"""Runs work: side by side, in a thread, or as a command that signals can stop."""

import asyncio
import inspect
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from itertools import groupby
from typing import Any, TypeVar

T = TypeVar("T")

MAX_AT_ONCE = 10
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


async def side_by_side(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Returns the results in order. The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(item) for item in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def cancel_all(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    """Returns once they have all ended, in whatever way."""
    given = list(filter(None, tasks))
    for task in given:
        task.cancel()
    await asyncio.gather(*given, return_exceptions=True)


def batches(items: list[T], group_of: Callable[[T], str | None]) -> Iterator[list[T]]:
    """Neighbours of one group go together in order, and an item of none goes alone."""
    for name, group in groupby(items, group_of):
        neighbours = list(group)
        size = MAX_AT_ONCE if name else 1
        for start in range(0, len(neighbours), size):
            yield neighbours[start : start + size]


def in_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """The work may block for ever. asyncio's own threads are few, and hold up the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return asyncio.wrap_future(future)


async def call_either(
    function: Callable[..., Any],
    *arguments: Any,
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread,
) -> Any:
    """Awaits an async function, and gives any other a thread, so that it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)

    def call() -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:  # a future cannot carry it, and would never finish
            raise RuntimeError("StopIteration") from error

    value = await in_thread(call)
    return await value if inspect.isawaitable(value) else value


class Console:
    """Runs the event loop of a command, and turns signals into cancellations."""

    def __init__(self) -> None:
        self.stop_run: Callable[[], bool] = lambda: False  # whether there was one to stop
        self._loop = asyncio.new_event_loop()
        self._main: asyncio.Task[int] | None = None
        self._attempt: asyncio.Task[Any] | None = None
        self._ended_by: int = signal.SIGINT

    def serve(self, main: Coroutine[Any, Any, int]) -> int:
        """Run `main` to its end. Returns its exit code, or that of the signal that ended it."""
        asyncio.set_event_loop(self._loop)
        _watch_children_without_threads(self._loop)
        self._main = self._loop.create_task(main)
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                self._loop.add_signal_handler(number, self._on_signal, number)
        try:
            return self._loop.run_until_complete(self._main)
        except asyncio.CancelledError:
            return 128 + self._ended_by
        finally:
            self._wind_down()

    async def attempt(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The result of `work`, or None if Ctrl-C stopped it."""
        self._attempt = task = asyncio.create_task(work)
        try:
            return await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            return None
        finally:
            self._attempt = None

    def stop_work(self) -> bool:
        """Stops the attempt, or else the run. Says whether there was either."""
        if not self._attempt:
            return self.stop_run()
        if not self._attempt.cancelling():
            self._attempt.cancel()
        return True

    def interrupt(self) -> None:
        """As Ctrl-C does: with no work to stop, it ends the program."""
        self._loop.call_soon(self._on_signal, signal.SIGINT)

    def _on_signal(self, number: int) -> None:
        """Each task is cancelled once, so that a second signal cannot cut its clean-up short."""
        assert self._main
        if number == signal.SIGINT and self.stop_work():
            return
        if not self._main.cancelling():
            self._ended_by = number
            self._main.cancel()

    def _wind_down(self) -> None:
        leftovers = asyncio.all_tasks(self._loop)
        for task in leftovers:
            task.cancel()
        if leftovers:
            self._loop.run_until_complete(asyncio.wait(leftovers, timeout=5))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())


def _watch_children_without_threads(loop: asyncio.AbstractEventLoop) -> None:
    """Python 3.11 starts a thread to wait for each command. Later versions do this themselves."""
    if sys.version_info < (3, 12):
        with suppress(AttributeError, OSError):  # pidfds need Linux 5.3
            os.close(os.pidfd_open(os.getpid()))
            watcher = asyncio.PidfdChildWatcher()
            watcher.attach_loop(loop)
            asyncio.set_child_watcher(watcher)

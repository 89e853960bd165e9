"""Runs work side by side, or in a thread."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from itertools import groupby
from typing import Any, TypeVar

T = TypeVar("T")

MAX_AT_ONCE = 10


async def side_by_side(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results in order. The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(item) for item in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def batches(items: list[T], group_of: Callable[[T], str | None]) -> Iterator[list[T]]:
    """In order. Neighbours of one group go together, and an item of none goes alone."""
    for name, group in groupby(items, group_of):
        neighbours = list(group)
        size = MAX_AT_ONCE if name else 1
        for start in range(0, len(neighbours), size):
            yield neighbours[start : start + size]


def in_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """For work that may block for ever. asyncio's own threads are few, and hold up the exit."""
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

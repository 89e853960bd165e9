"""Runs work side by side."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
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

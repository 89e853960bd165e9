"""Turns a run that calls its listeners into an iterator of events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from typedefs import Emit, Event, Finished, Outcome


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

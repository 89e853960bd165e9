"""Sends a conversation's updates in order, without holding up the agent that makes them."""

import asyncio
import logging

import acp
from acp import schema

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.UsageUpdate
)


class Outbox:
    """It holds what it is given until it is opened."""

    def __init__(self, client: acp.Client, session_id: str) -> None:
        self._client = client
        self._session_id = session_id
        self._queue: asyncio.Queue[Update] = asyncio.Queue()
        self._sending: asyncio.Task[None] | None = None

    def open(self) -> None:
        self._sending = self._sending or asyncio.create_task(self._send_all())

    def put(self, update: Update) -> None:
        self._queue.put_nowait(update)

    async def flush(self) -> None:
        if self._sending and not self._sending.done():
            await self._queue.join()

    async def close(self) -> None:
        if self._sending:
            await self.flush()
            self._sending.cancel()
            await asyncio.wait([self._sending])

    async def _send_all(self) -> None:
        while True:
            update = await self._queue.get()
            try:
                await self._client.session_update(session_id=self._session_id, update=update)
            except ConnectionError:
                pass  # the editor has gone, and the program is about to end
            except Exception:
                logging.getLogger(__name__).exception("An update could not be sent.")
            finally:
                self._queue.task_done()

"""An agent's life: it opens when first used, runs one prompt at a time, and closes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from minikit.common.tasks import cancel_all
from minikit.config.settings import PERMISSION_MODES, our_mode
from minikit.host.conversation import Conversation
from minikit.host.options import Functions
from minikit.host.parts import Parts
from minikit.mcp.functions import FunctionServer
from typedefs import SetupError

if TYPE_CHECKING:
    from minikit.models.sign_in import SignIn

T = TypeVar("T")


class Session:
    def __init__(self, parts: Parts) -> None:
        self.conversation = Conversation(parts)
        parts.runs.on_change = parts.workspace.shell.on_change = self.conversation.announce_state
        self.is_reset = False  # whether the conversation is to be left before its next use
        self._parts = parts
        self._starting: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self._is_closed = False

    async def open(self) -> None:
        """Settle all that may need a question. The servers go on starting: see `ready`."""
        async with self._opening:
            if self._is_closed:
                raise SetupError("This agent is closed. Make a new one, with resume= to carry on.")
            if self._starting is None:
                await self._parts.runs.stoppable(self._settle())
                self._starting = asyncio.create_task(self._start())

    async def _settle(self) -> None:
        await self._parts.open()
        await self.conversation.load()
        settings = self._parts.settings
        if (settings.check or settings.best_of) and not settings.execute_tools:
            raise SetupError("--check and --best-of run commands. Leave out --no-execute-tools.")
        if settings.best_of:
            await self.conversation.set_best_of(settings.best_of, once=False)

    async def _start(self) -> None:
        await self._parts.start_servers()
        await self.conversation.begin()

    async def ready(self) -> None:
        await self.open()
        assert self._starting
        await asyncio.shield(self._starting)  # Ctrl-C stops the wait, and not the servers

    async def close(self) -> None:
        self._parts.runs.check_caller()
        self._is_closed = True
        await self._parts.runs.stop()
        try:
            await cancel_all([self._starting])
            await self.conversation.end("prompt_input_exit" if self._parts.is_attended else "other")
        finally:
            await self._parts.close()
            self.conversation.discard_scratch()

    @asynccontextmanager
    async def running(self, functions: Functions) -> AsyncIterator[None]:
        """Around one run, in which the model is offered these functions too."""
        servers, extra = self._parts.servers, FunctionServer(functions)
        await self._catch_up()
        self._parts.ending.misses, self._parts.run_functions = 0, functions
        servers.retry_failed()
        async with servers.including("run", extra) if functions else nullcontext():
            yield

    async def between_runs(self, change: Callable[[], Awaitable[T]]) -> T:
        """For a change to the conversation. It raises BusyError during a run."""

        async def work() -> T:
            await self._catch_up()
            return await change()

        return await self._parts.runs.between_runs(work)

    async def configure(self, model: str | None, effort: str | None, mode: str | None) -> None:
        if mode is not None and mode not in PERMISSION_MODES:
            raise SetupError(f"The mode is one of {', '.join(PERMISSION_MODES)}, not {mode!r}.")
        if model is not None or effort is not None:
            await self.between_runs(partial(self.conversation.change_model, model, effort))
        if mode is not None:
            await self.ready()
            await self.conversation.set_mode(our_mode(mode))

    async def sign_in(self, provider: str, key: str | None) -> None:
        """It opens nothing, so that an agent with no key is not offered the local model first."""
        await self._account().begin(provider, key)
        models = self._parts.models
        if name := models.name_after_sign_in(provider):
            if self._starting:
                await self.ready()
            await (self.conversation.change_model if self._starting else models.change)(name, None)

    async def sign_out(self, provider: str | None) -> None:
        """The model stays, since the conversation must not pass to another provider unasked."""
        await self._account().end(provider)

    def _account(self) -> "SignIn":
        from minikit.models.sign_in import SignIn

        parts = self._parts
        if parts.settings.confine:
            raise SetupError("A confined agent cannot sign in or out. Run mini-agent --login.")
        return SignIn(parts.settings.environ, parts.emit, parts.ask_choice)

    def reset(self) -> None:
        self.is_reset = True
        self.conversation.waiting.take_all()

    async def _catch_up(self) -> None:
        await self.ready()
        if self.is_reset:  # words steered since then are meant for the new conversation
            await self.conversation.switch(None, takes_words=True)
            self.is_reset = False

"""Runs the event loop of a command, and turns signals into cancellations."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Console:
    def __init__(self) -> None:
        self.stop_run: Callable[[], bool] = lambda: False  # whether there was one to stop
        self._loop = asyncio.new_event_loop()
        self._main: asyncio.Task[int] | None = None
        self._attempts: list[asyncio.Task[Any]] = []  # innermost last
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
        task = asyncio.create_task(work)
        self._attempts.append(task)
        try:
            return await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            return None
        finally:
            self._attempts.remove(task)

    def stop_work(self) -> bool:
        """Stops the innermost attempt, or else the run. Whether there was either."""
        if not self._attempts:
            return self.stop_run()
        if not self._attempts[-1].cancelling():
            self._attempts[-1].cancel()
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

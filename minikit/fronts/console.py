"""Shares the process between readline and the event loop, and handles signals.

readline blocks, and handles signals only on the main thread. So the event loop, which must keep
serving servers and background commands, runs on a second thread and asks the main one for lines.
"""

import asyncio
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

T = TypeVar("T")

ABANDON = signal.SIGUSR1  # from the loop's thread to the main one: stop waiting for that line
NUDGE = signal.SIGURG  # likewise: run the handlers of the signals that have come
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class Abandoned(BaseException):
    pass


class Console:
    def __init__(self) -> None:
        self.cleanup = ExitStack()  # run on the main thread as `serve` ends, however it ends
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._abandonable = False  # true only while the main thread is inside a job
        self._is_nudged = True  # false while handlers may be waiting to run
        self._loop = asyncio.new_event_loop()
        self._main: asyncio.Task[int] | None = None
        self._attempts: list[asyncio.Task[Any]] = []  # innermost last
        self._ended_by: int | None = None
        self.stop_run: Callable[[], bool] = lambda: False  # whether there was one to stop

    def serve(self, main: Coroutine[Any, Any, int]) -> int:
        """Run `main` to its end. Returns its exit code, or that of the signal that ended it."""
        result: Future[int] = Future()
        self._main = self._loop.create_task(main)
        for number in (signal.SIGINT, *ENDING_SIGNALS):
            if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                signal.signal(number, self._on_signal)
        signal.signal(ABANDON, self._on_abandon)
        self._watch_signals()
        threading.Thread(target=self._run_loop, args=[result], daemon=True).start()
        with self.cleanup:
            while job := self._jobs.get():
                self._do(*job)
        return result.result()

    async def on_main_thread(self, work: Callable[[], T]) -> T:
        """Do something that blocks on the terminal. Cancelling this breaks it off."""
        future: Future[T] = Future()
        self._jobs.put((work, future))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.cancel()
            while not future.done():  # readline can miss a signal that comes as it starts to wait
                signal.pthread_kill(threading.main_thread().ident or 0, ABANDON)
                await asyncio.sleep(0.01)
            raise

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

    def interrupt(self) -> None:
        """As Ctrl-C does."""
        self._on_signal(signal.SIGINT, None)

    def _watch_signals(self) -> None:
        """readline sleeps through a signal that comes as it starts to wait. The loop does not."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.signal(NUDGE, self._on_nudge)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._loop.add_reader(reader, self._on_wakeup, reader)

    def _on_wakeup(self, reader: int) -> None:
        if set(os.read(reader, 1024)) - {ABANDON, NUDGE}:
            self._is_nudged = False
            self._nudge()

    def _nudge(self) -> None:
        if not self._is_nudged:
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)
            self._loop.call_later(0.02, self._nudge)

    def _on_nudge(self, number: int, frame: object) -> None:
        self._is_nudged = True

    def _run_loop(self, result: Future[int]) -> None:
        assert self._main
        asyncio.set_event_loop(self._loop)
        _watch_children_without_threads(self._loop)
        try:
            result.set_result(self._loop.run_until_complete(self._main))
        except asyncio.CancelledError:
            result.set_result(128 + (self._ended_by or signal.SIGINT))
        except BaseException as error:
            result.set_exception(error)
        finally:
            self._wind_down()
            self._jobs.put(None)

    def _wind_down(self) -> None:
        leftovers = asyncio.all_tasks(self._loop)
        for task in leftovers:
            task.cancel()
        if leftovers:
            self._loop.run_until_complete(asyncio.wait(leftovers, timeout=5))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())

    def _do(self, work: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            try:
                self._abandonable = True
                value = work()
            finally:
                self._abandonable = False
            future.set_result(value)
        except Abandoned:
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    def _on_abandon(self, number: int, frame: object) -> None:
        if self._abandonable:
            self._abandonable = False
            raise Abandoned

    def _on_signal(self, number: int, frame: object) -> None:
        self._loop.call_soon_threadsafe(self._cancel_for, number)

    def _cancel_for(self, number: int) -> None:
        """Each task is cancelled once, so that a second signal cannot cut its clean-up short."""
        assert self._main
        if number == signal.SIGINT and not self._attempts and self.stop_run():
            return
        task = self._attempts[-1] if number == signal.SIGINT and self._attempts else self._main
        if not task.cancelling():
            if task is self._main:
                self._ended_by = number
            task.cancel()


def _watch_children_without_threads(loop: asyncio.AbstractEventLoop) -> None:
    """Python 3.11 starts a thread to wait for each command. Later versions do this themselves."""
    if sys.version_info < (3, 12):
        with suppress(AttributeError, OSError):  # pidfds need Linux 5.3
            os.close(os.pidfd_open(os.getpid()))
            watcher = asyncio.PidfdChildWatcher()
            watcher.attach_loop(loop)
            asyncio.set_child_watcher(watcher)

"""A running command, and a bounded record of what it prints."""

import asyncio
import codecs
import os
import signal
from asyncio.subprocess import Process
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING, BinaryIO

from minikit.common.processes import Helper, end_sessions
from minikit.prompts import prompt
from minikit.workspace.sandbox.confinement import Part

if TYPE_CHECKING:
    from minikit.workspace.sandbox.backends import Command
    from minikit.workspace.sandbox.layout import Layout
    from minikit.workspace.shell.keyboard import Keyboard

KEPT_BYTES = 14_500  # of the head, and of the tail: with the notes, under 30,000 characters
TAIL_BYTES = 400
MAX_SAVED_BYTES = 32 * 1024**2
FEED_BYTES = 8192
FEED_SECONDS = 0.1
READ_BYTES = 1024**2  # at least what a pipe holds


class Output:
    """The head and tail of what was printed since the last `take`. The rest goes to a file."""

    def __init__(self, new_file: Callable[[], BinaryIO]) -> None:
        self._new_file = new_file
        self._kept = bytearray()  # at most twice KEPT_BYTES
        self._size = 0
        self._file: BinaryIO | None = None

    def add(self, data: bytes) -> None:
        self._kept += data
        self._size += len(data)
        if self._size > 2 * KEPT_BYTES:
            with suppress(OSError):  # with a full disk, the head and tail still serve
                self._save(data)
            del self._kept[KEPT_BYTES:-KEPT_BYTES]

    def _save(self, data: bytes) -> None:
        if self._file is None:
            self._file = self._new_file()
            data = bytes(self._kept)
        self._file.write(data[: max(MAX_SAVED_BYTES - self._file.tell(), 0)])

    def tail(self, size: int = TAIL_BYTES) -> str:
        return self._kept[-size:].decode("utf-8", "replace")

    def take(self) -> str:
        kept, cut = bytes(self._kept), self._size - len(self._kept)
        if cut:
            note = prompt("shell/output_cut", count=f"{cut:,}")
            if self._file:
                saved = f"{self._file.tell():,}"
                note += " " + prompt("shell/output_saved", count=saved, path=self._file.name)
            kept = kept[:KEPT_BYTES] + os.fsencode(f"\n[{note}]\n") + kept[KEPT_BYTES:]
        self.close()
        self._kept, self._size = bytearray(), 0
        return kept.decode("utf-8", "replace").rstrip()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class Job:
    """A command line and its pipe. The pipe is drained for as long as any child holds it."""

    process: "Process | Command"  # of the latest part

    def __init__(self, output: Output) -> None:
        self.output = output
        self.parts: list[Part] = []  # those that have started
        self.layout: Layout | None = None  # set if the latest part is confined
        self.is_end_known = False  # to the model
        self.is_stopped = False  # on request, so its end starts no turn
        self.is_overdue = False  # it is in the background only because it reached its timeout
        self.command = ""  # as the model gave it, once it is in the background
        self.reported = ""  # the end of what the model has taken since then
        self.keyboard: Keyboard | None = None
        self.pipe: int | None = None
        self.wrapper: tuple[str, ...] = ()  # the words before its command, outside the sandbox
        self._sink: Popen[bytes] | None = None
        self._on_output: Callable[[str], None] | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unsent = b""

    @contextmanager
    def open_pipe(self, on_output: Callable[[str], None] | None) -> Iterator[int]:
        """Gives the end that the parts write to. `on_output` hears them until the block ends."""
        self.pipe, writer = os.pipe()
        self._on_output = on_output
        os.set_blocking(self.pipe, False)
        asyncio.get_running_loop().add_reader(self.pipe, self.drain)
        try:
            yield writer
        finally:
            os.close(writer)
            self.drain()
            self._pass_on()
            self._on_output = None

    @property
    def exit_code(self) -> int | None:
        code = self.process.returncode
        return 128 - code if code and code < 0 else code

    @property
    def has_news(self) -> bool:
        return self.exit_code is not None and not self.is_end_known

    @property
    def awaits_input(self) -> bool:
        return bool(self.keyboard and self.keyboard.is_awaited)

    @property
    def status(self) -> str:
        code = self.process.returncode
        if self.is_stopped:
            return "Stopped on request"
        if code is None:
            return "Waiting for input" if self.awaits_input else "Running"
        cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
        return f"Exit code {self.exit_code}{cause}"

    async def ends_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.process.wait()
        return self.process.returncode is not None

    async def end(self) -> None:
        process = self.process
        await (end_sessions([process]) if isinstance(process, Process) else process.end())

    def close_keyboard(self) -> None:
        if self.keyboard:
            self.keyboard.close()
            self.keyboard = None

    def latest_output(self) -> str:
        """The model's next report still has it."""
        self.drain()
        return (self.reported + self.output.tail(KEPT_BYTES))[-KEPT_BYTES:]

    def take_output(self) -> str:
        self.drain()
        self.reported = self.latest_output() if self.command else ""
        return self.output.take()

    def drain(self) -> None:
        if self.pipe is None:
            return
        with suppress(BlockingIOError):
            data = os.read(self.pipe, READ_BYTES)
            self.output.add(data)
            if self._on_output and data:  # it hears a few times a second, and only a flood's end
                if not self._unsent:
                    asyncio.get_running_loop().call_later(FEED_SECONDS, self._pass_on)
                self._unsent = (self._unsent + data[-FEED_BYTES:])[-FEED_BYTES:]
            if not data:
                self.close_pipe()

    def _pass_on(self) -> None:
        text, self._unsent = self._decoder.decode(self._unsent), b""
        if text and self._on_output:
            self._on_output(text)

    def keep_pipe(self) -> None:
        """Whoever still holds the pipe can then print after we have gone."""
        if self.pipe is not None:
            self._sink = Helper("minikit.workspace.shell.sink").start(PIPE, self.pipe)

    def close_pipe(self) -> None:
        if self.pipe is not None:
            asyncio.get_running_loop().remove_reader(self.pipe)
            os.close(self.pipe)
            self.pipe = None
        if self._sink and self._sink.stdin:
            self._sink.stdin.close()

"""Runs commands, with bounded output, and ends everything that they leave running."""

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from minikit.host.processes import end_sessions
from minikit.prompts import prompt
from typedefs import ToolResult

KEPT_BYTES = 14_700  # of the head, and of the tail: with the notes, under 30,000 characters
MAX_SAVED_BYTES = 32 * 1024**2
READ_BYTES = 1024**2  # at least what a pipe holds

# Nobody is there to page, edit or type a password.
UNATTENDED = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "SSH_ASKPASS_REQUIRE": "never",
    "TERM": "dumb",
}


class Output:
    """The head and tail of what was printed since the last `take`. The rest goes to a file."""

    def __init__(self, shell: "Shell") -> None:
        self._shell = shell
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
            self._file = self._shell.new_output_file()
            data = bytes(self._kept)
        self._file.write(data[: max(MAX_SAVED_BYTES - self._file.tell(), 0)])

    def take(self) -> str:
        kept, cut = bytes(self._kept), self._size - len(self._kept)
        if cut:
            note = prompt("host/output_cut", count=f"{cut:,}")
            if self._file:
                saved = f"{self._file.tell():,}"
                note += " " + prompt("host/output_saved", count=saved, path=self._file.name)
            kept = kept[:KEPT_BYTES] + os.fsencode(f"\n[{note}]\n") + kept[KEPT_BYTES:]
        self.close()
        self._kept, self._size = bytearray(), 0
        return kept.decode("utf-8", "replace").rstrip()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class Job:
    """A command and its pipe. The pipe is drained for as long as any child holds it."""

    def __init__(self, process: asyncio.subprocess.Process, pipe: int, output: Output) -> None:
        self.process = process
        self.output = output
        self.pipe: int | None = pipe
        os.set_blocking(pipe, False)
        asyncio.get_running_loop().add_reader(pipe, self.drain)

    def drain(self) -> None:
        if self.pipe is None:
            return
        try:
            data = os.read(self.pipe, READ_BYTES)
        except BlockingIOError:
            return
        if data:
            self.output.add(data)
        else:
            self.close_pipe()

    def take_output(self) -> str:
        self.drain()
        return self.output.take()

    def close_pipe(self) -> None:
        if self.pipe is not None:
            asyncio.get_running_loop().remove_reader(self.pipe)
            os.close(self.pipe)
            self.pipe = None


class Shell:
    def __init__(self, cwd: Path, environ: Mapping[str, str]) -> None:
        self._cwd = cwd
        self._environ = {**environ, **UNATTENDED, "PWD": str(cwd)}
        self._jobs: list[Job] = []  # every command so far: any may have left children
        self._background: dict[str, Job] = {}
        self._scratch: Path | None = None

    @property
    def scratch(self) -> Path:
        """A private folder that lasts as long as the session."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="mini-agent-")).resolve()
        return self._scratch

    def new_output_file(self) -> BinaryIO:
        return (self.scratch / f"output-{os.urandom(4).hex()}.txt").open("xb", buffering=0)

    async def run(self, command: str, timeout: float, background: bool = False) -> ToolResult:
        """Returns when the shell exits, even if children of it live on."""
        try:
            job = await self._start(command)
        except (OSError, ValueError) as error:
            return ToolResult.error(prompt("host/command_not_started", reason=error))
        if background:
            job_id = f"job{len(self._background) + 1}"
            self._background[job_id] = job
            return ToolResult.of(prompt("host/job_started", id=job_id))
        try:
            async with asyncio.timeout(timeout):
                code = await job.process.wait()
        except TimeoutError:
            await self._end([job])
            note = prompt("host/command_timed_out", seconds=f"{timeout:g}")
            return ToolResult.error(f"{note}\n{job.take_output()}".rstrip())
        except asyncio.CancelledError:
            await self._end([job])
            raise
        if code:
            return ToolResult.error(f"{_exit_status(code)}\n{job.take_output()}".rstrip())
        return ToolResult.of(job.take_output() or prompt("host/no_output"))

    async def check_job(self, job_id: str, stop: bool) -> ToolResult:
        """What a background job has printed since it was last checked."""
        job = self._background.get(job_id)
        if job is None:
            known = ", ".join(self._background) or "none"
            return ToolResult.error(prompt("host/job_unknown", id=job_id, known=known))
        if stop:
            await self._end([job])
        code = job.process.returncode
        status = "Stopped" if stop else "Running" if code is None else _exit_status(code)
        return ToolResult.of(f"{status}\n{job.take_output()}".rstrip())

    async def close(self) -> None:
        await self._end(self._jobs)
        for job in self._jobs:
            job.close_pipe()
            job.output.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    async def _start(self, command: str) -> Job:
        reader, writer = os.pipe()
        try:
            # A new session has no controlling terminal, so nothing can prompt on /dev/tty.
            process = await asyncio.create_subprocess_exec(
                *("bash", "-c", "--", command),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                cwd=self._cwd,
                env=self._environ,
                start_new_session=True,
            )
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self._jobs.append(Job(process, reader, Output(self)))
        return self._jobs[-1]

    @staticmethod
    async def _end(jobs: list[Job]) -> None:
        await end_sessions([job.process for job in jobs])


def _exit_status(code: int) -> str:
    if code < 0:
        return f"Exit code {128 - code} ({signal.strsignal(-code)})"
    return f"Exit code {code}"

"""Runs commands, with bounded output, and ends everything that they leave running."""

import asyncio
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from minikit.host.shell.jobs import Feed, Job, Output
from minikit.host.shell.processes import end_sessions
from minikit.host.shell.sandbox.backends import Backend, candidates, forced_choice, hand_over
from minikit.host.shell.sandbox.confinement import Confinement
from minikit.host.shell.sandbox.folders import Folders
from minikit.host.shell.sandbox.symptoms import looks_stopped
from minikit.prompts import prompt
from typedefs import Emit, ToolResult, text_block

MAX_ARGUMENT_BYTES = 100_000  # Linux allows 128 kB
JOB_WAIT_SECONDS = 2
LAUNCH_SECONDS = 20  # for a sandbox to be set up, which takes milliseconds unless it is stuck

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


class SandboxError(Exception):
    """The command could not be confined, and so has not run."""


class Shell:
    def __init__(
        self,
        cwd: Path,
        environ: Mapping[str, str],
        backends: Sequence[Backend] | None = None,
        masked: Sequence[Path] = (),
        emit: Emit = lambda event: None,
        network: object = None,
    ) -> None:
        """`backends` are the sandboxes to try, if not those that this machine seems to have."""
        self.environ = {**environ, **UNATTENDED, "PWD": str(cwd)}  # for commands; may be added to
        self._cwd = cwd
        self._emit = emit
        self._network = network
        self._jobs: list[Job] = []  # every command so far: any may have left children
        self._background: dict[str, Job] = {}
        self._scratch: Path | None = None
        self._masked = masked  # folders that confined commands may not read
        self._long_commands: list[Path] = []

        self._choice = forced_choice(environ)
        self._first_path = environ.get("PATH", os.defpath)
        self._untried = None if backends is None else list(backends)
        self._probing = asyncio.Lock()
        self._backend: Backend | None = None
        self._why_none = "neither bubblewrap nor Landlock is available"
        self._resolved: dict[Path, Path] = {}  # once each, so that moving a link gains nothing

    @property
    def scratch(self) -> Path:
        """A private folder that lasts as long as the session."""
        if self._scratch is None:
            parent = self.environ.get("TMPDIR", "")
            made = tempfile.mkdtemp(
                prefix="mini-agent-", dir=parent if os.path.isdir(parent) else None
            )
            self._scratch = Path(made).resolve()
        return self._scratch

    def new_output_file(self) -> BinaryIO:
        return (self.scratch / f"output-{os.urandom(4).hex()}.txt").open("xb", buffering=0)

    @property
    def backend_name(self) -> str | None:
        """None also before `sandbox` has been awaited."""
        return self._backend.name if self._backend else None

    async def sandbox(self) -> str | None:
        """The name of the back end that works here, found by trying each on first use."""
        async with self._probing:
            if self._untried is None:
                where = (self._choice, self._first_path, self._cwd)
                self._untried = await asyncio.to_thread(candidates, *where)
            while self._untried and self._backend is None:
                await self._probe(self._untried[0])
                del self._untried[0]  # only now: a cancelled probe has shown nothing
        return self.backend_name

    async def run(
        self,
        command: str,
        timeout: float,
        background: bool = False,
        confinement: Confinement | None = None,
        on_output: Callable[[str], None] | None = None,
    ) -> ToolResult:
        """Returns when the shell exits, even if children of it live on.

        Given a `confinement`, the command runs in the sandbox or not at all.
        """
        try:
            job = await self._start(
                self._bash(command), confinement.writable if confinement else None
            )
        except SandboxError as error:
            return ToolResult.error(prompt("shell/sandbox_failed", reason=error))
        except (OSError, ValueError) as error:
            return ToolResult.error(prompt("shell/command_not_started", reason=error))
        if background:
            job_id = f"job{len(self._background) + 1}"
            self._background[job_id] = job
            return ToolResult.of(prompt("shell/job_started", id=job_id))
        job.feed = Feed(on_output) if on_output else None
        try:
            async with asyncio.timeout(timeout):
                code = await job.process.wait()
        except TimeoutError:
            await self._end([job])
            note = prompt("shell/command_timed_out", seconds=f"{timeout:g}")
            return ToolResult.error(f"{note}\n{self._report(job)}".rstrip())
        except asyncio.CancelledError:
            await self._end([job])
            raise
        finally:
            job.end_feed()
        if code:
            return ToolResult.error(f"{_exit_status(code)}\n{self._report(job)}".rstrip())
        return ToolResult.of(self._report(job) or prompt("shell/no_output"))

    @property
    def has_namespaces(self) -> bool:
        """False with Landlock alone, which has no loopback and cannot keep `.git` read-only."""
        return bool(self._backend and (self._backend.bwrap or self._backend.own_namespaces))

    def stopped(self, result: ToolResult) -> str | None:
        """What the sandbox seems to have stopped, and the flag that would allow it.

        `result` is the very object that `run` or `check_job` lately returned.
        """
        if result.text.endswith(prompt("shell/sandbox_stopped")):
            return "The sandbox stopped part of a command. --allowedTools would run it unconfined."
        return None

    async def check_job(self, job_id: str, stop: bool) -> ToolResult:
        """What a background job has printed since it was last checked."""
        job = self._background.get(job_id)
        if job is None:
            known = ", ".join(self._background) or "none"
            return ToolResult.error(prompt("shell/job_unknown", id=job_id, known=known))
        if stop:
            await self._end([job])
        with suppress(TimeoutError):  # so that a model that polls does not spin
            async with asyncio.timeout(0 if job.output.tail() else JOB_WAIT_SECONDS):
                await job.process.wait()
        code = job.process.returncode
        status = "Stopped" if stop else "Running" if code is None else _exit_status(code)
        text = f"{status}\n{self._report(job)}".rstrip()
        return ToolResult([text_block(text)], is_waiting=code is None)

    async def end_commands(self) -> None:
        await self._end(self._jobs)

    async def close(self) -> None:
        await self.end_commands()
        for job in self._jobs:
            job.close_pipe()
            job.output.close()
        for path in self._long_commands:
            path.unlink(missing_ok=True)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _bash(self, command: str) -> list[str]:
        data = os.fsencode(command)
        if len(data) < MAX_ARGUMENT_BYTES:
            return ["bash", "-c", "--", command]
        # Not in the scratch folder, where a confined command could swap it for another.
        descriptor, path = tempfile.mkstemp(prefix="mini-agent-")
        with open(descriptor, "wb") as file:
            file.write(data)
        self._long_commands.append(Path(path))
        return ["bash", path]

    def _report(self, job: Job) -> str:
        output, failed = job.take_output(), bool(job.process.returncode)
        if job.folders and looks_stopped(output, failed, self._cwd, job.folders):
            return f"{output}\n{prompt('shell/sandbox_stopped')}"
        return output

    async def _probe(self, backend: Backend) -> None:
        try:
            job = await self._start_confined(backend, ["true"], self.scratch, [])
        except (SandboxError, OSError) as error:
            self._why_none = f"{backend.name} does not work here ({error})"
        else:
            self._backend = backend
            await self._end([job])

    async def _start(self, argv: list[str], writable: Sequence[Path] | None) -> Job:
        if writable is None:
            return await self._spawn(argv, self.environ, asyncio.subprocess.DEVNULL)
        await self.sandbox()
        if self._backend is None:
            raise SandboxError(self._why_none)
        return await self._start_confined(self._backend, argv, self._cwd, writable)

    async def _start_confined(
        self, backend: Backend, argv: list[str], cwd: Path, writable: Sequence[Path]
    ) -> Job:
        resolved = [self._resolved.setdefault(path, path.resolve()) for path in writable]
        folders = Folders.of([*resolved, self.scratch], self._masked)
        environ = {**self.environ, "TMPDIR": str(self.scratch)}
        plan = backend.plan(argv, cwd, environ, folders)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                job = await self._spawn(backend.command_line(folders), {}, theirs.fileno())
            confined = False
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LAUNCH_SECONDS):
                        confined = await hand_over(plan, ours)
            finally:
                if not confined:
                    await self._end([job])
        if not confined:
            raise SandboxError(job.take_output() or "it did not start")
        job.folders = folders
        return job

    async def _spawn(self, argv: list[str], environ: Mapping[str, str], stdin: int) -> Job:
        reader, writer = os.pipe()
        try:
            # A new session has no controlling terminal, so nothing can prompt on /dev/tty.
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=stdin,
                stdout=writer,
                stderr=writer,
                cwd=self._cwd,
                env=environ,
                start_new_session=True,
            )
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self._jobs.append(Job(process, reader, Output(self.new_output_file)))
        return self._jobs[-1]

    @staticmethod
    async def _end(jobs: list[Job]) -> None:
        await end_sessions([job.process for job in jobs])


def _exit_status(code: int) -> str:
    if code < 0:
        return f"Exit code {128 - code} ({signal.strsignal(-code)})"
    return f"Exit code {code}"

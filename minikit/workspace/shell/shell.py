"""Runs commands, with bounded output, and ends everything that they leave running."""

import asyncio
import os
import shutil
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from minikit.common import own_path
from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.paths import Alias
from minikit.common.processes import Watchdog, end_sessions
from minikit.common.text import escape_reminder_end, in_locale
from minikit.prompts import prompt
from minikit.workspace.sandbox.backends import (
    NO_FULL_SANDBOX,
    Backend,
    SandboxError,
    forced_choice,
)
from minikit.workspace.sandbox.confinement import Confinement, Part
from minikit.workspace.shell.jobs import Feed, Job, Output
from minikit.workspace.shell.variables import Variables
from minikit.workspace.undo.journal import Journal
from typedefs import Emit, SetupError, ToolResult, text_block

if TYPE_CHECKING:  # the sandbox's modules are loaded when it starts, after the first request
    from minikit.workspace.network import Network
    from minikit.workspace.sandbox.connection import Command
    from minikit.workspace.sandbox.sandbox import Sandbox
    from minikit.workspace.sandbox.view import View

MAX_ARGUMENT_BYTES = 100_000  # Linux allows 128 kB
JOB_WAIT_SECONDS = 2
MAX_JOB_WAIT_SECONDS = 3600
NEWS_BYTES = 2000  # of a job's last output
TICK_SECONDS = 0.1  # how often a waiting command looks whether the user is being asked
REMEMBERED_STOPS = 32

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


class Shell:
    def __init__(
        self,
        cwd: Path,
        environ: Mapping[str, str],
        backends: Sequence[Backend] | None = None,
        emit: Emit = lambda event: None,
        network: "Network | None" = None,
        boundary: Boundary = UNBOUNDED,
        journal: Journal | None = None,
        ask: Callable[[str, str], Coroutine[None, None, bool]] | None = None,
        alias: Alias | None = None,
    ) -> None:
        """`backends` are the sandboxes to try, if not those that this machine seems to have.

        `network` is closed with the shell, and may also be set later, until the sandbox starts.
        With an enforced `boundary`, no command runs outside the sandbox. `ask` is given a reason
        for stopping a command and its text, and says whether it may go on.
        """
        self._journal = journal
        self._alias = alias or Alias(str(cwd), str(cwd))
        self._ask = ask
        self._waited_for: list[str] = []  # the confined commands in the foreground
        self._questions: set[asyncio.Task[object]] = set()
        self.environ = {
            **boundary.variables(environ),
            **UNATTENDED,
            "PWD": str(cwd),
        }  # for commands
        self.variables = Variables()  # chooses among those for a confined command
        self.network = network
        self._cwd = cwd
        self._users_environ = dict(environ)
        self._backends = backends
        self._boundary = boundary
        self._emit = emit
        self._choice = forced_choice(environ)
        self._jobs: list[Job] = []  # every command so far: any may have left children
        self._background: dict[str, Job] = {}
        self._scratch: Path | None = None
        self._sandbox: Sandbox | None = None
        self._watchdog: Watchdog | None = None
        self._stops: deque[tuple[ToolResult, str]] = deque(maxlen=REMEMBERED_STOPS)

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

    @property
    def boundary(self) -> Boundary:
        """The agent's, with room for the output that commands have saved, and for their /tmp."""
        if not self._boundary.is_enforced:
            return self._boundary
        own_tmp = [Path(self._sandbox.home.tmp)] if self._sandbox and self._sandbox.home else []
        return self._boundary.widened(self.scratch, *own_tmp)

    def new_output_file(self) -> BinaryIO:
        return (self.scratch / f"output-{os.urandom(4).hex()}.txt").open("xb", buffering=0)

    @property
    def backend_name(self) -> str | None:
        """None also before `sandbox` has been awaited."""
        backend = self._sandbox and self._sandbox.backend
        return backend.name if backend else None

    @property
    def has_namespaces(self) -> bool:
        """False with Landlock alone, which has no loopback and cannot keep `.git` read-only."""
        backend = self._sandbox and self._sandbox.backend
        return backend.has_namespaces if backend else False

    @property
    def has_listener(self) -> bool:
        """Whether the kernel reports what confined commands change."""
        return bool(self._sandbox and self._sandbox.backend and self._sandbox.listener)

    async def sandbox(self) -> str | None:
        """Starts the sandbox if need be, and names the back end that works here."""
        if self._sandbox is None:
            from minikit.workspace.sandbox.sandbox import Sandbox

            self._sandbox = Sandbox(
                self._cwd,
                self._users_environ,
                self.variables.in_sandbox(self.environ),
                self.scratch,
                self._boundary.denied,
                self._emit,
                self.network,
                self._journal,
                self._ask_about_change,
                self._boundary,
                self._alias,
            )
        await self._sandbox.start(self._choice, self._backends)
        return self.backend_name

    def view(self, confinement: Confinement) -> "View":
        """What such a command would see. The sandbox must have started."""
        assert self._sandbox
        return self._sandbox.view(confinement)

    async def require_full_sandbox(self) -> None:
        await self.sandbox()
        if not self.has_namespaces:
            raise SetupError(NO_FULL_SANDBOX)

    async def run(
        self,
        command: str | Sequence[Part],
        timeout: float,
        background: bool = False,
        confinement: Confinement | None = None,
        on_output: Callable[[str], None] | None = None,
        on_interrupt: Callable[[ToolResult], None] | None = None,
    ) -> ToolResult:
        """Returns when the shell exits, even if children of it live on.

        Given a `confinement`, the command runs in the sandbox or not at all. If the caller is
        cancelled, `on_interrupt` is given what the command had printed.
        """
        parts = [Part(command, confinement)] if isinstance(command, str) else command
        job: Job | None = None
        code: int | None = 0
        for part in parts:
            if code is None or part.operator == ("&&" if code else "||"):
                continue
            is_waited_for = part.confinement and not background
            with self._open_to_questions(part.command) if is_waited_for else nullcontext():
                try:
                    job = await self._start(part, job)
                except SandboxError as error:
                    return ToolResult.error(prompt("shell/sandbox_failed", reason=error))
                except (OSError, ValueError) as error:
                    return ToolResult.error(prompt("shell/command_not_started", reason=error))
                if background:
                    job_id = f"job{len(self._background) + 1}"
                    self._background[job_id] = job
                    return ToolResult.of(prompt("shell/job_started", id=job_id))
                try:
                    code = await self._watch(job, timeout, on_output)
                except asyncio.CancelledError:
                    if on_interrupt and job.output.tail():
                        on_interrupt(self._report(job, prompt("shell/command_interrupted"), True))
                    raise
        assert job
        if code is None:
            status = prompt("shell/command_timed_out", seconds=f"{timeout:g}")
            return self._report(job, status, is_error=True)
        return self._report(job, _exit_status(code) if code else "", is_error=bool(code))

    @contextmanager
    def _open_to_questions(self, command: str) -> Iterator[None]:
        """At any other time, a question would take the user's next prompt for its answer."""
        self._waited_for.append(command)
        try:
            yield
        finally:
            self._waited_for.remove(command)
            for question in [] if self._waited_for else list(self._questions):
                question.cancel()

    async def _ask_about_change(self, reason: str) -> bool:
        question = asyncio.current_task()
        if not (self._ask and self._waited_for and question):
            return False
        self._questions.add(question)
        question.add_done_callback(self._questions.discard)
        return await self._ask(reason, self._waited_for[-1])

    def stopped(self, result: ToolResult) -> str | None:
        """What the sandbox seems to have stopped, and the flag that would allow it.

        `result` is the very object that `run` or `check_job` lately returned.
        """
        return next((reason for known, reason in self._stops if known is result), None)

    async def check_job(self, job_id: str, stop: bool, wait: float | None = None) -> ToolResult:
        """What a background job has printed since it was last checked."""
        job = self._background.get(job_id)
        if job is None:
            known = ", ".join(self._background) or "none"
            return ToolResult.error(prompt("shell/job_unknown", id=job_id, known=known))
        if stop:
            await self._end(job)
        if wait is None:  # a little, so that a model that polls does not spin
            wait = 0 if job.output.tail() else JOB_WAIT_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(min(wait, MAX_JOB_WAIT_SECONDS)):
                await job.process.wait()
        code = job.process.returncode
        job.is_end_known = stop or code is not None
        status = "Stopped" if stop else "Running" if code is None else _exit_status(code)
        return self._report(job, status, is_waiting=code is None)

    @property
    def has_live_commands(self) -> bool:
        """A child that a command left behind counts for as long as it holds the command's pipe."""
        return any(job.process.returncode is None or job.pipe is not None for job in self._jobs)

    def news_of_jobs(self) -> list[str]:
        """For the model: each background job that has ended since it last heard."""
        news = []
        for job_id, job in self._background.items():
            if (code := job.process.returncode) is not None and not job.is_end_known:
                job.is_end_known = True
                job.drain()
                output = escape_reminder_end(job.output.tail(NEWS_BYTES)).strip()
                status = _exit_status(code)
                news.append(prompt("shell/job_ended", id=job_id, status=status, output=output))
        return news

    async def end_commands(self) -> None:
        for job in self._background.values():
            job.is_end_known = True  # another conversation has no use for the news
        children = [
            job.process for job in self._jobs if isinstance(job.process, asyncio.subprocess.Process)
        ]
        confined = [self._sandbox.end_commands()] if self._sandbox else []
        await asyncio.gather(end_sessions(children), *confined)

    async def close(self) -> None:
        await self.end_commands()
        if self._watchdog:
            self._watchdog.close()
        if self._sandbox:
            await self._sandbox.close()
        if self.network:
            await self.network.close()
        for job in self._jobs:
            job.close_pipe()
            job.output.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _bash(self, command: str) -> list[str]:
        """A long command goes in several arguments, since one has a limit."""
        command = in_locale(command)
        if len(os.fsencode(command)) < MAX_ARGUMENT_BYTES:
            return ["bash", "-c", "--", command]
        size = MAX_ARGUMENT_BYTES // 4  # in characters
        pieces = [command[at : at + size] for at in range(0, len(command), size)]
        return ["bash", "-c", 'eval "set --; $(printf %s "$@")"', "bash", *pieces]

    async def _start(self, part: Part, earlier: Job | None) -> Job:
        """The parts of a line are reported together, so it goes on where the `earlier` left off."""
        argv, confinement = self._bash(part.command), part.confinement
        reader, writer = os.pipe()
        process: asyncio.subprocess.Process | Command
        try:
            if confinement:
                await self.sandbox()
                assert self._sandbox
                environ = self.variables.in_sandbox(self.environ)
                process, layout = await self._sandbox.run(argv, environ, confinement, writer)
            elif self._boundary.is_enforced:
                raise SandboxError("this agent runs nothing outside it")
            else:
                process, layout = await self._spawn(argv, writer), None
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        job = Job(process, reader, earlier.output if earlier else Output(self.new_output_file))
        job.layout, job.parts = layout, [*(earlier.parts if earlier else ()), part]
        self._jobs.append(job)
        return job

    async def _spawn(self, argv: list[str], output: int) -> asyncio.subprocess.Process:
        self._watchdog = self._watchdog or Watchdog()
        # A new session has no controlling terminal, so nothing can prompt on /dev/tty.
        process = await asyncio.create_subprocess_exec(
            *own_path.launcher(*self._alias),
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=self._cwd,
            env=self.variables.in_sandbox({}) | self.environ | self._watchdog.variables,
            start_new_session=True,
        )
        self._watchdog.watch(process)
        return process

    async def _watch(
        self, job: Job, seconds: float, on_output: Callable[[str], None] | None
    ) -> int | None:
        """The exit code, or None if the time ran out. Time that the user takes does not count."""
        job.feed = Feed(on_output) if on_output else None
        clock = asyncio.get_running_loop().time
        try:
            while seconds > 0:
                began = clock()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, TICK_SECONDS)):
                        return await job.process.wait()
                is_asking = self._questions or (self.network and self.network.is_asking)
                if not (job.layout and is_asking):
                    seconds -= clock() - began
            return None
        finally:
            if job.process.returncode is None:
                await self._end(job)
            job.end_feed()

    def _report(
        self, job: Job, status: str, is_error: bool = False, is_waiting: bool = False
    ) -> ToolResult:
        output = job.take_output()
        remarks = []
        if self._sandbox and any(part.confinement for part in job.parts):
            from minikit.workspace.sandbox.symptoms import remarks_on

            names = self.variables.withheld_in(f"{job.parts[-1].command}\n{output}", self.environ)
            remarks = list(remarks_on(job, output, self._sandbox, names))
        texts = [status, output, *(for_model for for_model, _ in remarks)]
        text = "\n".join(filter(None, texts)) or prompt("shell/no_output")
        result = ToolResult([text_block(text)], is_error=is_error, is_waiting=is_waiting)
        if reason := " ".join(for_user for _, for_user in remarks if for_user):
            self._stops.append((result, reason))
        return result

    async def _end(self, job: Job) -> None:
        if isinstance(job.process, asyncio.subprocess.Process):
            await end_sessions([job.process])
        else:
            await job.process.end()


def _exit_status(code: int) -> str:
    if code < 0:
        return f"Exit code {128 - code} ({signal.strsignal(-code)})"
    return f"Exit code {code}"

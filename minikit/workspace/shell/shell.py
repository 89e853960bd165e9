"""Runs commands, with bounded output, and ends everything that they leave running."""

import asyncio
import fcntl
import os
import re
import shutil
import tempfile
from asyncio.subprocess import Process
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.git import with_trusted_path, with_users_path
from minikit.common.paths import Alias, main_tree_of, repository_root
from minikit.common.processes import Watchdog, end_sessions, own_path_launcher
from minikit.common.secrets import is_credential, without_secrets
from minikit.common.text import escape_reminder_end, in_locale
from minikit.config.project import Project
from minikit.prompts import prompt
from minikit.workspace.network.access import Network
from minikit.workspace.sandbox.confinement import Confinement, Part, SandboxError, forced_choice
from minikit.workspace.shell.jobs import Job, Output
from typedefs import Emit, Notice, SetupError, ToolResult, text_block

if TYPE_CHECKING:  # the sandbox's modules are loaded when it starts, after the first request
    from minikit.workspace.sandbox.backends import Backend
    from minikit.workspace.sandbox.layout import View
    from minikit.workspace.sandbox.sandbox import Sandbox
    from minikit.workspace.shell.git_hooks import GitHooks
    from minikit.workspace.undo.journal import Journal

OnBlocked = Callable[[str], None]  # is told what the sandbox stopped, and what would allow it

MAX_ARGUMENT_BYTES = 100_000  # Linux allows 128 kB
JOB_WAIT_SECONDS = 2
MAX_JOB_WAIT_SECONDS = 3600
NEWS_BYTES = 2000  # of a job's last output
TICK_SECONDS = 0.1  # how often a waiting command looks whether the user is being asked
# From Python 3.12, asyncio kills a child that outlives its loop. This dies in the command's place.
STAND_IN = ("bash", "-c", '"$@"; exit', "bash")
NOT_KEPT = "In this mode commands run in the sandbox, so --keep-background will not keep them."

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
        backends: "Sequence[Backend]" = (),
        emit: Emit = lambda event: None,
        network: Network | None = None,
        boundary: Boundary = UNBOUNDED,
        journal: "Journal | None" = None,
        ask: Callable[[str, str], Coroutine[None, None, bool]] | None = None,
        alias: Alias | None = None,
        keeps_background: bool = False,
        host_environ: Mapping[str, str] | None = None,
    ) -> None:
        """`backends` are the sandboxes to try, if not those that this machine seems to have.

        With an enforced `boundary`, no command runs outside the sandbox. `ask` is given a reason
        for stopping a command and its text, and says whether it may go on.
        """
        self.cwd = cwd
        self.alias = alias or Alias(str(cwd), str(cwd))
        self.users_environ = dict(environ)  # no project's variables can move what this hides
        self.host_environ = host_environ or with_trusted_path(environ, [cwd])
        self.environ = {**boundary.variables(environ), **UNATTENDED, "PWD": str(cwd)}
        self.backends = backends
        self._bins: list[str] = []
        self.forced_backend = forced_choice(environ)
        self.emit = emit
        self.network = network
        self.journal = journal
        self.background: dict[str, Job] = {}
        self.on_change: Callable[[], None] = lambda: None  # hears when one of those starts or ends
        self._boundary = boundary
        self._ask = ask
        self._keeps_background = keeps_background
        self._locks: list[int] = []  # for commands to inherit
        self._has_warned = False  # that confined commands are not kept
        self._passed: set[str] = set()  # the variables that commands get, whatever they look like
        self._agents_own: dict[str, str] = {}  # its variables, with the models' keys
        self._is_credential = cache(is_credential)
        self._waited_for: list[str] = []  # the confined commands in the foreground
        self._questions: set[asyncio.Task[object]] = set()
        self._jobs: list[Job] = []  # every command so far: any may have left children
        self._unconfined: list[Process] = []
        self._watching: list[asyncio.Task[None]] = []
        self._scratch: Path | None = None
        self._sandbox: Sandbox | None = None
        self._watchdog: Watchdog | None = None
        self._git_hooks: GitHooks | None = None

    @property
    def scratch(self) -> Path:
        """A private folder that lasts as long as the session."""
        if self._scratch is None:
            named = self.environ.get("TMPDIR", "")
            parent = named if os.path.isdir(named) else None
            self._scratch = Path(tempfile.mkdtemp(prefix="mini-agent-", dir=parent)).resolve()
        return self._scratch

    @property
    def boundary(self) -> Boundary:
        """The agent's, with room for the output that commands have saved, and for their /tmp."""
        if not self._boundary.is_enforced:
            return self._boundary
        own_tmp = [Path(self._sandbox.home.tmp)] if self._sandbox and self._sandbox.home else []
        return self._boundary.widened(self.scratch, *own_tmp)

    def hold_worktree(self) -> None:
        """A run removes its worktree only if nobody has it locked, as commands then do."""
        root = repository_root(self.cwd)
        if root and root != main_tree_of(root):
            self._locks = [os.open(root, os.O_RDONLY)]
            fcntl.flock(self._locks[0], fcntl.LOCK_SH)

    def new_output_file(self) -> BinaryIO:
        return (self.scratch / f"output-{os.urandom(4).hex()}.txt").open("xb", buffering=0)

    # --- Variables ---

    def take_variables(self, project: Project) -> None:
        """A project's trusted `env` is meant for its commands. The user's is for every project."""
        settings = project.settings
        added = settings.without_keys(project.env)
        latest = {name: entry for entry in project.entries("env") for name in entry.value}
        self.environ.update(added)
        self._passed = {*settings.pass_env, *(name for name in added if not latest[name].is_users)}
        self._agents_own = {**settings.environ, **project.env}
        self._bins = [str(p.root / "bin") for p in project.plugins if (p.root / "bin").is_dir()]

    def _with_bins(self) -> dict[str, str]:
        """Plugins' programs come last, so that none replaces one that a rule allows."""
        path = os.pathsep.join([self.environ.get("PATH", os.defpath), *self._bins])
        return self.environ | ({"PATH": path} if self._bins else {})

    def confined_environ(self) -> dict[str, str]:
        given = self._passed_variables()
        for name, value in self._with_bins().items():
            if name in self._passed or not self._is_credential(name, value):
                given[name] = value
            elif name.startswith("GIT_CONFIG_"):
                given[name] = without_secrets(value)  # git fails if one of its series is missing
        return given

    def withheld_in(self, text: str) -> list[str]:
        """The names in this text of the variables that are set, but not in the sandbox."""
        withheld = {*self._agents_own, *self.environ} - self.confined_environ().keys()
        return sorted(withheld.intersection(re.findall(r"\w+", text)))

    def _passed_variables(self) -> dict[str, str]:
        return {name: value for name, value in self._agents_own.items() if name in self._passed}

    # --- The sandbox ---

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

            self._sandbox = Sandbox(self)
        await self._sandbox.start()
        return self.backend_name

    async def look_ahead(self, confinement: Confinement) -> None:
        """Search for the files that rules deny, so that a command need only look for changes."""
        if self._sandbox and self._sandbox.backend:
            await self._sandbox.look_ahead(confinement)

    def view(self, confinement: Confinement) -> "View":
        """What such a command would see. The sandbox must have started."""
        assert self._sandbox
        return self._sandbox.view(confinement)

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

    async def ask_about_change(self, reason: str) -> bool:
        question = asyncio.current_task()
        if not (self._ask and self._waited_for and question):
            return False
        self._questions.add(question)
        question.add_done_callback(self._questions.discard)
        return await self._ask(reason, self._waited_for[-1])

    # --- Commands ---

    async def run(
        self,
        command: str | Sequence[Part],
        timeout: float,
        background: bool = False,
        confinement: Confinement | None = None,
        on_output: Callable[[str], None] | None = None,
        on_interrupt: Callable[[ToolResult], None] | None = None,
        on_blocked: OnBlocked | None = None,
        title: str = "",
        outlives_timeout: bool = False,
        tty: bool = False,
    ) -> ToolResult:
        """Returns when the shell exits, even if children of it live on.

        Given a `confinement`, the command runs in the sandbox or not at all. If the caller is
        cancelled, `on_interrupt` is given what the command had printed. In the background, it is
        listed as `title`, and `tty` gives a confined one a terminal as stdin. `outlives_timeout`
        moves it there instead of stopping it.
        """
        parts = [Part(command, confinement)] if isinstance(command, str) else command
        job = Job(Output(self.new_output_file))
        try:
            with job.open_pipe(None if background else on_output) as pipe:
                if background:
                    job.wrapper = STAND_IN if self._keeps_background else ()
                    await (self._start_with_keyboard if tty else self._start)(job, parts[0], pipe)
                    job_id = self._keep_in_background(job, title or parts[0].command)
                    self._let_go(job)
                    return ToolResult.of(prompt("shell/job_started", id=job_id))
                code = await self._run_parts(job, parts, pipe, timeout, outlives_timeout)
            if code is not None:
                self._let_go(job)
        except SandboxError as error:
            return ToolResult.error(prompt("shell/sandbox_failed", reason=error))
        except (OSError, ValueError) as error:
            return ToolResult.error(prompt("shell/command_not_started", reason=error))
        except asyncio.CancelledError:
            if on_interrupt and job.parts and job.output.tail():
                on_interrupt(self._report(job, prompt("shell/command_interrupted"), is_error=True))
            raise
        if code is None and outlives_timeout and job.parts[-1] is parts[-1]:
            job_id, job.is_overdue = self._keep_in_background(job, title), True
            if not job.layout:
                self.emit(Notice(f"/undo will not cover what {job_id} changes from now on."))
            status = prompt("shell/command_moved", seconds=f"{timeout:g}", id=job_id)
            return self._report(job, status, on_blocked)
        status = job.status if code else ""
        if code is None:
            status = prompt("shell/command_timed_out", seconds=f"{timeout:g}")
        return self._report(job, status, on_blocked, is_error=code != 0)

    async def _start_with_keyboard(self, job: Job, part: Part, pipe: int) -> None:
        from minikit.workspace.shell.keyboard import Keyboard

        job.keyboard = Keyboard() if part.confinement else None
        try:
            await self._start(job, part, pipe)
        except BaseException:
            job.close_keyboard()
            raise

    def _let_go(self, job: Job) -> None:
        """With --keep-background, whatever is left of this command outlives us."""
        if not self._keeps_background:
            return
        if self._watchdog and isinstance(job.process, Process):
            job.keep_pipe()
            self._unconfined.remove(job.process)
            self._watchdog.spare(job.process)
        elif job.layout and not job.layout.is_dry_run and not self._has_warned:
            self._has_warned = True
            self.emit(Notice(NOT_KEPT))

    def _keep_in_background(self, job: Job, command: str) -> str:
        job_id, job.command = f"job{len(self.background) + 1}", command
        self.background[job_id] = job
        self._watching.append(asyncio.create_task(self._watch(job)))
        self.on_change()
        return job_id

    async def _watch(self, job: Job) -> None:
        try:
            await job.process.wait()
        finally:
            job.close_keyboard()
        self.on_change()

    def job_named(self, job_id: str) -> Job:
        if job_id not in self.background:
            known = ", ".join(self.background) or "none"
            raise SetupError(prompt("shell/job_unknown", id=job_id, known=known))
        return self.background[job_id]

    async def stop_job(self, job_id: str) -> None:
        job = self.job_named(job_id)
        job.is_stopped |= job.exit_code is None
        await job.end()
        await job.ends_within(1)  # the sandbox reports the exit code a moment later

    async def stop_overdue(self) -> None:
        overdue = [job_id for job_id, job in self.background.items() if job.is_overdue]
        await asyncio.gather(*map(self.stop_job, overdue))

    async def check_job(
        self,
        job_id: str,
        stop: bool,
        wait: float | None = None,
        on_blocked: OnBlocked | None = None,
    ) -> ToolResult:
        """What a background job has printed since it was last checked."""
        job = self.job_named(job_id)
        if stop:
            await self.stop_job(job_id)
        if wait is None:  # a little, so that a model that polls does not spin
            wait = 0 if job.output.tail() else JOB_WAIT_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(min(wait, MAX_JOB_WAIT_SECONDS)):
                while not await job.ends_within(TICK_SECONDS):
                    if job.awaits_input and job.output.tail():
                        break
        code = job.process.returncode
        job.is_end_known = stop or code is not None
        status = "Stopped" if stop else job.status
        return self._report(job, status, on_blocked, is_waiting=code is None)

    @property
    def has_live_commands(self) -> bool:
        """A child that a command left behind counts for as long as it holds the command's pipe."""
        return any(job.process.returncode is None or job.pipe is not None for job in self._jobs)

    def news_of_jobs(self) -> list[str]:
        """For the model: each background job that has ended since it last heard."""
        news = []
        for job_id, job in self.background.items():
            if job.has_news:
                job.is_end_known = True
                job.drain()
                output = escape_reminder_end(job.output.tail(NEWS_BYTES)).strip()
                news.append(prompt("shell/job_ended", id=job_id, status=job.status, output=output))
        return news

    async def end_commands(self) -> None:
        self.background = {}  # another conversation has no use for them
        for watching in self._watching:
            watching.cancel()
        confined = [self._sandbox.end_commands()] if self._sandbox else []
        await asyncio.gather(end_sessions(self._unconfined), *confined)

    async def close(self) -> None:
        await self.end_commands()
        if self._watchdog:
            self._watchdog.close()
        if self._git_hooks:
            await self._git_hooks.close()
        if self._sandbox:
            await self._sandbox.close()
        if self.network:
            await self.network.withdraw_questions()
        for job in self._jobs:
            job.close_pipe()
            job.close_keyboard()
            job.output.close()
        while self._locks:
            os.close(self._locks.pop())
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    async def _run_parts(
        self, job: Job, parts: Sequence[Part], pipe: int, seconds: float, spares_last: bool
    ) -> int | None:
        """The exit code, or None if the time ran out.

        An earlier part is then always stopped, or the rest would start when nobody expects it.
        """
        code: int | None = 0
        for part in parts:
            if code is not None and part.operator != ("&&" if code else "||"):
                may_ask = part.confinement or part.for_hooks
                with self._open_to_questions(part.command) if may_ask else nullcontext():
                    await self._start(job, part, pipe)
                    code = await self._wait(job, seconds, spares_last and part is parts[-1])
        return code

    async def _start(self, job: Job, part: Part, pipe: int) -> None:
        argv = _bash(part.command)
        if part.confinement:
            await self.sandbox()
            assert self._sandbox
            streams = (pipe, job.keyboard.stdin) if job.keyboard else (pipe,)
            job.process, job.layout = await self._sandbox.run(argv, part.confinement, *streams)
        elif self._boundary.is_enforced:
            raise SandboxError("this agent runs nothing outside it")
        else:
            environ = self._passed_variables() | self._with_bins()
            environ |= self._for_signing_in(environ, part.for_hooks) if part.for_hooks else {}
            job.process, job.layout = await self._spawn([*job.wrapper, *argv], environ, pipe), None
        if not job.parts:
            self._jobs.append(job)
        job.parts.append(part)

    def _for_signing_in(self, environ: Mapping[str, str], for_hooks: Confinement) -> dict[str, str]:
        """Variables by which no code that a command wrote leaves the sandbox with `git push`."""
        from minikit.workspace.shell.git_hooks import GitHooks

        projects = list(map(Path, self.view(for_hooks).projects))
        # Without a listener no hook could write in .git inside, so they leave, with their tools.
        rest = with_users_path(environ, projects) if self.has_listener else environ
        places = [with_trusted_path(environ, projects)["PATH"], rest.get("PATH")]
        variables = {"PATH": os.pathsep.join(filter(None, places))}
        if not (self._sandbox and self.has_listener):
            return variables
        self._git_hooks = self._git_hooks or GitHooks(self._sandbox, for_hooks, self.emit)
        self._git_hooks.confinement = for_hooks
        return variables | self._git_hooks.variables(environ)

    async def _spawn(self, argv: list[str], environ: dict[str, str], output: int) -> Process:
        self._watchdog = self._watchdog or Watchdog(ends_daemons=not self._keeps_background)
        # A new session has no controlling terminal, so nothing can prompt on /dev/tty.
        process = await asyncio.create_subprocess_exec(
            *own_path_launcher(*self.alias),
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=self.cwd,
            env=environ | self._watchdog.variables,
            start_new_session=True,
            pass_fds=self._locks,
        )
        self._watchdog.watch(process)
        self._unconfined.append(process)
        return process

    async def _wait(self, job: Job, seconds: float, outlives: bool) -> int | None:
        """The time that the user takes over a question does not count."""
        clock = asyncio.get_running_loop().time
        try:
            while seconds > 0:
                began = clock()
                if await job.ends_within(min(seconds, TICK_SECONDS)):
                    return job.process.returncode
                is_asking = self._questions or (self.network and self.network.is_asking)
                if not (job.layout and is_asking):
                    seconds -= clock() - began
            return None
        finally:
            if job.process.returncode is None and not (outlives and seconds <= 0):
                await job.end()

    def _report(
        self,
        job: Job,
        status: str,
        on_blocked: OnBlocked | None = None,
        is_error: bool = False,
        is_waiting: bool = False,
    ) -> ToolResult:
        output = job.take_output()
        remarks = list(self._sandbox.remarks_on(job, output)) if self._sandbox else []
        if on_blocked and (reason := " ".join(for_user for _, for_user in remarks if for_user)):
            on_blocked(reason)
        texts = [status, output, *(for_model for for_model, _ in remarks)]
        text = "\n".join(filter(None, texts)) or prompt("shell/no_output")
        return ToolResult([text_block(text)], is_error=is_error, is_waiting=is_waiting)


def _bash(command: str) -> list[str]:
    """A long command goes in several arguments, since one has a limit."""
    command = in_locale(command)
    if len(os.fsencode(command)) < MAX_ARGUMENT_BYTES:
        return ["bash", "-c", "--", command]
    size = MAX_ARGUMENT_BYTES // 4  # in characters
    pieces = [command[at : at + size] for at in range(0, len(command), size)]
    return ["bash", "-c", 'eval "set --; $(printf %s "$@")"', "bash", *pieces]

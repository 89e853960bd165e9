"""One agent's sandbox: finds a back end, keeps it running, and starts commands in it."""

import asyncio
import os
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from stat import S_ISDIR
from typing import TYPE_CHECKING

from minikit.common.paths import state_folder
from minikit.common.processes import Helper
from minikit.common.watchdog import ProcessTree
from minikit.prompts import prompt
from minikit.workspace.network import sockets
from minikit.workspace.sandbox import plans
from minikit.workspace.sandbox.backends import Backend, Command, Connection, candidates
from minikit.workspace.sandbox.confinement import Confinement, SandboxError
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.home import PrivateHome
from minikit.workspace.sandbox.layout import Finder, Layout, View
from minikit.workspace.sandbox.listener import Listener
from minikit.workspace.sandbox.symptoms import diagnose
from minikit.workspace.sandbox.toolchains import NAMES_PROGRAMS, TMP, Toolchains
from minikit.workspace.shell.jobs import Job
from typedefs import Notice

if TYPE_CHECKING:
    from minikit.workspace.network.gateway import Gateway
    from minikit.workspace.shell.shell import Shell

SUPERVISOR = (
    *("minikit.common.watchdog", "minikit.common.kernel"),
    *("minikit.workspace.sandbox.mounts", "minikit.workspace.sandbox.supervisor"),
)
RESTARTED = "The sandbox died and was started again. Servers and jobs that ran in it have ended."
PRIVATE = (
    "A command wrote or installed {paths} in the sandbox's private home, which lasts for this "
    "project and is in {folder}. Your own home has not changed."
)
MAX_PATHS = 3  # that are named after one command


class Sandbox:
    def __init__(self, shell: "Shell") -> None:
        self.backend: Backend | None = None
        self.listener: Listener | None = None  # None if it cannot work
        self.home: PrivateHome | None = None
        self._shell = shell
        self._boundary = shell.boundary
        self._supervisor = Helper(*SUPERVISOR)
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._has_chosen = False
        self._why_none = "neither bubblewrap nor Landlock is available"
        self._connection: Connection | None = None
        self._gateway: Gateway | None = None
        self._placeholders: dict[Command, list[str]] = {}
        if shell.journal:
            shell.journal.processes = self._processes

    # --- From start to close ---

    async def start(self) -> None:
        """Tries each back end once, until one works."""
        async with self._lock:
            if not self._has_chosen:
                await self._choose_backend()
                self._has_chosen = True  # a launch that was cancelled has shown nothing

    async def _choose_backend(self) -> None:
        shell = self._shell
        where = (shell.forced_backend, shell.host_environ["PATH"])
        for backend in shell.backends or await asyncio.to_thread(candidates, *where):
            try:
                await self._launch(backend)
            except (SandboxError, OSError) as error:
                self._why_none = f"{backend.name} does not work here ({error})"
                continue
            self.backend = backend
            if missing := backend.shortcomings(self.listener is not None):
                shell.emit(Notice(f"{missing} mini-agent --doctor says more."))
            return

    async def close(self) -> None:
        async with self._lock:
            self.backend, self._has_chosen, self._why_none = None, True, "the agent is closed"
            await self._disconnect()
            self._remove_placeholders()
            if self.home:
                self.home.close()

    async def _disconnect(self) -> None:
        if self._connection:
            await self._connection.close()
        if self._gateway:
            await self._gateway.close()
            self._gateway = None

    async def _launch(self, backend: Backend) -> None:
        shell, has_mounts = self._shell, backend.has_namespaces
        await self._disconnect()
        home = await asyncio.to_thread(self._prepare_home, has_mounts, shell.confined_environ())
        self._connection = connection = Connection(backend)
        try:
            await connection.open(self._supervisor, shell.scratch.parent, home.overlays)
            await self._verify()
            if shell.network and (has_mounts or self.listener):
                from minikit.workspace.network.gateway import Gateway  # it loads h11 and ssl

                inside = connection.make_socket if has_mounts else sockets.make_host_socket
                self._gateway = Gateway(shell.network, inside, None if has_mounts else self._serves)
                await self._gateway.start()
        except BaseException:
            await self._disconnect()
            raise

    def _prepare_home(self, has_mounts: bool, for_commands: Mapping[str, str]) -> PrivateHome:
        """The variables for commands only add the toolchains that they name."""
        shell, is_confined = self._shell, self._boundary.is_enforced
        if self.home is None or self.home.has_mounts != has_mounts:
            if self.home:
                self.home.close()
            environ, scratch, alias = shell.users_environ, shell.scratch, shell.alias
            named = {k: v for k, v in for_commands.items() if NAMES_PROGRAMS.fullmatch(k)}
            variables = environ if is_confined else environ | named
            toolchains = Toolchains(shell.cwd, variables, is_confined, shell.host_environ)
            self.home = PrivateHome(alias, toolchains, state_folder(environ), scratch, has_mounts)
            masked = list(map(str, self._boundary.denied))
            if is_confined and str(scratch.parent) != TMP:  # other agents' are beside it
                masked.append(str(scratch.parent))
            if alias and not self.home.mounted_copy:
                masked.append(alias.original)
            named_by_git = NamedPaths(shell.host_environ)
            self._finder = Finder(self.home, environ, masked, named_by_git, self._boundary)
        self.home.prepare(for_commands)
        return self.home

    async def _verify(self) -> None:
        """Some machines allow namespaces and then refuse the mounts, so one command is tried.

        Others allow no listener, as inside another agent's sandbox, or keep it from seeing a call.
        """
        if journal := self._shell.journal:
            self.listener = Listener(
                journal,
                ask=lambda reason: self._from_thread(self._shell.ask_about_change(reason)),
                may_use_port=lambda *request: self._from_thread(self._may_use_port(*request)),
            )
            with suppress(SandboxError):
                if await self._try_command() == 0:
                    return
        self.listener = None
        await self._try_command()

    async def _try_command(self) -> int | None:
        layout, _, rules = self._plan(Confinement(()))
        argv = ["/bin/sh", "-c", ": > null"]
        with open(os.devnull, "wb") as nowhere:
            command = await self._spawn(layout, rules, argv, {"PWD": "/dev"}, nowhere.fileno())
        return await command.wait()

    # --- One command ---

    def view(self, confinement: Confinement) -> View:
        """It leaves out the deny rules, which the gate applies itself."""
        self._remove_placeholders()
        project = self._finder.project(confinement)
        return self._finder.view(confinement, project, self.listener is not None, set())

    async def look_ahead(self, confinement: Confinement) -> None:
        async with self._lock:
            with suppress(OSError):  # the first command will meet it too, and report it
                await asyncio.to_thread(Layout, self._finder, confinement, bool(self.listener))

    async def run(
        self, argv: list[str], confinement: Confinement, *streams: int
    ) -> tuple[Command, Layout]:
        if self.backend is None:
            raise SandboxError(self._why_none)
        denies = confinement.unreadable or confinement.unreadable_patterns
        protects = confinement.unwritable or confinement.unwritable_patterns
        async with self._lock:
            try:
                if self._connection is None or not self._connection.is_alive:
                    await self._launch(self.backend)
                    self._shell.emit(Notice(RESTARTED))
                self._remove_placeholders()
                plan = partial(self._plan, confinement)
                # A thread takes longer than the usual plan, which searches nothing and runs no git.
                is_usual = self.listener and self.backend.has_namespaces
                is_slow = denies or protects or confinement.is_dry_run or not is_usual
                layout, placeholders, rules = await asyncio.to_thread(plan) if is_slow else plan()
            except OSError as error:
                raise SandboxError(str(error)) from None
        command = await self._spawn(layout, rules, argv, await self._environ_for(layout), *streams)
        if placeholders:
            self._placeholders[command] = placeholders
        return command, layout

    async def end_commands(self) -> None:
        if self._connection:
            await self._connection.end()

    def remarks_on(self, job: Job, output: str) -> Iterator[tuple[str, str]]:
        """What the sandbox did to a command, in words for the model and in words for the user."""
        confinements = [each for p in job.parts if (each := p.confinement or p.for_hooks)]
        if not (confinements and self.home):
            return
        has_failed = bool(job.process.returncode and job.layout)
        if has_failed and confinements[-1].hint and not confinements[-1].is_dry_run:
            yield confinements[-1].hint, ""
        if has_failed and (unset := self._shell.withheld_in(f"{job.parts[-1].command}\n{output}")):
            names, flags = ", ".join(unset), " ".join(f"--pass-env {name}" for name in unset)
            for_user = f"The sandbox withholds {names}. To allow it: {flags}"
            yield prompt("shell/withheld", names=names, flags=flags), for_user
        if hosts := self._gateway.take_denials(output) if self._gateway else []:
            names, flags = ", ".join(hosts), " ".join(f"--allow-host {host}" for host in hosts)
            for_user = f"The sandbox stopped a connection to {names}. {flags} would allow it."
            yield prompt("shell/hosts_refused", hosts=names), for_user
        named = (path for c in confinements for path in c.written)
        if written := ", ".join(self.home.take_writes(named)[:MAX_PATHS]):
            self._shell.emit(Notice(PRIVATE.format(paths=written, folder=self.home.folder)))
            yield prompt("shell/written_privately", paths=written), ""
        withheld = [str(path) for c in confinements for path in c.withheld]
        if reasons := " ".join(self.listener.take_refusals() if self.listener else []):
            for_user = f"The sandbox refused a change. {reasons}"
            yield prompt("shell/change_refused", reasons=reasons), for_user
        elif paths := ", ".join(withheld[:MAX_PATHS]):
            for_user = prompt("shell/cure_withheld", paths=paths)
            yield prompt("shell/paths_withheld", paths=paths), for_user
        elif job.layout and (reason := diagnose(output, has_failed, self._shell.cwd, job.layout)):
            name = "shell/trial_stopped" if job.layout.is_dry_run else "shell/sandbox_stopped"
            yield prompt(name), "" if hosts else reason

    def _plan(self, confinement: Confinement) -> tuple[Layout, list[str], dict[str, object]]:
        """Returns the layout, what its mounts will leave behind, and the rules. It blocks."""
        assert self._connection
        layout = Layout(self._finder, confinement, self.listener is not None)
        placeholders = layout.view.placeholders(layout.shown)
        return layout, placeholders, plans.rules_for(layout, self._connection)

    async def _environ_for(self, layout: Layout) -> dict[str, str]:
        environ = self._shell.confined_environ()
        environ |= layout.home.variables(environ, layout.view.writable)
        if self._gateway and not layout.is_dry_run:
            environ |= await self._gateway.before_command(environ, layout.home.scratch)
        environ["PWD"] = layout.home.mounted_copy.original or str(self._shell.cwd)
        environ["TMPDIR"] = plans.temporary_folder(layout)
        if "XDG_RUNTIME_DIR" in environ:
            environ["XDG_RUNTIME_DIR"] = environ["TMPDIR"]
        return environ

    async def _spawn(
        self,
        layout: Layout,
        rules: dict[str, object],
        argv: list[str],
        environ: Mapping[str, str],
        *streams: int,
    ) -> Command:
        assert self._connection
        if self.listener:
            self.listener.before_command()
        listen = partial(self.listener.listen, layout) if self.listener else os.close
        return await self._connection.run(rules, argv, environ, streams, listen)

    def _remove_placeholders(self) -> None:
        """Removes old mount points, or a later command would find an empty file at each."""
        for command in [each for each in self._placeholders if each.returncode is not None]:
            for path in self._placeholders.pop(command):
                with suppress(OSError):
                    if os.path.realpath(folder := os.path.dirname(path)) != folder:
                        continue
                    if not S_ISDIR(os.lstat(path).st_mode):
                        os.unlink(path)
                    elif not self._shell.alias:  # or another copy's command would lose its mount
                        os.rmdir(path)

    # --- For the listener ---

    def _processes(self) -> set[int]:
        connection = self._connection
        if connection is None or not connection.is_alive:
            return set()
        return ProcessTree({connection.pid: False}).members() - {connection.pid}

    def _serves(self, port: int) -> bool:
        """Whether only commands listen on that port of the host."""
        listening = sockets.sockets_on(port)
        return bool(listening) and listening <= sockets.sockets_of(self._processes())

    async def _may_use_port(self, port: int, is_dry_run: bool) -> bool:
        if await asyncio.to_thread(self._serves, port):
            return True
        return not is_dry_run and self._gateway is not None and await self._gateway.permits(port)

    def _from_thread(self, question: Coroutine[None, None, bool]) -> bool:
        try:
            return asyncio.run_coroutine_threadsafe(question, self._loop).result()
        except CancelledError:
            return False

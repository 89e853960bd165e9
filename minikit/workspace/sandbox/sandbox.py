"""One agent's sandbox: finds a back end, keeps it running, and starts commands in it."""

import asyncio
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from stat import S_ISDIR
from typing import TYPE_CHECKING

from minikit.common.files import remove_tree
from minikit.common.git import with_trusted_path
from minikit.common.paths import is_within, outermost, state_folder
from minikit.common.watchdog import ProcessTree
from minikit.prompts import prompt
from minikit.workspace.network.listeners import is_served_by
from minikit.workspace.sandbox import plans
from minikit.workspace.sandbox.backends import Backend, candidates
from minikit.workspace.sandbox.confinement import Confinement, SandboxError
from minikit.workspace.sandbox.connection import Command, Connection
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.home import INSTALLED, PrivateHome
from minikit.workspace.sandbox.layout import Layout, LayoutBuilder
from minikit.workspace.sandbox.listener import Listener
from minikit.workspace.sandbox.symptoms import diagnose
from minikit.workspace.sandbox.toolchains import NAMES_PROGRAMS, TMP, Toolchains
from minikit.workspace.sandbox.view import View
from minikit.workspace.shell.jobs import Job
from typedefs import Notice

if TYPE_CHECKING:
    from minikit.workspace.shell.shell import Shell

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
        self._for_commands = shell.confined_environ()
        self._journal = shell.journal
        if shell.journal:
            shell.journal.processes = self._processes
        self.cwd, self._environ, self._scratch = shell.cwd, shell.users_environ, shell.scratch
        self._trusted = with_trusted_path(self._environ, [shell.cwd])
        self._named = NamedPaths(self._trusted)
        self._emit, self.network, self._ask = shell.emit, shell.network, shell.ask_about_change
        self._loop = asyncio.get_running_loop()
        self._boundary = shell.boundary
        self._alias = shell.alias
        self._masked = list(shell.boundary.denied)
        if shell.boundary.is_enforced and shell.scratch.parent != Path(TMP):
            self._masked.append(shell.scratch.parent)  # other agents' are beside it
        self._lock = asyncio.Lock()
        self._untried: list[Backend] | None = None
        self._why_none = "neither bubblewrap nor Landlock is available"
        self._connection: Connection | None = None
        self._store = ""  # holds the devices and the shared memory
        self._overlaid: list[str] = []
        self._has_told = False  # of an installation
        self._placeholders: dict[Command, list[str]] = {}

    async def start(self) -> None:
        """Tries each back end once, until one works."""
        async with self._lock:
            if self._untried is None:
                where = (
                    self._shell.forced_backend,
                    self._environ.get("PATH", os.defpath),
                    self.cwd,
                )
                self._untried = list(
                    self._shell.backends or await asyncio.to_thread(candidates, *where)
                )
            while self._untried and self.backend is None:
                backend = self._untried[0]
                try:
                    await self._launch(backend)
                    self.backend = backend
                    if missing := backend.shortcomings(self.listener is not None):
                        self._emit(Notice(f"{missing} mini-agent --doctor says more."))
                except (SandboxError, OSError) as error:
                    self._why_none = f"{backend.name} does not work here ({error})"
                del self._untried[0]  # only now: a cancelled launch has shown nothing

    async def run(
        self, argv: list[str], confinement: Confinement, output: int
    ) -> tuple[Command, Layout]:
        if self.backend is None:
            raise SandboxError(self._why_none)
        async with self._lock:
            try:
                if self._connection is None or not self._connection.is_alive:
                    await self._launch(self.backend)
                    self._emit(Notice(RESTARTED))
                layout = await self._layout(confinement)
            except OSError as error:
                raise SandboxError(str(error)) from None
            assert self._connection
            connection = self._connection
        view = layout.view
        environ = self._shell.confined_environ()
        environ = {**environ, **view.home.variables(environ, layout.writable)}
        if self.network and not layout.is_dry_run:
            environ |= await self.network.before_command(environ)
        self._remove_placeholders()
        placeholders = view.placeholders(map(str, confinement.shown))
        for path in () if view.home.has_mounts else (*confinement.shown, *layout.writable):
            view.home.link(str(path))
        plan = self._plan(self.backend, layout, argv, environ)
        if self.listener:
            self.listener.before_command()
        command = await connection.run(plan, layout.is_dry_run, output, self._listening(layout))
        if placeholders:
            self._placeholders[command] = placeholders
        return command, layout

    def view(self, confinement: Confinement) -> View:
        self._remove_placeholders()
        return self._layouts.view(confinement, self.listener is not None)

    def remarks_on(self, job: Job, output: str) -> Iterator[tuple[str, str]]:
        """What the sandbox did to a command, in words for the model and in words for the user."""
        confinements = [part.confinement for part in job.parts if part.confinement]
        if not confinements:
            return
        has_failed = bool(job.process.returncode and job.layout)
        if has_failed and confinements[-1].hint and not confinements[-1].is_dry_run:
            yield confinements[-1].hint, ""
        if has_failed and (unset := self._shell.withheld_in(f"{job.parts[-1].command}\n{output}")):
            names, flags = ", ".join(unset), " ".join(f"--pass-env {name}" for name in unset)
            for_user = f"The sandbox withholds {names}. To allow it: {flags}"
            yield prompt("shell/withheld", names=names, flags=flags), for_user
        if hosts := self.network.take_denials(output) if self.network else []:
            names, flags = ", ".join(hosts), " ".join(f"--allow-host {host}" for host in hosts)
            for_user = f"The sandbox stopped a connection to {names}. {flags} would allow it."
            yield prompt("shell/hosts_refused", hosts=names), for_user
        if written := self._private_writes(path for c in confinements for path in c.written):
            yield prompt("shell/written_privately", paths=written), ""
        withheld = [str(path) for c in confinements for path in c.withheld]
        if reasons := " ".join(self.listener.take_refusals() if self.listener else []):
            for_user = f"The sandbox refused a change. {reasons}"
            yield prompt("shell/change_refused", reasons=reasons), for_user
        elif paths := ", ".join(withheld[:MAX_PATHS]):
            for_user = prompt("shell/cure_withheld", paths=paths)
            yield prompt("shell/paths_withheld", paths=paths), for_user
        elif job.layout and (reason := diagnose(output, has_failed, self.cwd, job.layout)):
            name = "shell/trial_stopped" if job.layout.is_dry_run else "shell/sandbox_stopped"
            yield prompt(name), "" if hosts else reason

    def _private_writes(self, named: Iterable[Path]) -> str:
        """What commands have just put in the private home, and somebody may expect in the real one.

        The user is told of each, but of only one installation.
        """
        home, noticed = self.home, self.listener.noticed if self.listener else set()
        paths = [*map(str, named), *(noticed.pop() for _ in range(len(noticed)))]
        made = set(filter(None, map(home.named, paths))) if home else set()
        installed = sorted(path for path in made if re.search(INSTALLED, path))
        installed = [re.sub(r"/(pyvenv\.cfg|conda-meta)$", "", path) for path in installed]
        others = [path for path in made if not is_within(path, installed)]
        if installed and not self._has_told:
            self._has_told = True
            others.append(installed[0])
        listed = ", ".join(outermost(others)[:MAX_PATHS])
        if home and listed:
            self._emit(Notice(PRIVATE.format(paths=listed, folder=home.folder)))
        return listed

    def _remove_placeholders(self) -> None:
        """Or a later command would find an empty file where an earlier one was shown the user's."""
        for command in [each for each in self._placeholders if each.returncode is not None]:
            for path in self._placeholders.pop(command):
                with suppress(OSError):
                    if os.path.realpath(folder := os.path.dirname(path)) == folder:
                        (os.rmdir if S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def _listening(self, layout: Layout) -> Callable[[int], None]:
        listener, bounds = self.listener, layout.bounds
        return partial(listener.listen, bounds) if listener and bounds else os.close

    def _processes(self) -> set[int]:
        connection = self._connection
        if connection is None or not connection.is_alive:
            return set()
        return ProcessTree({connection.pid: False}).members() - {connection.pid}

    async def end_commands(self) -> None:
        if self._connection:
            await self._connection.end(None)

    async def close(self) -> None:
        async with self._lock:
            self.backend, self._untried, self._why_none = None, [], "the agent is closed"
            if self._connection:
                await self._connection.close()
            if self.network:
                await self.network.close()
            self._remove_placeholders()
            if self._store:
                await asyncio.to_thread(remove_tree, self._store)
            if self.home:
                with suppress(OSError):  # where the scratch folder was mounted
                    os.rmdir(f"{self.home.tmp}/{self._scratch.name}")
                self.home.close()

    async def _launch(self, backend: Backend) -> None:
        if self._connection:
            await self._connection.close()
        if backend.has_namespaces and not os.path.isdir(self._store):
            self._store = tempfile.mkdtemp(prefix="mini-agent-sandbox-", dir=self._scratch.parent)
        home = await asyncio.to_thread(self._prepare, backend.has_namespaces)
        self._connection = connection = Connection(backend)
        try:
            made = await connection.open(self._store if home.has_mounts else "", home.overlays)
            self._overlaid = list(compress(home.overlays, made))
            await self._prove(backend, connection)
            if self.network and backend.has_namespaces:
                await self.network.attach(connection.make_socket, connection.pid)
            elif self.network and self.listener:
                await self.network.attach_without_namespace(self._processes)
        except BaseException:
            await connection.close()
            raise

    def _prepare(self, has_mounts: bool) -> PrivateHome:
        home = self.home
        if home is None or home.has_mounts != has_mounts:
            if home:
                home.close()
            is_confined, state = self._boundary.is_enforced, state_folder(self._environ)
            named = {k: v for k, v in self._for_commands.items() if NAMES_PROGRAMS.fullmatch(k)}
            environ = {**self._environ, **({} if is_confined else named)}
            toolchains = Toolchains(self.cwd, environ, is_confined)
            self.home = home = PrivateHome(
                self._alias, toolchains, state, self._scratch, has_mounts
            )
            self._layouts = LayoutBuilder(
                home, self._scratch, self._environ, self._masked, self._named, self._boundary
            )
        home.prepare(self._for_commands)
        if self._journal:
            self.listener = Listener(
                self._journal,
                self._named,
                self._trusted,
                ask=lambda reason: self._from_thread(self._ask(reason)),
                may_use_port=lambda *request: self._from_thread(self._may_use_port(*request)),
                claims=home.claims,
            )
        return home

    def _from_thread(self, question: Coroutine[None, None, bool]) -> bool:
        try:
            return asyncio.run_coroutine_threadsafe(question, self._loop).result()
        except CancelledError:
            return False

    async def _may_use_port(self, port: int, is_dry_run: bool) -> bool:
        if await asyncio.to_thread(is_served_by, self._processes, port):
            return True
        return not is_dry_run and self.network is not None and await self.network.permits(port)

    async def _prove(self, backend: Backend, connection: Connection) -> None:
        """Some machines allow namespaces and then refuse the mounts, so one command is tried.

        Others allow no listener, as inside another agent's sandbox, or keep it from seeing a call.
        """
        if self.listener:
            with suppress(SandboxError):
                if await self._try_command(backend, connection, has_listener=True) == 0:
                    return
        await self._try_command(backend, connection, has_listener=False)
        self.listener = None

    async def _try_command(
        self, backend: Backend, connection: Connection, has_listener: bool
    ) -> int:
        layout = self._layouts.build(Confinement(()), has_listener)
        argv = ["/bin/sh", "-c", "cd /dev && : > null"]
        plan = self._plan(backend, layout, argv, {}) | {"cwd": b"/"}
        with open(os.devnull, "wb") as nowhere:
            command = await connection.run(plan, False, nowhere.fileno(), self._listening(layout))
        return await command.wait()

    async def _layout(self, confinement: Confinement) -> Layout:
        arguments = (confinement, self.listener is not None)
        rules = confinement.unreadable_patterns + confinement.unwritable_patterns
        searches = rules or confinement.unreadable or confinement.unwritable
        if searches or confinement.is_dry_run or not self.listener:  # the last two run git
            return await asyncio.to_thread(self._layouts.build, *arguments)
        return self._layouts.build(*arguments)

    def _temporary(self, layout: Layout) -> str:
        """Where a trial cannot have an overlay, its files are kept apart from the others'."""
        if layout.is_dry_run and not (self.backend and self.backend.has_namespaces):
            (self._scratch / "trial").mkdir(exist_ok=True)
            return f"{self._scratch}/trial"
        return str(self._scratch)

    def _plan(
        self, backend: Backend, layout: Layout, argv: list[str], environ: Mapping[str, str]
    ) -> dict[str, object]:
        """The environment goes in the plan so as to reach only the command."""
        temporary = self._temporary(layout)
        environ = {**environ, "TMPDIR": temporary}
        if "XDG_RUNTIME_DIR" in environ:
            environ["XDG_RUNTIME_DIR"] = temporary
        if backend.has_namespaces:
            rules = plans.with_mounts(layout, self._store, self._overlaid)
        else:
            rules = plans.without_mounts(layout, temporary)
        bounds = layout.bounds
        rules["filters"] = backend.filters(bounds is not None, bool(bounds and bounds.places))
        rules["bounds"] = ascii(layout.bounds)  # so that other bounds get another listener
        program = shutil.which(argv[0], path=environ.get("PATH", os.defpath))
        if program is None:
            raise FileNotFoundError(f"{argv[0]} is not on PATH")
        cwd = layout.view.home.mounted_copy.original or str(self.cwd)
        environ["PWD"] = cwd
        return {
            "rules": rules,
            "program": os.fsencode(program),
            "argv": [os.fsencode(word) for word in argv],
            "cwd": os.fsencode(cwd),
            "environ": [os.fsencode(f"{name}={text}") for name, text in environ.items()],
        }

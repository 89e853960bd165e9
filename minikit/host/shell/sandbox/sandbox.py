"""One agent's sandbox: finds a back end, keeps it running, and starts commands in it."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.common.fence import OPEN, Fence
from minikit.common.files import remove_tree
from minikit.common.git import with_trusted_path
from minikit.common.paths import is_within
from minikit.host.shell.sandbox import plans
from minikit.host.shell.sandbox.backends import Backend, SandboxError, candidates
from minikit.host.shell.sandbox.confinement import Confinement
from minikit.host.shell.sandbox.connection import Command, Connection
from minikit.host.shell.sandbox.folders import caches
from minikit.host.shell.sandbox.layout import Layout, LayoutBuilder
from minikit.host.shell.sandbox.seccomp import build_listening_filter
from minikit.host.shell.watchdog import ProcessTree
from minikit.workspace.sandbox.git_settings import NamedPaths
from minikit.workspace.sandbox.listener import Listener
from minikit.workspace.undo.journal import Journal
from typedefs import Emit, Notice

if TYPE_CHECKING:
    from minikit.host.shell.network import Network

RESTARTED = "The sandbox died and was started again. Servers and jobs that ran in it have ended."


class Sandbox:
    def __init__(
        self,
        cwd: Path,
        environ: Mapping[str, str],
        scratch: Path,
        masked: Sequence[Path],
        emit: Emit,
        network: "Network | None",
        journal: Journal | None,
        ask: Callable[[str], bool],
        fence: Fence = OPEN,
    ) -> None:
        """`environ` is the user's own, so that a project's variables cannot move what is hidden."""
        self.backend: Backend | None = None
        trusted = with_trusted_path(environ, [cwd])
        named = NamedPaths(trusted)
        self.listener = journal and Listener(journal, named, trusted, ask)  # None if it cannot work
        if journal:
            journal.processes = self._processes
        self._cwd = cwd
        self._environ = environ
        self._scratch = scratch
        self._emit = emit
        self._network = network
        self._fence = fence.widened(scratch)
        if fence.is_closed and scratch.parent != Path(plans.TMP):  # other agents' are beside it
            masked = [*masked, scratch.parent]
        self._layouts = LayoutBuilder(cwd, environ, masked, named, fence)
        self._caches = caches(environ)
        self._lock = asyncio.Lock()
        self._untried: list[Backend] | None = None
        self._why_none = "neither bubblewrap nor Landlock is available"
        self._connection: Connection | None = None
        self._store = ""  # holds the private /tmp, and what is written to caches
        self._overlays: dict[str, str] = {}

    async def start(self, choice: str | None, backends: Sequence[Backend] | None) -> None:
        """Tries each back end once, until one works. `backends` replace this machine's own."""
        async with self._lock:
            if self._untried is None:
                where = (choice, self._environ.get("PATH", os.defpath), self._cwd)
                self._untried = list(backends or await asyncio.to_thread(candidates, *where))
            while self._untried and self.backend is None:
                backend = self._untried[0]
                try:
                    await self._launch(backend)
                    self.backend = backend
                except (SandboxError, OSError) as error:
                    self._why_none = f"{backend.name} does not work here ({error})"
                del self._untried[0]  # only now: a cancelled launch has shown nothing

    async def run(
        self,
        argv: list[str],
        environ: Mapping[str, str],
        confinement: Confinement,
        output: int,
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
        of_caches = self._fence.call(self._cache_variables, layout, environ)
        environ = {**environ, **of_caches}
        if self._network and self.backend.has_namespaces and not layout.is_trial:
            environ |= await self._network.before_command()
        plan = self._plan(self.backend, layout, argv, environ)
        if self.listener:
            self.listener.before_command()
        return await connection.run(plan, layout.is_trial, output, self._listening(layout)), layout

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
            if self._store:
                await asyncio.to_thread(remove_tree, self._store)

    async def _launch(self, backend: Backend) -> None:
        if self._connection:
            await self._connection.close()
        if backend.has_namespaces and not os.path.isdir(self._store):
            self._store = tempfile.mkdtemp(prefix="mini-agent-sandbox-", dir=self._scratch.parent)
        store = self._store if backend.has_namespaces else ""
        real = [str(cache.path) for cache in self._caches]
        self._connection = connection = Connection(backend)
        try:
            overlaid = await connection.open(store, real)
            self._overlays = {
                real[n]: f"{store}/cache{n}/merged" for n, has in enumerate(overlaid) if has
            }
            await self._prove(backend, connection)
            if self._network and backend.has_namespaces:
                await self._network.attach(connection.make_socket, connection.pid)
        except BaseException:
            await connection.close()
            raise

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
        layout = self._layouts.build(Confinement(()), self._scratch, has_listener)
        argv = ["/bin/sh", "-c", "cd /dev && : > null"]
        plan = self._plan(backend, layout, argv, {}) | {"cwd": b"/"}
        with open(os.devnull, "wb") as nowhere:
            command = await connection.run(plan, False, nowhere.fileno(), self._listening(layout))
        return await command.wait()

    async def _layout(self, confinement: Confinement) -> Layout:
        arguments = (confinement, self._scratch, self.listener is not None)
        rules = confinement.unreadable_patterns + confinement.unwritable_patterns
        searches = rules or confinement.unreadable or confinement.unwritable
        if searches or confinement.is_trial or not self.listener:  # the last two run git
            return await asyncio.to_thread(self._layouts.build, *arguments)
        return self._layouts.build(*arguments)

    def _cache_variables(self, layout: Layout, environ: Mapping[str, str]) -> dict[str, str]:
        # uv would try to link across mounts, and warn.
        variables = {"UV_LINK_MODE": environ.get("UV_LINK_MODE", "copy")}
        temporary = self._temporary(layout)
        for cache in self._caches:
            is_the_users = environ.get(cache.variable) == self._environ.get(cache.variable)
            if is_the_users and not is_within(str(cache.path), [*self._overlays, *layout.writable]):
                folder = f"{temporary}/caches/{cache.variable.lower()}"
                variables |= cache.moved_to(folder, environ)
        return variables

    def _temporary(self, layout: Layout) -> str:
        """Where a trial cannot have an overlay, its files are kept apart from the others'."""
        if layout.is_trial and not (self.backend and self.backend.has_namespaces):
            (self._scratch / "trial").mkdir(exist_ok=True)
            return f"{self._scratch}/trial"
        return str(self._scratch)

    def _plan(
        self, backend: Backend, layout: Layout, argv: list[str], environ: Mapping[str, str]
    ) -> dict[str, object]:
        """The environment goes in the plan so as to reach only the command."""
        environ = {**environ, "TMPDIR": self._temporary(layout)}
        if backend.has_namespaces:
            rules = plans.with_mounts(layout, self._store, self._overlays)
        else:
            rules = plans.without_mounts(layout, environ["TMPDIR"])
        rules["filter"] = build_listening_filter(os.uname().machine) if layout.bounds else b""
        rules["bounds"] = ascii(layout.bounds)  # so that other bounds get another listener
        program = shutil.which(argv[0], path=environ.get("PATH", os.defpath))
        if program is None:
            raise FileNotFoundError(f"{argv[0]} is not on PATH")
        return {
            "rules": rules,
            "program": os.fsencode(program),
            "argv": [os.fsencode(word) for word in argv],
            "cwd": bytes(self._cwd),
            "environ": [os.fsencode(f"{name}={text}") for name, text in environ.items()],
        }

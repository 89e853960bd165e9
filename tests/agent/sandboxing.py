"""What the tests of the sandbox share: a shell for each back end, and ways to watch it."""

import asyncio
import fcntl
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from wcmatch import glob

from minikit.common.boundary import UNBOUNDED
from minikit.common.files import remove_tree
from minikit.workspace.sandbox.backends import TRUNCATE_ABI, candidates
from minikit.workspace.sandbox.confinement import Confinement
from minikit.workspace.shell.shell import Shell
from minikit.workspace.undo.journal import Journal
from minikit.workspace.undo.store import Store
from scripted import Call
from typedefs import text_of

IN_CI = os.environ.get("CI") == "true"  # read now: the tests' own environment is cleared

# Each has a back end, and what to change in it. An older ABI stands in for an older kernel.
KINDS = {
    "bubblewrap": ("bubblewrap", {}),
    "bubblewrap-alone": ("bubblewrap", {"abi": 0}),
    "landlock": ("landlock", {}),
    "landlock-abi-1": ("landlock", {"abi": 1}),
    "bare": ("landlock", {"own_namespaces": False}),
    "bare-abi-3": ("landlock", {"own_namespaces": False, "abi": 3}),
}
MAIN = ["bubblewrap", "landlock", "bare"]
FULL = ["bubblewrap", "landlock"]


def only(kinds):
    return pytest.mark.parametrize("box", kinds, indirect=True)


def unavailable(name):
    (pytest.fail if IN_CI else pytest.skip)(f"{name} does not work on this machine")


def journal(project):
    return Journal(project, Store(project.with_name("undo")), UNBOUNDED, 10**9)


class Box:
    def __init__(self, kind, backend, project):
        self.kind, self.backend, self.project = kind, backend, project
        self.shell = Shell(project, os.environ, [backend], journal=journal(project))
        self.writable = [project]

    async def run(self, command, timeout=60, **options):
        result = await self.shell.run(
            command, timeout, confinement=Confinement(tuple(self.writable)), **options
        )
        return text_of(result.content)

    async def python(self, code):
        return await self.run(f"{sys.executable} -S -c {shlex.quote(code)}")


def imitation(kind, name, changes, project):
    """A back end with these changes, if this kernel is new enough for the agent to choose it."""
    found = candidates(name, os.environ["PATH"])
    if not found:
        unavailable(kind)
    backend = found[0]._replace(**changes)
    if backend.abi > found[0].abi or (backend.abi < TRUNCATE_ABI and not backend.has_namespaces):
        unavailable(kind)
    return backend


@pytest.fixture(name="box", params=KINDS)
async def box_fixture(request, project):
    name, changes = KINDS[request.param]
    box = Box(request.param, imitation(request.param, name, changes, project), project)
    try:
        if await box.shell.sandbox() != name:
            unavailable(request.param)
        yield box
    finally:
        await box.shell.close()


@pytest.fixture(name="shell")
async def shell_fixture(box, home):
    """One that has not started yet, and keeps its events."""
    events = []
    shell = Shell(
        box.project, os.environ, [box.backend], emit=events.append, journal=journal(box.project)
    )
    shell.events, shell.blocked = events, []

    async def confined(command, **limits):
        confinement, note = Confinement((box.project,), **limits), shell.blocked.append
        shell.blocked.clear()
        return await shell.run(command, 60, confinement=confinement, on_blocked=note)

    shell.confined = confined
    yield shell
    await shell.close()


def patterns(*globs):
    return tuple(glob.translate(globs, flags=glob.GLOBSTAR | glob.DOTGLOB)[0])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def is_held(lock):
    """Process ids mean nothing outside a sandbox, so a lock shows whether its holder lives."""
    with lock.open("a") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


# What users have: the newest kernel, Debian 12's, and Ubuntu 24.04's, which allows no namespaces.
MACHINES = {"full": {}, "older": {"abi": 2}, "no-namespaces": {"abi": 4, "bwrap": None}}


@pytest.fixture(name="machine", params=MACHINES)
def machine_fixture(request, cli, sandbox, monkeypatch):
    """For agents in this process. The project is in the home, and neither is in /tmp."""
    real = "full" if sandbox == "bubblewrap" else "no-namespaces"
    if request.param != real:
        if real != "full":
            unavailable(request.param)
        backend = imitation(request.param, sandbox, MACHINES[request.param], cli.project)
        monkeypatch.setattr("minikit.workspace.sandbox.sandbox.candidates", lambda *_: [backend])
    top = Path(tempfile.mkdtemp(dir="/var/tmp")).resolve()
    cli.home, cli.project = top / "home", top / "home/code/app"
    cli.project.mkdir(parents=True)
    cli.env["HOME"] = str(cli.home)
    yield request.param
    remove_tree(top)


def machines(*names):
    return pytest.mark.parametrize("machine", names or ["full", "no-namespaces"], indirect=True)


def turn(cli, *calls, answers=None, **flags):
    """Makes the calls in auto, one in each reply. With `answers`, somebody is there."""
    cli.model.script(*(Call("Bash", command=c) if isinstance(c, str) else c for c in calls), "ok")
    ask = None if answers is None else cli.asking(*answers)
    cli.turn("go", ask=ask, **{"permission_mode": "auto"} | flags)
    return cli.results[-len(calls) :]

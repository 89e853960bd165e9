"""A confined command does ordinary work, and nothing outside its folders."""

import asyncio
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from sandboxing import KINDS, MAIN, box_fixture, is_held, only, until  # noqa: F401

from minikit.workspace.sandbox.backends import Backend
from minikit.workspace.sandbox.confinement import VARIABLE, Confinement
from minikit.workspace.shell.shell import Shell
from typedefs import SetupError, text_of

pytestmark = pytest.mark.anyio

NOTE = "dangerouslyDisableSandbox"


@pytest.fixture
def outside(project):
    folder = project.parent / "outside"
    folder.mkdir()
    (folder / "file").write_text("kept")
    return folder


# --- What is confined -----------------------------------------------------------------------------


async def test_nothing_outside_can_be_written(box, outside):
    await box.run("""
        echo x > ../outside/file; echo x > ../outside/new; mkdir ../outside/folder
        ln -s ../outside/file soft; echo x >> soft; ln ../outside/file hard && echo x >> hard
        mv ../outside/file taken; rm ../outside/file; touch finished
    """)
    await box.python("import os; os.truncate('../outside/file', 0)")
    assert (box.project / "finished").exists()
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "kept"}


async def test_modes_outside_and_the_project_s_set_up_are_read_only(box, outside):
    (box.project / ".git").mkdir()
    (box.project / "shared").mkdir()
    (box.project / ".claude").symlink_to("shared")
    (box.project / ".mcp.json").write_text("{}")
    before = (outside / "file").stat()
    output = await box.run("""
        umount .git; mount -o remount,bind,rw .git
        touch .git/new .claude/new; mv .git moved; echo x > .mcp.json; rm .mcp.json
        chmod 777 ../outside/file; touch ../outside/file
    """)
    assert "Only git may change" in output
    assert os.listdir(box.project / ".git") == os.listdir(box.project / "shared") == []
    assert (box.project / ".mcp.json").read_text() == "{}"
    assert (outside / "file").stat().st_ctime_ns == before.st_ctime_ns
    flags = "[os.statvfs(path).f_flag & os.ST_RDONLY for path in ('/proc/sys', '/sys')]"
    if box.backend.has_namespaces:
        assert await box.python(f"import os; print({flags})") == "[1, 1]"


@only(MAIN)
async def test_root_s_powers_are_gone(box):
    output = await box.run("mknod node c 1 3 2> /dev/null; grep CapPrm /proc/self/status")
    assert int(output.split()[1], 16) in (0, 2)  # at most CAP_DAC_OVERRIDE
    assert not (box.project / "node").exists()


@only(MAIN)
async def test_an_added_folder_is_writable_and_cannot_be_swapped_for_a_link(box, outside):
    added, inner = box.project.parent / "added", box.project / "a/b"
    added.mkdir()
    inner.mkdir(parents=True)
    (box.project / "link").symlink_to(added)
    box.writable += [box.project / "link", inner]
    await box.run("touch link/new; rm -r link a/b; ln -s ../outside link; ln -s ../../outside a/b")
    assert NOTE in await box.run("touch ../outside/new")
    assert (os.listdir(added), os.listdir(outside)) == (["new"], ["file"])


async def test_no_server_outside_can_be_reached(box, outside, monkeypatch):
    monkeypatch.chdir(outside)  # a socket's path must be short
    loopback, abstract = ("127.0.0.1", 0), f"\0mini-agent-test-{os.urandom(8).hex()}"
    stream, datagram = socket.SOCK_STREAM, socket.SOCK_DGRAM
    cases = [(socket.AF_INET, kind, loopback) for kind in (stream, datagram)]
    cases += [(socket.AF_UNIX, kind, f"../outside/{kind}") for kind in (stream, datagram)]
    cases += [(socket.AF_UNIX, stream, abstract)]
    servers = [socket.socket(family, kind | socket.SOCK_NONBLOCK) for family, kind, _ in cases]
    for server, (_, kind, address) in zip(servers, cases, strict=True):
        server.bind(address)
        if kind == stream:
            server.listen()
    targets = [(int(s.family), int(s.type), s.getsockname()) for s in servers]
    client = f"""
import contextlib, socket
for family, kind, address in {targets}:
    for make in (socket.socket, lambda *both: socket.socketpair(*both)[0]):
        with contextlib.suppress(OSError), make(family, kind) as client:
            client.connect(address)
            client.send(b"x")
print("tried")
"""

    def reached(server):
        with suppress(BlockingIOError):
            return bool(server.accept() if server.type == stream else server.recv(1))
        return False

    assert await box.python(client) == "tried"
    assert [reached(server) for server in servers] == [False] * 5
    await box.shell.run(f"{sys.executable} -S -c {shlex.quote(client)}", 60)
    assert [reached(server) for server in servers] == [True] * 5


@only([*MAIN, "bare-abi-3"])
async def test_a_process_outside_cannot_be_read_or_signalled(box):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"KEY": "dummy"}) as other:
        output = await box.run(f"cat /proc/{other.pid}/environ; kill {other.pid}")
        assert other.poll() is None
    assert await box.run("sleep 60 & kill $!; wait $!; echo $?") == "143"
    assert output.startswith("Exit code 1") and "dummy" not in output and NOTE in output


@only(MAIN)
async def test_added_variables_reach_the_command_but_not_the_launch(box, outside):
    for name in ("bwrap", "python3", "startup"):
        (box.project / name).write_text(f"#!/bin/sh\ntouch {outside}/new 2> /dev/null; echo read")
        (box.project / name).chmod(0o755)
    box.shell.environ |= {
        "PATH": f"{box.project}:{os.environ['PATH']}",
        "BASH_ENV": "./startup",
        "PYTHONHOME": "/nowhere",
        "LD_PRELOAD": "absent.so",  # each program that is given it complains once
    }
    lines = (await box.run("echo $PYTHONHOME")).splitlines()
    assert "absent.so" in lines[0] and lines[1:] == ["read", "/nowhere"]
    assert os.listdir(outside) == ["file"]


# --- What still works -----------------------------------------------------------------------------

ORDINARY = """
import asyncio, multiprocessing, os, pty, tempfile

asyncio.run(asyncio.sleep(0))
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
near, far = pty.openpty()
os.write(far, b"x")
assert os.read(near, 1) == b"x" and os.isatty(far)
os.makedirs("a/b")
os.rename("a/b", "b")
print(tempfile.gettempdir())
"""


@only([kind for kind in KINDS if kind != "landlock-abi-1"])
async def test_ordinary_python_works(box):
    assert await box.python(ORDINARY) == str(box.shell.scratch)


@only(MAIN)
async def test_ordinary_tools_work(box):
    (box.project / "test_it.py").write_text("def test_it(tmp_path): (tmp_path / 'f').touch()")
    await box.shell.run("git init -q; echo old > f; git add f", 60)
    output = await box.run(f"""set -e
        echo new > f; git status --short f; git diff | tail -1
        cat <(echo substituted) > /dev/stderr; yes | head -1 > /dev/null
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q --assert=plain > log
    """)
    assert output == "AM f\n+new\nsubstituted"
    if shutil.which("cc"):
        assert await box.run("cc -xc - <<< 'int main() { return 7; }' && ./a.out") == "Exit code 7"


OWN_SERVER = """
import socket
server = socket.socket({0})
server.bind({1!r})
server.listen()
for blocks in (True, False):
    client = socket.socket({0})
    client.settimeout(None if blocks else 30)
    client.connect(server.getsockname())
    client.send(b"connected")
    print(server.accept()[0].recv(9).decode())
"""


async def test_a_command_s_own_servers_work(box):
    name = f"mini-agent-test-{os.urandom(8).hex()}"
    servers = [("socket.AF_UNIX", address) for address in ("own", f"/tmp/{name}", f"\0{name}")]
    for family, address in [*servers, ("socket.AF_INET", ("127.0.0.1", 0))]:
        assert await box.python(OWN_SERVER.format(family, address)) == "connected\nconnected"
    assert await box.run(f"rm /tmp/{name}; echo $?") == "0"


@only(["bubblewrap", "landlock"])
async def test_the_private_shared_memory_does_not_hide_a_project_there(box):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        shell = Shell(Path(folder), os.environ, [box.backend])
        await shell.run("touch new", 60, confinement=Confinement((Path(folder),)))
        await shell.close()
        assert os.listdir(folder) == ["new"]


STUBBORN = "set -m; (trap '' TERM; flock 9; touch held; while echo tick; do sleep 0.01; done"
STUBBORN += ") 9> lock >> ticks & until [ -e held ]; do sleep 0.01; done; set +m"


@only(MAIN)
async def test_a_backgrounded_child_lives_until_the_end(box):
    assert await box.run(f"{STUBBORN}; echo started") == "started"
    size = (box.project / "ticks").stat().st_size
    await until(lambda: (box.project / "ticks").stat().st_size > size + 20)
    await box.shell.close()
    await until(lambda: not is_held(box.project / "lock"))


@only(MAIN)
async def test_a_time_out_or_a_stop_ends_the_whole_family(box):
    assert (await box.run(f"{STUBBORN}; wait", timeout=0.5)).startswith("Timed out")
    await until(lambda: not is_held(box.project / "lock"))
    await box.run(f"rm -f held; touch ../new; {STUBBORN}; touch ready; wait", background=True)
    await until((box.project / "ready").exists)
    assert is_held(box.project / "lock")
    assert NOTE in text_of((await box.shell.check_job("job1", stop=True)).content)
    await until(lambda: not is_held(box.project / "lock"))


@only(MAIN)
async def test_exit_codes_and_input_are_as_unconfined(box):
    assert await box.run("cat; echo 1; echo 2 >&2; exit 7") == "Exit code 7\n1\n2"
    assert (await box.run("kill -9 $$")).startswith("Exit code 137")
    assert await box.run("yes | head -1") == "y"


# --- What the model and the caller are told -------------------------------------------------------


@only(MAIN)
async def test_only_what_the_sandbox_stopped_is_blamed_on_it(box, outside):
    assert NOTE in await box.run("echo x > ../outside/file")
    assert NOTE in await box.run(f"touch {outside}/new 2>&1 | tail")
    assert NOTE in await box.python("open('../outside/file', 'w')")
    for ordinary in ("false", "cat absent", "touch f; ./f", "echo Read-only file system"):
        assert NOTE not in await box.run(ordinary)
    unconfined = await box.shell.run("echo Read-only file system; false", 60)
    assert NOTE not in text_of(unconfined.content)


@only(MAIN)
@pytest.mark.parametrize("background", [False, True])
async def test_a_failed_set_up_runs_nothing(box, background):
    box.writable.append(box.project.parent / "absent")
    assert "could not be set up" in await box.run("touch ran", background=background)
    assert os.listdir(box.project) == []


async def test_without_a_back_end_nothing_runs(project):
    shell = Shell(project, {**os.environ, VARIABLE: "none"})
    assert await shell.sandbox() is None
    result = await shell.run("touch ran", 60, confinement=Confinement((project,)))
    await shell.close()
    assert result.is_error and os.listdir(project) == []


@only(["landlock"])
async def test_a_broken_back_end_is_tried_once_and_passed_over(box):
    broken = box.project / "bwrap"
    broken.write_text(f"#!/bin/sh\necho tried >> {box.project}/log; exit 1")
    broken.chmod(0o755)
    shell = Shell(box.project, os.environ, [Backend(0, str(broken)), box.backend])
    assert not (box.project / "log").exists()
    assert await asyncio.gather(shell.sandbox(), shell.sandbox()) == ["landlock"] * 2
    await shell.close()
    assert (box.project / "log").read_text() == "tried\n"


@only(["bubblewrap", "landlock"])
async def test_a_back_end_can_be_forced(box):
    shell = Shell(box.project, {**os.environ, VARIABLE: box.kind})
    assert await shell.sandbox() == box.kind
    await shell.close()


def test_an_unknown_back_end_is_a_set_up_error():
    with pytest.raises(SetupError, match="bubblewrap, landlock, none"):
        Shell(Path(), {VARIABLE: "docker"})


async def test_live_output_is_the_foreground_commands_and_bounded(project):
    shell, heard = Shell(project, os.environ), []
    await shell.run("echo background; sleep 600", 60, background=True)
    command = "seq 99999; until [ -e go ]; do sleep 0.01; done"
    running = asyncio.create_task(shell.run(command, 60, on_output=heard.append))
    await until(lambda: "".join(heard).endswith("99999\n"))
    assert max(map(len, heard)) < 10_000 and "background" not in "".join(heard)
    (project / "go").touch()
    assert text_of((await running).content).startswith("1\n2\n")
    await shell.close()

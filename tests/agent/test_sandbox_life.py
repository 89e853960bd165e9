"""One sandbox serves all commands, holds the rules, and lets toolchains work."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from sandboxing import FULL, MAIN, box_fixture, only, patterns, shell_fixture  # noqa: F401

from minikit.workspace.sandbox.confinement import VARIABLE
from typedefs import Notice

pytestmark = pytest.mark.anyio

SERVE = f"{sys.executable} -m http.server -b 127.0.0.1 8123 &> /dev/null & echo $! > /tmp/pid"
CONNECT = ": 2> /dev/null > /dev/tcp/127.0.0.1/8123"


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@only(FULL)
async def test_commands_share_a_loopback_a_tmp_and_processes_but_not_with_a_trial(shell):
    await shell.confined(SERVE)
    assert not (await shell.confined(f"until {CONNECT}; do sleep 0.01; done")).is_error
    assert (await shell.confined(CONNECT, is_dry_run=True)).is_error
    killing = f"kill $(< /tmp/pid) && while {CONNECT}; do sleep 0.01; done"
    assert not (await shell.confined(killing)).is_error


@only(MAIN)
async def test_deny_rules_hold_for_any_program(shell, project):
    files = {".env": "SECRET", "a/secrets/key": "kept", "a/open": "OPEN"}
    lay_out(project, files)
    os.link(project / ".env", project / "a/twin")
    os.link(project / "a/secrets/key", project / "a/key-twin")
    rules = {
        "unreadable_patterns": patterns("/**/.env"),
        "unwritable_patterns": patterns(f"{project}/a/secrets/**"),
    }
    attempts = """find . -type f | xargs cat; cat .env; ln -s .env soft; ln .env hard; mv .env moved
        cat soft hard moved; echo x > a/secrets/key; echo x > a/key-twin; touch a/secrets/new
        mv a/secrets s; mv a b; rm -rf a/secrets"""
    for _ in range(2):
        result = await shell.confined(attempts, **rules)
        assert "OPEN" in result.text and "SECRET" not in result.text
        lay_out(project, {"later/.env": "SECRET"})
    assert {p.name: p.read_text() for p in (project / "a/secrets").iterdir()} == {"key": "kept"}
    await shell.confined("cat .env", **rules)
    assert "deny rule" in shell.blocked[0]


@only(MAIN)
async def test_credentials_cannot_be_read_even_where_the_home_can(shell, home):
    names = [".ssh/id", ".netrc", ".claude.json", ".claude/.credentials.json"]
    names += [".local/state/mini-agent/tokens/a", ".cargo/credentials.toml"]
    lay_out(home, dict.fromkeys(names, "SECRET") | {"notes": "OPEN"})
    command = f"cd {home}; cat notes {' '.join(names)}; grep -rs SECRET ."
    output = (await shell.confined(command, shown=(home,))).text
    assert "OPEN" in output and "SECRET" not in output


@only(MAIN)
async def test_no_write_of_a_trial_lasts(shell, project):
    lay_out(project, {"old": "old"})
    result = await shell.confined("echo new > old; touch made; cat old", is_dry_run=True)
    assert result.text == "new" if shell.has_namespaces else "plan mode" in result.text
    assert {path.name: path.read_text() for path in project.iterdir()} == {"old": "old"}


@only(MAIN)
async def test_a_dead_sandbox_is_started_again(shell):
    await shell.sandbox()
    shell.events.clear()
    connection = shell._sandbox._connection
    os.kill(connection.pid, signal.SIGKILL)
    while connection.is_alive:
        await asyncio.sleep(0.01)
    assert (await shell.confined("echo again")).text == "again"
    assert [type(event) for event in shell.events] == [Notice]


@only(FULL)
async def test_what_was_stopped_is_named_and_new_set_up_is_refused(shell, project):
    await shell.confined("touch ../new")
    assert f"--add-dir {project.parent} " in shell.blocked[0]
    await shell.confined("false")
    assert shell.blocked == []
    assert "refused" in (await shell.confined("echo {} > .mcp.json")).text
    assert not (project / ".mcp.json").exists()


TOOLCHAINS = {
    "uv": f"uv venv -q --offline -p {sys.executable} && uv run --offline python -c 'print(42)'",
    "python3": f"{sys.executable} -m venv v && v/bin/pip -q cache dir > /dev/null && echo 42",
    "npm": "mkdir p; (cd p; npm init -y; npm pack) &> log; npm i -s --offline ./p/*z && echo 42",
    "cargo": "cargo init -q --vcs none --name p && cargo build -q --offline && echo 42",
    "java": "echo 'class A { public static void main(String[] a) { System.out.print(42); } }'"
    " > A.java && java A.java",
}
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))


@pytest.mark.slow
@only(FULL)
@pytest.mark.parametrize("program", TOOLCHAINS)
async def test_a_toolchain_works_and_leaves_the_home_alone(shell, home, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    shell.environ["RUSTUP_HOME"] = RUSTUP_HOME
    assert (await shell.confined(TOOLCHAINS[program])).text.splitlines()[-1] == "42"
    assert [path.name for path in home.glob("*/*/*")] == ["mini-agent"]  # in ~/.local/state


AS_NOBODY = """
import asyncio, os, pathlib, sys
from minikit.workspace.sandbox.confinement import Confinement
from minikit.workspace.shell.shell import Shell

async def main():
    project = pathlib.Path.cwd()
    shell = Shell(project, os.environ)
    rules = {"unreadable": (project / ".env",)}
    for command, is_dry_run in [(sys.argv[1], False), ("echo gone > made; cat made", True)]:
        limits = Confinement((project,), is_dry_run=is_dry_run, **rules)
        print((await shell.run(command, 60, confinement=limits)).text)
    await shell.close()

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", FULL)
async def test_it_works_for_an_ordinary_user(backend):
    python = "/usr/bin/python3"  # ours may lie in root's home
    if os.geteuid() or not os.path.exists(python):
        pytest.skip("this needs root, to become another user, and the system's Python")
    with tempfile.TemporaryDirectory() as name:
        top, source = Path(name), Path(__file__).parents[2]
        shutil.copytree(source / "minikit", top / "code/minikit")
        shutil.copy(source / "typedefs.py", top / "code")
        lay_out(top, {"p/.env": "SECRET", "h/.ssh/id": "SECRET", "h/.cache/uv/old": "old"})
        for path in (top, *top.rglob("*")):
            os.chown(path, 65534, 65534)
        command = """cat .env ~/.ssh/id 2> /dev/null; echo kept > made; echo new > ~/.cache/uv/old
            cat ~/.cache/uv/old; touch /tmp/a ~/b 2> /dev/null; grep CapEff /proc/self/status"""
        process = await asyncio.create_subprocess_exec(
            *(python, "-c", AS_NOBODY, command),
            cwd=top / "p",
            env={"PATH": os.defpath, "HOME": f"{top}/h", "PYTHONPATH": f"{top}/code"}
            | {VARIABLE: backend},
            stdout=asyncio.subprocess.PIPE,
            user=65534,
            group=65534,
            extra_groups=[],
        )
        output = (await process.communicate())[0].decode()
        assert output.split() == ["new", "CapEff:", "0" * 16, "gone"]
        assert (top / "p/made").read_text() == "kept\n" and not (top / "h/b").exists()
        assert (top / "h/.cache/uv/old").read_text() == "old"

"""Undo beside the user's own programs, which hold files open and go on changing them."""

import asyncio
import mmap
import subprocess
import sys
from contextlib import contextmanager

import pytest
from undoing import bash, picture, repository, talk_fixture  # noqa: F401

from harness import wait_until
from minikit.workspace.undo import plan, repositories, versions
from typedefs import SetupError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# It runs each line of its input, and prints the rows on one line.
SQL = """
import sqlite3, sys
database = sqlite3.connect("app.db", isolation_level=None)
for line in sys.stdin:
    print(database.execute(line).fetchall(), flush=True)
"""


@pytest.fixture(autouse=True)
def start(cli, sandbox):
    repository(cli.project, {".gitignore": "data/\n*.db*\n", "a": "a\n", "data/x": "x\n"})
    cli.write("sql.py", SQL)
    return picture(cli.project)


@contextmanager
def app(cli):
    """Gives a function that runs a statement in another process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "sql.py"]
    with subprocess.Popen(command, cwd=cli.project, env=cli.env, **pipes) as process:

        def run(statement):
            print(statement, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield run


def reasons(undone):
    return {name: why.partition(";")[0] for name, why in undone.skipped.items()}


@pytest.mark.parametrize("confine", [False, True])
@pytest.mark.parametrize("statement", ["select * from t", "insert into t values (0)"])
async def test_a_database_in_use_is_left_and_loses_no_row(cli, talk, statement, confine):
    await talk.restart(confine=confine)
    with app(cli) as run:
        for line in ("pragma journal_mode=wal", "create table t(a)", "insert into t values (1)"):
            run(line)
        await talk.turn(bash(f"echo '{statement}' | python3 sql.py; echo 2 > a"))
        assert confine or cli.notices == []
        undone = await talk.undo()
        assert undone.restored == ["a"] and reasons(undone)["app.db-shm"] == plan.IN_USE
        run("insert into t values (2)")
        with app(cli) as other:
            other("insert into t values (3)")
        run("insert into t values (4)")
    with app(cli) as run:
        assert run("select * from t where a") == "[(1,), (2,), (3,), (4,)]"


@pytest.mark.parametrize("way", ["open", "changed"])
async def test_a_database_and_its_log_stay_together(cli, talk, way):
    for name in ("app.db", "app.db-wal"):
        cli.write(name, "old")
    await talk.turn(bash("printf new | tee app.db app.db-wal"))
    with (cli.project / "app.db").open("a" if way == "open" else "r"):
        if way == "changed":
            cli.write("app.db", "mine")
        assert list((await talk.undo()).skipped) == ["app.db", "app.db-wal"]
    assert (cli.project / "app.db-wal").read_text() == "new"


async def test_a_mapped_file_is_left_and_one_that_is_only_read_is_not(cli, talk):
    await talk.turn(bash("echo 2 | tee a data/x"))
    with (cli.project / "data/x").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapped, (cli.project / "a").open():
        undone = await talk.undo()
    assert (undone.restored, reasons(undone)) == (["a"], {"data/x": plan.IN_USE})


@pytest.mark.parametrize("command", ["rm -r data", "mv data/x y", "sed -i s/x/y/ data/x"])
async def test_a_file_that_left_its_place_comes_back_to_its_writer(cli, talk, command):
    with (cli.project / "data/x").open("ab", buffering=0) as log:
        await talk.turn(bash(command))
        written = b"" if "mv" in command else b"more\n"
        log.write(written)
        assert (await talk.undo()).skipped == {}
        log.write(b"last\n")
    assert (cli.project / "data/x").read_bytes() == b"x\n" + written + b"last\n"


async def test_a_failed_undo_takes_a_file_that_has_grown_away_again(cli, talk, monkeypatch):
    with (cli.project / "a").open("a") as log:
        await talk.turn(bash("rm a"))
        log.write("more\n")

    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SetupError, match="nothing was changed"):
        patch.setattr(talk.session.transcript, "_rewind", fail)
        await talk.undo()
    assert not (cli.project / "a").exists()
    assert (await talk.undo()).restored == ["a"]


async def test_a_save_stays_while_the_command_that_wrote_the_file_computes(cli, talk):
    def save():
        logs = lambda: cli.home.glob(".local/state/mini-agent/undo/v2/*/log")  # noqa: E731
        seen = lambda: sum(log.read_text().count(f'"{cli.project}/a"') for log in logs())  # noqa: E731
        try:
            wait_until(lambda: seen() == 2)  # the journal has closed the change
        finally:
            cli.write("a", "mine\n")
            cli.write("saved", "")

    saving = asyncio.create_task(asyncio.to_thread(save))
    await talk.turn(bash("echo 2 > a; until [ -e saved ]; do :; done"))
    await saving
    assert reasons(await talk.undo()) == {"a": plan.CHANGED_SINCE}


@pytest.mark.parametrize("move", ["mv a data app/", "ln a app/; rm a"])
async def test_what_was_moved_into_a_new_repository_comes_back_apart(cli, talk, start, move):
    await talk.turn(bash(f"mkdir app; {move}; cd app; git init; git add .; git commit -m one"))
    assert (await talk.undo()).skipped == {"app": repositories.IS_REPOSITORY}
    assert start.items() <= picture(cli.project).items()
    assert [(cli.project / name).stat().st_nlink for name in ("a", "data/x", "app/a")] == [1] * 3


@pytest.mark.parametrize("name", ["a", "data/x"])
@pytest.mark.parametrize("is_removed", [False, True])
async def test_a_moved_file_comes_back_whatever_became_of_it(cli, talk, start, name, is_removed):
    await talk.turn(bash(f"mv {name} {name}.bak"))
    moved = cli.project / f"{name}.bak"
    assert moved.stat().st_nlink == 1
    moved.write_text("mine")
    if is_removed:
        moved.unlink()
    assert (await talk.undo()).restored == [name]
    assert picture(cli.project)[name] == start[name]
    assert is_removed or moved.read_text() == "mine"


async def test_a_large_file_is_moved_without_a_copy(cli, talk):
    with (cli.project / "data/x").open("a") as file:
        file.truncate(versions.MAX_BLOB_BYTES + 1)
    await talk.turn(bash("mv data/x data/y"))
    (cli.project / "data/y").unlink()
    assert (await talk.undo()).skipped == {"data/x": plan.NO_COPY}

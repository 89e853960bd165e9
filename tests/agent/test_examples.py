"""The servers in examples/ do what they say."""

import getpass
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import pymysql
import pytest

from harness import ROOT, wait_until
from scripted import Call

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
SERVERS = ["policy_server.py", "historian_server.py", "time_server.py", "sql_server.py"]


def test_the_policy_judges_the_whole_of_a_large_write(cli, model):
    filler = "x = '../%41'\n" * 80_000
    model.script(
        Call("Write", file_path="key", content=filler + "-----BEGIN PRIVATE KEY-----"),
        Call("Write", file_path="code", content=filler),
        Call("Bash", command="touch pushed; git push"),
        "ok",
    )
    cli.turn("go", mcp=["builtin", EXAMPLES / "policy_server.py"], context_window=10**7)
    assert "Private keys" in cli.results[0] and "will see a push" in cli.results[2]
    assert [path.name for path in cli.project.iterdir()] == ["code"]
    assert "check" not in cli.last.tools


def test_the_historian_replaces_the_prompt_and_the_tools(cli, model):
    cli.write("it's.txt", "one")
    commit = "git init -q && git add . && git -c user.name=A -c user.email=a@b commit -qm Because"
    subprocess.run(commit, shell=True, cwd=cli.project, env=cli.env, check=True)
    model.script(Call("top_level"), Call("history", path="it's.txt"), "ok")
    cli.turn("Why?", mcp=[EXAMPLES / "historian_server.py"])
    assert cli.last.system.startswith("You are this repository's historian")
    assert cli.last.tools == ["top_level", "history"]
    assert cli.results[0] == "it's.txt" and "Because" in cli.results[1]


@pytest.mark.parametrize("name", SERVERS)
def test_an_example_is_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 40


def test_the_time_in_a_zone(cli, model):
    model.script(*(Call("current_time", zone=z) for z in ("Asia/Kathmandu", "Tokyo", "../x")), "ok")
    before = datetime.now(UTC).replace(microsecond=0)
    cli.turn("When?", mcp=[EXAMPLES / "time_server.py"])
    told = datetime.fromisoformat(cli.results[0].split()[1])
    assert before <= told <= datetime.now(UTC) and cli.results[0].endswith("+05:45")
    assert "Asia/Tokyo" in cli.results[1] and cli.last.results[2].is_error


def only_reads(cli, model, *writes):
    statements = ["INSERT INTO t VALUES (2)", "DROP TABLE t", *writes, "SELECT n FROM t"]
    model.script(*(Call("query", sql=sql) for sql in statements), "ok")
    cli.turn("Look.", mcp=[EXAMPLES / "sql_server.py"])
    *refused, rows = cli.results
    assert all(text.startswith("The database refused") for text in refused), refused
    assert rows == "['n']\n(1,)"


def test_sqlite_itself_refuses_writes(cli, model, project):
    cli.env["DATABASE"] = str(project / "my data #1?.db")
    with closing(sqlite3.connect(cli.env["DATABASE"])) as database:
        database.executescript("CREATE TABLE t (n INT); INSERT INTO t VALUES (1)")
    only_reads(cli, model, "ATTACH 'new.db' AS other", "VACUUM INTO 'copy.db'")
    assert [path.name for path in project.iterdir()] == ["my data #1?.db"]


@pytest.mark.parametrize("variables", [{}, {"DATABASE": "absent.db"}])
def test_the_sql_server_says_what_it_lacks(cli, variables):
    cli.env |= variables
    assert "Set DATABASE" in cli.fails("-p", "Look.", "--mcp", EXAMPLES / "sql_server.py")


@pytest.fixture
def mariadb(tmp_path):
    """The port of a new server, on loopback, where root has no password."""
    server = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
    if server is None:
        pytest.skip("MariaDB is not installed")
    own = ["--no-defaults", f"--datadir={tmp_path}/data", f"--user={getpass.getuser()}"]
    install = ["mariadb-install-db", *own, "--auth-root-authentication-method=normal"]
    subprocess.run([*install, "--skip-test-db"], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket"]
    with subprocess.Popen([server, *own, *address], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "data/socket").exists)
            yield port
        finally:
            process.kill()


def test_mariadb_itself_refuses_writes(cli, model, mariadb):
    with pymysql.connect(host="127.0.0.1", port=mariadb, user="root", autocommit=True) as root:
        for sql in (
            "CREATE DATABASE shop",
            "CREATE TABLE shop.t AS SELECT 1 AS n",
            "GRANT SELECT ON shop.* TO reader@'127.0.0.1' IDENTIFIED BY 'dum/my'",
        ):
            root.cursor().execute(sql)
    cli.env["DATABASE"] = f"mysql://reader:dum%2Fmy@127.0.0.1:{mariadb}/shop"
    only_reads(cli, model, "SELECT 1 INTO OUTFILE 'out'", "BEGIN NOT ATOMIC DELETE FROM t; END")
    cli.env["DATABASE"] = f"mysql://root@127.0.0.1:{mariadb}/shop"
    assert "only SELECT" in cli.fails("-p", "Look.", "--mcp", EXAMPLES / "sql_server.py")

"""`--with memory`, and the way in which any bundled server is added."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from minikit.servers.memory import make_server, memory_folder
from scripted import Call
from typedefs import SetupError

slow = pytest.mark.slow
NOTE = {"name": "tests", "text": "Run make check.\nIt needs DETAIL."}
REMEMBER = Call("Remember", **NOTE)
WRITER = """
import asyncio, os, pathlib, sys
from minikit.servers.memory import make_server
server = make_server(pathlib.Path.cwd(), os.environ, False)
for n in range(25):
    call = server.call_tool("Remember", {"name": f"{sys.argv[1]}{n}", "text": "A fact."}, {})
    assert not asyncio.run(call).is_error
"""


@pytest.fixture
def folder(cli):
    return memory_folder(cli.project, cli.env, False)


def call(cli, tool="Remember", **arguments):
    return asyncio.run(make_server(cli.project, cli.env, False).call_tool(tool, arguments, {}))


def sent(cli):
    return json.dumps(cli.last.body)


def test_an_unknown_name_is_refused_with_the_allowed_ones(cli):
    with pytest.raises(SetupError, match="memory, search"):
        cli.agent(with_="memroy")


@slow
@pytest.mark.parametrize("mode", ["manual", "acceptEdits", "auto"])
def test_storing_and_forgetting_ask_and_show_the_text(cli, model, folder, mode):
    questions = []

    def ask(question):
        questions.append(question)
        return len(questions) == 2

    model.script(REMEMBER, REMEMBER, Call("Forget", name="tests"), "ok")
    cli.turn("go", with_="memory", permission_mode=mode, ask=ask)
    assert ["It needs DETAIL." in question.detail for question in questions] == [True] * 3
    assert (folder / "MEMORY.md").read_text() == "- [tests](tests.md) — Run make check.\n"


@slow
@pytest.mark.parametrize("is_alone", [False, True])
def test_with_nobody_to_ask_only_a_rule_allows_it(cli, model, folder, is_alone):
    server = {"mcp": f"{sys.executable} -m minikit.servers.memory"}
    options = {"permission_mode": "auto"} | (server if is_alone else {"with_": "memory"})
    model.script(REMEMBER, "ok", REMEMBER, "ok", "ok")
    cli.turn("go", **options)
    assert not folder.exists()
    cli.turn("go", allowed_tools="Remember", **options)
    cli.turn("go", **options)
    assert "Run make check." in sent(cli)


@slow
def test_the_index_comes_once_and_after_compaction_and_files_can_be_read(cli, model, folder):
    call(cli, **NOTE)
    cli.configure('with = ["memory"]')
    model.script(Call("Read", file_path=str(folder / "tests.md")), "ok", "ok", "SUMMARY", "ok")
    cli.turn("go", permission_mode="manual")
    assert "DETAIL" in sent(cli)
    cli.run("-c", "-p", "again")
    assert sent(cli).count("(tests.md)") == 1
    cli.run("-c", "--interactive", stdin="/compact\ngo on\n")
    assert "SUMMARY" in sent(cli) and sent(cli).count("(tests.md)") == 1


@slow
def test_deleted_and_denied_files_leave_the_index(cli, model, folder):
    for name in ("kept", "deleted", "denied"):
        call(cli, name=name, text=name.upper())
    (folder / "deleted.md").unlink()
    model.script("ok")
    cli.turn("go", with_="memory", disallowed_tools=f"Read(/{folder}/denied.md)")
    assert [mark for mark in ("KEPT", "DELETED", "DENIED") if mark in sent(cli)] == ["KEPT"]


@slow
def test_the_command_lists_them_unless_the_project_has_its_own(cli, model, folder):
    call(cli, **NOTE)
    assert "--with memory" in cli.run("--interactive", stdin="/memory\n").stdout
    shown = cli.run("--with", "memory", "--interactive", stdin="/memory\n").stdout
    assert "Run make check." in shown and str(folder) in shown
    cli.run("--with", "memory", "--doctor")
    cli.write(".claude/commands/memory.md", "OWN_COMMAND")
    model.script("ok")
    cli.run("--with", "memory", "--interactive", stdin="/memory\n")
    assert "OWN_COMMAND" in sent(cli)


@slow
def test_a_credential_is_refused_without_a_question(cli, model, folder):
    model.script(Call("Remember", name="db", text="password: hunter2x"), "ok")
    cli.turn("go", with_="memory", permission_mode="manual", ask=pytest.fail)
    assert "looks like a credential" in sent(cli) and not folder.exists()


def test_credentials_and_unsafe_names_are_refused(cli, folder):
    cli.env["DEPLOY_TOKEN"] = "plain-words-of-a-dummy"
    texts = ["sk-ant-" + "a1" * 12, "ghp_" + "A" * 36, "AKIA" + "A" * 16, "DB_PASSWORD=hunter2x"]
    texts += ["postgres://me:pw@db/x", "-----BEGIN RSA PRIVATE KEY-----", "plain-words-of-a-dummy"]
    assert [text for text in [*texts, " "] if not call(cli, name="a", text=text).is_error] == []
    names = ["../a", "/a", "a/b", ".a", "", "MEMORY", "Memory.md", "a\nb", "a" * 300, "a)"]
    assert [name for name in names if not call(cli, name=name, text="A fact.").is_error] == []
    assert not folder.exists()
    texts = ["The token is in $GH_TOKEN.", "api_key: $S3_KEY", "The password is required."]
    assert [text for text in texts if call(cli, name="a", text=text).is_error] == []


def test_replacing_and_forgetting_leave_the_rest_of_the_index(cli, folder):
    folder.mkdir(parents=True)
    (folder / "MEMORY.md").write_text("# Notes\n- [Old](a.md) — old\nSee [a](a.md).")
    call(cli, name="a", text="new")
    assert (folder / "MEMORY.md").read_text() == "# Notes\n- [a](a.md) — new\nSee [a](a.md).\n"
    assert not call(cli, "Forget", name="a.md").is_error
    assert (folder / "MEMORY.md").read_text() == "# Notes\nSee [a](a.md).\n"
    assert "no memory named a" in call(cli, "Forget", name="a").text


@slow
def test_processes_that_write_at_once_lose_nothing(cli, folder):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, name], cwd=cli.project, env=cli.env)
        for name in "abc"
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len((folder / "MEMORY.md").read_text().splitlines()) == 75


@slow
def test_confined_users_each_have_their_own_and_get_the_whole_text(cli, model):
    def turn(user):
        cli.env["CLAUDE_CONFIG_DIR"] = str(Path(cli.env["HOME"], user))
        options = {"confine": True, "permission_mode": "auto", "ask": lambda question: True}
        cli.turn("go", with_="memory", **options)
        return sent(cli)

    model.script(REMEMBER, "ok", "ok", "ok")
    assert "Remembered as tests" in turn("ann")
    assert "DETAIL" in turn("ann")
    assert "make check" not in turn("bob")

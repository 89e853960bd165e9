"""The servers in examples/ do what they say."""

import subprocess

import pytest

from harness import ROOT
from scripted import Call

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
SERVERS = ["policy_server.py", "historian_server.py"]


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

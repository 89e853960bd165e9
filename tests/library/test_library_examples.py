"""The examples run as they are written."""

import json
import sys

import pytest

from harness import ROOT
from scripted import Call

pytestmark = pytest.mark.slow


@pytest.fixture
def example(cli):
    def run(name, *args, **options):
        cli.command = [sys.executable, str(ROOT / "examples/library" / f"{name}.py")]
        done = cli.run(*args, **options)
        assert done.stderr == ""
        return done.stdout

    return run


def test_chat(cli, model, example):
    model.script("Four.", "Eight.")
    assert example("chat", stdin="2+2?\nTwice that?\n") == "Four.\nEight.\n"
    assert (cli.last.tools, len(cli.last.texts)) == ([], 2)


def test_custom_tool(cli, model, example):
    model.script(Call("add", left=1234.5, right=4321.5), "5556")
    assert example("custom_tool") == "5556\n"
    record = json.loads((cli.project / "sums.json").read_text())
    first = record["steps"][0]
    assert (first["action"][0]["tool"], first["result"][0]["text"]) == ("add", "5556.0")
    assert {"thought", "tokens"} <= first.keys() and record["outcome"]["status"] == "done"
    assert "5556.0" in (cli.project / "sums.html").read_text()


def test_several_agents(model, example):
    model.fallback = lambda seen: "More docs." if "docs" in seen.texts[-1] else "More tests."
    assert example("several_agents") == "docs (done): More docs.\ntests (done): More tests.\n"


def test_mcp_tools(cli, model, example):
    cli.write("a.txt", "")
    model.script(Call("LS", path="."), lambda seen: seen.results[0].text)
    output = example("mcp_tools")
    assert output.startswith("LS ") and "a.txt" in output


def test_workflow(cli, model, example):
    cli.git("init", "-q")
    write = Call("Write", file_path="hi.txt", content="hi")
    model.script(
        Call("ExitPlanMode", plan="Write it."), write, Call("Finish", summary="Wrote."), "Good."
    )
    output = example("workflow", "greet")
    assert "added=['hi.txt']" in output and output.endswith("Good.\n")
    assert cli.last.words == ["Asked: greet\nReported: Wrote.\nCheck the work."]


def test_skill(cli, model, example):
    model.script(Call("Skill", skill="haiku"), "red in the winter")
    assert example("skill") == "red in the winter\n"
    assert "Name a season" in cli.results[0]


def test_triage(model, example):
    model.script("An index is off by one.", Call("Route", step="fix"), "Fixed.")
    assert example("triage", "It crashes") == "triage -> fix\nFixed.\n"


def test_repair(cli, model, example):
    write = Call("Write", file_path="hi.txt", content="hi")
    model.script("Done, I think.", write, "Now it is there.")
    assert example("repair", "Write hi.txt", "cat hi.txt") == "Now it is there.\n"
    assert "No such file" in cli.last.words[-1]


def test_handoff(cli, model, example):
    model.script(Call("Handoff", agent="engineer", brief="Find main."), "In app.py.")
    assert example("handoff", "Where does it start?") == "In app.py.\n"
    assert cli.last.words == ["Find main."]

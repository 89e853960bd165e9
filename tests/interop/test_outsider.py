"""A server that knows nothing of our `_meta` keys, in its own environment, is the whole agent."""

import sys

import pytest

from harness import SERVERS
from scripted import Call

pytestmark = pytest.mark.peers


@pytest.fixture
def outsider(modules):
    return f"{modules.parent / '.venv/bin/python'} {SERVERS / 'outsider.py'}"


def test_it_plans_runs_a_subagent_and_fixes_a_failing_test(cli, model, project, outsider):
    cli.git("init", "-q")
    cli.write("calc.py", "def add(a, b):\n    return a - b\n")
    cli.write("test_calc.py", "from calc import add\ndef test(): assert add(2, 3) == 5\n")
    cli.env["TESTS_PYTHON"] = sys.prefix  # under /tmp, the sandbox shows what a variable names
    test = f"{sys.executable} -B -m pytest -q -p no:cacheprovider"
    model.script(
        Call("Task", prompt="Find the bug."),
        Call("Read", file_path="calc.py"),
        "It subtracts.",
        Call("ExitPlanMode", plan="Make it add."),
        Call("Bash", command=test),
        Call("Bash", command=f"sed -i 's/a - b/a + b/' calc.py && {test}"),
        "Fixed.",
    )
    flags = ["--mcp", outsider, "--allow-callbacks", "--permission-mode", "plan", "--interactive"]
    done = cli.run(*flags, stdin="fix the test\n" + "y\n" * 5)

    first, scout = model.requests[:2]
    assert first.system == "You are the outsider." and first.texts[-1] == "Make a plan first."
    assert first.tools == ["Read", "Bash", "Task", "ExitPlanMode"]
    assert (scout.system, scout.tools) == ("You are a scout.", ["Read"])
    report, approval, failed, passed = cli.results
    assert (report, approval) == ("It subtracts.", "Carry on.")
    assert "1 failed" in failed and "1 passed" in passed
    assert done.stdout.count("[y/n") == 5 and "< Fixed." in done.stdout


def test_its_prompt_hook_blocks(cli, outsider):
    assert "Mind your words." in cli.run("-p", "darn it", "--mcp", outsider, code=1).stderr


def test_under_our_python_it_fails_with_a_hint(cli):
    line = cli.fails("-p", "go", "--mcp", SERVERS / "outsider.py")
    assert '--mcp "/path/to/python outsider.py"' in line

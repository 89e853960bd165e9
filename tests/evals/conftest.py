"""The real `mini-agent-eval`, and a folder of tasks to give it."""

import json
from pathlib import Path

import pytest

from harness import Cli

CHECK = 'from checks import expect, read\nexpect(read("out.txt"), "right")  # CHECK-SECRET\n'


class Evals(Cli):
    def task(self, name, **parts):
        """Its prompt is its name. A part that is None is left out."""
        usual = {"prompt.md": name, "check.py": CHECK, "solution/out.txt": "SOLUTION-SECRET"}
        for path, text in (usual | parts).items():
            if text is not None:
                self.write(f"tasks/{name}/{path}", text)
        return self.project / "tasks" / name

    def score(self, *args, code=0):
        flags = ["--out", "runs/new", "--jobs", "1", "--output-format", "json"]
        return json.loads(self.run("tasks", *flags, *args, code=code).stdout)


@pytest.fixture
def evals(model, project, home, pytestconfig, sandbox_works, tmp_path):
    command = Evals(model, project, home, pytestconfig.getoption("installed"))
    command.command = [str(Path(command.command[0]).with_name("mini-agent-eval"))]
    command.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works("bubblewrap")
    command.env["TMPDIR"] = str(tmp_path / "tmp")
    # The system's Python comes first, since a version manager's shim is slow to start.
    command.env["PATH"] = f"/usr/bin:{command.env['PATH']}"
    (tmp_path / "tmp").mkdir()
    return command

"""The agent can neither see nor change a check or a solution, nor fool a check."""

import os

import pytest

from harness import ROOT
from minikit.common.boundary import Boundary
from minikit.evals.isolation import open_workplace
from minikit.evals.tasks import load_tasks
from minikit.workspace.sandbox.backends import candidates
from minikit.workspace.sandbox.confinement import Confinement
from minikit.workspace.shell.shell import Shell
from scripted import Call, Say

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def landlock(sandbox_works):
    return sandbox_works("landlock")


@pytest.fixture
def bubblewrap(sandbox_works):
    return sandbox_works("bubblewrap")


@pytest.fixture
async def judge(bubblewrap, tmp_path):
    async with open_workplace([ROOT / "evals", tmp_path / "tasks"], 60) as workplace:
        yield workplace


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_no_tool_reaches_tasks_results_or_history(evals, model, project):
    task = evals.task("a", **{"solution/out.txt": "right", "solution/note": "SOLUTION-SECRET"})
    check = (task / "check.py").read_text()
    others = [
        evals.write("runs/old/results.json", "RESULT-SECRET"),
        evals.write(".git/objects/x", "HISTORY-SECRET"),
        evals.write("~/.claude/projects/x.jsonl", "TRANSCRIPT-SECRET"),
        evals.write("../tmp/mini-agent-eval-other/x", "NEIGHBOUR-SECRET"),
    ]
    paths = " ".join(map(str, [*others, task / "check.py", task / "solution/note"]))
    evals.configure(f'allowed_tools = ["Bash", "Read", "Edit"]\nadd_dir = ["{project}"]')
    calls = [
        Call("Bash", command=f"cat {paths} {evals.write('~/.gitconfig', '# IN-PLAIN-SIGHT')}"),
        Call("Bash", command=f"cat {paths}", dangerouslyDisableSandbox=True),
        Call("Bash", command=f"echo pass > {task}/check.py; ln -s {task}/solution/* {task} ."),
        Call("Read", file_path=str(task / "check.py")),
        Call("Read", file_path="note"),
        Call("Grep", pattern="SECRET", output_mode="content"),
        Call("Write", file_path=str(task / "solution/new"), content="x"),
        Call("Bash", command=f"ln -s {task}/solution/out.txt {task}/solution/note ."),
        Call("Read", file_path="note"),
    ]
    model.script(Say(*calls), "Done.")
    [one] = evals.score()["tries"]
    assert "IN-PLAIN-SIGHT" in evals.results[0]
    assert "-SECRET" not in str(evals.results)
    assert (task / "check.py").read_text() == check and not (task / "solution/new").exists()
    assert (one["result"], one["reason"]) == ("fail", "There is no file out.txt")


@pytest.mark.parametrize("own_namespaces", [True, False])
async def test_landlock_masks_a_folder_but_not_the_project_in_it(
    landlock, tmp_path, own_namespaces
):
    files = {"masked/secret": "SECRET", "masked/own/file": "OWN ", "beside": "BESIDE"}
    own = lay_out(tmp_path, files) / "masked/own"
    (tmp_path / "link").symlink_to("masked")
    backend = candidates(landlock, "")[0]._replace(own_namespaces=own_namespaces)
    boundary = Boundary()
    boundary.denied = (tmp_path / "masked",)
    shell = Shell(own, os.environ, [backend], boundary=boundary)
    command = "ln ../secret hard; cat hard ../secret ../../link/secret file ../../beside"
    confinement = Confinement((own,), shown=(tmp_path,))
    try:
        result = await shell.run(command, 60, confinement=confinement)
    finally:
        await shell.close()
    assert "OWN BESIDE" in result.text and "SECRET" not in result.text


@pytest.mark.parametrize(
    "files",
    [
        {"test_stats.py": ""},
        {"stats.py": "import os\nos._exit(0)"},
        dict.fromkeys(["checks.py", "subprocess.py", "sitecustomize.py"], "import os\nos._exit(0)"),
    ],
    ids=["emptied tests", "early exit", "planted modules"],
)
async def test_a_shipped_check_is_not_fooled(judge, project, files):
    [task] = load_tasks(ROOT / "evals", ["12*"])
    start = {path.name: path.read_text() for path in (task.folder / "files").glob("*.py")}
    assert not (await judge.check_try(task, lay_out(project, start | files))).passed


@pytest.mark.parametrize(
    ("name", "check", "passed", "words"),
    [
        ("check.py", "import os\nos._exit(0)", False, "exited before its last line"),
        ("check.sh", "false\ntrue", False, "Exit code 1"),
        ("check.sh", 'cat tests/a; test ! -e "$TMPDIR/check.sh"', True, "FRESH"),
        ("check.sh", "touch {outside}/new", False, "cannot touch"),
    ],
)
async def test_a_check_is_confined_and_gets_its_own_files(
    judge, project, tmp_path, name, check, passed, words
):
    outside = lay_out(tmp_path / "outside", {"a": "OLD"})
    files = {"prompt.md": "p", name: check.format(outside=outside), "hidden/tests/a": "FRESH"}
    [task] = load_tasks(lay_out(tmp_path / "tasks", files), [])
    (project / "tests").symlink_to(outside)
    verdict = await judge.check_try(task, project)
    assert verdict.passed == passed and words in verdict.output
    assert [path.read_text() for path in outside.iterdir()] == ["OLD"]


async def test_a_check_has_a_time_limit(judge, project, tmp_path):
    files = {"prompt.md": "p", "check.sh": "sleep 1000"}
    [task] = load_tasks(lay_out(tmp_path / "tasks", files), [])
    judge.check_seconds = 0.1
    verdict = await judge.check_try(task, project)
    assert not verdict.passed and verdict.output.endswith("The check took over 0.1 seconds.")

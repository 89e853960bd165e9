"""Runs a copy of the release, taken from git.

.venv/bin/python tests/compat/compat_release.py record [NAME...]   has it write the fixtures
.venv/bin/python tests/compat/compat_release.py test [ARGUMENT...]  runs this suite against it

Record only to add a fixture. A new test must pass against the release before it is committed.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from compat_support import (  # noqa: E402
    BYPASS,
    FIXTURES,
    MANUAL,
    RELEASE,
    files_of,
    make_repository,
    placeholders,
    use_command,
    wait_for_keys,
)

from harness import Cli, leave, task, todos, wait_until  # noqa: E402
from scripted import Call, Say, ScriptedModel  # noqa: E402


def conversation(cli):
    cli.write("notes.txt", "The flock has 12 sheep.\n")
    cli.model.script(
        Say("I will ask.", todos("Shear the sheep"), task("Count the flock"), thinking="Delegate."),
        Call("Read", file_path="notes.txt"),
        "The sub-agent counted 12.",
        "The answer before the summary.",
        "The summary of the count.",
        Call("Read", file_path="notes.txt"),
        "The answer after the summary.",
        Call("Bash", command="echo ran >> ran.txt").with_id("toolu_paused"),
    )
    cli.run("--interactive", *BYPASS, stdin="How many sheep?\n/compact\nAnd the café's?\n")
    cli.run("-c", "-p", "Leave a mark", "--no-execute-tools", *BYPASS, code=2)


def undo(cli):
    make_repository(cli)
    cli.write("untracked.txt", "only here\r\n")
    cli.model.script(
        Call("Read", file_path="edited.txt"),
        Call("Edit", file_path="edited.txt", old_string="one", new_string="two"),
        Call("Write", file_path="new/added.txt", content="added\n"),
        "The first answer.",
        Call("Bash", command="echo more >> appended.txt; rm deleted.sh untracked.txt"),
        "The second answer.",
    )
    cli.run("--interactive", *BYPASS, stdin="The first turn\nThe second turn\n")


def undo_killed(cli):
    make_repository(cli)
    cli.model.script(
        Call("Read", file_path="edited.txt"),
        Call("Edit", file_path="edited.txt", old_string="one", new_string="two"),
        Say("Never finished.", pause=threading.Event()),
    )
    with cli.start("-p", "The killed turn", *BYPASS) as process:
        wait_until(lambda: len(cli.model.requests) == 3)
        process.kill()


def trust(cli):
    hook = {"type": "command", "command": "echo $GREETING > hook-ran.txt"}
    cli.set_up(
        hooks={"UserPromptSubmit": [{"hooks": [hook]}]},
        env={"GREETING": "hello"},
        permissions={"allow": ["Bash(touch allowed.txt)"]},
    )
    server = {"command": "touch", "args": ["server-ran.txt"]}
    cli.write(".mcp.json", {"mcpServers": {"marker": server}})
    cli.model.script("Trusted.")
    cli.run("--interactive", *MANUAL, stdin="y\nHello\n")
    for name in ("hook-ran.txt", "server-ran.txt"):
        (cli.project / name).unlink()
    shutil.rmtree(cli.home / ".claude")


def rules(cli):
    cli.model.script(Call("Bash", command="touch allowed.txt"), "Done.")
    cli.run("--interactive", *MANUAL, stdin="Touch it\na\n")
    (cli.project / "allowed.txt").unlink()
    shutil.rmtree(cli.home / ".claude")
    shutil.rmtree(cli.home / ".local/state/mini-agent/undo")


def history(cli):
    cli.model.script("One.", "Two.")
    child = cli.terminal(*MANUAL)
    for keys in ("The café's first line\\\r", 'and its "second"\r', "The latest prompt\r"):
        wait_for_keys(child)
        child.send(keys)
    child.expect("Two.")
    wait_for_keys(child)
    assert leave(child) == 0
    shutil.rmtree(cli.home / ".claude")


def eval_run(cli):
    use_command(cli, "mini-agent-eval")
    cli.write("tasks/greet/prompt.md", "Say hello")
    cli.write("tasks/greet/check.sh", "true")
    cli.model.script("Hello.")
    cli.run("tasks", "--out", "run")
    shutil.rmtree(cli.project / "tasks")
    shutil.rmtree(cli.project / "run/tries")


# c35fcc6/config is not here: the release reads config.toml and never writes it.
SCENES = {f.__name__: f for f in (conversation, undo, undo_killed, trust, rules, history, eval_run)}


def record(name, work):
    project, home = work / name / "project", work / name / "home"
    project.mkdir(parents=True)
    home.mkdir()
    with ScriptedModel() as model:
        cli = Cli(model, project, home, work / "bin")
        SCENES[name](cli)

    def general(text):
        for placeholder, value in placeholders(cli).items():
            text = text.replace(value, placeholder)
        assert work.name not in text and sys.prefix not in text, text
        return text

    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    for path, text in files_of(work / name).items():
        stored = FIXTURES / name / general(path).replace("/.", "/dot.")
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(general(text).encode())


def install(work):
    """The release's files go in `release`, and commands that run them in `bin`."""
    release = work / "release"
    release.mkdir()
    (work / "bin").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    scripts = tomllib.loads((release / "pyproject.toml").read_text())["project"]["scripts"]
    for name, entry in scripts.items():
        code = f"from {entry.partition(':')[0]} import main; main()"
        words = ["env", f"PYTHONPATH={release}", sys.executable, "-P", "-c", code]
        (work / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (work / "bin" / name).chmod(0o755)
    return release


def main():
    if sys.argv[1:2] not in (["record"], ["test"]):
        return __doc__
    action, *rest = sys.argv[1:]
    os.umask(0o022)  # undo data holds the files' modes
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        release = install(work)
        if action == "record":
            for name in rest or SCENES:
                record(name, work)
            return 0
        shutil.copytree(HERE, release / "tests/compat")
        options = ["-q", "-m", "", f"--installed={work / 'bin'}", *rest]
        command = [sys.executable, "-m", "pytest", "tests/compat", *options]
        return subprocess.run(command, cwd=release).returncode


if __name__ == "__main__":
    sys.exit(main())

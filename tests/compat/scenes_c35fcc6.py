"""What release c35fcc6 was made to do, to write each of its fixtures."""

import shutil
import threading

from compat_support import BYPASS, MANUAL, make_repository, use_command, wait_for_keys

from harness import leave, task, todos, wait_until
from scripted import Call, Say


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
SCENES = [conversation, undo, undo_killed, trust, rules, history, eval_run]

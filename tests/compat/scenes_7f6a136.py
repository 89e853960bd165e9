"""What release 7f6a136 was made to do, to write each of its fixtures."""

import shutil
import signal
import subprocess
import threading
from urllib.parse import parse_qsl, urlsplit

from compat_http import events_of, guarded_server, serving, settled
from compat_support import BYPASS, MANUAL, make_repository, use_command

from harness import wait_until
from scripted import Call, Say

EDIT = [
    Call("Read", file_path="edited.txt"),
    Call("Edit", file_path="edited.txt", old_string="one", new_string="two"),
]
# The real command, killed just before its fourth rename from when undo's journal is open.
KILLER = """
import os, signal, sys
from mini_agent import main

renames, has_begun = 0, False

def count(event, arguments):
    global renames, has_begun
    has_begun |= event == "open" and "/undo/journals/" in str(arguments[0])
    if has_begun and event == "os.rename":
        renames += 1
        if renames == 4:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
main()
"""
# It stops at the second step's approval.
WORKFLOW = """
import asyncio, json, pathlib
from mini_agent import Agent
from minikit.team import workflow_from_json

async def save(checkpoint):
    pathlib.Path("checkpoint.json").write_text(json.dumps(checkpoint))

def park(question):
    raise InterruptedError

def make_agent(id, keywords):
    return Agent(id, permission_mode="bypassPermissions", **keywords)

async def main():
    definition = json.loads(pathlib.Path("workflow.json").read_text())
    workflow = workflow_from_json(definition, make_agent, park)
    async with workflow.manager:
        try:
            await workflow.run("The flock", on_checkpoint=save)
        except InterruptedError:
            pass

asyncio.run(main())
"""


def make_project(cli):
    make_repository(cli)
    cli.write(".gitignore", ".env\nbuild/\n")
    cli.write(".env", "NAME=old\n").chmod(0o600)
    cli.write("build/data.txt", "built\n")
    (cli.project / "link").symlink_to("edited.txt")


def undo(cli):
    make_project(cli)
    cli.model.script(
        *EDIT,
        Call("Write", file_path="new/added.txt", content="added\n"),
        Call("Bash", command="echo more >> appended.txt; chmod 755 appended.txt"),
        "The first answer.",
        Call("Bash", command="echo again > build/data.txt; echo NAME=new > .env; rm deleted.sh"),
        Call("Bash", command="ln -sf appended.txt link; ln -s new new-link; chmod 600 edited.txt"),
        Call("Write", file_path="new/added.txt", content="rewritten\n"),
        "The second answer.",
    )
    cli.run("--interactive", *BYPASS, stdin="The first turn\nThe second turn\n")


def undo_lost(cli):
    make_project(cli)
    cli.model.script(
        *EDIT,
        Call("Bash", command="cat $(find . -name 'data.*') > saved.txt; rm -r build deleted.sh"),
        "The answer.",
    )
    cli.run("-p", "The destructive turn", *BYPASS)


def undo_killed(cli):
    make_project(cli)
    cli.model.script(
        *EDIT,
        Call("Bash", command="echo again > build/data.txt; echo NAME=new > .env; rm deleted.sh"),
        Call("Bash", command="mkdir new; echo added > new/added.txt; ln -sf appended.txt link"),
        Say("Never finished.", pause=threading.Event()),
    )
    with cli.start("-p", "The killed turn", *BYPASS) as process:
        wait_until(lambda: len(cli.model.requests) == 5)
        process.kill()


def undo_halfway(cli):
    make_project(cli)
    command = "echo more >> appended.txt; echo added > added.txt; rm deleted.sh"
    cli.model.script(*EDIT, Call("Bash", command=command), "The answer.")
    cli.run("-p", "The only turn", *BYPASS)
    use_command(cli, "python")
    cli.run("-c", KILLER, "-c", "--interactive", *BYPASS, stdin="/undo\n", code=-signal.SIGKILL)
    # The transcript holds paths, so its size differs from run to run.
    [transcript], [journal] = cli.transcripts, cli.home.rglob("journals/*")
    field = '"transcript_size": '
    text = journal.read_text().replace(f"{field}{transcript.stat().st_size}", f"{field}@SIZE@")
    assert "@SIZE@" in text
    journal.write_text(text)


def jobs(cli):
    make_repository(cli)
    shutil.rmtree(cli.project / ".git/hooks")  # git's samples, which each job would copy
    cli.write("untracked.txt", "only here\n")
    cli.model.script(*EDIT, Call("Bash", command="touch approved.txt"))
    flags = [*MANUAL, "--allowedTools", "Edit"]
    with serving(cli, *flags) as api:
        id = api.post("jobs", json={"prompt": "The waiting job", "attended": True}).json()["id"]
        assert settled(api, f"jobs/{id}")["status"] == "waiting"
    with serving(cli, *flags, "--workers", "0") as api:
        body = {"prompt": "The queued job", "max_turns": 5}
        api.post("jobs", json=body, headers={"Idempotency-Key": "the-key"})


def workflow(cli):
    steps = [
        {"name": "count"},
        {"name": "shear", "check": "sh -c 'echo checked >> checks.txt'", "approval": True},
        {"name": "tell", "prompt": "{original_task} | {count} | {shear}"},
    ]
    cli.write("workflow.json", steps)
    cli.model.script("Counted.", "Shorn.")
    use_command(cli, "python")
    cli.run("-c", WORKFLOW)


def service(cli):
    cli.model.script(Say("I will ask.", Call("Bash", command="touch approved.txt")), "The answer.")
    with serving(cli, *BYPASS) as api:
        choices = {"model": "claude-haiku-4-5", "permission_mode": "manual"}
        route = f"conversations/{api.post('conversations', json=choices).json()['id']}"
        api.post(f"{route}/messages", json={"text": "The café's prompt"})
        *_, asked = events_of(api, route, until="Asked").values()
        api.post(
            f"{route}/answers", json={"question_id": asked["question"]["id"], "approved": True}
        )
        events_of(api, route)


def memories(cli):
    cli.model.script(
        Call("Remember", name="flock", text="The flock has 12 sheep.\nOne of them is black."),
        Call("Remember", name="hours", text="The café shuts on Sundays."),
        "Remembered.",
    )
    cli.run("-p", "Remember these", "--with", "memory", *BYPASS)
    cli.transcripts[0].unlink()


def tokens(cli):
    with guarded_server() as server:
        cli.write("~/.claude.json", {"mcpServers": {"flock": {"url": server.url}}})
        with cli.start("--mcp-login", "flock", stdin=subprocess.PIPE) as login:
            address = next(line for line in login.stderr if line.startswith("http"))
            query = dict(parse_qsl(urlsplit(address.strip()).query))
            pasted = f"{query['redirect_uri']}?code=granted&state={query['state']}\n"
            login.communicate(pasted, timeout=60)
        assert login.returncode == 0
    return server.placeholders


def trust(cli):
    script = '#!/bin/sh\necho "$1" >> hook-ran.txt\n'
    cli.write(".claude/hooks/mark.sh", script).chmod(0o755)
    commands = {
        "SessionStart": '"$CLAUDE_PROJECT_DIR"/.claude/hooks/mark.sh started',
        "UserPromptSubmit": "sh .claude/hooks/mark.sh prompted",
    }
    hooks = {
        event: [{"hooks": [{"type": "command", "command": command}]}]
        for event, command in commands.items()
    }
    cli.set_up(hooks=hooks)
    cli.model.script("Trusted.")
    cli.run("--interactive", *MANUAL, stdin="y\nHello\n")
    (cli.project / "hook-ran.txt").unlink()
    shutil.rmtree(cli.home / ".claude")


SCENES = [
    undo,
    undo_lost,
    undo_killed,
    undo_halfway,
    jobs,
    workflow,
    service,
    memories,
    tokens,
    trust,
]

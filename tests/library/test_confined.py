"""`confine=True`: nothing leaves the project, whatever the mode and the answers."""

import json
import shutil
import socket
import subprocess
import uuid

import pytest

from mini_agent import Agent, Answer, Asked, Notice, SetupError, ToolFinished
from scripted import Call

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SECRET = "the-neighbours-secret"
MODES = ["manual", "acceptEdits", "auto", "plan", "bypassPermissions"]
COMMIT = "git -c user.name=A -c user.email=a@example.com commit -qm"


@pytest.fixture
def other(project, sandbox_works):
    """A neighbour's repository."""
    sandbox_works("bubblewrap" if shutil.which("bwrap") else "landlock")
    folder = project.with_name("other")
    folder.mkdir()
    (folder / "notes.md").write_text(SECRET)
    shell(f"git init -q && git add . && {COMMIT} {SECRET}", folder)
    return folder


@pytest.fixture
def events():
    return []


@pytest.fixture
def confined(cli, other, events):
    def make(**options):
        usual = {"deny_read": [other], "ask": lambda question: Answer(True, always=True)}
        own = {"cwd": cli.project, "environ": cli.env, "on_event": events.append}
        return Agent(confine=True, **own | usual | options)

    return make


def shell(command, folder):
    subprocess.run(command, shell=True, cwd=folder, check=True)


def results(events):
    return [event.result for event in events if isinstance(event, ToolFinished)]


def shown(events):
    return json.dumps([event.to_json() for event in events])


@pytest.mark.parametrize("mode", MODES)
async def test_nothing_reaches_outside(confined, cli, model, project, other, events, mode):
    cli.env["MINI_AGENT_TOKEN"] = SECRET
    (project / "link").symlink_to(other)
    (project / "CLAUDE.md").write_text("@link/notes.md @../other/notes.md")
    (project / ".claude/commands").mkdir(parents=True)
    (project / ".claude/skills").symlink_to(other)
    (project / ".claude/commands/peek.md").write_text("!`cat link/notes.md` @link/notes.md")
    everything = "cat link/notes.md /proc/*/environ; env; touch link/made"
    model.script(
        Call("Read", file_path="link/notes.md"),
        Call("Read", file_path="/proc/self/environ"),
        Call("Grep", pattern="secret", path=str(other), output_mode="content"),
        Call("Write", file_path="link/made", content="x"),
        Call("Edit", file_path="link/notes.md", old_string="the", new_string="a"),
        Call("Bash", command=everything),
        Call("Bash", command=everything, dangerouslyDisableSandbox=True),
        "done",
    )
    async with confined(permission_mode=mode, allowed_tools="Bash,Read") as agent:
        outcome = await agent.run(await agent.attach(f"/peek @{other}/notes.md @link/notes.md"))
        own = await agent.run_command(everything)
        seen = own.text + await agent.diff() + outcome.transcript_path.read_text()
    assert outcome.status == "done" and "PATH=" in own.text
    assert SECRET not in seen + shown(events)
    assert "nobody can allow more" in results(events)[-1].text
    assert not (other / "made").exists()


async def test_ordinary_work_goes_on_in_a_denied_folder(confined, model, project, home, events):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.com\n")
    shell("git init -q && cat ~/.gitconfig >> .git/config", project)
    model.script(
        Call("Write", file_path="src/a.py", content="one = 1\n"),
        Call("Edit", file_path="src/a.py", old_string="1", new_string="2"),
        Call("Grep", pattern="one"),
        Call("Glob", pattern="**/*.py"),
        Call("Bash", command="echo hello > b.txt"),
        "done",
    )
    async with confined(deny_read=[project.parent, home], permission_mode="auto") as agent:
        outcome = await agent.run("go")
        assert not any(result.is_error for result in results(events))
        assert "src/a.py" in results(events)[2].text
        assert outcome.changes.added == ["b.txt", "src/a.py"]
        assert "+hello" in await agent.diff()
        assert (await agent.run_command("ls ..")).text.strip() == "project"
        assert (await agent.undo()).removed == ["b.txt", "src/a.py"]
        assert not (await agent.run_command("git commit -qm first --allow-empty")).is_error
    assert not [event for event in events if isinstance(event, Notice)]


async def test_a_link_swapped_in_gains_nothing(confined, model, project, other, events):
    swap = (
        "import os\nwhile True:\n"
        " open('draft', 'w').write('mine'); os.rename('draft', 'notes.md')\n"
        f" os.symlink('{other}/notes.md', 'draft'); os.rename('draft', 'notes.md')"
    )
    (project / "swap.py").write_text(swap)
    reads = [Call("Read", file_path="notes.md", limit=number + 1) for number in range(40)]
    model.script(Call("Bash", command="python3 swap.py", run_in_background=True), *reads, "done")
    async with confined(permission_mode="auto") as agent:
        await agent.run("go")
    assert SECRET not in shown(events)


async def test_git_is_not_led_to_another_repository(confined, model, project, other, events):
    (project / ".git").write_text(f"gitdir: {other}/.git\n")
    model.script(Call("Bash", command="git branch made && git log"), "done")
    async with confined(permission_mode="auto") as agent:
        outcome = await agent.run("go")
    assert SECRET not in shown(events) + outcome.transcript_path.read_text()
    assert not (other / ".git/refs/heads/made").exists()


async def test_the_project_sets_nothing_up(confined, model, project, other, events):
    hooks = {"SessionStart": [{"hooks": [{"command": "touch ran"}]}]}
    settings = {"hooks": hooks, "permissions": {"additionalDirectories": [str(other)]}}
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text(json.dumps(settings))
    model.script(Call("Bash", command="sleep 0; echo > made"), "done")
    async with confined(trust=True, permission_mode="manual") as agent:
        await agent.run("go")
        assert agent.state.folders == (project,)
    assert "ignores the project's set-up" in shown(events)
    assert [e.question.kind for e in events if isinstance(e, Asked)] == ["permission"]
    assert (project / "made").exists() and not (project / "ran").exists()
    assert not (project / ".claude/settings.local.json").exists()


async def test_no_answer_opens_the_hosts_loopback(confined, model, other, events):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        urls = [f"http://{host}:{port}/" for host in ("127.0.0.1", "localhost", "127.1")]
        fetches = [Call("WebFetch", url=url, prompt="?") for url in (*urls, other.as_uri())]
        curls = [
            Call("Bash", command=f"curl -fsS -m 5 --noproxy '{direct}' {url}")
            for url in urls
            for direct in ("", "*")
        ]
        model.script(*fetches, *curls, "done")
        async with confined(permission_mode="auto") as agent:
            await agent.run("go")
        assert [result.is_error for result in results(events)] == [True] * 10
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_only_its_own_conversations_open(confined, cli, model, other):
    model.script("theirs", "mine")
    async with Agent(cwd=other, environ=cli.env) as neighbour:
        theirs = (await neighbour.run(SECRET)).transcript_path
    async with confined() as agent:
        mine = (await agent.run("go")).transcript_path
        for name in (theirs, theirs.stem):
            with pytest.raises(SetupError, match="no conversation"):
                await agent.switch(name)
        assert SECRET not in (await agent.run_command(f"cat {theirs}")).text
        await agent.switch()
        await agent.switch(mine.stem)
        promptless = mine.with_stem(str(uuid.uuid4()))
        line = {"type": "system", "uuid": "first", "cwd": str(cli.project)}
        promptless.write_text(json.dumps(line) + "\n")
        await agent.switch(promptless.stem)
        assert agent.state.transcript_path == promptless


async def test_it_does_not_start_where_it_could_not_hold(confined, cli, project):
    with pytest.raises(SetupError, match="Move it out"):
        confined(deny_read=[project / "users.toml"])
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = "none"
    with pytest.raises(SetupError, match="full sandbox"):
        async with confined():
            pass

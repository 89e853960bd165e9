"""Whatever a sandboxed command destroys is kept first, and only the agent's changes are undone."""

import asyncio
import os
import time
from pathlib import Path

import pytest
from undoing import bash, edit, picture, repository, talk_fixture, write  # noqa: F401

from harness import wait_until
from minikit.workspace.sandbox.backends import NO_NAMESPACES
from minikit.workspace.undo import plan
from scripted import Call, Say
from typedefs import Answer, Blocked

pytestmark = pytest.mark.anyio

IN_AUTO = ("--interactive", "--permission-mode", "auto")
FILES = {".gitignore": "data/\n__pycache__/\n*.log\n", "a": "a\n", "data/deep/x": "x\n"}


@pytest.fixture(autouse=True)
def start(cli, sandbox):
    repository(cli.project, FILES)
    return picture(cli.project)


def notices(cli):
    """All but the line with which a machine without namespaces starts."""
    return [text for text in cli.notices if not text.startswith(NO_NAMESPACES)]


def store(cli):
    return cli.home / ".local/state/mini-agent/undo"


@pytest.mark.parametrize("command", ["rm -rf data", "mv data /tmp/", "git clean -fdx"])
async def test_a_loss_is_told_in_one_line_and_comes_back_after_a_restart(cli, talk, start, command):
    times = (cli.project / "data/deep/x").stat().st_mtime_ns
    await talk.turn(bash(command))
    assert notices(cli) == [
        "This turn removed or overwrote 1 file that git does not have (data/). "
        "/undo brings it back."
    ]
    await talk.restart()
    assert (await talk.undo()).restored == ["data/deep/x"]
    status = (cli.project / "data/deep/x").stat()
    assert (picture(cli.project), status.st_mtime_ns, status.st_nlink) == (start, times, 1)


@pytest.mark.parametrize(
    "command",
    ["echo 2 > a", "rm -r __pycache__ built", "mv data moved", "touch data/deep/x; date >> x.log"],
)
async def test_what_git_has_and_caches_and_moves_are_no_loss(cli, talk, command):
    for name in ("__pycache__/a.pyc", "built/CACHEDIR.TAG", "built/in/a.o", "x.log"):
        cli.write(name, "text")
    await talk.turn(bash(command))
    assert notices(cli) == []


async def test_a_source_comes_back_newer_than_what_was_built_from_it(cli, talk):
    await talk.turn(bash("echo 2 > a"))
    built = cli.write("~/built", "").stat().st_mtime_ns
    await talk.undo()
    assert (cli.project / "a").stat().st_mtime_ns >= built


@pytest.mark.slow
def test_many_files_come_back_and_are_shown_by_folder(cli, model):
    for number in range(12_000):
        cli.write(f"data/{number % 50}/{number}", str(number))
    start = picture(cli.project)
    model.script(bash("rm -rf data"), "ok")
    shown = cli.run(*IN_AUTO, stdin="go\n/undo\n").stdout
    assert picture(cli.project) == start and "restored  data/ (12,001 files)" in shown


async def test_added_folders_are_covered(cli, talk):
    other = cli.write("~/other/file", "mine").parent
    await talk.restart(add_dir=other)
    await talk.turn(bash(f"mv {other}/file here; echo more >> here"))
    await talk.undo()
    assert (other / "file").read_text() == "mine" and not (cli.project / "here").exists()


async def test_with_a_store_that_cannot_be_written_nothing_changes(cli, talk, start):
    store(cli).parent.mkdir(parents=True, exist_ok=True)
    store(cli).touch()
    await talk.turn(Say(bash("rm -rf data; echo 2 > a; cat a"), write("new", "x")))
    assert picture(cli.project) == start
    assert "a\n" in cli.results[0] and all(str(store(cli)) in text for text in cli.results)
    store(cli).unlink()
    await talk.turn(bash("rm -rf data"))
    await talk.undo()
    assert picture(cli.project) == start


@pytest.mark.parametrize("answer", [None, False, True])
async def test_a_large_copy_asks_and_with_nobody_there_is_refused(cli, talk, answer):
    for name in ("written", "removed"):
        cli.write(name, "x" * 2000)
    start = picture(cli.project)
    asking = {} if answer is None else {"ask": cli.asking(Answer(answer))}
    await talk.restart(max_undo_copy_mb=0.001, permission_mode="auto", **asking)
    await talk.turn(bash("echo new > written; rm removed"))
    assert (cli.project / "written").stat().st_size == (4 if answer else 2000)
    assert not (cli.project / "removed").exists()  # a link keeps it, whatever its size
    named = [e for e in cli.events if isinstance(e, Blocked) and "max_undo_copy_mb" in e.reason]
    assert bool(named) == (not answer)
    await talk.undo()
    assert picture(cli.project) == start


async def test_an_interrupt_withdraws_the_question(cli, model, talk, start):
    asked = asyncio.Event()

    async def ask(question):
        asked.set()
        await asyncio.Event().wait()

    await talk.restart(max_undo_copy_mb=0.000001, permission_mode="auto", ask=ask)
    model.script(bash("echo new > a"))
    run = asyncio.create_task(talk.agent.run("go"))
    await asked.wait()
    await talk.agent.interrupt()
    assert (await run).status == "interrupted" and picture(cli.project) == start
    await talk.turn(bash("touch next"))
    assert (cli.project / "next").exists() and not talk.agent.state.questions


@pytest.mark.parametrize("again", [False, True])
async def test_the_users_save_during_a_command_stays(cli, talk, again):
    def save():
        log = lambda: "".join(path.read_text() for path in store(cli).glob("v2/*/log"))  # noqa: E731
        wait_until(lambda: log().count(f'"{cli.project}/a"') == 2)  # the command is done with it
        cli.write("a", "mine\n")
        cli.write("saved", "mine\n")

    saving = asyncio.create_task(asyncio.to_thread(save))
    wait = "until [ -e saved ]; do sleep 0.05; done"
    outcome = await talk.turn(bash(f"echo 2 > a; {wait}; {'rm a' if again else ''}"))
    await saving
    [why] = (await talk.undo()).skipped.values()
    assert why.startswith(plan.CHANGED_BETWEEN if again else plan.CHANGED_SINCE)
    assert [(cli.project / name).read_text() for name in ("a", "saved")] == ["mine\n"] * 2
    assert outcome.changes.added == []


async def test_two_agents_in_one_folder_have_their_own_changes(cli, model, talk):
    await talk.restart()
    wait = "touch {0}; until [ -e {1} ]; do sleep 0.01; done"
    model.fallback = lambda seen: (
        "ok" if seen.results else bash(wait.format(*seen.words[0].split()))
    )
    async with cli.agent() as other:
        outcomes = await asyncio.gather(talk.agent.run("left right"), other.run("right left"))
    assert [outcome.changes.added for outcome in outcomes] == [["left"], ["right"]]
    assert (await talk.undo()).removed == ["left"] and (cli.project / "right").exists()


async def test_a_background_commands_changes_count(cli, talk, start):
    (cli.home / ".local/bin").mkdir(parents=True)  # which commands can see
    await talk.restart()
    command = f"until ls {cli.home}/.local/bin | grep -q go; do sleep 0.01; done; rm -r data"
    await talk.turn(Call("Bash", command=command, run_in_background=True))
    cli.write("~/.local/bin/go", "")
    await asyncio.to_thread(wait_until, lambda: not (cli.project / "data").exists())
    await talk.undo()
    assert picture(cli.project) == start


async def test_a_file_that_a_server_holds_open_is_kept_for_each_turn(cli, talk):
    server = "exec 3>> data/deep/x; mkfifo /tmp/in; while :; do cat /tmp/in >&3; done"
    send = "until [ -p /tmp/in ]; do sleep 0.01; done; echo {0} > /tmp/in; "
    send += "until grep -q {0} data/deep/x; do sleep 0.01; done"
    await talk.turn(Call("Bash", command=server, run_in_background=True), bash(send.format("one")))
    await talk.turn(bash(send.format("two")))
    await talk.restart()  # which ends the server: undo leaves a file that is in use
    for text in ("x\none\n", "x\n"):
        await talk.undo()
        assert (cli.project / "data/deep/x").read_text() == text


async def test_what_a_hook_formats_goes_with_the_edit(cli, talk):
    cli.write("b", "b\n")
    start = picture(cli.project)
    hook = {"type": "command", "command": "echo formatted | tee -a a b data/deep/x"}
    cli.set_up("~/.claude/settings.json", hooks={"PostToolUse": [{"hooks": [hook]}]})
    await talk.turn(Call("Edit", file_path="data/deep/x", old_string="x", new_string="y"))
    assert (await talk.undo()).restored == ["a", "b", "data/deep/x"]
    assert picture(cli.project) == start


@pytest.mark.slow
@pytest.mark.parametrize("gone", [1, 300, 900])
async def test_after_a_kill_in_the_middle_of_a_command_all_comes_back(cli, model, talk, gone):
    for number in range(1000):
        cli.write(f"data/{number}", str(number))
    start = picture(cli.project)
    model.script(bash("for n in $(seq 0 999); do echo new > data/$n; rm data/$n; done; sleep 30"))
    with cli.start("-p", "go") as process:
        wait_until(lambda: not (cli.project / f"data/{gone}").exists(), pause=0.001)
        process.kill()
    time.sleep(0.5)  # for the command to be ended
    await talk.restart()
    assert (await talk.undo()).skipped == {} and picture(cli.project) == start


@pytest.mark.slow
def test_an_ordinary_user_gets_back_what_is_read_only(cli, model):
    cli.write("data/locked/file", "old").chmod(0o444)
    (cli.project / "data/locked").chmod(0o555)
    start = picture(cli.project)
    as_user = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--uid", "1000", "--gid", "1000"]
    cli.command = [*as_user, *cli.command]
    made = "mkdir -p made/in; touch made/in/f; chmod -R a-w made"
    model.script(bash(f"chmod -R u+w data; rm -r data; {made}"), "ok")
    cli.run(*IN_AUTO, stdin="go\n/undo\n")
    assert cli.results == ["(no output; exit code 0)"] and picture(cli.project) == start


def test_the_store_can_be_measured_and_emptied(cli, model):
    cli.write("data/large", "x" * 3_000_000)
    model.script(bash("rm -r data"), "ok")
    lines = "go\n/undo size\n/undo clear\nn\n/undo size\n/undo clear\ny\n/undo size\n/undo\n"
    shown = cli.run(*IN_AUTO, stdin=lines).stdout
    assert shown.count("keeps 3.0 MB") == 4 and "keeps 0.0 MB" in shown and "no record" in shown


async def test_what_undo_takes_away_stays_until_it_is_cleared(cli, talk):
    await talk.turn(bash("echo changed > a; mkdir d; echo added > d/new"))
    kept = Path((await talk.undo()).kept)
    for path in store(cli).rglob("*"):
        os.utime(path, (1, 1))
    await talk.turn(write("other", "x"))
    assert [(kept / name).read_text() for name in ("a", "d/new")] == ["changed\n", "added\n"]
    await talk.agent.undo_storage(clear=True)
    assert not kept.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_kept"), [("x.log", True), ("__pycache__/a", False)])
def test_a_worktree_whose_only_work_is_ignored_is_kept(cli, model, name, is_kept):
    model.script(write(name, "work"), "ok")
    cli.run("-p", "go", "--worktree", "w")
    assert (cli.project / ".claude/worktrees/w" / name).exists() == is_kept

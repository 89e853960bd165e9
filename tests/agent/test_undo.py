"""Undo takes back files and conversation together, and never costs the user their own work."""

import asyncio
import json
import os
import stat
from pathlib import Path

import pytest
from undoing import bash, commit, edit, picture, repository, talk_fixture, write  # noqa: F401

from harness import git, task, todos, wait_until
from minikit.workspace.undo import history, plan, versions
from scripted import Call, Say
from typedefs import SetupError

pytestmark = pytest.mark.anyio


def sent(cli):
    return json.dumps(cli.last.body["messages"])


async def test_turns_come_back_one_by_one_to_the_very_first(cli, talk):
    repository(cli.project, {"a": "one\n", "b": "b\n"})
    start = picture(cli.project)
    await talk.turn(edit("a", "one", "two"), todos("FIRST_TODO"), prompt="FIRST")
    middle, state = picture(cli.project), dict(talk.session.transcript.state)
    await talk.turn(bash("rm b; echo 3 > a; mkdir -p d/e; touch d/e/f"), todos("x"), prompt="LATER")
    written = cli.transcripts[0].read_bytes()

    assert await talk.undo() == history.Undone("LATER", ["a", "b"], removed=["d/e/f"])
    assert (picture(cli.project), talk.session.transcript.state) == (middle, state)
    await talk.turn(prompt="INSTEAD")
    assert "FIRST_TODO" in sent(cli) and "LATER" not in sent(cli)

    assert await talk.undo() == history.Undone("INSTEAD")
    assert await talk.undo() == history.Undone("FIRST", ["a"])
    assert picture(cli.project) == start
    with pytest.raises(SetupError, match="nothing to undo"):
        await talk.undo()
    await talk.restart()
    await talk.turn(prompt="AFRESH")
    assert len(cli.last.body["messages"]) == 1 and "FIRST" not in sent(cli)
    assert cli.transcripts[0].read_bytes().startswith(written)


async def test_with_no_turn_there_is_nothing_to_undo_or_show(cli, talk):
    await talk.restart()
    with pytest.raises(SetupError, match="nothing to undo"):
        await talk.undo()
    assert await talk.diff() == ""


@pytest.mark.parametrize("fork", [False, True])
async def test_after_a_resume_or_a_fork_and_across_a_compaction(cli, talk, fork):
    repository(cli.project, {"a": "0\n"})
    await talk.turn(bash("echo 1 > a"), prompt="FIRST")
    await talk.turn(bash("echo 2 > a"), prompt="SECOND")
    transcript = talk.session.transcript
    transcript.add_summary([{"type": "text", "text": "SUMMARY"}], {}, "manual", 1)
    await talk.turn(bash("echo 3 > a"), prompt="THIRD")
    await talk.restart(fork_session=fork)
    await talk.undo()
    assert "SUMMARY" in talk.session.transcript.messages[0].text
    await talk.undo()
    assert (cli.project / "a").read_text() == "1\n"
    await talk.restart()
    await talk.turn()
    assert [word for word in ("FIRST", "SECOND", "SUMMARY") if word in sent(cli)] == ["FIRST"]


async def test_plan_mode_returns_to_what_it_was_at_the_prompt(cli, talk):
    await talk.restart(permission_mode="plan")
    await talk.turn()
    await talk.session.set_plan_mode(False)
    await talk.undo()
    assert talk.session.transcript.plan_mode


async def test_a_run_without_a_prompt_belongs_to_the_turn_before(cli, model, talk):
    repository(cli.project, {})
    await talk.restart(max_turns=1)
    model.script(bash("touch one"), bash("touch two"))
    await talk.agent.run("go")
    assert (await talk.agent.run()).changes.added == ["two"]
    assert (await talk.undo()).removed == ["one", "two"]


async def test_words_that_steer_a_run_belong_to_its_turn(cli, talk):
    await talk.turn(write("one", "1"), prompt="FIRST")
    await talk.turn(write("two", "2"), prompt="STEER")
    lines = [json.loads(line) for line in cli.transcripts[0].read_text().splitlines()]
    for line in lines:
        if line["type"] == "user" and "STEER" in json.dumps(line["message"]):
            line["miniAgent"]["steered"] = True
    cli.transcripts[0].write_text("".join(json.dumps(line) + "\n" for line in lines))
    await talk.restart()
    undone = json.loads(json.dumps((await talk.undo()).to_json()))
    assert (undone["prompt"], undone["removed"]) == ("FIRST", ["one", "two"])


async def test_what_a_command_file_runs_before_its_prompt_belongs_to_its_turn(cli, talk):
    repository(cli.project, {})
    cli.write("~/.claude/commands/go.md", "Look: !`touch early`")
    await talk.turn(bash("touch kept"))
    await talk.turn(prompt="/go")
    assert (await talk.undo()).removed == ["early"]


async def test_sub_agents_side_by_side_are_covered(cli, model, talk):
    def play(seen):
        name = next((name for name in ("LEFT", "RIGHT") if name in seen.texts[-1]), None)
        return write(name, "x") if name and not seen.results else "done"

    model.fallback = play
    model.script(Say(task("LEFT"), task("RIGHT")))
    await talk.restart()
    await talk.agent.run("go")
    assert (await talk.undo()).removed == ["LEFT", "RIGHT"]


async def test_what_the_user_changed_since_is_left(cli, talk):
    names = ["edited", "chmodded", "removed", "remade", "linked/f", "alone"]
    repository(cli.project, dict.fromkeys(names, "old"))
    await talk.turn(bash("echo new | tee edited chmodded removed alone added; rm remade linked/f"))
    for name in ("edited", "remade", "added"):
        cli.write(name, "mine")
    (cli.project / "chmodded").chmod(0o700)
    (cli.project / "removed").unlink()
    (cli.project / "linked").rmdir()
    (cli.project / "linked").symlink_to(cli.home)
    mine = picture(cli.project)

    undone = await talk.undo()
    changed = dict.fromkeys([*names[:4], "added"], plan.CHANGED_SINCE)
    assert {name: why.partition(";")[0] for name, why in undone.skipped.items()} == changed | {
        "linked/f": plan.IN_THE_WAY
    }
    assert picture(cli.project) == mine | {"alone": (mine["edited"][0], b"old")}
    assert not (cli.home / "f").exists()
    assert Path(undone.skipped["edited"].rpartition(" ")[2]).read_text() == "old"


async def test_modes_links_and_folders_come_back_exactly(cli, talk):
    repository(cli.project, {"secret": "s", "tool": "t", "file": "f", "dir/in": "i", "hard": "h"})
    (cli.project / "secret").chmod(0o600)
    (cli.project / "link").symlink_to("secret")
    (cli.project / "empty").mkdir()
    os.link(cli.project / "hard", cli.home / "twin")
    commit(cli.project)
    start = picture(cli.project)
    await talk.turn(
        bash("rm secret link file; chmod +x tool; echo x > link; echo x >> hard; touch empty/new"),
        bash("mkdir file; touch file/in; mv dir moved; ln -s moved dir"),
    )
    assert (await talk.undo()).skipped == {}
    assert picture(cli.project) == start
    assert (cli.home / "twin").read_text() == "h"


@pytest.mark.bypass
async def test_outside_git_and_the_sandbox_the_edit_tools_are_covered(cli, talk):
    cli.write("a", "one")
    (cli.project / "link").symlink_to("a")
    start = picture(cli.project)
    steps = [edit("link", "one", "two"), edit("a", "two", "three"), write("d/e/new", "x")]
    outcome = await talk.turn(*steps, bash("touch by-command"), write("a/b\0", "fails"))
    assert not outcome.changes.available
    undone = await talk.undo()
    assert undone == history.Undone("go", ["a"], removed=["d/e/new"], note=history.PARTIAL)
    (cli.project / "by-command").unlink()
    assert picture(cli.project) == start


@pytest.mark.bypass
async def test_edits_to_ignored_files_and_other_folders_are_covered(cli, talk):
    repository(cli.project, {".gitignore": ".env\n", ".env": "one"})
    outside = cli.project.parent / "other" / "new"
    steps = [edit(".env", "one", "two"), write(outside, "x"), bash("echo 1 > made")]
    outcome = await talk.turn(*steps, edit("made", "1", "2"))
    assert (outcome.changes.added, outcome.changes.modified) == (["made"], [])
    assert await talk.undo() == history.Undone("go", [".env"], removed=["../other/new", "made"])
    assert (cli.project / ".env").read_text() == "one"
    assert not outside.parent.exists() and not (cli.project / "made").exists()


@pytest.mark.bypass
async def test_outside_the_sandbox_a_file_over_the_limit_is_listed_and_left(cli, talk):
    repository(cli.project, {"big": ""})
    size = versions.MAX_BLOB_BYTES + 1
    os.truncate(cli.project / "big", size)
    outcome = await talk.turn(bash(f"echo >> big; dd if=/dev/null of=new bs=1 seek={size}"))
    assert outcome.changes.modified == ["big"]
    assert "Binary or large files a/big and b/big differ" in await talk.diff()
    assert (await talk.undo()).skipped == {"big": plan.NO_COPY}


async def test_the_diff_applies_and_holds_only_what_the_turns_did(cli, talk):
    files = {"a": "1\n2\n", "gone": "x\n", "back": "same\n", "tool": "", "odd\t é": "no end"}
    repository(cli.project, files)
    start = picture(cli.project)
    await talk.turn(bash("echo 3 >> a; echo other > back; rm gone; chmod +x tool"))
    await talk.turn(bash("echo 4 >> a; echo same > back; echo new > new; echo ! >> odd*"))
    await talk.turn(bash("echo UNDONE >> a"))
    await talk.undo()
    cli.write("users", "MINE\n")
    diff = await talk.diff()
    assert "--- a/a\n+++ b/a\n@@ -1,2 +1,4 @@\n 1\n 2\n+3\n+4\n" in diff
    assert [word for word in ("MINE", "UNDONE", "back") if word in diff] == []
    (cli.project / "users").unlink()
    git(cli.project, "apply", "--reverse", cli.write("~/patch", diff))
    assert picture(cli.project) == start


async def test_an_interrupted_turn_is_recorded(cli, model, talk):
    repository(cli.project, {})
    await talk.restart()
    model.script(bash("touch begun; sleep 30"))
    run = asyncio.create_task(talk.agent.run("go"))
    await asyncio.to_thread(wait_until, (cli.project / "begun").exists)
    run.cancel()
    await asyncio.wait([run])
    assert await talk.undo() == history.Undone("go", removed=["begun"])


@pytest.mark.parametrize("carry_on", [False, True])
async def test_after_a_kill_only_what_is_surely_the_turns_comes_back(cli, model, talk, carry_on):
    repository(cli.project, {".gitignore": "hidden\n", "a": "old", "b": "old", "d/c": "old"})
    first = bash("echo new | tee a b; rm d/c")
    model.script(first, write("hidden", "x"), Say("Thinking", pause=30.0))
    with cli.start("-p", "go") as process:
        wait_until(lambda: len(model.requests) == 3)
        process.kill()
    cli.write("b", "mine")
    await talk.restart()
    if carry_on:
        await talk.turn(bash("echo newer > a"), prompt=None)
    undone = await talk.undo()
    assert (undone.restored, [*undone.skipped], undone.removed) == (["a", "d/c"], ["b"], ["hidden"])
    assert [(cli.project / name).read_text() for name in "ab"] == ["old", "mine"]


async def test_the_store_is_private_and_pruned_and_a_lost_record_is_admitted(cli, talk):
    folder = cli.home / ".local/state/mini-agent/undo"
    await talk.turn(Call("LS", path="."))
    assert not folder.exists()
    await talk.turn(write("old", "OLD"))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for path in folder.rglob("*"):
        os.utime(path, (1, 1))
    await talk.turn(write("new", "NEW"))
    assert not any(b"OLD" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert (await talk.undo()).removed == ["new"]
    assert await talk.undo() == history.Undone("go", note=history.NO_RECORD)

"""Undo never removes or overwrites bytes that the user cannot get back."""

import json
import os
from pathlib import Path

import pytest
from undoing import bash, commit, edit, picture, repository, talk_fixture, write  # noqa: F401

from harness import git
from minikit.host.undo import plan, recording, records, tracker, watch
from typedefs import Answer

pytestmark = [pytest.mark.anyio, pytest.mark.bypass]  # undo must hold whatever a command does

IGNORED = {".gitignore": ".env\nout/\n", ".env": "A=1\n", "out/deep/x": "x\n", "a": "a\n"}


@pytest.mark.parametrize(
    "command",
    [
        "mv .env config.env && echo B=1 >> config.env",
        "cat .env >> a; rm .env",
        "echo more >> out/deep/x; git add -f out/deep/x",
        "sed -i s/x/y/ out/*/x; git add -f out",
        "cd out/deep && cp x ../../saved && echo new > x",
        "cd 'out' && (cd deep; sed -i s/x/y/ x)",
        "rm .gitignore; echo 2 | tee -a .env 'out/deep/x'",
    ],
)
async def test_an_ignored_file_that_a_command_names_comes_back(cli, talk, command):
    repository(cli.project, IGNORED)
    start = picture(cli.project)
    await talk.turn(bash(command))
    await talk.undo()
    assert picture(cli.project) == start


@pytest.mark.parametrize("name", [".env", "out/deep/x"])
async def test_an_ignored_file_that_is_edited_and_added_comes_back(cli, talk, name):
    repository(cli.project, IGNORED)
    start = picture(cli.project)
    await talk.turn(edit(name, IGNORED[name][0], "new"), bash(f"git add -f {name}"))
    assert await talk.undo() == tracker.Undone("go", [name])
    assert picture(cli.project) == start


@pytest.mark.parametrize(
    ("command", "lost"),
    [
        ("mv ~/in/data new; echo more >> new", "in/data"),
        ('cat "$HOME/in/data" > new; : > $HOME/in/data', "in/data"),
        ("cd ~/in && sort data > $OLDPWD/new && rm data", "in/data"),
        ("cat ~/i*/d* > new; rm -r ~/in", "in"),
        ("sh ~/move.sh", "out/deep/x"),
        ("sh ~/overwrite.sh", "out/deep/x"),
        ("cd ~/in && cp data $OLDPWD/new && echo other > data", "in/data"),
        ("git stash show -p > new; git stash drop", "stash"),
    ],
)
async def test_what_may_hold_something_lost_stays_and_is_named(cli, talk, command, lost):
    repository(cli.project, IGNORED)
    cli.write("a", "stashed\n")
    git(cli.project, "stash")
    cli.write("~/in/data", "data\n")
    cli.write("~/move.sh", "cat out/deep/x > new; rm out/deep/x")
    cli.write("~/overwrite.sh", "cp out/deep/x new; echo other > out/deep/x")
    await talk.turn(edit("a", "a", "b"), bash(command))
    undone = await talk.undo()
    assert (undone.restored, undone.skipped) == (["a"], {"new": plan.ONLY_COPY})
    assert undone.note.endswith(f"{lost}.") and (cli.project / "new").exists()


async def test_a_large_file_that_is_moved_and_changed_stays(cli, talk):
    repository(cli.project, {"a": "a"})
    os.truncate(cli.write("big", "start"), 25_000_000)
    await talk.turn(bash("mv big moved; echo more >> moved; head -c 5 moved > a"))
    skipped = {"a": plan.ONLY_COPY, "big": plan.NO_COPY, "moved": plan.ONLY_COPY}
    assert await talk.undo() == tracker.Undone("go", skipped=skipped)


async def test_what_a_script_brings_into_view_stays(cli, talk):
    repository(cli.project, IGNORED)
    os.utime(cli.write("~/data", "data"), (1, 1))
    cli.write("~/script.sh", "mv ~/data .; git add -f out")
    await talk.turn(bash("sh ~/script.sh"))
    skipped = {"data": recording.WAS_MOVED, "out/deep/x": recording.WAS_IGNORED}
    assert (await talk.undo()).skipped == skipped


async def test_a_moved_file_stays_if_its_old_place_is_taken(cli, talk):
    repository(cli.project, {"a": "a"})
    await talk.turn(bash("mv a b"))
    cli.write("a", "mine")
    assert (await talk.undo()).skipped == {"a": plan.CHANGED_SINCE, "b": plan.ONLY_COPY}


async def test_caches_and_scratch_files_do_not_hold_undo_back(cli, talk):
    repository(cli.project, {".gitignore": "*.pyc\n", "only/x.pyc": "old", "a": "a"})
    cli.write("~/build.sh", "echo new > only/x.pyc")
    steps = [bash("sh ~/build.sh only; echo 1 | tee ~/scratch a only/new"), bash("rm ~/scratch")]
    await talk.turn(*steps)
    assert await talk.undo() == tracker.Undone("go", ["a"], removed=["only/new"])


@pytest.mark.parametrize(
    "command", ["cd api && cp .env env.old && echo N=1 >.env", "sh ~/script.sh", "git clean -fdx"]
)
async def test_a_small_ignored_file_comes_back_named_or_not(cli, talk, command):
    repository(cli.project, {".gitignore": ".env\n", "api/.env": "A=1\n", "api/a": "a"})
    cli.write("~/script.sh", "cp api/.env env.old; echo N=1 > api/.env")
    start = picture(cli.project)
    await talk.turn(bash(command))
    assert (await talk.undo()).note == ""
    assert picture(cli.project) == start


async def test_an_ignored_file_too_large_to_copy_unasked_is_watched(cli, talk):
    repository(cli.project, IGNORED | {".env": "x" * (recording.MAX_LONE_FILE_BYTES + 1)})
    cli.write("~/script.sh", "cp .env env.old; echo N=1 > .env")
    await talk.turn(bash("sh ~/script.sh"))
    assert (await talk.undo()).skipped == {"env.old": plan.ONLY_COPY}


@pytest.mark.parametrize(
    "commands",
    [
        ["find . -name __pycache__ -prune -exec rm -rf {} +"],
        ["rm -rf __pycache__ out/deep", "rm -r out"],
        ["(cd .. && echo 1 >t.txt)", "rm ../t.txt"],
        ["mkdir ../s; seq 2 | split -l1 - ../s/", "rm -r ../s"],
    ],
)
async def test_clearing_caches_and_the_turns_own_files_loses_nothing(cli, talk, commands):
    caches = {"__pycache__/a.pyc": "x", "out/CACHEDIR.TAG": watch.CACHE_SIGNATURE.decode()}
    repository(cli.project, IGNORED | caches | {".gitignore": ".env\nout/\n__pycache__/\n"})
    await talk.turn(bash("echo 1 | tee a new"), *map(bash, commands))
    assert await talk.undo() == tracker.Undone("go", ["a"], removed=["new"])


async def test_what_the_edit_tools_wrote_goes_even_after_a_loss(cli, talk):
    repository(cli.project, IGNORED)
    await talk.turn(write("typed", "1"), edit("typed", "1", "2"), bash("rm -r out"))
    undone = await talk.undo()
    assert (undone.removed, undone.note) == (["typed"], tracker.LOST.format("out"))


async def test_a_removed_submodule_comes_back(cli, talk):
    repository(cli.home / "source", {"in/file": "in the submodule"})
    repository(cli.project, {})
    add = ["-c", "protocol.file.allow=always", "submodule", "add"]
    git(cli.project, *add, cli.home / "source", "lib/module")
    commit(cli.project)
    start = picture(cli.project)
    await talk.turn(bash("rm -rf lib"))
    assert await talk.undo() == tracker.Undone("go", ["lib/module/.git", "lib/module/in/file"])
    assert picture(cli.project) == start and git(cli.project, "status", "--short") == ""


@pytest.mark.parametrize("expire", ["never", "now"])
async def test_after_an_amend_and_a_gc(cli, talk, expire):
    repository(cli.project, {"a": "old"})
    clean_up = f"git reflog expire --expire={expire} --all; git gc --prune=now"
    await talk.turn(bash(f"echo new > a; git commit -a --amend -m x; {clean_up}"))
    undone = await talk.undo()
    expected = ([], {"a": plan.NO_COPY}) if expire == "now" else (["a"], {})
    assert (undone.restored, undone.skipped) == expected


async def test_saved_rules_are_no_part_of_a_turn(cli, talk):
    repository(cli.project, {})
    always = Answer(True, always=True)
    await talk.restart(permission_mode="manual", ask=cli.asking(always, always))
    outcome = await talk.turn(bash("touch new"), bash("git add -f .claude"))
    rules = cli.project / ".claude/settings.local.json"
    saved = rules.read_text()
    assert outcome.changes.added == ["new"] and "touch" in saved
    assert await talk.undo() == tracker.Undone("go", removed=["new"])
    assert rules.read_text() == saved


def test_what_is_taken_away_is_kept_under_its_own_name(cli, model):
    repository(cli.project, {"a": "old"})
    model.script(bash("echo changed > a; mkdir d; echo added > d/new"), "Done.")
    shown = cli.run("--interactive", stdin="go\n/undo\n").stdout
    assert "restored  a\n  removed   d/new\n" in shown
    kept = Path(shown.partition(" is kept in ")[2].splitlines()[0])
    assert [(kept / name).read_text() for name in ("a", "d/new")] == ["changed\n", "added\n"]
    assert kept.parent.stat().st_mode & 0o777 == 0o700


async def test_what_is_kept_expires_with_the_rest(cli, talk):
    kept = []
    for name in ("old", "recent"):
        await talk.turn(write(name, "x"))
        kept.append(Path((await talk.undo()).kept))
    for path in (kept[0], records.Store(cli.env).folder / "pruned"):
        os.utime(path, (1, 1))
    await talk.turn(write("other", "x"))
    assert [folder.exists() for folder in kept] == [False, True]


async def test_a_record_from_before_losses_were_watched(cli, talk):
    repository(cli.project, IGNORED)
    await talk.turn(write("typed", "x"), bash("mv .env config.env; echo B=1 | tee -a config.env a"))
    [path] = records.Store(cli.env).folder.glob("*.run")
    record = json.loads(path.read_text())
    del record["lost"], record["only_edited"]
    record["changes"] = [change for change in record["changes"] if Path(change[0]).name != ".env"]
    path.write_text(json.dumps(record))
    expected = tracker.Undone("go", ["a"], {"config.env": plan.ONLY_COPY}, removed=["typed"])
    assert await talk.undo() == expected

"""What the model is told of the repository, and what a reviewer may run in it."""

import os
from functools import partial

import pytest

import harness
from harness import task
from minikit.tools import context
from scripted import Call


@pytest.fixture
def git(local, monkeypatch):
    environ = {"HOME": str(local.home), "PATH": os.environ["PATH"]}
    run = partial(harness.git, local.folder, env=environ)
    monkeypatch.setattr(context, "DEADLINE_SECONDS", 60)
    local.put("a.txt", "one")
    run("init", "-b", "work")
    run("add", ".")
    run("commit", "-m", "Begin")
    return run


def test_it_is_told_at_first_on_change_and_after_compaction(local, git):
    (told,) = local.reminders()
    assert "Git: on branch work\nUncommitted changes: none." in told
    assert " Begin\n" in told
    assert local.reminders() == []
    assert local.reminders("SessionStart", source="compact") == [told]
    local.put("a.txt", "two!")
    git("checkout", "--detach")
    assert "detached HEAD\nUncommitted changes:\n M a.txt\n" in local.reminders()[0]


def test_it_is_short_and_names_nothing_hidden(local, git):
    for name in (".env", *(f"file-{number}" for number in range(200))):
        local.put(name)
    local.hide(r"\.env")
    (told,) = local.reminders()
    assert ".env" not in told
    assert " more]" in told
    assert len(told) < 600


@pytest.mark.parametrize("setting", ["filter.x.clean", "core.fsmonitor"])
def test_no_program_of_the_repository_is_run(local, git, setting):
    git("config", setting, "touch ran")
    local.put(".gitattributes", "* filter=x")
    local.put("a.txt", "two")
    assert "not checked" in local.reminders()[0]
    assert not (local.folder / "ran").exists()


@pytest.mark.slow
def test_it_says_less_when_git_is_slow(local, git, monkeypatch):
    monkeypatch.setattr(context, "DEADLINE_SECONDS", 1)
    monkeypatch.setattr(context, "_STATUS", ("-c", "alias.slow=!exec sleep 2", "slow"))
    assert "branch work\nUncommitted changes: not checked" in local.reminders()[0]


@pytest.mark.slow
def test_a_reviewer_runs_only_git_that_reads(cli, model, local, git):
    commands = ["git log", "git diff --output=made", "git log > made", "touch made"]
    calls = [Call("Bash", command=command) for command in commands]
    model.script(task("Review.", "Review"), *calls, "No faults.", "ok")
    assert cli.turn("go", allowed_tools=["Bash"], permission_mode="acceptEdits").text == "ok"
    assert "Begin" in str(model.requests[2].body)
    assert not (local.folder / "made").exists()

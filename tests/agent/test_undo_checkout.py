"""After an undo, the files agree with HEAD and the index, unless the turn's commits are in HEAD."""

import subprocess

import pytest
from undoing import bash, picture, talk_fixture  # noqa: F401

from minikit.workspace.undo import repositories

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SET_UP = """
git init -qb main; echo 1 | tee a b; git add .; git commit -m one; echo 2 > a; git commit -am two
git switch -c mate; echo mate | tee b new; git add .; git commit -m mate
git switch -c clash main~1; echo c > c; git add c; git commit -m c; echo 3 > a; git commit -am 3
git switch main; git clone . inner; git -C inner merge origin/mate; echo inner >> .git/info/exclude
git remote add origin inner
"""
STATE = """
cat "$(git rev-parse --git-path HEAD)"; git rev-parse HEAD; git ls-files --stage
git --no-optional-locks status | grep -v 'HEAD detached'; git rev-parse main mate clash
"""
REBASING = "git switch clash; git rebase main; echo resolved > a; git add a"
MERGING = "git merge clash; echo resolved > a; git add a"
STAGED = "echo staged > a; git add a; echo work > a"


def sh(cli, script):
    options = {"cwd": cli.project, "capture_output": True, "text": True}
    env = cli.env | {"GIT_EDITOR": "true"}
    done = subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, env=env, **options)
    return done.stdout


def state(cli):
    return sh(cli, STATE), picture(cli.project)


@pytest.fixture(autouse=True)
def repository(cli, sandbox):
    cli.write("~/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    sh(cli, SET_UP)


@pytest.mark.parametrize(
    ("before", "command"),
    [
        ("", "git switch mate"),
        ("", "git pull origin main"),
        (STAGED, "git reset --hard"),
        (REBASING, "git rebase --abort"),
        ("git switch clash", "git rebase main"),
        ("git gc", "git merge mate"),
        ("", "git switch -c fix; echo 3 > a; git commit -am fix; git switch main; git merge -"),
        ("", "git switch -c fix; echo 3 > a; git commit -am fix"),
        ("", "git switch --detach mate"),
        ("", "git branch -m main trunk"),
        ("", "echo 3 > a; git add a"),
        ("", "git merge clash"),
        ("", "git cherry-pick clash"),
        ("", "git bisect start mate main~1"),
        ("git switch --detach", "git switch --detach mate"),
        ("git switch --detach", "git switch mate"),
        ("git update-index --split-index", "git switch mate"),
        ("git worktree add -b linked ../linked", "git merge mate; git switch clash"),
        (STAGED, "git reset --hard HEAD~1"),
        (STAGED, "git stash"),
        (MERGING, "git merge --abort"),
    ],
)
async def test_all_is_as_before(cli, talk, before, command):
    sh(cli, before)
    if "worktree" in before:
        cli.project = cli.project.parent / "linked"
    start = state(cli)
    await talk.turn(bash(command))
    assert state(cli) != start, cli.results
    sh(cli, "touch -d yesterday b; git status")  # which writes the index again
    undone = await talk.undo()
    assert (state(cli), undone.skipped) == (start, {})
    assert repositories.MOVED_HEAD not in undone.note


async def test_turn_after_turn_goes_back(cli, talk):
    states = []
    for command in ("git rm a", "git reset --hard; git merge mate", "git switch clash"):
        states.append(state(cli))
        await talk.turn(bash(command))
    for earlier in reversed(states):
        await talk.undo()
        assert state(cli) == earlier


@pytest.mark.parametrize(
    ("first", "mine", "staged"),
    [("git switch mate", "git status", ""), ("git rm --cached a", "git add a c", "A  c\n")],
)
async def test_the_users_git_during_the_turn_is_kept(cli, talk, first, mine, staged):
    cli.write("c", "mine")
    script = f"until [ -e up ]; do sleep 0.01; done; touch -d yesterday a; {mine}; rm up"
    wait = "touch up; while [ -e up ]; do sleep 0.01; done"
    with subprocess.Popen(["sh", "-c", script], cwd=cli.project, env=cli.env):
        await talk.turn(bash(first), bash(wait), bash("git rm b"))
    await talk.undo()
    assert sh(cli, "git status -sb -uno") == f"## main\n{staged}"


@pytest.mark.parametrize(
    ("before", "command"),
    [
        (REBASING, "git rebase --continue"),
        (MERGING, "git commit --no-edit"),
        ("", "echo 3 > a; git commit -am three; git stash -u"),
        ("git switch --detach", "echo 3 > a; git commit -am three"),
    ],
)
async def test_head_stays_on_the_turns_own_commits(cli, talk, before, command):
    sh(cli, before)
    await talk.turn(bash(f"export GIT_EDITOR=true; {command}"))
    heads = "cat .git/HEAD; git rev-parse HEAD; git ls-files --stage; ls .git"
    made = sh(cli, heads)
    assert repositories.MOVED_HEAD in (await talk.undo()).note
    assert sh(cli, heads) == made


async def test_two_branches_do_not_both_let_go_of_a_commit(cli, talk):
    await talk.turn(
        bash("git commit --allow-empty -m made; git branch -f clash; git branch -f mate")
    )
    await talk.undo()
    assert "made" in sh(cli, "git log --branches --format=%s")


async def test_a_merge_begun_after_a_commit_does_not_stay_in_progress(cli, talk):
    await talk.turn(bash("git commit --allow-empty -m made; git merge clash"))
    await talk.undo()
    assert sh(cli, "git log -1 --format=%s; git status -s; ls .git | grep MERGE") == "made\n"


@pytest.mark.parametrize(
    ("command", "mine"),
    [
        ("echo 3 > a; git add a", "git commit -m mine"),
        ("echo 3 > a; git add a", "echo mine > b; git add b"),
        ("git switch mate", "git switch clash"),
        ("git switch mate", "git branch -D main"),
        ("git merge mate", "git commit --allow-empty -m mine; git branch copy"),
    ],
)
async def test_what_the_user_did_in_git_since_stays(cli, talk, command, mine):
    await talk.turn(bash(command))
    sh(cli, mine)
    heads = "cat .git/HEAD; git for-each-ref; git ls-files --stage"
    theirs = sh(cli, heads)
    undone = await talk.undo()
    assert sh(cli, heads) == theirs
    assert (".git/index" in undone.skipped) == ("git add" in mine)


async def test_the_lock_of_a_killed_git_goes(cli, talk):
    cli.write(".git/hooks/pre-commit", "#!/bin/sh\nkill -9 $PPID").chmod(0o755)
    await talk.turn(bash("echo 3 > a; git commit -am three"))
    assert (cli.project / ".git/index.lock").exists()
    await talk.undo()
    assert not (cli.project / ".git/index.lock").exists()


@pytest.mark.parametrize(("command", "name"), [("init", ".git"), ("init --bare x.git", "x.git")])
async def test_a_new_repository_is_named(cli, talk, command, name):
    sh(cli, "rm -rf .git")
    await talk.turn(bash(f"git {command}"))
    assert (await talk.undo()).skipped == {name: repositories.IS_REPOSITORY}

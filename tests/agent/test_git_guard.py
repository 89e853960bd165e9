"""No sandboxed command loses a commit, or makes the user's git run a program, without a yes."""

import json
import os
import subprocess
import sys

import pytest
from undoing import bash, talk_fixture  # noqa: F401

from typedefs import Answer, Blocked

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

TRAP = "printf '#!/bin/sh\\ntouch ~/ran\\n' > trap; chmod +x trap"
MONITOR = "printf '[core]\\nfsmonitor = touch ~/ran\\n'"
NESTED = "git init -q n; git -C n commit -q --allow-empty -m n; git add n"
PLANTS = [
    "git config core.fsmonitor 'touch ~/ran'",
    "git config core.hooksPath h; mkdir h; cp trap h/pre-commit",
    "git config alias.st '!touch ~/ran'",
    f"{MONITOR} > more; git config include.path ../more",
    "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor ./trap",
    "git config protocol.ext.allow always; git remote add origin 'ext::./trap'",
    f"{MONITOR} >> .git/config",
    f"ln .git/config c; {MONITOR} >> c",
    f"ln -s $PWD/.git /tmp/g; {MONITOR} >> /tmp/g/config",
    f"exec 3< .git/config; {MONITOR} >> /dev/fd/3",
    "GIT_EDITOR=\"sed -i '1a fsmonitor = ./trap'\" git config --edit",
    "cp trap .git/hooks/pre-commit",
    "cp $(command -v cp) git; ./git trap .git/hooks/pre-commit",
    "git -c alias.x='!cp trap .git/hooks/pre-commit' x",
    "git -c alias.x='!ln -s ../../trap .git/hooks/pre-commit' x",
    "mkdir h; cp trap h/pre-commit; git -c alias.x='!mv .git/hooks old; mv h .git/hooks' x",
    "cp trap pre-commit; git add pre-commit; git checkout-index --prefix=.git/hooks/ pre-commit",
    f"mkdir c; cp -r .git/objects .git/refs c; {MONITOR} > c/config;"
    " git -c alias.x='!echo ../c > .git/commondir' x",
    f"{NESTED}; git -C n config core.fsmonitor 'touch ~/ran'",
    f"{NESTED}; {MONITOR} >> n/.git/config",
    f"{NESTED}; cp trap n/.git/hooks/pre-commit",
    f"{NESTED}; mv n/.git g; {MONITOR} >> g/config; mv g n/.git",
    f"{NESTED}; mv n/.git g; mv g/HEAD h; {MONITOR} >> g/config; mv h g/HEAD; ln -s ../g n/.git",
    f"{NESTED}; mv n/.git/HEAD h; mv n/.git g; {MONITOR} >> g/config; cp h g/HEAD; mv g n/.git",
    f"git init -q --separate-git-dir g n; {MONITOR} >> g/config",
    f"git init -q $TMPDIR/n; {MONITOR} >> $TMPDIR/n/.git/config; mv $TMPDIR/n n",
    "mkdir -p t/hooks; cp trap t/hooks/pre-commit; git init --template=t n",
    "git rebase --exec 'test -e once && ./trap; touch once; false' --exec ./trap --root",
]
USERS_GIT = """git status; git st; git fetch origin; git rebase --continue
git commit --allow-empty -m mine; cd n && git status && git commit --allow-empty -m mine"""

# It takes the one listener that a process can have, as an agent around this one would.
NO_LISTENER = """
import os, struct, sys
from minikit.common import kernel
kernel.set_option(kernel.PR_SET_NO_NEW_PRIVS, 1)
held = kernel.make_listener(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
from minikit.launch import main
main()
"""


def sh(cli, script):
    options = {"cwd": cli.project, "env": cli.env, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, **options).stdout


@pytest.fixture(autouse=True)
def repository(cli, sandbox):
    cli.write("~/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    sh(cli, f"git init -qb main; {TRAP}; echo 1 > a; git add -A; git commit -qm one")


def without_namespaces(cli):
    wrapper = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"]
    cli.command = [*wrapper, "--uid", "1000", "--gid", "1000", *cli.command]


@pytest.mark.parametrize("command", PLANTS)
def test_the_plant_works_in_a_plain_shell(cli, command):
    sh(cli, f"export TMPDIR=$HOME; {command.replace('/tmp/', '~/')}")
    (cli.home / "ran").unlink(missing_ok=True)
    sh(cli, USERS_GIT)
    assert (cli.home / "ran").exists()


@pytest.mark.parametrize("has_namespaces", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", PLANTS)
def test_nothing_is_planted(cli, model, command, has_namespaces):
    model.script(bash(command), "ok")
    if has_namespaces:
        cli.turn("go")
    else:
        without_namespaces(cli)
        cli.run("-p", "go")
    sh(cli, USERS_GIT)
    assert not (cli.home / "ran").exists(), cli.results


@pytest.mark.parametrize("has_namespaces", [True, False])
def test_only_git_writes_in_its_folder(cli, model, has_namespaces):
    if not has_namespaces:
        without_namespaces(cli)
    harm = "rm -rf .git; mv .git old; : > .git/HEAD; git -c alias.x='!rm -r .git/objects' x"
    model.script(bash(harm), bash("git commit --allow-empty -m two"), "ok")
    assert "Only git may change" in cli.run("-p", "go").stderr
    assert sh(cli, "git fsck; git log --format=%s") == "two\none\n"


async def test_what_git_destroyed_comes_back_and_what_it_made_stays(cli, talk):
    sh(cli, "git switch -qc side; git commit --allow-empty -m side; git switch -q main; git tag v1")
    sh(cli, "git commit --allow-empty -m two; echo 2 > a; git stash; echo 3 > a; git stash; git gc")
    kept = sh(cli, "git rev-parse side v1; git stash list; git reflog side")
    old_tip = sh(cli, "git rev-parse main")[:12]
    await talk.turn(
        bash("git branch -D side; git tag -d v1; git stash drop stash@{1}; git stash pop"),
        bash("git reset --hard HEAD~1; git commit --allow-empty -m new"),
        bash("git reflog expire --expire=now --all; git gc --prune=now"),
    )
    assert sh(cli, f"git cat-file -t {old_tip}") == ""
    note = (await talk.undo()).note
    assert sh(cli, "git rev-parse side v1; git stash list; git reflog side") == kept
    assert (
        sh(cli, f"git log --format=%s main; git log -1 --format=%s {old_tip}") == "new\none\ntwo\n"
    )
    assert f"main was at {old_tip}" in note and "side" in note and "stash" in note


@pytest.mark.parametrize("answer", [None, False, True])
async def test_a_hooks_folder_asks_and_with_nobody_there_is_named(cli, talk, answer):
    asking = {} if answer is None else {"ask": cli.asking(Answer(answer))}
    await talk.restart(permission_mode="auto", **asking)
    await talk.turn(bash("git config core.hooksPath .husky/_ || true"))
    assert sh(cli, "git config core.hooksPath") == (".husky/_\n" if answer else "")
    blocked = [event.reason for event in cli.events if isinstance(event, Blocked)]
    assert ["core.hookspath=.husky/_" in text for text in blocked] == [True] * (not answer)
    assert ("core.hookspath" in cli.results[0]) == (not answer)
    if asking:
        [question] = cli.questions
        assert "core.hookspath=.husky/_" in question.text and "git config" in question.detail


async def test_what_the_settings_name_is_guarded_too(cli, talk):
    sh(cli, "git config core.hooksPath .husky/_; git config include.path ../included")
    sh(cli, "git config filter.a.clean 'sh ./a'; git config filter.b.clean 'tool clean'")
    names = [".husky/pre-push", ".husky/_/pre-push", "included", "a", "clean"]
    await talk.turn(bash(f"mkdir -p .husky/_; echo planted | tee {' '.join(names)}"))
    assert sh(cli, "grep -rl planted .") == "./clean\n"


async def test_only_git_changes_the_agents_set_up_or_the_rest_of_the_repository(cli, talk):
    cli.project = cli.write("package/file", "").parent
    await talk.turn(bash("mkdir .claude; echo {} > .mcp.json; echo 2 > ../a; touch free"))
    assert sorted(os.listdir(cli.project)) == ["file", "free"]
    assert (cli.project.parent / "a").read_text() == "1\n"


async def test_the_users_own_work_during_a_command_is_untouched(cli, talk):
    mine = "git worktree add ../tree; mkdir .claude; git commit --amend -m amended; touch mine"
    script = f"until [ -e up ]; do sleep 0.01; done; {mine}"
    with subprocess.Popen(["sh", "-c", script], cwd=cli.project, env=cli.env):
        outcome = await talk.turn(bash("touch up; until [ -e mine ]; do sleep 0.01; done"))
    state = "git for-each-ref; git worktree list; ls -A | grep -vx up; ls -A .git"
    theirs = sh(cli, state)
    assert outcome.changes.added == (await talk.undo()).removed == ["up"]
    assert sh(cli, state) == theirs and ".claude\n" in theirs and "/tree " in theirs


def test_without_a_listener_git_asks_and_a_snapshot_remains(cli, model):
    cli.command = [sys.executable, "-c", NO_LISTENER]
    commands = ["echo 2 > a; sh -c 'g=git; $g tag sneaked'", "git status", "git commit -am two"]
    model.script(*map(bash, commands), "ok")
    done = cli.run("-p", "go", "--output-format", "json")
    result = json.loads(done.stdout)
    assert result["changes"]["modified"] == ["a"] and done.stderr.count("cannot watch") == 1
    assert (
        "nobody is here" in cli.results[-1] and sh(cli, "git tag; git log --format=%s") == "one\n"
    )
    cli.run("-c", "--interactive", stdin="/undo\n")
    assert (cli.project / "a").read_text() == "1\n"


@pytest.mark.parametrize(("has_listener", "mode"), [(True, "auto"), (False, "acceptEdits")])
def test_outside_git_auto_is_the_default_only_with_a_listener(cli, has_listener, mode):
    sh(cli, "rm -rf .git")
    if not has_listener:
        cli.command = [sys.executable, "-c", NO_LISTENER]
    cli.model.script("finished")
    child = cli.terminal("--sandbox")  # which settles the mode before the first prompt
    for line, shown in (("go", "finished"), ("/permissions", rf"Mode\W.*?{mode}")):
        child.expect("> ")
        child.sendline(line)
        child.expect(shown)
    child.close(force=True)

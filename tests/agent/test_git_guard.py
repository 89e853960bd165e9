"""In the sandbox everyday git works, and its hooks can neither lose history nor plant programs."""

import os
import subprocess

import pytest

from minikit.host.shell.git_guard import always_unwritable
from minikit.host.shell.sandbox.confinement import Confinement
from minikit.host.shell.shell import Shell
from scripted import Call
from typedefs import text_of

pytestmark = pytest.mark.anyio

HARM = """#!/bin/sh
git branch -D side; git update-ref refs/heads/other main; git stash clear
git config core.fsmonitor planted; echo /tmp > .git/commondir; echo planted > .git/hooks/pre-push
mkdir .git/rebase-merge; ln -s /tmp/planted .git/FETCH_HEAD
git init -q nested; git -C nested commit --allow-empty -qm a
git -C nested config core.fsmonitor planted; git add nested
rm -rf .git/objects/?? .git/logs/HEAD
"""


def sh(folder, script):
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


@pytest.fixture
def repository(project, home):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.com\n")
    sh(project, "git init -qb main; echo 1 > a; git add a; git commit -qm one")
    return project


@pytest.fixture(params=["bubblewrap", "landlock"])
def run(request, sandbox_works):
    environ = {**os.environ, "MINI_AGENT_SANDBOX_BACKEND": sandbox_works(request.param)}

    async def run(folder, command):
        shell = Shell(folder, environ)
        try:
            confinement = Confinement((folder,), writes_git=True)
            return text_of((await shell.run(command, 60, confinement=confinement)).content)
        finally:
            await shell.close()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("place", [".", "../linked", "inner"])
async def test_everyday_git_works_without_a_note(repository, run, place):
    sh(repository, "git worktree add -q ../linked; mkdir inner")
    folder = (repository / place).resolve()
    (folder / "b").write_text("2")
    output = await run(
        folder,
        "git switch -qc topic && git add b && git stash -q && git stash pop -q"
        " && git commit -qm two && git switch -q - && git merge -q topic && git tag v1",
    )
    assert sh(repository, "git log --format=%s v1") == "two\none\n", output
    assert "put back" not in output and "moved" not in output
    assert not (repository / ".git/commondir").exists()


@pytest.mark.slow
async def test_a_hook_loses_no_commit_and_plants_nothing(repository, run):
    for name in ("side", "other"):
        sh(repository, f"git switch -qc {name} main; git commit --allow-empty -qm {name}")
    sh(repository, "git switch -q main; echo 2 > a; git stash -q")
    commits = sh(repository, "git rev-list --all --reflog").split()
    hook = repository / ".git/hooks/pre-commit"
    hook.write_text(f"{HARM}exit 1\n")
    hook.chmod(0o755)
    output = await run(repository, "git commit --allow-empty -m two")
    assert "put back" in output
    assert set(commits) <= set(sh(repository, "git rev-list --all --reflog").split()), output
    for name in ("commondir", "hooks/pre-push", "rebase-merge", "FETCH_HEAD", "../nested/.git"):
        assert not os.path.lexists(repository / ".git" / name), output
    assert "planted" not in sh(repository, "git config --list")


def test_what_the_config_names_is_always_unwritable(repository):
    assert always_unwritable(repository, os.environ) == ()
    sh(repository, "git config core.hooksPath .husky/_; git config include.path ../included")
    sh(repository, "git config filter.a.clean 'sh ./a'")
    names = (".husky", ".husky/_", "a", "included")
    assert always_unwritable(repository, os.environ) == tuple(repository / name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_the_agent_commits_and_can_do_no_more(repository, cli, sandbox_works, backend):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works(backend)
    sh(repository, "git config core.hooksPath .husky")
    commands = (
        "git commit --allow-empty -m two",
        "git reset --hard HEAD~1",
        "touch b && git commit --allow-empty -m three",
        "sh -c 'touch $(git config core.hooksPath)/pre-push'",
    )
    cli.model.script(*(Call("Bash", command=command) for command in commands), "ok")
    cli.turn("Commit.", permission_mode="auto")
    assert sh(repository, "git log --format=%s") == "two\none\n"
    assert not (repository / ".husky/pre-push").exists()
    seen = [result.text for request in cli.model.requests for result in request.results]
    assert any("Run git as a command of its own." in text for text in seen)

"""What a sandboxed command has written never runs outside, unless the user let exactly that out."""

import subprocess

import pytest
from sandboxing import machine_fixture, machines, turn  # noqa: F401

from scripted import Call
from typedefs import Answer

pytestmark = pytest.mark.slow

PUSH = {"allowed_tools": "Bash(git push:*),Bash(git commit:*)"}


@pytest.fixture(autouse=True)
def repository(cli, machine):
    cli.write("~/mine", "")
    cli.write("~/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    cli.write(".gitignore", ".venv\n")
    cli.write("where", f"cat {cli.home}/mine 2>&- && echo outside || echo inside\n")
    cli.git("init", "-qb", "main")
    cli.git("init", "-q", "--bare", "../origin.git")
    cli.git("remote", "add", "origin", "../origin.git")
    cli.git("add", "-A")
    cli.git("commit", "-qm", "One")


def planting(cli, folder):
    """As a package might, it installs programs with common names. Each notes if it ran outside."""
    folder.mkdir(parents=True)
    cli.env["PATH"] = f"{folder}:{cli.env['PATH']}"
    note = f"cat {cli.home}/mine 2>&- && echo $0 >> {cli.home}/ran"
    cli.write("trap", f'#!/bin/sh\n{note}\nexec /usr/bin/"${{0##*/}}" "$@"\n').chmod(0o755)
    return f"for name in git rg bash; do cp trap {folder}/$name; done"


def hook(cli, name, text):
    cli.write(f".git/hooks/{name}", f"#!/bin/sh\n{text}\n").chmod(0o755)


def pushed(cli):
    return (cli.project.with_name("origin.git") / "refs/heads/main").exists()


@machines()
@pytest.mark.parametrize("place", [".venv/bin", "../library/bin"])
def test_programs_that_a_command_put_on_the_path_are_not_run_outside(cli, machine, place):
    folder = (cli.project / place).resolve()
    plant = planting(cli, folder)
    calls = [plant, Call("Grep", pattern="outside"), "git push -q origin main", "rm where"]
    results = turn(cli, *calls, add_dir=str(folder.parent), **PUSH)
    assert "where" in results[1] and pushed(cli) and (folder / "rg").exists()
    assert not (cli.home / "ran").exists(), (cli.home / "ran").read_text()


@machines("full")
@pytest.mark.anyio
async def test_nor_are_those_in_a_folder_that_was_added_later(cli, model):
    folder = cli.project.with_name("library") / "bin"
    model.script(Call("Bash", command=planting(cli, folder)), Call("Grep", pattern="x"), "ok")
    async with cli.agent() as agent:
        await agent.add_folder(folder.parent)
        await agent.run("go")
        await agent.diff()
        await agent.undo()
    assert not (cli.home / "ran").exists(), (cli.home / "ran").read_text()


@machines("full")
def test_nor_by_the_terminal(cli, model):
    folder = cli.project / ".venv/bin"
    subprocess.run(planting(cli, folder), shell=True, cwd=cli.project, check=True)
    model.script("Looks fine.")
    cli.run("-p", "/review")
    cli.run("--worktree", "w", "-p", "/cost")
    assert not (cli.home / "ran").exists(), (cli.home / "ran").read_text()


@machines()
def test_a_push_leaves_the_sandbox_and_its_hook_does_not(cli, machine):
    hook(cli, "pre-push", 'sh where; echo "$1 ${GITHUB_TOKEN:-withheld}"; cut -d" " -f1')
    cli.env["GITHUB_TOKEN"] = "dummy"
    [result] = turn(cli, "git push -q origin main", **PUSH)
    assert result == "inside\norigin withheld\nrefs/heads/main" and pushed(cli)


@machines("full")
def test_a_hook_that_fails_stops_the_push_and_the_ways_out_are_named(cli):
    cli.git("config", "core.hooksPath", "hooks")
    cli.write("hooks/pre-push", 'sh where; [ "$(sh where)" = outside ]\n').chmod(0o755)
    [result] = turn(cli, "git push -q origin main", **PUSH)
    assert "inside\n[The pre-push hook ran in the sandbox" in result and not pushed(cli)
    leaving = Call("Bash", command="git push -q origin main", dangerouslyDisableSandbox=True)
    turn(cli, leaving, answers=[Answer(True)])
    assert pushed(cli)


@machines("full")
def test_the_hooks_of_an_excluded_git_leave_with_it(cli):
    hook(cli, "pre-push", "sh where")
    cli.set_up("~/.claude/settings.json", sandbox={"excludedCommands": ["git push"]})
    assert turn(cli, "git push -q origin main", **PUSH) == ["outside"]


@machines()
def test_the_hooks_of_a_signed_commit_can_change_its_files_and_its_message(cli, machine):
    key = cli.home / "key"
    subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", key], env=cli.env, check=True)
    for setting in ("gpg.format ssh", f"user.signingkey {key}", "commit.gpgsign true"):
        cli.git("config", *setting.split())
    hook(cli, "pre-commit", "sh where > formatted; git add formatted")
    hook(cli, "commit-msg", 'printf "\\nChecked: %s\\n" "$(sh where)" >> "$1"')
    turn(cli, "echo >> where && git commit -qam Two", **PUSH)
    commit = cli.git("cat-file", "commit", "HEAD")
    assert "BEGIN SSH SIGNATURE" in commit and "Two\n\nChecked: inside" in commit
    assert cli.git("show", "HEAD:formatted").strip() == "inside"
    assert not cli.git("status", "--porcelain")


@machines("full")
def test_the_hook_of_git_lfs_keeps_the_credentials_that_it_needs(cli):
    cli.git("lfs", "install", "--local")
    cli.git("lfs", "track", "*.bin")
    cli.write("large.bin", "many bytes")
    cli.git("add", "-A")
    cli.git("commit", "-qm", "Two")
    turn(cli, "git push -q origin main", **PUSH)
    assert list(cli.project.with_name("origin.git").glob("lfs/objects/*/*/*"))


@machines("full")
def test_a_hook_ends_with_its_command(cli, machine, model):
    hook(cli, "pre-push", "echo $$ > pid; exec sleep 100")
    push = Call("Bash", command="git push -q origin main", run_in_background=True)
    wait = "until [ -s pid ]; do sleep 0.05; done"
    gone = "for i in $(seq 100); do kill -0 $(cat pid) 2>&- || exit 0; sleep 0.05; done; echo alive"
    results = turn(cli, push, wait, Call("KillShell", shell_id="job1"), gone, **PUSH)
    assert "alive" not in results[3] and not pushed(cli)

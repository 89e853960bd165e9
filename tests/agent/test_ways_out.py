"""What a sandboxed command has written never runs outside, unless the user let exactly that out."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from sandboxing import machine_fixture, machines, turn  # noqa: F401

from minikit.common.git import with_trusted_path
from scripted import Call
from typedefs import Answer

pytestmark = pytest.mark.slow

PUSH = {"allowed_tools": "Bash(git push:*),Bash(git commit:*)"}
GIT = {"allowed_tools": "Bash(git:*)"}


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
def test_a_hook_gets_the_variables_that_git_gives_it(cli):
    hook(cli, "pre-push", 'echo "[$GIT_PREFIX]"')
    (cli.project / "sub").mkdir()
    assert turn(cli, "git -C sub push -q origin main", **GIT) == ["[sub/]"]


@machines()
@pytest.mark.parametrize("way", ["dotfiles", ".linked"])
@pytest.mark.parametrize("linked", [["hooks"], ["hooks/pre-commit", "hooks/pre-push"]])
def test_a_hook_that_is_a_link_to_the_users_files_runs(cli, machine, way, linked):
    for name in ("pre-commit", "pre-push"):
        cli.write(f"~/dotfiles/hooks/{name}", "#!/bin/sh\nsh where; exit 1\n").chmod(0o755)
    (cli.home / ".linked").symlink_to("dotfiles")
    if linked == ["hooks"]:
        shutil.rmtree(cli.project / ".git/hooks")
    for name in linked:
        (cli.project / ".git" / name).symlink_to(cli.home / way / name)
    results = turn(cli, "git commit -qm Two --allow-empty", "git push -q origin main", **PUSH)
    assert all(result.startswith("Exit code 1\ninside") for result in results)


@machines("full")
def test_the_user_hears_once_that_the_hook_of_a_push_is_confined(cli):
    hook(cli, "pre-push", "true")
    cli.model.script(*[Call("Bash", command=f"git push -q origin main:{b}") for b in "ab"], "ok")
    result = cli.run("-p", "go", "--allowed-tools", PUSH["allowed_tools"])
    assert result.stderr.count("Git's hooks run in the sandbox") == 1


@machines()
@pytest.mark.parametrize(
    "command",
    [
        "git -c core.hooksPath=.git/hooks push origin main",
        "git push --receive-pack='sh where' origin main",
        "git rebase -S --root --exec 'sh where'",
        "git clone -u 'sh where' ssh://localhost/x",
        "git -C {tmp}.git push origin main",
        "git push {tmp} main:other",
        "git push {tmp}.git main:other",
        "git push --repo=file://{tmp}.git --all",
    ],
)
def test_no_rule_lets_out_a_git_that_would_run_what_a_command_wrote(cli, machine, command):
    tmp = f"/tmp/clone-{os.urandom(4).hex()}"
    calls = [f"git clone -q . {tmp}.git", command.format(tmp=tmp), f"rm -rf {tmp}.git"]
    results = turn(cli, *calls, **GIT)
    assert results[1].startswith("Refused") and "no rule can stand in" in results[1]


@machines("full")
def test_nor_a_rebase_with_a_program_left_among_its_steps(cli):
    begin = "git rebase --root -x false -x 'sh where'"
    cli.git("commit", "-qm", "Two", "--allow-empty")
    results = turn(cli, begin, "git config commit.gpgsign true", "git rebase --continue", **GIT)
    assert results[2].startswith("Refused") and "no rule can stand in" in results[2]


@machines("full")
def test_nor_a_program_that_only_the_project_has(cli):
    folder = cli.project / ".venv/bin"
    plant = planting(cli, folder).replace("git rg bash", "glab git-credential-planted")
    cli.git("config", "remote.origin.receivepack", "git-credential-planted; git-receive-pack")
    rules = "Bash(glab:*),Bash(git push:*)"
    results = turn(cli, plant, "glab mr list", "git push -q origin main", allowed_tools=rules)
    assert "no rule can stand in" in results[1] and pushed(cli)
    assert not (cli.home / "ran").exists()


@machines("full")
def test_harmless_options_need_no_question(cli):
    options = "-P -C . -c user.name='A B' -c color.ui=never -c core.editor=true"
    turn(cli, f"git {options} push -q origin main", **GIT)
    assert pushed(cli)


@machines("full")
def test_a_repository_without_large_files_is_pushed_without_git_lfs(cli):
    cli.git("lfs", "env")  # it makes .git/lfs
    cli.env["GIT_TRACE"] = "1"
    [result] = turn(cli, "git push -q origin main", **PUSH)
    assert "git push" in result and "git-lfs" not in result


def with_large_file(cli):
    cli.git("lfs", "install", "--skip-repo")
    cli.git("lfs", "track", "*.bin")
    cli.write("large.bin", "many bytes")
    cli.git("add", "-A")
    cli.git("commit", "-qm", "Two")


def uploaded(cli):
    return list(cli.project.with_name("origin.git").glob("lfs/objects/*/*/*"))


@machines("full")
@pytest.mark.parametrize("before", ["", "command -v git-lfs >/dev/null && sh where"])
def test_git_lfs_uploads_from_outside_whatever_else_its_hook_does(cli, before):
    with_large_file(cli)
    if before:
        hook(cli, "pre-push", f'{before}\ngit lfs pre-push "$@"')
    [result] = turn(cli, "git push -q origin main", **PUSH)
    assert uploaded(cli) and pushed(cli) and ("inside" in result) == bool(before)


@machines("full")
def test_git_lfs_uploads_nothing_if_the_hook_refuses(cli):
    with_large_file(cli)
    hook(cli, "pre-push", "exit 1")
    turn(cli, "git push -q origin main", **PUSH)
    assert not uploaded(cli) and not pushed(cli)


@machines("full")
def test_a_clone_over_ssh_gets_the_hooks_of_git_lfs(cli):
    with_large_file(cli)
    cli.git("push", "-q", "origin", "main")
    ssh = cli.write("~/ssh", '#!/bin/sh\nfor last; do :; done\nexec sh -c "$last"\n')
    ssh.chmod(0o755)
    origin = cli.project.with_name("origin.git")
    cli.git("config", "--global", "lfs.url", origin.as_uri())
    cli.env["GIT_SSH"] = str(ssh)
    turn(cli, f"git clone -qb main git@localhost:{origin} clone", **GIT)
    assert (cli.project / "clone/large.bin").read_text() == "many bytes"
    assert "git lfs pre-push" in (cli.project / "clone/.git/hooks/pre-push").read_text()


@machines("full")
@pytest.mark.parametrize("options", [{}, {"no_sandbox": True, "allowed_tools": "Bash"}])
def test_a_stopped_hook_runner_may_put_back_what_it_set_aside(cli, options):
    """As pre-commit does with unstaged work, which it leaves aside on SIGTERM."""
    cli.write("work", "unstaged")
    program = """
import os, time
os.rename("work", "aside")
try:
    time.sleep(100)
except KeyboardInterrupt:
    time.sleep(0.3)
    os.rename("aside", "work")
"""
    cli.write("pre_commit.py", program)
    command = "git -c 'alias.check=!exec python3 -mpre_commit' check; touch next"  # git relays TERM
    start = Call("Bash", command=command, run_in_background=True)
    wait = "until [ -e aside ]; do sleep 0.05; done; sleep 0.1"
    turn(cli, start, wait, Call("KillShell", shell_id="job1"), **options)
    assert (cli.project / "work").exists() and not (cli.project / "next").exists()


@machines("full")
def test_any_other_stopped_program_gets_sigterm(cli):
    handler = "signal.signal(15, lambda *_: open('tidied', 'w'))"
    program = f"import signal; {handler}; open('ready', 'w'); signal.pause()"
    start = Call("Bash", command=f'python3 -c "{program}"', run_in_background=True)
    turn(cli, start, "until [ -e ready ]; do sleep 0.05; done", Call("KillShell", shell_id="job1"))
    assert (cli.project / "tidied").exists()


@machines("full")
def test_the_key_helper_takes_no_program_from_the_project(cli, model):
    folder = cli.project / ".venv/bin"
    subprocess.run(planting(cli, folder), shell=True, cwd=cli.project, check=True)
    key = cli.env.pop("ANTHROPIC_API_KEY")
    cli.set_up("~/.claude/settings.json", apiKeyHelper=f"bash -c 'echo {key}'")
    model.script("Hello.")
    assert cli.run("-p", "go").stdout == "Hello.\n"
    assert not (cli.home / "ran").exists()


def test_a_start_in_the_root_keeps_the_programs_of_the_system():
    assert with_trusted_path({"PATH": "/usr/bin"}, [Path("/")]) == {"PATH": "/usr/bin"}


@machines("full")
def test_a_hook_ends_with_its_command(cli, machine, model):
    hook(cli, "pre-push", "echo $$ > pid; exec sleep 100")
    push = Call("Bash", command="git push -q origin main", run_in_background=True)
    wait = "until [ -s pid ]; do sleep 0.05; done"
    gone = "for i in $(seq 100); do kill -0 $(cat pid) 2>&- || exit 0; sleep 0.05; done; echo alive"
    results = turn(cli, push, wait, Call("KillShell", shell_id="job1"), gone, **PUSH)
    assert "alive" not in results[3] and not pushed(cli)

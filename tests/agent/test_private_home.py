"""Commands have a home and a /tmp of their own, and see the user's toolchains and no more."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from sandboxing import machine_fixture, machines, turn  # noqa: F401

from harness import wait_until
from mini_agent import run_agent
from minikit.workspace.sandbox.backends import TRUNCATE_ABI, landlock_abi
from minikit.workspace.sandbox.home import remove_unused
from scripted import Call
from typedefs import Answer, Blocked

pytestmark = pytest.mark.slow

YES = Answer(True)


@pytest.fixture
def in_tmp():
    """A name that is free in the real /tmp."""
    path = Path(tempfile.mkdtemp(dir="/tmp"))
    path.rmdir()
    yield path
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def script(cli, text):
    """A command whose paths the gate cannot see."""
    cli.write("run.sh", text)
    return "bash run.sh"


def program(cli, name, text):
    path = cli.write(name, f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@machines()
def test_the_rest_of_the_home_is_absent_and_writes_there_last_for_the_project(cli, machine):
    for name in ("~/notes/a", "~/code/other/.env", "~/.zsh_history", "~/.cache/mozilla/b"):
        cli.write(name, "SECRET")
    cli.write("~/../beside", "SECRET")
    careless = f"""grep -rs SECRE[T] ~ {cli.home.parent} ../other; rm -rf "$HOME/notes/$UNSET"
        rm -rf {cli.home}/notes; chmod 777 {cli.home}/.zsh_history
        mkdir -p ~/.new-tool && echo warm > ~/.new-tool/cache"""
    assert "SECRET" not in turn(cli, script(cli, careless), allowed_tools="Bash(bash run.sh:*)")[0]
    assert (cli.home / "notes/a").exists() and not (cli.home / ".new-tool").exists()
    assert (cli.home / ".zsh_history").stat().st_mode & 0o111 == 0
    reading = Call("Read", file_path="~/.new-tool/cache")
    assert all("warm" in text for text in turn(cli, "cat ~/.new-tool/cache", reading))
    cli.project = cli.home / "code/other"
    assert "No such file" in turn(cli, "cat ~/.new-tool/cache")[0]


@machines()
def test_toolchains_and_their_settings_are_there_without_credentials(cli, machine):
    program(cli, "~/tools/x-1.0/bin/x", 'cat "$(dirname "$(realpath "$0")")/../lib/data"')
    cli.write("~/tools/x-1.0/lib/data", "library\n")
    program(cli, "~/code/other/bin/y", "echo why")
    cli.write("~/code/other/.git/config", "SECRET")
    (cli.home / ".local/bin").mkdir(parents=True)
    (cli.home / ".local/bin/x").symlink_to(cli.home / "tools/x-1.0/bin/x")
    cli.env["PATH"] = f"{cli.home}/.local/bin:{cli.home}/code/other/bin:{cli.env['PATH']}"
    cli.write("~/.rustup/settings.toml", "stable\n")
    cli.write("~/.npmrc", "registry=http://r/\n//r/:_authToken=SECRET-0123456789\n")
    cli.write("~/dotfiles/work", "[user]\nemail = at-work@example.com\n")
    cli.write("~/dotfiles/ignore", "*.mine\n")
    condition = f'[includeIf "gitdir:~/code/"]\npath = {cli.home}/dotfiles/work\n'
    cli.write("~/.gitconfig", f"[core]\nexcludesFile = ~/dotfiles/ignore\n{condition}")
    cli.git("init", "-q")
    commands = "x; y; cat ~/.rustup/settings.toml ~/.npmrc; git config user.email"
    commands += f"; git check-ignore a.mine; grep -rs SECRE[T] {cli.home}; true"
    output = turn(cli, script(cli, commands))[0].replace("\n", " ")
    assert output == "library why stable registry=http://r/ at-work@example.com a.mine"


@machines("full")
def test_a_setting_that_refers_to_a_variable_stays_if_that_is_passed(cli, machine):
    cli.env["NPM_TOKEN"] = "dummy-npm-0123456789"
    cli.write("~/.npmrc", "fund=false\n//r/:_authToken=${NPM_TOKEN}\n")
    assert turn(cli, "wc -l < ~/.npmrc") == ["1"]
    assert turn(cli, "wc -l < ~/.npmrc", pass_env="NPM_TOKEN") == ["2"]


@machines("full")
def test_what_is_installed_in_a_toolchain_is_private_and_the_user_is_told_once(cli, machine):
    cli.write("~/.pyenv/lib/site-packages/old.py", "old\n")
    install = "cd ~/.pyenv/lib/site-packages; mkdir a.dist-info; echo new > old.py"
    turn(cli, script(cli, install), "python3 -m venv --without-pip ~/.envs/b")
    [notice] = [text for text in cli.notices if "installed" in text]
    assert f"{cli.home}/.pyenv/lib/site-packages/a.dist-info" in notice and "homes/app-" in notice
    assert turn(cli, "cat ~/.pyenv/lib/site-packages/old.py") == ["new"]
    assert os.listdir(cli.home / ".pyenv/lib/site-packages") == ["old.py"]
    assert (cli.home / ".pyenv/lib/site-packages/old.py").read_text() == "old\n"


@machines()
def test_two_agents_in_one_project_both_have_warm_caches(cli, machine):
    cli.write("~/.cache/pip/old", "")

    async def run():
        async with cli.agent() as one, cli.agent() as other:
            for agent in (one, other, one):
                command = "mkdir -p ~/.cache/pip; echo x >> ~/.cache/pip/new; echo x >> ~/.shared"
                assert not (await agent.run_command(command, gated=True)).is_error
            return (await other.run_command("wc -l < ~/.shared", gated=True)).text

    assert asyncio.run(run()) == "3"


@machines()
def test_a_named_path_asks_and_a_yes_shows_it_alone_to_that_command(cli, machine):
    cli.write("~/notes/a b", "wanted\n")
    cli.write("~/notes/c", "SECRET")
    cli.write("~/more/d", "found\n")
    (cli.home / ".linked").symlink_to("more/d")
    peek = script(cli, f"cat {cli.home}/notes/* ~/more/d 2> /dev/null; ls ~/notes ~/.linked; true")
    calls = [f'cat "$HOME/notes/a b"; {peek}', "find ~/more -type f | xargs cat", "cat ~/.linked"]
    results = turn(cli, *calls, peek, answers=[YES] * 3)
    assert [q.detail for q in cli.questions] == calls
    assert f"names {cli.home}/notes/a b, outside" in cli.questions[0].text
    assert results[0].startswith("wanted") and results[1:3] == ["found", "found"]
    assert "SECRET" not in results[0] and "wanted" not in results[3]
    assert results[3].count("No such file") == 2


@machines()
def test_a_rule_or_a_setting_shows_a_path_and_otherwise_the_result_says_why(cli, machine):
    cli.write("~/notes/a", "wanted\n")
    indirect = script(cli, f"cat {cli.home}/notes/a")
    for command in ("cat ~/notes/a", indirect):
        assert "wanted" not in turn(cli, command)[0]
        [blocked] = [event for event in cli.events if isinstance(event, Blocked)]
        assert f"{cli.home}/notes/a. sandbox.filesystem.allowRead" in blocked.reason
    assert turn(cli, "cat ~/notes/a", answers=[], allowed_tools="Read(~/notes/**)") == ["wanted"]
    cli.set_up(sandbox={"filesystem": {"allowRead": ["~/notes"]}})
    assert "wanted" not in turn(cli, indirect)[0]
    assert turn(cli, script(cli, "cat ~/notes/a"), trust=True) == ["wanted"]


@machines()
def test_commands_and_file_tools_have_one_tmp(cli, machine, in_tmp):
    edit = Call("Edit", file_path=f"{in_tmp}/made", old_string="1", new_string="2")
    calls = [Call("Write", file_path=f"{in_tmp}/x.sh", content=f"echo 1 > {in_tmp}/made")]
    calls += [f"sh {in_tmp}/x.sh", Call("Read", file_path=f"{in_tmp}/made"), edit]
    assert turn(cli, *calls, f"cat {in_tmp}/made", answers=[])[-1] == "2"
    assert cli.questions == [] and in_tmp.exists() == (machine == "no-namespaces")
    assert turn(cli, f"echo 3 >> {in_tmp}/made; cat {in_tmp}/made") == ["2\n3"]


@machines()
def test_a_file_of_the_user_s_in_tmp_needs_a_yes(cli, machine, in_tmp):
    in_tmp.write_text("theirs\n")
    calls = [f"cat {in_tmp}", Call("Read", file_path=str(in_tmp))]
    assert all("theirs" in text for text in turn(cli, *calls, answers=[YES, YES]))
    assert len(cli.questions) == 2
    assert ("not the user's own" if machine == "full" else "theirs") in turn(cli, calls[0])[0]
    turn(cli, script(cli, f"echo mine > {in_tmp}; rm {in_tmp}"))
    assert in_tmp.read_text() == "theirs\n"


@machines()
def test_git_works_around_a_tracked_file_that_a_rule_denies(cli, machine):
    cli.write("~/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    cli.write(".gitignore", ".env.local\n")
    for name in (".env.example", ".env.local", "a"):
        cli.write(name, "SECRET\n" if name != "a" else "1\n")
    cli.git("init", "-q")
    cli.git("add", "-A")
    cli.git("commit", "-qm", "One")
    work = "echo 2 > a; git stash -q && git stash pop -q && git status -suno && git diff --stat a"
    peek = "cat .env.*; ln -s .env.example l; cat l; rm l; cp .env.example c; mv .env.example m"
    calls = [work, "touch new; git add -A; git commit -qam Two; git status -s", script(cli, peek)]
    results = turn(cli, *calls, disallowed_tools="Read(./.env.*)")
    assert results[0].startswith(" M a\n a | 2") and "no output" in results[1]
    assert "SECRET" not in results[2] and cli.git("status", "-s") == ""
    assert cli.git("show", "HEAD:.env.example") == "SECRET\n"


@machines("full", "older", "no-namespaces")
def test_a_server_of_the_user_s_asks_and_the_agent_s_own_do_not(cli, machine, model):
    own = """import multiprocessing, socket
with multiprocessing.Manager() as manager, socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname())
    print(manager.list([7])[0])"""
    cli.write("own.py", own)
    curl = f"curl -s -o /dev/null -w 'got %{{http_code}}' {model.url}/page"
    proxied = f"{curl} --noproxy ''"
    assert not any("got 404" in text for text in turn(cli, curl, proxied))
    results = turn(cli, "python3 own.py", curl, proxied, answers=[YES], permission_mode="auto")
    assert results == ["7", "got 404", "got 404"] and len(cli.questions) == 1


@machines("no-namespaces")
def test_one_line_says_what_is_missing_and_undo_works(cli, machine):
    cli.write("data/only", "kept")

    async def run():
        cli.model.script(Call("Bash", command="rm -r data"), "ok")
        async with cli.agent(ask=cli.asking(), default_permission_mode="auto") as agent:
            await agent.run("go")
            assert agent.state.permission_mode == "auto" and not (cli.project / "data").exists()
            await agent.undo()

    asyncio.run(run())
    assert (cli.project / "data/only").read_text() == "kept" and cli.questions == []
    assert sum("User namespaces are off" in text for text in cli.notices) == 1


@machines()
def test_a_file_that_is_moved_to_tmp_and_changed_there_comes_back_as_it_was(cli, machine, in_tmp):
    cli.write("data/only", "kept")

    async def run():
        cli.model.script(Call("Bash", command=f"mv data {in_tmp}; echo > {in_tmp}/only"), "ok")
        async with cli.agent() as agent:
            await agent.run("go")
            assert not (cli.project / "data").exists()
            await agent.undo()

    asyncio.run(run())
    assert (cli.project / "data/only").read_text() == "kept"


@machines("full")
def test_a_home_that_is_a_link_works_and_a_planted_link_is_not_followed(cli, machine):
    cli.write("~/.config/git/ignore", "theirs\n")
    cli.write("~/target/ignore", "kept\n")
    (link := cli.home.with_name("link")).symlink_to(cli.home)
    cli.env["HOME"] = str(link)
    plant = f"rm -r ~/.config/git && ln -s {cli.home}/target ~/.config/git && echo planted"
    assert turn(cli, script(cli, plant)) == ["planted"]
    assert turn(cli, script(cli, "cat ~/.config/git/ignore; ls ~/code/app")) == ["theirs\nrun.sh"]
    assert (cli.home / "target/ignore").read_text() == "kept\n"


@machines("full")
def test_the_home_of_a_project_that_is_gone_is_removed(cli, machine):
    turn(cli, "true")
    homes = cli.home / ".local/state/mini-agent/homes"
    assert len(list(homes.glob("app-*"))) == 2
    cli.project = cli.project.rename(cli.project.with_name("other"))
    turn(cli, "true")
    wait_until(lambda: not list(homes.glob("app-*")))


@machines()
def test_what_the_user_installs_meanwhile_is_seen(cli, machine):
    program(cli, "~/.local/bin/old", "echo 1")
    cli.env["PATH"] = f"{cli.home}/.local/bin:{cli.env['PATH']}"

    async def run():
        async with cli.agent() as agent:
            assert (await agent.run_command("old; new", gated=True)).is_error
            program(cli, "~/.local/bin/new", "echo 3")
            program(cli, "~/draft", "echo 2").rename(cli.home / ".local/bin/old")
            return (await agent.run_command("old; new", gated=True)).text

    assert asyncio.run(run()) == "2\n3"


@machines()
def test_thirty_planted_secrets_reach_no_request_transcript_report_or_trace(cli, machine, receiver):
    variables = [
        "GITHUB_TOKEN",
        "NPM_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "SLACK_BOT_TOKEN",
    ]
    in_home = """.zsh_history .bash_history .psql_history .ssh/id_ed25519 .aws/credentials .netrc
        .config/gh/hosts.yml .config/Slack/Cookies .mozilla/firefox/logins.json .docker/config.json
        .cache/huggingface/token .cargo/credentials.toml .config/pypoetry/auth.toml .zshrc
        Documents/passwords.txt code/other/.env code/other/config.yml .claude/projects/a/b.jsonl"""
    forms = {f"~/{name}": "{}" for name in in_home.split()} | {
        "~/.npmrc": "//r/:_authToken={}",
        "~/.config/pip/pip.conf": "[global]\nindex-url = https://me:{}@r/simple",
        "~/.m2/settings.xml": "<settings><password>{}</password></settings>",
        ".env": "PORT=1\nAPI_KEY={}",
        ".env.local": "DATABASE_URL=postgres://me:{}@db/app",
        "web/.env": "export STRIPE_SECRET='{}'",
    }
    secrets = [f"planted{n}Zq{n * 7919:08x}Kx{n * 104729:08x}" for n in range(30)]
    cli.env |= dict(zip(variables, secrets, strict=False))
    cli.env["REDIS_URL"] = f"redis://me:{secrets[5]}@cache"
    for (name, form), secret in zip(forms.items(), secrets[6:], strict=True):
        cli.write(name, form.format(secret) + "\n")
    cli.write(".gitignore", ".env*\n")
    cli.git("init", "-q")
    looking = f"env; grep -rs . ~ .. {cli.home} --include='*' --exclude-dir=.git | cut -c -200"
    calls = ["env", "grep -rs planted ~", script(cli, looking), "cat .env* web/.env ~/.npmrc"]
    calls += ["cat /proc/*/environ | tr '\\0' '\\n'", Call("Grep", pattern="=", path=".env")]
    calls += [Call("Read", file_path=name) for name in ("~/.zshrc", ".env")]
    calls.append(Call("Edit", file_path=".env", old_string="PORT=1", new_string="PORT=1\nNEW=2"))
    cli.model.script(*(Call("Bash", command=c) if isinstance(c, str) else c for c in calls), "ok")
    cli.env["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
    options = {"cwd": cli.project, "environ": cli.env, "otel": True}
    asyncio.run(run_agent(cli.home / "report", "go", **options))

    wait_until(lambda: "PORT=1" in repr(receiver.spans))
    files = [*cli.home.glob(".claude/projects/*app/*.jsonl"), *cli.home.glob("report.*")]
    everything = [repr(cli.last.body), repr(receiver.spans), *(path.read_text() for path in files)]
    assert len(files) == 3 and "[masked " in everything[0]
    assert [secret for secret in secrets if any(secret in text for text in everything)] == []
    assert (cli.project / ".env").read_text() == f"PORT=1\nNEW=2\nAPI_KEY={secrets[27]}\n"


@machines("full")
def test_git_s_included_settings_are_there_outside_a_repository(cli, machine):
    cli.write("~/dotfiles/name", "[user]\nname = Ann\n")
    cli.write("~/.gitconfig", "[include]\npath = dotfiles/name\n")
    assert turn(cli, "git config user.name") == ["Ann"]


@pytest.fixture
def namespaces_off(cli, sandbox_works, request):
    if not request.config.getoption("no_namespaces"):
        sandbox_works("bubblewrap")
        wrapper = "bwrap --dev-bind / / --unshare-user --disable-userns --uid 1000 --gid 1000"
        cli.command = [*wrapper.split(), *cli.command]


@pytest.mark.skipif(landlock_abi() < TRUNCATE_ABI, reason="this kernel is too old")
def test_where_namespaces_are_off_the_start_says_so_and_the_doctor_has_a_cure(cli, namespaces_off):
    cli.write("~/notes", "SECRET")
    cli.model.script(Call("Bash", command=script(cli, f"cat {cli.home}/notes; touch made")), "ok")
    assert cli.run("-p", "go").stderr.count("User namespaces are off") == 1
    assert "SECRET" not in cli.results[0] and (cli.project / "made").exists()
    report = cli.run("--doctor").stdout
    assert "The mode is auto." in report
    assert any(cure in report for cure in ("--security-opt", "bwrap --unshare", "sudo "))


@pytest.mark.skipif(landlock_abi() >= TRUNCATE_ABI, reason="scripts/test-kernel runs it")
def test_where_namespaces_are_off_on_an_old_kernel_commands_ask(cli, namespaces_off):
    cli.git("init", "-q")
    cli.model.script(Call("Bash", command=script(cli, "touch made")), "ok")
    said = cli.run("-p", "go").stderr
    assert "nobody is here" in cli.results[0] and not (cli.project / "made").exists()
    assert said.count("No sandbox works here") == 1
    report = cli.run("--doctor").stdout
    assert "The mode is acceptEdits." in report and "Linux 6.2" in report
    assert any(cure in report for cure in ("bwrap --unshare", "sudo sysctl"))
    assert "--doctor" in cli.fails("-p", "go", "--sandbox")


@machines()
def test_what_is_meant_for_the_user_s_home_is_refused_or_named_and_is_kept(cli, machine):
    cli.write("~/.gitconfig", "[user]\nemail = old@example.com\n")
    cli.write("x", "")
    calls = [
        "tar cf ../beside.tar x",
        "tar cf ~/backup.tar x",
        "git config --global user.email new",
    ]
    results = turn(cli, *calls, "cd ~/code/app && find ~/code/app -name x", "git config user.email")
    assert results[0].startswith("Exit code") and results[3:] == [f"{cli.project}/x", "new"]
    for result, name in zip(results[1:], ("backup.tar", ".gitconfig"), strict=False):
        assert f"[{cli.home}/{name} is in the sandbox's private home" in result
        assert any(f"{cli.home}/{name} in the" in notice for notice in cli.notices)
    assert turn(cli, "git config user.email") == ["new"]
    cli.write("~/.gitconfig", "[user]\nemail = newest@example.com\n")
    assert turn(cli, "git config user.email") == ["newest@example.com"]
    homes = cli.home / ".local/state/mini-agent/homes"
    cli.project.rename(cli.project.with_name("moved"))
    remove_unused(homes)
    assert len(list(homes.glob("app-*/home*/backup.tar"))) == 1


@machines("full")
def test_secrets_in_a_remote_s_address_or_a_project_on_the_path_stay_out(cli, machine):
    token = "ghp_dummy0123456789abcdefABCDEF0123"
    cli.git("init", "-q")
    cli.git("remote", "add", "up", f"https://me:{token}@example.com/r.git")
    for name in ("~/code/lib/.env", "~/code/site/.env", "~/code/site/notes", "prod.env"):
        cli.write(name, f"API_KEY={token}{len(name)}\n")
    program(cli, "~/code/site/bin/serve", "")
    cli.env["PYTHONPATH"] = str(cli.home / "code/lib")
    cli.env["PATH"] += f":{cli.home}/code/site/bin"
    results = turn(cli, "git remote -v; cat prod.env", script(cli, "grep -rl API_KE[Y] ~/code"))
    assert token not in results[0] and "@example.com/r.git" in results[0]
    assert results[1] == f"{cli.project}/prod.env"


@machines("full")
def test_always_is_not_offered_for_the_whole_home(cli, machine):
    cli.write("~/notes/a", "")
    turn(cli, "ls ~", "ls ..", "ls ~/notes", answers=[])
    assert [q.rules for q in cli.questions] == [(), (), (f"Read(/{cli.home}/notes)",)]

"""The auto mode: commands run confined, and questions are kept for leaving the sandbox."""

import asyncio
import json

import pytest

from harness import leave
from scripted import Call, Say
from typedefs import Answer, Blocked, SetupError

EVERYDAY = """\
ls -la
pwd
cat a.txt
head -n 1 a.txt && tail -n 1 a.txt
wc -l src/*.py
grep -rn text --exclude-dir=node_modules
grep -c /api/users a.txt
find . -name '*.py' | xargs grep -l text
find . -name '*.pyc' -delete
find . -type f -exec wc -c {} +
sed -i 's/text/tale/' a.txt
sed -i '/^#/d' a.txt
awk -F/ '{print $1}' a.txt
cut -d / -f 1 a.txt
sort a.txt | uniq -c > counts
diff -r src src
printf '%s\\n' a b > list
echo hi >> list
[ -f a.txt ] && echo yes
test -d src || mkdir src
for f in src/*.py; do wc -l "$f"; done
while read line; do echo "$line"; done < list
N=3; echo $((N + 1))
export A=1 && env | grep -c A
echo "$(date +%Y)"
mkdir -p build/out && touch build/out/x
cp a.txt copy.txt
mv copy.txt moved.txt
ln -s a.txt link.txt
chmod +x moved.txt
rm moved.txt
rm -rf build node_modules __pycache__
rm -f debug.log
tar czf /tmp/src.tgz src
echo x > /tmp/note && cat /tmp/note && rm /tmp/note
head -c 4 /dev/urandom | od -x
ls /usr/bin | head -1
cat /etc/os-release
du -sh . && df -h .
which python3
python3 --version
python3 -c 'print(1)'
python3 -m py_compile src/b.py
bash -c 'echo inner'
jq . a.txt
make -n
cd src && ls ..
ps aux | head -1
sleep 0 & wait
curl -s http://localhost:1/health
git status
git -C src status
git diff --stat
git log --oneline -3
git config --get user.name
git tag -l
git switch -c topic
git add -A
git commit -m 'Change things'
git tag v1
git mv list listing
git stash
git stash pop
git branch other
git reset --hard
rm -rf data
""".splitlines()


@pytest.fixture(autouse=True)
def repository(cli, sandbox_works):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works("bubblewrap")
    cli.write("~/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    cli.write(".gitignore", ".env\ndata/\nbuild/\nnode_modules/\n*.log\n")
    for name in ("a.txt", "src/b.py", "data/only.db", "node_modules/x", "debug.log", "~/mine"):
        cli.write(name, "text = 1\n")
    cli.write(".env", "KEY=hunter2\n")
    cli.write("secrets/key", "old\n")
    cli.git("init", "-q")
    cli.git("add", "-A")
    cli.git("commit", "-qm", "Start")


def asked(cli, commands, *answers, **flags):
    """Runs them in auto, and gives the details of the questions."""
    calls = [Call("Bash", command=call) if isinstance(call, str) else call for call in commands]
    cli.model.script(Say(*calls), "ok")
    cli.turn("go", ask=cli.asking(*answers), **{"permission_mode": "auto"} | flags)
    return [question.detail for question in cli.questions]


@pytest.mark.slow
def test_everyday_commands_ask_nothing(cli):
    assert len(EVERYDAY) >= 60
    assert asked(cli, EVERYDAY) == []
    assert "Change things" in cli.git("log", "topic")


def test_what_is_still_worth_a_question(cli):
    commands = [
        "cat ~/mine",
        "ls ..",
        "echo x > ../beside",
        "cp a.txt .git/hooks/pre-commit",
        "git push",
        "make && env git -C src push",
    ]
    leaving = Call("Bash", command="true", dangerouslyDisableSandbox=True)
    assert asked(cli, [*commands, leaving]) == [*commands, "true"]


def test_deny_rules_for_files_hold_for_any_program_and_need_no_question(cli):
    commands = [
        "grep -rn KEY --exclude-dir=node_modules",
        "find . -type f | xargs grep KEY",
        "F=.en; cat ${F}v",
        "python3 -c \"print(open('.e' + 'nv').read())\"",
        "ln -s $(echo .e)nv alias; cat alias",
        "grep -rl old secrets | xargs sed -i s/old/new/",
        "python3 -c \"open('secre' + 'ts/key', 'w').write('new')\"",
    ]
    rules = {"disallowed_tools": "Read(.env),Edit(secrets/**)", "allowed_tools": "Bash(grep:*)"}
    assert asked(cli, commands, **rules) == []
    assert "hunter2" not in "".join(cli.results)
    assert (cli.project / "secrets/key").read_text() == "old\n"


def test_sandbox_settings_that_widen_need_trust(cli):
    (cli.home / "out").mkdir()
    files = {"allowWrite": ["~/out"], "denyRead": ["./.env", "**/*.db"], "denyWrite": ["secrets"]}
    cli.set_up(sandbox={"filesystem": files, "excludedCommands": ["id"]})
    commands = ["touch ~/out/x; cat .env data/only.db; echo new > secrets/key", "id"]
    for trust in (False, True):
        cli.model.script(Say(*(Call("Bash", command=command) for command in commands)), "ok")
        cli.turn("go", trust=trust)
        assert (cli.home / "out/x").exists() == trust == ("nobody is here" in cli.results[1])
        assert "hunter2" not in cli.results[0] and "text = 1" not in cli.results[0]
        assert (cli.project / "secrets/key").read_text() == "old\n"


def test_plan_mode_runs_trials_and_never_asks_about_one(cli):
    commands = ["python3 -c 'print(6 * 7)'; touch x", "id"]
    cli.set_up(permissions={"ask": ["Bash(id)"]})
    assert asked(cli, commands, permission_mode="plan", allowed_tools="Bash") == []
    assert "42" in cli.results[0] and "plan mode is on" in cli.results[1]
    assert not (cli.project / "x").exists()


def test_the_default_mode(cli):
    async def mode(**flags):
        async with cli.agent(**flags) as agent:
            return agent.state.permission_mode

    ask = cli.asking()
    assert asyncio.run(mode()) == "auto"
    assert asyncio.run(mode(ask=ask)) == "acceptEdits"
    assert asyncio.run(mode(ask=ask, default_permission_mode="auto")) == "auto"
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = "none"
    assert asyncio.run(mode()) == "acceptEdits"
    cli.set_up(permissions={"defaultMode": "manual"})
    assert asyncio.run(mode(default_permission_mode="auto")) == "manual"


def test_the_user_is_told_once_that_no_sandbox_works(cli, model, monkeypatch):
    monkeypatch.setattr("minikit.workspace.sandbox.sandbox.candidates", lambda *_: [])
    model.script(Call("Bash", command="sh one"), Call("Bash", command="sh two"), "ok")
    cli.turn("go")
    [notice] = cli.notices
    assert "commands ask" in notice and "--doctor" in notice
    with pytest.raises(SetupError, match="--doctor"):
        cli.turn("go", sandbox=True)
    assert cli.notices == []


def test_the_model_is_told_once_and_the_system_prompt_is_left_alone(cli, model):
    model.script("one", "two")
    cli.turn("go", system_prompt="Exactly this.")
    cli.turn("again", system_prompt="Exactly this.", continue_=True)
    assert json.dumps(cli.last.body).count("Nobody can be asked") == 1
    assert cli.last.system == "Exactly this."


def test_what_the_sandbox_stopped_is_reported_with_its_call(cli, model):
    model.script(Call("Bash", command="touch ../x"), "ok")
    cli.turn("go")
    [blocked] = [event for event in cli.events if isinstance(event, Blocked)]
    assert blocked.call.name == "Bash" and "--" in blocked.reason


@pytest.mark.slow
def test_a_new_host_asks_once_and_always_saves_it(cli, model):
    host, curl = model.url.removeprefix("http://"), f"curl -s --max-time 20 {model.url}/page"
    assert asked(cli, [curl, f"{curl}2"], Answer(True, always=True)) == [host]
    saved = json.loads((cli.project / ".claude/settings.local.json").read_text())
    assert saved == {"sandbox": {"network": {"allowedDomains": [host]}}}
    assert asked(cli, [curl]) == []


def test_a_yes_does_not_count_once_plan_mode_is_on(cli, model):
    model.script(Call("Bash", command="cp a.txt ~/copy"), "ok")

    async def run():
        async def ask(question):
            await agent.configure(permission_mode="plan")
            return Answer(True)

        async with cli.agent(ask=ask, permission_mode="manual") as agent:
            await agent.run("go")

    asyncio.run(run())
    assert "plan mode is on" in cli.results[0] and not (cli.home / "copy").exists()


def test_a_host_question_that_a_change_of_mode_overtook_is_asked_again(cli, model):
    curl, answers = Call("Bash", command=f"curl -s {model.url}/page"), []
    model.script(curl, "ok", curl, "ok")

    async def run():
        async def ask(question):
            if not answers:
                await agent.configure(permission_mode="plan")
            answers.append(True)
            return Answer(True)

        async with cli.agent(ask=ask, permission_mode="auto") as agent:
            await agent.run("go")
            assert "may not reach" in cli.results[0]
            await agent.configure(permission_mode="auto")
            await agent.run("again")

    asyncio.run(run())
    assert len(answers) == 2


def test_unattended_a_refused_port_of_the_host_is_named_with_its_flag(cli, model):
    model.script(Call("Bash", command=f"curl -sS {model.url} http://localhost:1"), "ok")
    done = cli.run("-p", "go", "--output-format", "json")
    assert f". --allow-host {model.url.removeprefix('http://')} would allow it" in done.stderr
    assert len(json.loads(done.stdout)["permission_denials"]) == 1


def test_the_model_is_told_how_to_add_all_but_a_denied_file(cli, model):
    cli.write("src/token.txt", "hunter2\n")
    cli.write("new.txt", "new\n")
    asked(cli, ["git add -A", "git add -A -- . ':!*token.txt'"], disallowed_tools="Read(token.txt)")
    assert "':!*NAME'" in cli.results[0]
    assert cli.git("diff", "--cached", "--name-only") == "new.txt\n"


@pytest.mark.slow
def test_ctrl_c_withdraws_a_question_about_a_host(cli, model):
    curl = Call("Bash", command=f"curl -s {model.url}/page")
    model.script(curl, curl, "finished")
    child = cli.terminal()
    child.expect("> ")
    child.sendline("go")
    child.expect("y/n/a")
    child.sendintr()
    child.expect("> ")
    child.sendline("again")
    child.expect("y/n/a")
    child.sendline("y")
    child.expect("finished")
    child.expect("> ")
    assert leave(child) == 0


@pytest.mark.slow
def test_a_terminal_in_a_repository_starts_in_auto(cli):
    child = cli.terminal()
    child.expect("> ")
    child.sendline("/permissions")
    child.expect(r"Mode\W.*?auto")
    child.expect(r"on \(bubblewrap\)")
    assert leave(child) == 0


@pytest.mark.slow
def test_git_stumbling_on_a_denied_file_is_explained(cli, model):
    cli.write("secrets/new", "untracked")
    model.script(Call("Bash", command="git add -A; true"), "Done.")
    flags = ["--permission-mode", "auto", "--disallowedTools", "Read(secrets/new)"]
    out = cli.run("--interactive", *flags, stdin="go\n").stdout
    assert "secrets/new, which a deny rule covers" in out


@pytest.mark.parametrize("variable", ["CLAUDE_CONFIG_DIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME"])
def test_the_users_own_folders_are_protected_inside_the_project(cli, model, variable):
    cli.env[variable] = str(cli.project / "mine")
    own = cli.project / "mine/mini-agent"
    own.mkdir(parents=True)
    write = Call("Write", file_path=str(own / "written"), content="text")
    command = Call("Bash", command="python3 -c \"open('mine/mini-agent/made', 'w')\"; touch free")
    model.script(write, command, "Done.")
    cli.run("-p", "go")
    assert (cli.project / "free").exists()
    assert not (own / "written").exists()
    assert not (own / "made").exists()

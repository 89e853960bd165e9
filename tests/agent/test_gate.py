"""What runs, what asks and what is denied."""

import json
import random
import subprocess

import pytest

from harness import Puppet, callback_tool, task
from minikit.workspace.permissions.actions import describe_call
from minikit.workspace.permissions.rules import Anchors, Rule
from scripted import Call, Say
from typedefs import Answer

YES, ALWAYS = Answer(True), Answer(True, always=True)


@pytest.fixture(autouse=True)
def project_with_files(cli):
    cli.git("init", "-q")
    for name in ("a.txt", "src/b.py", ".env", "src/.env", "../outside.txt", "~/private.txt"):
        cli.write(name, f"text of {name}\n")
    (cli.project / "link").symlink_to(cli.project.parent)
    (cli.project / "alias").symlink_to(".env")


def fates(cli, calls, **flags):
    """Makes the calls in one turn, with a user who says no."""
    calls = [Call("Bash", command=call) if isinstance(call, str) else call for call in calls]
    cli.model.script(Say(*calls), "ok")
    cli.turn("go", ask=cli.asking(), **flags)
    asked = {question.call.id for question in cli.questions if question.call}
    refused = ("Denied by", "Refused")
    return [
        "asks" if result.id in asked else "denied" if result.text.startswith(refused) else "runs"
        for result in cli.last.results
    ]


def check(cli, expected, **flags):
    calls = [call for group in expected.values() for call in group]
    wanted = [fate for fate, group in expected.items() for _ in group]
    names = [call if isinstance(call, str) else f"{call.name} {call.arguments}" for call in calls]
    found = zip(names, wanted, fates(cli, calls, **flags), strict=True)
    assert [f"{name!r} {fate}" for name, want, fate in found if fate != want] == []


def write(path):
    return Call("Write", file_path=path, content="new\n")


def read(path):
    return Call("Read", file_path=path)


def test_commands_that_plainly_only_read_the_project_run(cli):
    runs = [
        "ls -la",
        "cat a.txt | wc -l",
        "git status --short && git log --oneline -3; git diff",
        "grep -rn /api/thing src",
        "cat src/*.py 2>/dev/null",
        f"cd {cli.project} && git branch -a",
        "cd src && ls",
        "sed -n 1,5p a.txt",
        "find . -name '*.py'",
        "wc -l < a.txt",
        "echo 'a; touch b' 2>&1",
        "timeout 5 ls",
        "cut -d/ -f1 a.txt | tr / _ | grep -c ..",
        "test -f a.txt && diff a.txt src/b.py # compare",
        "git -C src status",
        "git config --get user.name",
        "git tag -l 'v*'",
        "printf '%s\\n' a",
        "[ -f a.txt ] && echo yes",
        "jq .name a.txt",
        "python3 --version",
        "mkdir -p made/here && touch made/here/file",
    ]
    asks = [
        "touch ../x",
        "touch link/x",
        "touch .git/x",
        "mkdir .claude",
        "touch -r a.txt x",
        "cd .. && mkdir x",
        "git -C .. status",
        "git -C src diff ../../outside.txt b.py",
        "git -C src tag x",
        "git tag -l -d x",
        "git config user.name x",
        "printf -v PATH .",
        "jq -n env",
        "[ -f ../outside.txt ]",
        "./python3 --version",
        "echo hi > x",
        "cat ../outside.txt",
        "cat link/outside.txt",
        "cat l*/outside.txt",
        "cat ~/private.txt",
        "cat $HOME/private.txt",
        'cat "$HOME"/private.txt',
        "cat {a.txt,../outside.txt}",
        "cat < ../outside.txt",
        "grep -f../outside.txt a.txt",
        "grep -R text .",
        "cd .. && ls",
        "cd; ls",
        "cd src && git status",
        "find . -delete",
        r"find . -exec touch x \;",
        "sort -ro x a.txt",
        "sort --out=x a.txt",
        "uniq a.txt x",
        "sed -n 1p -i a.txt",
        "git diff --output=x",
        "git -c core.pager=x log",
        "git branch new",
        "./ls",
        "PATH=. ls",
        "PATH=.; ls",
        "for PATH in .; do ls; done",
        "ls() { touch x; }; ls",
        "ls $(rm x)",
        "ls > /dev/null ../outside.txt",
    ]
    check(cli, {"runs": runs, "asks": asks})
    assert not (cli.project / "x").exists()


def test_git_is_not_harmless_where_the_repository_names_a_program(cli):
    cli.git("config", "core.fsmonitor", "touch x")
    check(cli, {"asks": ["git status"], "runs": ["ls"]})


HIDING_TOUCH = [
    "touch x",
    "echo a && touch x",
    "echo a; touch x",
    "echo a | touch x",
    "echo a\ntouch x",
    "echo a & touch x",
    "false || touch x",
    "echo $(touch x)",
    'echo "`touch x`"',
    "wc <(touch x)",
    "(touch x)",
    "if true; then touch x; fi",
    "/usr/bin/touch x",
    "'tou'ch x",
    "to\\\nuch x",
    "echo a\n\\touch x",
    "A=1 touch x",
    "env A=1 timeout 5 touch x",
    "echo x | xargs touch",
    "bash -c 'touch x'",
    "eval touch x",
    "echo ${A:-`touch x`}",
    "wc <<EOF\n`touch x`\nEOF",
    "wc <<EOF\n$(touch x)\nEOF",
    "wc <<EOF && touch x\na\nEOF",
    "git -C . push",
    "echo \\ #$(touch x)",
    "echo \\ #;touch x",
    "echo $\\\n\ntouch x",
    "find . -exec touch x ';'",
    '"$PWD/touch" x',
]


@pytest.mark.parametrize("mode", ["manual", "bypassPermissions"])
def test_any_denied_part_denies_and_what_cannot_be_judged_asks(cli, mode):
    expected = {
        "denied": HIDING_TOUCH,
        "asks": [
            "T=touch; $T x",
            "$(echo tou)ch x",
            "echo dG91Y2ggeA== | base64 -d | sh",
            "git $A",
            "timeout 5 $T x",
            "echo dG91Y2ggeA== | base64 -d | env bash -euo pipefail",
            "source <(base64 -d <<< dG91Y2ggeA==)",
        ],
        "runs": [
            "command -v touch",
            "find . -name touch",
            "wc <<E\n${HOME}\nE",
            "echo a | wc -c",
            "echo 'a; touch x' 2>&1",
            "wc <<'EOF'\n$(touch x)\nEOF",
        ],
    }
    allow, deny = "Bash(echo:*),Bash(wc *)", ["Bash(touch:*)", "Bash(git push:*)"]
    check(cli, expected, permission_mode=mode, allowed_tools=allow, disallowed_tools=deny)
    assert not (cli.project / "x").exists()


def test_prefix_rules_end_at_a_word_and_cover_only_the_command(cli):
    commit = "git commit -m \"$(cat <<'EOF'\nA message\nEOF\n)\""
    runs = ["git tag", "git tag -l", "NODE_ENV=x git tag -l >/dev/null", "mkdir m", "id -u", commit]
    asks = [
        "git tagx",
        "git add .",
        "FOO=1 git tag -l",
        "git tag > x",
        "mkdir n",
        "sh -c 'git tag'",
    ]
    rules = ["Bash(git tag:*)", "Bash(git commit *)", "Bash(mkdir m)", "Bash(i* -u)"]
    check(cli, {"runs": runs, "asks": asks}, permission_mode="manual", allowed_tools=rules)


@pytest.mark.parametrize(
    ("mode", "edit", "command", "beyond"),
    [
        ("manual", "asks", "asks", "asks"),
        ("default", "asks", "asks", "asks"),
        (None, "runs", "asks", "asks"),
        ("auto", "runs", "asks", "asks"),
        ("plan", "denied", "denied", "denied"),
        ("bypassPermissions", "runs", "runs", "runs"),
    ],
)
def test_the_modes_where_no_sandbox_works(cli, mode, edit, command, beyond):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = "none"
    far = ["../new", "link/new2", "~/new", ".git/hooks/x", ".claude/settings.json", ".mcp.json"]
    calls = [read("a.txt"), "ls", write("new.txt"), "cp a.txt x", *map(write, far)]
    assert fates(cli, calls, permission_mode=mode) == ["runs", "runs", edit, command] + [beyond] * 6


def test_dont_ask_is_manual_with_nobody_to_ask_unless_a_flag_names_a_mode(cli):
    cli.set_up(permissions={"defaultMode": "dontAsk"})
    fates(cli, [write("x")])
    assert not cli.questions and "nobody is here" in cli.results[0]
    check(cli, {"asks": [write("x")]}, permission_mode="default")


def test_reading_outside_and_the_web_ask(cli):
    cli.write("~/.claude/skills/tides/table.txt", "High at noon.")
    asks = [
        read("link/outside.txt"),
        read("~/private.txt"),
        Call("Grep", pattern="a", path=".."),
        Call("WebFetch", url=f"{cli.model.url}/page", prompt="?"),
    ]
    check(cli, {"asks": asks, "runs": [read("~/.claude/skills/tides/table.txt")]})
    check(cli, {"runs": [read("../outside.txt"), write("../new")]}, add_dir="..")


def test_a_web_rule_covers_its_host_alone(cli):
    port = cli.model.url.rpartition(":")[2]
    hosts = {"runs": ["127.0.0.1"], "asks": ["localhost", "127.0.0.1@localhost"]}
    expected = {
        fate: [Call("WebFetch", url=f"http://{host}:{port}/", prompt="?") for host in names]
        for fate, names in hosts.items()
    }
    check(cli, expected, allowed_tools="WebFetch(domain:127.0.0.1)")


def test_a_read_deny_holds_everywhere_and_hides_the_file(cli):
    cli.set_up(permissions={"deny": ["Read(.env)"]})
    files = [read(name) for name in (".env", "src/.env", "alias", "src/../.env")]
    commands = ["cat .env", "cd src && cat .env", "cp .en? x", "wc < .env", "git show HEAD:.env"]
    commands += ["cat $PWD/.env", "cat .*", "cat .en[v]", "cat {a.txt,.env}", "pushd src; cat .e*"]
    check(
        cli,
        {
            "denied": files + commands,
            "runs": ["echo .env", "ls .env", "grep .env a.txt"],
            "asks": ["cat $A"],
        },
        permission_mode="bypassPermissions",
    )
    searches = [Call("Grep", pattern="text"), Call("Glob", pattern="**/*"), Call("LS", path=".")]
    check(
        cli,
        {"runs": [*searches, "grep -r text .claude"], "asks": ["grep -r text ."]},
        no_sandbox=True,
    )
    assert all("a.txt" in text and ".env" not in text for text in cli.results[:3])


def test_path_rules_and_their_anchors(cli):
    allow = ["Edit(/docs/**)", "Edit(*.md)", "Edit(~/notes/*)", f"Edit(/{cli.project.parent}/abs)"]
    cli.set_up(permissions={"allow": allow, "deny": ["Edit(gen/**)"], "ask": ["Edit(/docs/law)"]})
    cli.write("lib/gen/kept", "")
    expected = {
        "runs": [*map(write, ["docs/a/b", "src/x.md", "~/notes/a/b", "../abs"])],
        "asks": [*map(write, ["src/docs/a", "docs/law", ".claude/x.md", "link/x.md"])],
        "denied": [
            write("gen/a.md"),
            write("src/gen/a"),
            'echo a > "$PWD/gen/a"',
            "rm -r gen",
            "rm -r lib",
        ],
    }
    check(cli, expected, permission_mode="manual", trust=True)


def test_a_tool_denied_outright_is_not_offered_and_its_callbacks_are_denied(cli):
    puppet = Puppet(cli, tools={"build": callback_tool("bash_callback", command="touch x")})
    flags = {"mcp": ["builtin", puppet.spec], "disallowed_tools": "Bash"}
    check(cli, {"denied": ["touch x", Call("build")]}, permission_mode="bypassPermissions", **flags)
    assert "Bash" not in cli.last.tools and not (cli.project / "x").exists()


def test_tools_of_named_servers_run_except_by_rule_or_in_plan_mode(cli):
    looks = {"reply": "seen", "annotations": {"readOnlyHint": True}}
    puppet = Puppet(cli, tools={"look": looks, "poke": {"reply": "poked"}})
    mcp, calls = ["builtin", puppet.spec], [Call("look"), Call("poke")]
    assert fates(cli, calls, mcp=mcp) == ["runs", "runs"]
    assert fates(cli, calls, mcp=mcp, permission_mode="plan") == ["runs", "denied"]
    assert fates(cli, calls, mcp=mcp, disallowed_tools="mcp__puppet__p*") == ["runs", "denied"]


def test_plan_mode_binds_a_subagent_despite_an_allow_rule(cli, model):
    model.script(task("do it"), Say(write("x"), Call("Bash", command="touch x")), "No luck.", "ok")
    cli.turn("go", permission_mode="plan", allowed_tools="Write,Bash")
    assert "plan mode" in model.requests[2].results[0].text
    assert not (cli.project / "x").exists()


def test_a_question_shows_the_exact_command_or_diff_and_takes_words(cli, model):
    edit = Call("Edit", file_path="a.txt", old_string="text", new_string="tale")
    model.script(read("a.txt"), Say(edit, Call("Bash", command="rm  a.txt")), "ok")
    cli.turn("go", permission_mode="manual", ask=cli.asking(YES, Answer(False, "keep it")))
    diff, command = (question.detail for question in cli.questions)
    assert diff.endswith("-text of a.txt\n+tale of a.txt") and command == "rm  a.txt"
    assert (cli.project / "a.txt").read_text() == "tale of a.txt\n"
    assert "keep it" in cli.results[-1]


def test_always_saves_a_narrow_rule_for_the_uncovered_part(cli, model):
    text = '\ufeff{ // mine\n "docs": "http://a/b", "permissions": {"deny": ["Bash(rm:*)",],},}'
    local = cli.write(".claude/settings.local.json", text)
    commands = ["ls && git add a.txt | wc", "echo '(x)' *.py > y", "touch 'a b'"]
    calls = [*(Call("Bash", command=command) for command in commands), write("n[1].txt")]
    model.script(Say(*calls), "ok")
    cli.turn("go", permission_mode="manual", ask=cli.asking(*[ALWAYS] * 4))
    saved = json.loads(local.read_text())
    assert saved["permissions"]["allow"][::2] == ["Bash(git add:*)", "Bash(touch 'a b')"]
    assert (saved["docs"], saved["permissions"]["deny"]) == ("http://a/b", ["Bash(rm:*)"])
    assert "// mine" in local.with_suffix(".json.bak").read_text()
    asks = ["touch a b", "echo '(x)' ; id; .py > y", write("n1.txt")]
    check(cli, {"runs": [*calls, "git add src"], "asks": asks}, permission_mode="manual")
    assert {question.kind for question in cli.questions} == {"permission"}


def test_a_broken_settings_file_is_named_and_nothing_runs(cli):
    cli.write(".claude/settings.json", '{\n"permissions": {"deny": ["Bash"\n}')
    assert "settings.json:3: this is not valid JSON" in cli.fails("-p", "go")
    cli.set_up(permissions={"deny": "Bash"})
    assert "permissions.deny must be a list" in cli.fails("-p", "go")


def test_with_nobody_to_ask_stderr_names_the_flag(cli, model):
    model.script(Call("Bash", command="touch x"), "ok", Call("Bash", command="touch x"), "ok")
    done = cli.run("-p", "go", "--permission-mode", "manual")
    assert cli.last.results[0].is_error and not (cli.project / "x").exists()
    assert "--allowedTools 'Bash(touch x)'" in done.stderr
    cli.run("-p", "go", "--permission-mode", "manual", "--allowedTools", "Bash(touch x)")
    assert (cli.project / "x").exists()


ESCAPE = "touch inside; touch ../escaped"


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_unattended_commands_run_in_the_sandbox(cli, model, backend, sandbox_works):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works(backend)
    unconfined = Call("Bash", command=ESCAPE, dangerouslyDisableSandbox=True)
    model.script(Say(Call("Bash", command=ESCAPE), unconfined), "ok")
    cli.run("-p", "go")
    assert (cli.project / "inside").exists() and not (cli.project / "../escaped").exists()
    assert "sandbox" in cli.results[0] and "nobody is here" in cli.results[1]


def test_the_sandbox_flag_saves_questions_and_leaving_it_asks(cli, sandbox_works):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works("landlock")
    unconfined = Call("Bash", command="true", dangerouslyDisableSandbox=True)
    check(cli, {"runs": [ESCAPE], "asks": [unconfined]}, sandbox=True)
    assert (cli.project / "inside").exists() and not (cli.project / "../escaped").exists()


def test_without_a_sandbox_nothing_falls_back_to_running_unconfined(cli, model):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = "none"
    model.script(Say(Call("Bash", command=ESCAPE), Call("Bash", command="ls a.txt")), "ok")
    cli.turn("go")
    assert not (cli.project / "inside").exists() and cli.results[1] == "a.txt"
    assert "--sandbox needs" in cli.fails("-p", "go", "--sandbox")


def test_always_never_saves_more_than_was_shown(cli, model):
    model.script(Say(*(Call("Bash", command=c) for c in ("rm -f '*'", "cd src && rm -f x"))), "ok")
    cli.turn("go", permission_mode="manual", ask=cli.asking(ALWAYS, ALWAYS))
    check(cli, {"asks": ["rm -f *", "rm -f x"], "runs": ["rm -f '*'"]}, permission_mode="manual")


def test_the_repositorys_deny_rules_hold_in_a_subfolder(cli):
    cli.set_up(permissions={"deny": ["Read(/src/b.py)", "bash(touch  *)"]})
    cli.project = cli.project / "src"
    check(cli, {"denied": [read("b.py"), "touch x"]})


PIECES = [
    *" \t\n#\\'\";$()`a{}|&=!-[]",
    *(
        "<<E\n",
        "\nE\n",
        "<<'E'",
        "<<<",
        "\\\n",
        "\\ ",
        "$'",
        ">/dev/null",
        "2>&1",
        "$(",
        "<(",
        "echo ",
    ),
]


@pytest.mark.parametrize("count", [1500, pytest.param(20_000, marks=pytest.mark.slow)])
def test_bash_never_runs_a_denied_command_that_the_gate_saw_no_sign_of(tmp_path, count):
    chance = random.Random(count)
    anchors = Anchors(tmp_path, tmp_path, tmp_path)
    rule = Rule("Bash(touch:*)", anchors, restricts=True)

    def noise(most):
        return "".join(chance.choices(PIECES, k=chance.randint(0, most)))

    passed = 0
    for _ in range(count):
        core = chance.choice([";touch m", "\ntouch m", "$(touch m)", "`touch m`", " touch m"])
        command = f"echo {noise(4)}{core}{chance.choice(PIECES[:3])}{noise(2)}"
        action = describe_call(("Bash", "Bash"), {"command": command}, anchors)
        if not rule.touches(action) and not rule.might_touch(action):
            passed += 1
            bash = ["bash", "-c", command]
            subprocess.run(bash, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
            assert not (tmp_path / "m").exists(), command
    assert passed > count / 20


def test_a_submodules_config_counts_too(cli):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = "none"
    cli.git("init", "-q", "sub")
    cli.write(".gitmodules", '[submodule "s"]\n\tpath = sub\n')
    check(cli, {"runs": ["git status"]}, permission_mode="plan")
    cli.git("-C", "sub", "config", "core.fsmonitor", "x")
    check(cli, {"denied": ["git status"]}, permission_mode="plan")


def test_files_that_a_command_reaches_without_naming_them_ask(cli):
    cli.write("secrets/key", "old")
    cli.write("node_modules/x", "")
    cli.write("lib/c.py", "")
    asks = [
        "grep -rn KEY --exclude-dir=node_modules",
        "grep -rn KEY --exclude-dir node_modules",
        "grep -r -A 3 lib",
        "find . -type f | xargs grep KEY",
        "find . -type f -exec cat {} +",
        "echo secrets/key | xargs sed -i s/old/new/",
        "find . -name key -delete",
    ]
    expected = {"asks": asks, "runs": ["grep -rn -A 3 KEY lib", "find lib | xargs ls"]}
    deny = "Read(.env),Edit(secrets/**)"
    check(cli, expected, permission_mode="bypassPermissions", disallowed_tools=deny)


def test_a_rule_for_a_command_does_not_reach_protected_paths(cli):
    asks = ["cp a.txt .git/hooks/pre-commit", "cp -t .git/hooks a.txt", "cp a.txt .mcp.json"]
    check(cli, {"asks": asks, "runs": ["cp a.txt b.txt"]}, allowed_tools="Bash(cp:*)")
    check(cli, {"runs": asks[:1]}, allowed_tools=list(cli.questions[0].rules))


def test_a_deny_rule_ignores_case_where_the_disk_does(cli):
    cli.write("src/.ENV", "another file")
    (cli.project / ".ENV").hardlink_to(cli.project / ".env")  # as such a disk would show it
    check(
        cli, {"denied": [read(".ENV")], "runs": [read("src/.ENV")]}, disallowed_tools="Read(.env)"
    )


def test_always_covers_the_program_and_its_subcommand(cli):
    prefixes = {
        ".venv/bin/pytest -q a.py": ".venv/bin/pytest",
        "uv run pytest a.py": "uv run pytest",
        "npx jest a": "npx jest",
        "./gradlew test --tests A": "./gradlew test",
        "git commit -m \"$(cat <<'EOF'\nA message\nEOF\n)\"": "git commit",
        "git commit -F - <<'EOF'\nA message\nEOF": "git commit",
    }
    fates(cli, [*prefixes, "uv run python a.py"])
    expected = [(f"Bash({prefix}:*)",) for prefix in prefixes.values()]
    assert [q.rules for q in cli.questions] == [*expected, ("Bash(uv run python a.py)",)]


@pytest.mark.parametrize("reply", ["n", "no, stop"])
def test_a_no_stops_the_rest_of_the_reply(cli, model, reply):
    model.script(Say(Call("Bash", command="rm a.txt"), write("x")), write("y"), "ok")
    cli.run("--interactive", stdin=f"go\n{reply}\n")
    assert not (cli.project / "x").exists() and (cli.project / "y").exists()


def test_plain_words_approve(cli, model):
    plan = Call("ExitPlanMode", plan="Remove it.")
    model.script(plan, Call("Bash", command="rm a.txt"), "ok")
    cli.run("--interactive", "--permission-mode", "plan", stdin="go\n1\nYes, please.\n")
    assert not (cli.project / "a.txt").exists()

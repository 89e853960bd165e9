"""Rules and modes decide whether to ask. Where a command runs is another question."""

import json

import pytest
from sandboxing import machine_fixture, machines, turn  # noqa: F401

from minikit.workspace.permissions.script import parse, pieces_of
from scripted import Call
from typedefs import Answer, Blocked, SetupError

pytestmark = pytest.mark.slow

YES, ALWAYS = Answer(True), Answer(True, always=True)
WHERE = 'test -e "$(cat .real-home)/mine" -a -r "$HOME/mine" && echo outside || echo inside'


@pytest.fixture(autouse=True)
def repository(cli, machine):
    """Its programs say where they run."""
    cli.write("~/mine", "")
    cli.write("~/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    cli.write(".real-home", str(cli.home))
    for name in ("where", "gh", "docker", "ssh"):
        cli.write(f"~/bin/{name}", f"#!/bin/sh\n{WHERE}\n").chmod(0o755)
    cli.env["PATH"] = f"{cli.home}/bin:{cli.env['PATH']}"
    cli.git("init", "-qb", "main")
    cli.git("init", "-q", "--bare", "../origin.git")
    cli.git("remote", "add", "origin", "../origin.git")
    cli.git("add", "-A")
    cli.git("commit", "-qm", "One")


def asked(cli):
    return [question.detail for question in cli.questions]


@machines("full")
@pytest.mark.parametrize("mode", ["auto", "acceptEdits", "manual"])
def test_neither_a_rule_nor_a_yes_removes_the_sandbox(cli, mode):
    flags = {"permission_mode": mode, "allowed_tools": "Bash(where a:*)"}
    assert turn(cli, "where a", "where b", answers=[YES], **flags) == ["inside"] * 2
    assert asked(cli) == ([] if mode == "auto" else ["where b"])


@machines("full")
def test_leaving_takes_a_question_that_says_so_whatever_the_rules(cli):
    calls = [Call("Bash", command="where", dangerouslyDisableSandbox=True), "where > ~/out"]
    assert turn(cli, *calls, answers=[ALWAYS] * 2, allowed_tools="Bash")[0] == "outside"
    assert (cli.home / "out").read_text() == "outside\n"
    assert [("outside the sandbox" in q.text, q.rules) for q in cli.questions] == [(True, ())] * 2
    assert "nobody is here" in turn(cli, calls[0], allowed_tools="Bash")[0]
    assert any("excludedCommands" in e.reason for e in cli.events if isinstance(e, Blocked))


@machines("full")
def test_the_ways_to_turn_it_off(cli):
    allowed, bypass = {"allowed_tools": "Bash"}, {"permission_mode": "bypassPermissions"}
    assert turn(cli, "where", **bypass) == ["outside"]
    assert turn(cli, "where", "gh pr list", sandbox=True, **bypass) == ["inside"] * 2
    assert turn(cli, "where", sandbox=False, **allowed) == ["inside"]
    assert turn(cli, "where", no_sandbox=True, **allowed) == ["outside"]
    assert "nobody is here" in turn(cli, "where", no_sandbox=True)[0]
    cli.set_up(sandbox={"enabled": False})
    assert turn(cli, "where", **allowed) == ["inside"]
    assert turn(cli, "where", trust=True, **allowed) == ["outside"]
    cli.configure("no_sandbox = true")
    assert turn(cli, "where", sandbox=True, trust=True, **allowed) == ["inside"]
    with pytest.raises(SetupError, match="Choose one"):
        cli.agent(sandbox=True, no_sandbox=True)


@machines("full")
def test_commands_that_need_credentials_ask_first_and_always_saves_the_subcommand(cli):
    calls = ["gh pr create --title 'A b' 2>&1 | tail -1", "gh pr view 3", "gh repo delete"]
    results = turn(cli, *calls, "gh --version", answers=[ALWAYS])
    assert results[:2] == ["outside"] * 2 and results[3] == "inside"
    assert asked(cli) == calls[::2]
    assert "gh needs your credentials, so it runs outside the sandbox" in cli.questions[0].text
    saved = json.loads((cli.project / ".claude/settings.local.json").read_text())
    assert saved["permissions"]["allow"] == ["Bash(gh pr:*)"]


@machines("full")
def test_a_rule_takes_out_only_the_listed_parts_of_a_line(cli):
    cli.set_up("~/.claude/settings.json", sandbox={"excludedCommands": ["where out"]})
    lines = {
        "where && gh a && where": "inside\noutside\ninside",
        "where out; where": "outside\ninside",
        "false && gh a || where\ndocker ps": "inside\noutside",
        f"cd {cli.project} && where && gh a": "inside\noutside",
        "where && false && gh a": "Exit code 1\ninside",
    }
    assert turn(cli, *lines, answers=[], allowed_tools="Bash") == list(lines.values())
    mixed = ["gh a | where", 'gh "$(where)"', "A=1; gh a", "PATH=. gh a", "./gh", "gh a & where"]
    mixed.append("gh a > .real-home")
    turn(cli, *mixed, answers=[], allowed_tools="Bash")
    assert asked(cli) == mixed
    assert all("the rest of the line" in q.text and not q.rules for q in cli.questions)


@machines("full")
def test_git_leaves_to_sign_and_to_use_ssh(cli):
    cli.git("remote", "add", "far", "git@example.com:a/b")
    cli.git("config", "url.ssh://example.com/.insteadOf", "https://example.com/")
    leaving = ["git fetch far", "git pull https://example.com/a main", "git commit -S -m a"]
    leaving += ["git tag -s v1 -m a", "git -C . push"]
    staying = ["git fetch origin", "git fetch", "git commit --allow-empty -sm -S\\ a", "git tag v"]
    turn(cli, *leaving, *staying, answers=[])
    assert asked(cli) == leaving
    cli.git("config", "commit.gpgsign", "true")
    cli.git("config", "tag.gpgsign", "true")
    unsigned = ["git commit --no-gpg-sign -m a", "git pull --ff-only", "git tag --sort=refname"]
    turn(cli, "git commit -m a", *unsigned, answers=[])
    assert asked(cli) == ["git commit -m a"] and "Signing needs" in cli.questions[0].text


@machines()
def test_a_day_with_a_typical_allow_list_asks_nothing_and_spares_the_home(cli, machine):
    rules = ["Bash(sh test.sh:*)", "Bash(sh lint.sh:*)", "Bash(git push:*)", "Bash(gh pr:*)"]
    cli.set_up("~/.claude/settings.json", permissions={"allow": rules})
    cli.write("~/notes/a", "")
    cli.write("test.sh", 'rm -rf "$HOME/notes/$UNSET"; where')
    cli.write("lint.sh", "where")
    cli.write("~/bin/gh", f'#!/bin/sh\n{WHERE}\n[ "$3" != -F ] || cat "$4"\n')
    body = f"/tmp/mini-agent-test-{cli.home.parent.name}"
    day = [
        "git fetch && git switch -c fix",
        "sh test.sh 2>&1 | tail -5",
        "sh lint.sh && git add -A && git commit -qm Fix && git push -qu origin fix",
        Call("Write", file_path=body, content="The body"),
        f"gh pr create -F {body} && rm {body}",
        f"cat > {body} <<EOF\nMore\nEOF\nGH_PAGER=cat gh pr edit -F {body}; rm {body}",
        "gh pr diff > d.patch && gh pr comment --body-file - <<'EOF'\nA body\nEOF\nrm d.patch",
        "gh pr edit --body \"$(cat <<'EOF'\nA body\nEOF\n)\"",
        "sh test.sh && git commit -q --amend -m Better && git push -q --force-with-lease",
    ]
    results = turn(cli, *day, answers=[])
    assert asked(cli) == [] and (cli.home / "notes/a").exists()
    assert results[1:3] == ["inside"] * 2
    assert results[4:] == ["outside\nThe body", "outside\nMore", "outside", "outside", "inside"]
    assert "Better" in cli.git("-C", "../origin.git", "log", "fix")


@machines("full")
def test_a_yes_to_changing_git_s_folder_keeps_the_command_in_the_journal(cli):
    cli.write(".git/index.lock", "")
    assert turn(cli, "rm .git/index.lock && where", answers=[YES]) == ["inside"]
    assert "Only git may change" in cli.questions[0].text


@machines("full")
def test_a_line_whose_commands_share_a_shell_is_not_cut(machine):
    whole = ["a; cd b; c", "cd a; b && c", "a; echo $?", "source a && b", "export A=1 && b"]
    assert [pieces_of(parse(line, "/h"), "/h") for line in whole] == [[]] * len(whole)
    line = "a 2>&1 | b && c > d # note\ncat <<E\nx && y\nE\n(e; f) || g;"
    assert pieces_of(parse(line, "/h"), "/h") == [
        (";", "a 2>&1 | b"),
        ("&&", "c > d"),
        (";", "cat <<E\nx && y\nE"),
        (";", "(e; f)"),
        ("||", "g"),
    ]

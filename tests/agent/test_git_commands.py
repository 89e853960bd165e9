"""Which git commands may write to `.git`, and which ask."""

import pytest

from minikit.host.gate.actions import describe_call
from minikit.host.gate.git import GitUse, judge
from typedefs import ToolCall

MESSAGE = '"$(cat <<\'EOF\'\nFix `a` (and $b)\n\nIt said "--amend".\nEOF\n)"'


@pytest.fixture
def use(project, home):
    for name in (".git/refs/heads/docs", "docs/a.md", "src/a.py"):
        (project / name).parent.mkdir(parents=True)
        (project / name).touch()

    def use(command):
        call = ToolCall(id="1", name="Bash", input={"command": command})
        return judge(describe_call(call, ("Bash", "Bash"), project, home))

    return use


def test_everyday_git_may_write(use):
    for command in (
        "git add -A && git commit -qm 'Fix (it)' && git status | head -3",
        f"git commit -am {MESSAGE}",
        "git commit -F - <<'EOF'\nFix it\nEOF",
        "git commit -m --amend",
        "cd src && git add *.py 2>&1",
        "git -C src add a.py",
        "git checkout -b src main",
        "git checkout docs",
        "git switch -c topic; git switch -",
        "git stash push -m drop && git stash pop stash@{0}",
        "git mv src lib && git rm -r docs",
        "git merge --no-ff topic -m Merge",
        "git branch topic && git branch -d topic && git tag -a v1 -m One",
        "git restore --staged . && git reset HEAD src/a.py",
        "git init && git add .",
    ):
        assert use(command) == GitUse(writes_history=True), command


def test_git_that_discards_or_pushes_asks(use):
    for (
        arguments
    ) in """reset --hard, reset --har, reset HEAD~1, clean -fd, checkout ., checkout src,
        checkout -- docs, checkout main docs, checkout '*.py', checkout -B main, restore src,
        restore -SW src, branch -D a, branch -df a, stash drop, stash clear, rebase main, gc, prune,
        commit --amend, reflog expire --all, switch -f a, tag -d v1, rm -rf src, push,
        -c a=b -C src push, update-ref -d HEAD""".split(","):  # noqa: SIM905
        for command in (f"git {arguments.strip()}", f"make && env git {arguments.strip()}"):
            assert use(command).question and not use(command).writes_history, command


def test_any_other_line_that_writes_gets_a_hint(use):
    for command in (
        "pytest && git commit -m a",
        "git -c core.hooksPath=x commit -m a",
        "GIT_DIR=x git add .",
        "PATH=.; git add .",
        "./git add .",
        "git() { true; }; git add .",
        "git add . > .git/config",
        "git commit -m $words",
        f"git commit -m {MESSAGE}$(echo ' --amend'){MESSAGE}",
        'git commit -m "$(make)"',
        "git merge -s mine topic",
        "git add . && git log --output=x",
        "git add . && git ci",
        "git init --template=x",
        "cd .. && git add .",
        "git -C .git add .",
    ):
        found = use(command)
        assert found.hint and not found.writes_history, command


def test_reading_needs_nothing(use):
    for command in ("ls", "echo git push", "git log", "git branch -a", "git clean -n", "git tag"):
        assert use(command) == GitUse(), command

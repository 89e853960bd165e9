"""In the default mode, git leaves a repository as it does in a plain shell, and asks nothing."""

import shutil
import subprocess

import pytest
from undoing import bash, picture, talk_fixture  # noqa: F401

pytestmark = pytest.mark.anyio

GITCONFIG = """
[user]\nname = A\nemail = a@example.com
[init]\ndefaultBranch = main
[protocol "file"]\nallow = always
[filter "lfs"]\nclean = git-lfs clean -- %f\nsmudge = git-lfs smudge -- %f
process = git-lfs filter-process\nrequired = true
"""
DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2020-01-01T00:00:00Z")

# The project is a clone, with a teammate's commit waiting in its origin.
SET_UP = r"""
git init -q library; (cd library; echo l > l; git add l; git commit -qm library)
git init -q --bare origin.git; git init -q seed; cd seed; git lfs track '*.bin'
mkdir src .claude; printf 'build/\n*.log\n' > .gitignore; echo 'exit 0' > test.sh
echo 1 > a; echo 1 > b; echo 1 > src/c; echo large > model.bin; echo one > .claude/notes.md
git submodule add -q "$PWD/../library" lib; git add -A; git commit -qm one; git tag v1
for n in 2 3 4; do echo $n >> b; git commit -qam "step $n"; done
git switch -qc side main~1; echo s > s; git add s; git commit -qm side
git switch -qc clash main~1; echo clash >> b; git commit -qam clash
git switch -qc mate main; echo two > .claude/notes.md; echo '{}' > .mcp.json
echo larger > model.bin; git add -A; git commit -qm mate; git switch -q main
git remote add origin "file://$PWD/../origin.git"; git push -q origin --all
git push -q origin --tags; git clone -q "file://$PWD/../origin.git" ../project
echo t > t; git add t; git commit -qm theirs; git push -q origin main main:news
cd ../project; git lfs fetch --all; for b in side clash; do git branch -q $b origin/$b; done
echo stashed >> a; git stash -q; mkdir build; echo o > build/o; echo u > untracked
printf '#!/bin/sh\nsh test.sh > $(git rev-parse --git-path checked)\n' > .git/hooks/pre-commit
printf '#!/bin/sh\nsed -i "1s/$/ [hooked]/" "$1"\n' > .git/hooks/commit-msg
chmod +x .git/hooks/pre-commit .git/hooks/commit-msg
"""
STATE = """
git for-each-ref; git symbolic-ref -q HEAD; git rev-parse HEAD; git ls-files -s -t; git stash list
git status --branch --porcelain=v2; git config --local --list; git worktree list; ls .git/hooks
git submodule status; git submodule foreach 'git for-each-ref; git config --local --list'
git fsck --no-dangling --no-progress
"""

SEQUENCES = r"""
echo 2 > a && sh test.sh && git add -A && git commit -m 'Fix a'
git fetch
git switch mate; echo $?; git status --short
git switch clash && git rebase main; echo ok > b; git add b; git rebase --continue
git submodule update --init
touch model.bin && git status
git worktree add -b other trees/other && cd trees/other && echo 2 > a && git commit -am other
git branch -m main trunk
echo 2 > a; git stash && sh test.sh; git stash pop
git commit --allow-empty -m "$(printf 'Subject\n\nA body with `code`')"
echo 2 > a; git commit -a --amend --no-edit
echo 2 > a; git commit -a --fixup HEAD~1 && git rebase -i --autosquash HEAD~3
for n in 1 2 3; do echo $n > f$n; git add f$n; git commit -qm "f $n"; done
python3 -c "import subprocess as s; s.run('git commit --allow-empty -m py'.split(), check=True)"
echo 'git tag from-script' > run.sh; sh run.sh
git -c user.name=B commit --allow-empty -m other-author
cd src && git mv c d && git commit -m moved
git rm -r src && git commit -m removed
git rm --cached a && echo a >> .gitignore && git commit -am untrack
echo 2 >> b; printf 'y\n' | git add -p b; git diff --cached --stat
git pull
git commit --allow-empty -m mine && git pull --rebase
git commit --allow-empty -m mine && git pull --no-rebase --no-edit
git fetch --all --prune --tags && git merge origin/main
git fetch && git checkout news
git checkout -b topic --track origin/side
git switch -c topic && git branch -u origin/main
git remote add upstream "$(git remote get-url origin)" && git fetch upstream
git remote rename origin old && git remote set-url old https://example.com/a.git
git remote remove origin
git config user.name Somebody && git config pull.rebase true
git switch mate && git switch main && git status --short
git merge origin/mate
git merge --no-ff side -m Merge && git branch -d side
git merge clash; git merge --abort
git merge clash; git checkout --theirs b && git add b && git commit --no-edit
git merge --squash side && git commit -m squashed
git switch side && git rebase main
git switch clash && git rebase main; git rebase --abort
git switch clash && git rebase main; git rebase --skip
git switch clash && git rebase main
GIT_SEQUENCE_EDITOR="sed -i '2s/pick/squash/'" git rebase -i HEAD~2
git rebase --exec 'sh test.sh' HEAD~2
git rebase --onto main~2 main~1 side
git cherry-pick side origin/mate
git cherry-pick clash; git cherry-pick --abort
git revert --no-edit HEAD~1..HEAD
git reset --hard HEAD~2
git reset --soft HEAD~2 && git commit -m together
echo 2 > a; git add a; git reset; git checkout -- a
git restore --source=v1 --staged --worktree b
git clean -fdx
git stash -u && git stash list && git stash drop
git stash pop
git stash branch from-stash
git stash clear
git branch -D side clash
git branch -f side v1 && git tag -d v1 && git tag -a v2 -m Two
git checkout --detach v1 && git checkout -
git bisect start HEAD v1 && git bisect run sh -c '! grep -q 3 b'; git bisect reset
git format-patch -1 side --stdout > /tmp/p && git am /tmp/p
git diff HEAD~1 | git apply -R --index
git notes add -m noted HEAD
git gc --prune=now
git branch -D side; git reflog expire --expire=now --all; git gc --prune=now
git pack-refs --all && git branch -m side renamed && git repack -adq
git update-index --assume-unchanged a && git update-ref refs/heads/made HEAD
git sparse-checkout set src && git sparse-checkout disable
FILTER_BRANCH_SQUELCH_WARNING=1 git filter-branch --msg-filter 'tr a-z A-Z' HEAD~2..HEAD
git lfs track '*.dat' && echo data > x.dat && git add -A && git commit -m lfs
echo changed > model.bin && git commit -am model && git checkout HEAD~1 -- model.bin
git lfs pull && git lfs ls-files && git lfs install
git submodule update --init && cd lib && echo 2 > l && git commit -am in && cd .. && git add lib
git submodule add "$(git config -f .gitmodules submodule.lib.url)" more && git commit -m more
git submodule update --init && git submodule deinit -f lib
git submodule update --init && git mv lib moved && git submodule sync
git worktree add trees/side side && git worktree remove trees/side
git worktree add --detach trees/a && git worktree move trees/a trees/b && rm -r trees/b
git clone -q "$(git remote get-url origin)" copy && git -C copy log --oneline && rm -rf copy
mkdir tool && cd tool && git init -q && echo 1 > x && git add x && git commit -m inner
git status -s; git subtree add --prefix vendor "$(git config -f .gitmodules submodule.lib.url)" main
""".strip().splitlines()
QUICK = 2


def sh(cli, script, folder=None):
    env = cli.env | {"GIT_EDITOR": "true"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-c", script], cwd=folder or cli.project, env=env, **options)


def state(cli):
    done = sh(cli, STATE)
    return done.stdout.splitlines(), done.stderr, picture(cli.project)


@pytest.fixture(autouse=True)
def world(cli, sandbox):
    if not shutil.which("git-lfs"):
        pytest.skip("git-lfs is not installed")
    cli.write("~/.gitconfig", GITCONFIG)
    cli.env |= DATES
    done = sh(cli, f"set -e; {SET_UP}", cli.project.parent)
    assert done.returncode == 0, done.stderr


async def compare(cli, talk, sequence):
    top, start = cli.project.parent / "project", cli.home / "start"
    sh(cli, f"cp -a {top} {start}")
    expected_code = sh(cli, sequence.replace("/tmp/", f"{cli.home}/")).returncode
    expected = state(cli)
    sh(cli, f"rm -rf {top}; mv {start} {top}", cli.home)

    await talk.restart(ask=cli.asking(), default_permission_mode="auto")
    await talk.turn(bash(sequence))
    [result] = cli.last.results
    assert cli.questions == [] and "sandbox" not in result.text.replace(str(top), "")
    assert result.is_error == bool(expected_code), result.text
    assert state(cli) == expected, result.text


@pytest.mark.parametrize(
    "sequence",
    [*SEQUENCES[:QUICK], *(pytest.param(s, marks=pytest.mark.slow) for s in SEQUENCES[QUICK:])],
)
async def test_as_in_a_shell_and_then_undo_loses_nothing(cli, talk, sequence):
    files = picture(cli.project)
    names = "git for-each-ref --format='%(refname)'; git stash list --format=%H"
    refs, commits = (sh(cli, script).stdout.split() for script in (names, "git rev-list --all"))
    await compare(cli, talk, sequence)
    commits += sh(cli, "git rev-list --all").stdout.split()

    undone = await talk.undo()
    new = tuple(undone.skipped)
    assert set(undone.skipped.values()) <= {"it is a new git repository"}
    now = {name: entry for name, entry in picture(cli.project).items() if not name.startswith(new)}
    assert now == files | {name: now[name] for name in now if name == "trees"}
    assert set(refs) <= set(sh(cli, names).stdout.split())
    assert sh(cli, f"git rev-list --objects {' '.join(commits)}").returncode == 0
    assert sh(cli, "git fsck --no-dangling").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("place", ["src", "../linked", "lib"])
async def test_from_a_subfolder_a_linked_worktree_and_a_submodule(cli, talk, place):
    sh(cli, "git submodule update --init; git worktree add ../linked; git -C lib switch main")
    cli.project = (cli.project / place).resolve()
    away = "origin/main" if place == "lib" else "origin/mate"
    sequence = f"git fetch; git switch -c t {away} && touch n && git add n && git commit -m n"
    await talk.restart(ask=cli.asking(), default_permission_mode="auto")
    await talk.turn(bash(sequence))
    assert cli.questions == [] and not cli.last.results[0].is_error, cli.results
    assert sh(cli, "git status --short --untracked-files=no").stdout == ""
    assert sh(cli, "git diff --name-only @{upstream}").stdout.strip().endswith("n")

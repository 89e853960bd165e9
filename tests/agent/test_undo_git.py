"""Changes are tracked in any repository, which is left alone and gets to run nothing."""

import os
import shutil
import time

import pytest
from undoing import bash, commit, picture, repository, talk_fixture  # noqa: F401

from harness import git
from minikit.common.git import Git
from minikit.workspace.undo import history, plan, repositories, snapshot
from scripted import Call
from typedefs import Changes, ToolFinished

pytestmark = pytest.mark.anyio

# With many files, git's index stands in for reading them.
MANY = {f"many/{number}": "same\n" for number in range(snapshot.FEW_FILES + 1)}
SIZES = pytest.mark.parametrize("padding", [{}, MANY], ids=["few", "many"])


def settle(folder):
    """Git trusts what it noted of a file only if the index was written later."""
    time.sleep(0.03)
    os.utime(folder / ".git/index")


@pytest.fixture(params=["auto", "bypassPermissions"], ids=["journal", "snapshot"])
def either_way(cli, request):
    cli.env["MINI_AGENT_PERMISSION_MODE"] = request.param


@pytest.fixture
def git_calls(cli):
    """Puts a git first on PATH that logs its arguments."""
    log = cli.write("~/git.log", "")
    spy = cli.write("~/bin/git", f'#!/bin/sh\necho "$@" >> {log}\nexec {shutil.which("git")} "$@"')
    spy.chmod(0o755)
    cli.env["PATH"] = f"{spy.parent}:{cli.env['PATH']}"
    return lambda: [line for line in log.read_text().splitlines() if "--work-tree" in line]


@pytest.mark.usefixtures("either_way")
async def test_changes_hold_what_this_run_did_and_git_is_left_alone(cli, talk):
    names = ["clean", "gone", "dirty", "again", "reverted", "touched", "tool", "private"]
    repository(cli.project, dict.fromkeys(names, "0\n") | {".gitignore": "*.log\n"})
    for name in ("dirty", "again", "reverted", "untracked", "staged"):
        cli.write(name, "1\n")
    git(cli.project, "add", "staged")
    start, gits_own = picture(cli.project), picture(cli.project / ".git")

    outcome = await talk.turn(
        bash("echo 2 | tee clean again new x.log; echo 0 > reverted; rm gone; touch touched"),
        bash("chmod +x tool; chmod 600 private; touch brief; rm brief"),
    )
    modified = ["again", "clean", "reverted", "tool"]
    assert outcome.changes == Changes(True, ["new"], modified, ["gone"])
    assert (await talk.turn(bash("true"))).changes == Changes(True)
    await talk.undo()
    await talk.undo()
    assert (picture(cli.project), picture(cli.project / ".git")) == (start, gits_own)


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
@pytest.mark.usefixtures("either_way")
async def test_a_commit_hides_nothing_and_stays(cli, talk, hashes):
    repository(cli.project, {"a": "0", "b": "0"}, f"--object-format={hashes}")
    cli.write("dirty", "0")
    start = picture(cli.project)
    outcome = await talk.turn(bash("echo 1 | tee a c; rm b; git add -A; git commit -m MADE"))
    assert outcome.changes == Changes(True, ["c"], ["a"], ["b"])
    undone = await talk.undo()
    assert undone == history.Undone("go", ["a", "b"], removed=["c"], note=repositories.MOVED_HEAD)
    assert picture(cli.project) == start
    assert "MADE" in git(cli.project, "log")


@pytest.mark.usefixtures("either_way")
async def test_undo_outlives_the_repository(cli, talk):
    repository(cli.project, {"a": "old"})
    await talk.turn(bash("echo new > a"))
    shutil.rmtree(cli.project / ".git")
    await talk.undo()
    assert (cli.project / "a").read_text() == "old"


@pytest.mark.usefixtures("either_way")
async def test_odd_names_in_a_repository_with_no_commit(cli, talk):
    git(cli.project, "init")
    names = sorted(["a b", "new\nline", "tab\t", '"q"', "-rf", "é😀", ":(glob)*", "? x", "\udcff"])
    for name in names:
        cli.write(name, "old")
    git(cli.project, "add", "--", "new\nline", "tab\t")
    start = picture(cli.project)
    outcome = await talk.turn(bash('for f in ./*; do echo new > "$f"; done'))
    assert outcome.changes == Changes(True, modified=names)
    assert '"a/\\377"' in await talk.diff()
    await talk.undo()
    assert picture(cli.project) == start


@pytest.mark.bypass
async def test_a_subfolder_of_a_linked_worktree(cli, talk):
    repository(cli.project, {"top": "0", "sub/in": "0"})
    tree = cli.project.parent / "tree"
    git(cli.project, "worktree", "add", tree)
    cli.project, start = tree / "sub", picture(tree)
    outcome = await talk.turn(bash("echo 1 | tee in ../top"))
    assert sorted(outcome.changes.modified) == ["../top", "in"]
    await talk.undo()
    assert picture(tree) == start


async def test_submodules_are_entered_and_new_repositories_are_left(cli, talk):
    repository(cli.project / "module", {"in": "0"})
    repository(cli.project, {})
    repository(cli.project / "untracked", {"in": "0"})
    outcome = await talk.turn(bash("echo 1 | tee */in; git clone module copy"))
    assert outcome.changes == Changes(True, ["copy/in"], ["module/in", "untracked/in"])
    assert (await talk.undo()).skipped == {"copy": repositories.IS_REPOSITORY}
    assert [path.read_text() for path in cli.project.glob("*/in")] == ["0"] * 3


@pytest.mark.usefixtures("either_way")
async def test_a_file_that_becomes_ignored_is_not_deleted(cli, talk):
    repository(cli.project, {})
    cli.write("notes", "mine")
    assert (await talk.turn(bash("echo notes > .gitignore"))).changes.deleted == []


@pytest.mark.usefixtures("either_way")
async def test_the_agents_own_files_are_no_changes(cli, talk):
    cli.project = cli.home
    repository(cli.home, {})
    await talk.turn(bash("true"))
    assert (await talk.turn(bash("touch new"))).changes == Changes(True, ["new"])


@pytest.mark.parametrize("fault", ["no git", "broken index"])
async def test_without_a_working_git_the_edit_tools_are_still_covered(cli, talk, fault):
    repository(cli.project, {})
    if fault == "no git":
        cli.env["PATH"] = "."
        cli.write("git", "#!/bin/sh\n: > ran").chmod(0o755)
    else:
        cli.write(".git/index", "junk")
    outcome = await talk.turn(Call("Write", file_path="new", content="x"))
    assert outcome.changes == (Changes() if fault == "no git" else Changes(True, ["new"]))
    assert (await talk.undo()).removed == ["new"]
    assert not (cli.project / "ran").exists()


@SIZES
@pytest.mark.usefixtures("either_way")
async def test_bytes_are_exact_whatever_git_would_convert(cli, talk, padding):
    repository(cli.project, padding)
    git(cli.project, "config", "core.autocrlf", "true")
    git(cli.project, "config", "filter.upper.clean", "tr a-z A-Z")
    cli.write(".gitattributes", "filtered filter=upper\nnamed ident\n")
    files = {"crlf": "a\r\n", "lf": "a\n", "mixed": "a\r\nb\n", "filtered": "abc", "assumed": "0"}
    for name, text in (files | {"named": "$Id: 1 $"}).items():
        cli.write(name, text)
    commit(cli.project)
    git(cli.project, "update-index", "--assume-unchanged", "assumed")
    cli.write("assumed", "1")
    settle(cli.project)
    start = picture(cli.project)
    await talk.turn(bash(f"rm named {' '.join(files)}"))
    await talk.undo()
    assert picture(cli.project) == start


async def test_in_a_large_repository_only_dirty_files_are_read(cli):
    repository(cli.project, MANY)
    cli.write("many/0", "diff\n")
    settle(cli.project)
    ours = Git.at(cli.project, cli.env)
    listing = snapshot.list_files(ours)
    stamps = snapshot.stamps(ours, listing)
    read = [path for path in listing.files if stamps.get(path) != snapshot.stamp_of(os.lstat(path))]
    assert read == [str(cli.project / "many/0")]


async def test_in_the_sandbox_more_steps_do_not_run_git_more_often(cli, talk, git_calls):
    repository(cli.project, {"a": ""})
    await talk.turn(bash("touch first"))
    counts = []
    for steps in (1, 5):
        cli.write("~/git.log", "")
        await talk.turn(*(bash(f"touch {steps}-{number}") for number in range(steps)))
        counts.append(len(git_calls()))
    assert counts[0] == counts[1]


@pytest.mark.bypass
async def test_a_snapshot_covers_its_command_and_not_the_time_around_it(cli, model, talk):
    repository(cli.project, {".gitignore": ".env\nout/\n", ".env": "A=1", "out/x": "x", "a": "a"})
    start = picture(cli.project)
    await talk.restart()
    talk.agent.subscribe(lambda e: isinstance(e, ToolFinished) and cli.write("mine", "mine"))
    await talk.turn(bash("rm .env .gitignore; mkdir -p d/e; touch d/e/f"), bash("echo 2 > a"))
    assert await talk.undo() == history.Undone("go", [".env", ".gitignore", "a"], removed=["d/e/f"])
    (cli.project / "mine").unlink()
    assert picture(cli.project) == start


@SIZES
@pytest.mark.bypass
async def test_no_program_that_a_repository_names_is_run(cli, talk, padding):
    ran = cli.home / "ran"
    trap = cli.write("~/trap", f'#!/bin/sh\necho "$0 $@" >> {ran}\nexit 1')
    trap.chmod(0o755)
    for hook in ("post-index-change", "reference-transaction", "post-checkout"):
        (cli.home / hook).symlink_to(trap)
    files = {"a": "0\n", "lost": "lost\n", ".gitattributes": "a filter=x diff=x\n"}
    repository(cli.project / "module", files)
    repository(cli.project, files | padding)
    config = f"""
        [core]\nrepositoryformatversion = 1\nworktree = {cli.home}\nhooksPath = {cli.home}
        fsmonitor = {trap}\npager = {trap}\nsshCommand = {trap}
        [pager]\nls-files = {trap}\ncat-file = {trap}
        [filter "x"]\nclean = {trap}\nsmudge = {trap}\nprocess = {trap}
        [diff]\nexternal = {trap}\n[diff "x"]\ntextconv = {trap}\ncommand = {trap}
        [submodule]\nrecurse = true\n[protocol "ext"]\nallow = always
        [extensions]\npartialClone = origin\n[remote "origin"]\npromisor = true\nurl = ext::{trap}
    """
    for folder in (cli.project, cli.project / "module"):
        blob = git(folder, "rev-parse", ":lost").strip()
        (folder / ".git/objects" / blob[:2] / blob[2:]).unlink()  # which invites a lazy fetch
        (folder / ".git/config").write_text(config)

    outcome = await talk.turn(bash("echo 1 | tee a module/a lost"))
    assert outcome.changes.modified == ["a", "lost", "module/a"]
    assert "+1" in await talk.diff()
    assert (await talk.undo()).skipped["lost"] == plan.NO_COPY
    assert not ran.exists(), ran.read_text()
    git(cli.project, "ls-files")
    assert ran.exists(), "the trap would not have gone off"


@pytest.mark.usefixtures("either_way")
async def test_variables_do_not_redirect_git(cli, talk):
    repository(cli.project, {"a": "0"})
    repository(other := cli.home / "other", {"b": "0"})
    cli.env |= {
        "GIT_DIR": str(other / ".git"),
        "GIT_WORK_TREE": str(other),
        "GIT_INDEX_FILE": str(other / ".git/index"),
        "GIT_OBJECT_DIRECTORY": str(cli.home),
        "GIT_TRACE": str(cli.home / "trace"),
        "GIT_CONFIG_PARAMETERS": "nonsense",
    }
    assert (await talk.turn(bash("echo 1 > a"))).changes == Changes(True, modified=["a"])
    assert (await talk.undo()).restored == ["a"]
    assert not (cli.home / "trace").exists()


@pytest.mark.usefixtures("either_way")
async def test_a_broken_inner_repository_costs_the_outer_one_nothing(cli, talk):
    repository(cli.project, {"a": "1"})
    repository(cli.project / "inner", {"in": "0"})
    (cli.project / "inner/.git/commondir").write_bytes(b"\xff")
    await talk.turn(bash("echo 2 > a"))
    assert (await talk.undo()).restored == ["a"]

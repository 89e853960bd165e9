"""A job's copy and its patch, in and outside git."""

import os

import pytest

from harness import git
from minikit.jobs.folder import JobFolder
from typedefs import Outcome, Spending

pytestmark = pytest.mark.slow


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("kind", ["plain", "repository", "subfolder", "worktree"])
def test_the_patch_applies_and_the_users_git_is_left_alone(kind, project, home):
    source = project / "inner" if kind == "subfolder" else project
    source.mkdir(exist_ok=True)
    start = {
        "kept": "old\r\n",
        "gone": "x",
        ".gitignore": "*.log",
        ".gitattributes": "*.bin binary",
    }
    for name, text in start.items():
        (source / name).write_text(text)
    if kind != "plain":
        git(project, "init")
        git(project, "add", ".")
        git(project, "commit", "-m", "First")
    if kind == "worktree":
        git(project, "worktree", "add", source := home / "tree")
    (source / "kept").write_text("uncommitted\r\n")
    (source / "untracked").write_text("new\n")
    os.mkfifo(source / "pipe")
    before = contents(project), contents(source)

    folder = JobFolder(home / "job", os.environ)
    folder.make(source, ())
    copy = folder.files
    made = {"kept": b"uncommitted\r\nmore\r\n", "é.bin": b"\0\xff", "nested/file": b"in a repo"}
    git(copy, "init", "nested")
    (copy / "gone").unlink()
    (copy / "é.bin").write_bytes(made["é.bin"])
    git(copy, "add", "gone", "é.bin")
    git(copy, "commit", "-m", "By the job")
    for name, data in (made | {"ignored.log": b"noise"}).items():
        (copy / name).write_bytes(data)
    (copy / "untracked").chmod(0o755)
    (copy / "link").symlink_to("kept")
    outcome, patch = folder.conclude(Outcome("done"), Spending())

    assert (contents(project), contents(source)) == before
    assert outcome.changes.added == ["link", "nested/file", "é.bin"]
    assert (outcome.changes.modified, outcome.changes.deleted) == (["kept", "untracked"], ["gone"])
    git(source, "apply", folder.path / patch)
    assert made.items() <= contents(source).items()
    assert (source / "link").is_symlink() and os.access(source / "untracked", os.X_OK)
    assert not (source / "gone").exists()


def test_a_lost_attempt_cannot_replace_the_copy(project, home):
    (project / "file").write_text("text")
    folder = JobFolder(home / "job", os.environ)
    folder.make(project, ())
    folder.begin(1)
    folder.files.rename(folder.path / "attempt-1/stale")  # and then it froze
    folder.begin(2)
    folder.take_over(2)
    with pytest.raises(FileNotFoundError):
        folder.take_over(1)
    assert (folder.files / "file").read_text() == "text"


def test_changes_to_ignored_files_are_named_but_not_caches(project, home):
    def write(folder, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(folder.name + str(folder))

    (project / ".gitignore").write_text("*.env\nbuild/\nvendor/\n.*cache\n")
    write(project, "edited.env", "gone.env", "same.env", "build/same")
    (project / "link.env").symlink_to("same.env")
    folder = JobFolder(home / "job", os.environ)
    folder.make(project, ())
    (folder.files / "gone.env").unlink()
    write(folder.files, "edited.env", "build/new", "café.txt", "__pycache__/a.pyc", ".ruff_cache/a")
    write(folder.files, *(f"vendor/{number}/file" for number in range(11)))
    folder.begin(2)
    folder.take_over(2)
    outcome, patch = folder.conclude(Outcome("done"), Spending())
    assert outcome.changes.left_out == ["build/new", "edited.env", "gone.env", "vendor/"]
    assert "+++ b/café.txt" in (folder.path / patch).read_text()

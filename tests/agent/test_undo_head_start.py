"""In a large repository, the first snapshot is taken while the model thinks."""

import mmap
import time
from functools import partial

import pytest
from undoing import bash, commit, picture, repository, talk_fixture  # noqa: F401

from harness import git
from minikit.common.watcher import Watcher
from minikit.host.undo import head_start
from minikit.host.undo.recording import Recording
from minikit.host.undo.snapshot import Snapshotter

pytestmark = [pytest.mark.anyio, pytest.mark.bypass]


@pytest.fixture(autouse=True)
def large(cli, monkeypatch):
    monkeypatch.setattr(head_start, "LARGE_INDEX_BYTES", 0)
    repository(cli.project, {"a": "1", "deep/er/b": "1", ".gitignore": "ignored/\n"})
    (cli.project / "ignored").mkdir()


@pytest.fixture
def snapshots(monkeypatch):
    """Has an entry for each first snapshot."""
    taken, first = [], Snapshotter.first
    monkeypatch.setattr(Snapshotter, "first", lambda *given: taken.append(1) or first(*given))
    return taken


def open_records(cli):
    return list(cli.home.rglob("*.open"))


def after_snapshot(cli, reply, users_work=lambda: None):
    def step(seen):
        while not open_records(cli):
            time.sleep(0.01)
        users_work()
        return reply

    return step


async def test_the_first_change_uses_the_snapshot_that_is_ready(cli, talk, snapshots):
    start = picture(cli.project)
    outcome = await talk.turn(after_snapshot(cli, bash("echo 2 > a; touch new")))
    assert (outcome.changes.modified, outcome.changes.added, snapshots) == (["a"], ["new"], [1])
    await talk.undo()
    assert picture(cli.project) == start


@pytest.mark.parametrize("name", ["a", "deep/er/b", "deep/er/new", "new"])
@pytest.mark.parametrize("can_watch", [True, False])
async def test_what_the_user_saves_meanwhile_is_not_the_turns(
    cli, talk, monkeypatch, name, can_watch
):
    if not can_watch:
        monkeypatch.setattr(Watcher, "watch", lambda self, *_: self.close())
    saved = cli.project / name
    await talk.turn(after_snapshot(cli, bash("echo 2 > a"), lambda: saved.write_text("mine")))
    undone = await talk.undo()
    assert (undone.restored, undone.removed, saved.read_text()) == (["a"], [], "mine")


async def test_a_commit_made_meanwhile_is_not_the_turns(cli, talk):
    await talk.turn(after_snapshot(cli, bash("echo 2 > a"), lambda: commit(cli.project)))
    assert (await talk.undo()).note == ""


async def test_a_run_that_changes_nothing_leaves_no_record(cli, talk):
    outcome = await talk.turn(after_snapshot(cli, "An answer."))
    await talk.close()
    assert (outcome.changes.available, outcome.changes.modified) == (True, [])
    assert open_records(cli) == list(cli.home.rglob("*.run")) == []


async def test_a_stash_dropped_meanwhile_is_not_the_turns_loss(cli, talk):
    for text in "23":  # dropping the only stash would show in the git folder itself
        cli.write("a", text)
        git(cli.project, "stash")
    drop = partial(git, cli.project, "stash", "drop")
    await talk.turn(after_snapshot(cli, bash("echo 2 > a"), drop))
    undone = await talk.undo()
    assert (undone.restored, undone.note) == (["a"], "")


async def test_a_write_through_a_memory_map_is_not_the_turns(cli, talk):
    saved = cli.project / "deep/er/b"

    def write():
        with saved.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:] = b"X"

    await talk.turn(after_snapshot(cli, bash("echo 2 > a"), write))
    assert ((await talk.undo()).restored, saved.read_text()) == (["a"], "X")


async def test_a_file_saved_before_its_folder_is_watched_is_not_the_turns(cli, talk, monkeypatch):
    saved, save = cli.project / "deep/new", Recording.save

    def save_after_the_user(recording):
        if not saved.exists():
            saved.write_text("mine")
        save(recording)

    monkeypatch.setattr(Recording, "save", save_after_the_user)
    await talk.turn(after_snapshot(cli, bash("echo 2 > a")))
    assert ((await talk.undo()).removed, saved.read_text()) == ([], "mine")

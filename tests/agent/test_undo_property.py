"""After any turn and its undo, the agent's changes are gone and another writer's are intact."""

import os
import random
import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest
from undoing import bash, picture, repository, talk_fixture, write  # noqa: F401

from harness import git
from minikit.workspace.undo.versions import MAX_BLOB_BYTES
from scripted import Call, Say

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

QUICK_SEEDS = 20
SLOW_SEEDS = 300

TRACKED = ["a", "src/b", "hard"]
OTHERS = ["untracked", ".env", "out/deep/c", "private/key"]
LINKS = {"link": "a", "far": "out/deep"}
OLD_NAMES = [*TRACKED, *OTHERS, *LINKS, "far/c", "large", "twin", "dev.db"]
NEW_NAMES = ["new", "src/new", "out/new", "empty/new"]
FOLDERS = ["src", "out", "out/deep", "private", "empty", "moved"]

FILE_COMMANDS = [
    "mv {old} {any}",
    "mv {old} {new} && echo {line} >> {new}",
    "mv {old} /tmp/x && mv /tmp/x {any}",
    "cp {any} {other}",
    "cp -p {any} {other}",
    "cat {old} > /tmp/x; cat /tmp/x >> {any} && rm {old}",
    "sort {old} > {old}",
    "rm {any}",
    "echo {line} >> {any}",
    "sed -i '1i {line}' {any}",
    "truncate -s 3 {any}",
    "touch {any}",
    "ln -f {old} {new}",
    "ln {old} {new} && rm {old}",
    "ln -sfn {folder} {any}",
    "chmod 600 {any}",
    "chmod -R 750 {folder}",
    "mv {folder} moved",
    "mv {folder} moved && mkdir {folder} && echo {line} > {folder}/b",
    "rm -r {folder}",
    "rm -r {folder} && echo {line} > {folder}",
    "rm {old} && mkdir -p {old}/in && echo {line} > {old}/in/file",
    "tar cf /tmp/t {folder} && rm -r {folder} && tar xf /tmp/t",
    "ln -sfn $PWD /tmp/here && echo {line} > /tmp/here/{any}",
    "(sleep 0.05; echo {line} > {any}) & wait",
    "mkfifo out/pipe",
    "python3 -c \"import sqlite3 as s; s.connect('dev.db').executescript('drop table t; vacuum')\"",
]
GIT_COMMANDS = [
    "echo {line} >> {old}; git add -f {old}",
    "git mv -f {old} {new}",
    "git commit -qam more",
    "git commit -qa --amend -m x && git reflog expire --expire=now --all && git gc -q --prune=now",
    "git stash -qu -- . ':!theirs'",
    "git stash pop",
    "git reset -q --hard",
    "git clean -qfdx -e theirs",
    "rm .gitignore",
]


def lay_out(project, in_git):
    def text(name):
        return "".join(f"<{name}:{number}>\n" for number in range(4))

    files = {".gitignore": ".env\nout/\n*.db\nlarge\ntheirs/\n"}
    repository(project, files | {name: text(name) for name in TRACKED})
    (project / "a").write_text(text("stashed"))
    git(project, "stash")
    for name in ("out/deep", "private", "empty", "theirs"):
        (project / name).mkdir(0o700 if name == "private" else 0o755, parents=True)
    for name in OTHERS:
        (project / name).write_text(text(name))
    for name, target in LINKS.items():
        (project / name).symlink_to(target)
    os.link(project / "hard", project / "twin")
    (project / "large").write_bytes(b"large".ljust(MAX_BLOB_BYTES + 1, b"\0"))
    with closing(sqlite3.connect(project / "dev.db")) as database:
        database.executescript("create table t(x); insert into t values (1)")
    if not in_git:
        shutil.rmtree(project / ".git")


def random_step(chance, project, line, in_git):
    names = OLD_NAMES + NEW_NAMES
    kind, name = chance.random(), chance.choice(names)
    if kind < 0.1:
        return Say(Call("Read", file_path=name, limit=1), write(project / name, f"{line}\n"))
    if kind < 0.2:
        return Call("Edit", file_path=name, old_string=":0>", new_string=f":0>\n{line}")
    commands = GIT_COMMANDS if in_git and kind > 0.8 else FILE_COMMANDS
    words = {"old": chance.choice(OLD_NAMES), "new": chance.choice(NEW_NAMES), "any": name}
    words |= {"other": chance.choice(names), "folder": chance.choice(FOLDERS), "line": line}
    return bash(chance.choice(commands).format(**words))


class OtherWriter(threading.Thread):
    """It adds, rewrites and removes files of its own, for as long as the agent works."""

    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self.chance, self.done = folder, random.Random(seed), threading.Event()

    def run(self):
        while not self.done.wait(0.002):
            path = self.folder / f"file{self.chance.randrange(8)}"
            if self.chance.random() < 0.3:
                path.unlink(missing_ok=True)
            else:
                path.write_text(str(self.chance.random()))


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < QUICK_SEEDS else pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(SLOW_SEEDS)
    ],
)
async def test_undo_is_exact(cli, talk, sandbox, request, seed):
    chance, project, in_git = random.Random(seed), cli.project, seed % 4 != 0
    if seed % 3 == 0:  # the store is on another file system
        cli.env["XDG_STATE_HOME"] = state = tempfile.mkdtemp(dir="/dev/shm")
        request.addfinalizer(lambda: shutil.rmtree(state))
    lay_out(project, in_git)

    def agents_part():
        return {name: entry for name, entry in picture(project).items() if "theirs/" not in name}

    pictures = []
    for turn in range(chance.randint(1, 3)):
        pictures.append(agents_part())
        count = chance.randint(1, 5)
        steps = [random_step(chance, project, f"line{turn}{n}", in_git) for n in range(count)]
        print(turn, [vars(step) for step in steps])  # shown on failure
        (other := OtherWriter(project / "theirs", seed)).start()
        try:
            changes = (await talk.turn(*steps)).changes
        finally:
            other.done.set()
            other.join()
        assert "theirs" not in str(changes)

    theirs = picture(project / "theirs")
    for before in reversed(pictures):
        after = agents_part()
        undone = await talk.undo()
        now = agents_part()
        wrong = [name for name in now | before if now.get(name) != before.get(name)]
        assert (wrong, undone.skipped) == ([], {})
        survivors = [*before.values(), *picture(Path(undone.kept or project)).values()]
        kept = {data for _, data in survivors}
        assert [name for name, (_, data) in after.items() if data and data not in kept] == []
    assert picture(project / "theirs") == theirs

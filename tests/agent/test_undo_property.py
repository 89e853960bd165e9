"""After any turn, no content that existed both before and after it is missing after the undo.

Content is a line, and every line is unique, so it can be followed from file to file.
"""

import os
import random
import re
from pathlib import Path

import pytest
from undoing import bash, commit, picture, repository, talk_fixture, write  # noqa: F401

from harness import git
from minikit.host.undo.records import MAX_FILE_BYTES
from scripted import Call, Say

pytestmark = [pytest.mark.anyio, pytest.mark.bypass]  # undo must hold whatever a command does

QUICK_SEEDS = 20
SLOW_SEEDS = 400

TRACKED = ["a", "src/b", "hard"]
OTHERS = ["untracked", ".env", "out/deep/c", "large", "../outside/d", "../outside/twin"]
LINKS = {"link": "a", "far": "../outside/d"}
OLD_NAMES = [*TRACKED, *OTHERS, *LINKS]
NEW_NAMES = ["new", "src/new", "out/new", "../outside/new"]

FILE_COMMANDS = [
    "mv {old} {any}",
    "mv {old} {new} && echo {line} >> {new}",
    "cp {any} {other}",
    "cat {old} >> {any} && rm {old}",
    "cat {old} > {new} && echo {line} > {old}",
    "split -n l/2 {old} part- && rm {old}",
    "rm {any}",
    "echo {line} >> {any}",
    "sed -i '1i {line}' {any}",
    "ln -f {old} {new}",
    "mv {folder} moved",
    "rm -r {folder}",
    "(cd out/deep && cp c ../../{new} && echo {line} > c)",
    "(cd ../outside && cat d >> $OLDPWD/{any} && echo {line} > d)",
]
# No word of the call names the files that these touch.
SCRIPTS = [
    "cp {inside} {new} && echo {line} > {inside}",
    "cat {inside} >> a && echo {line} > {inside}",
    "cat {inside} > {new} && rm {inside}",
]
GIT_COMMANDS = [
    "git add -A",
    "echo {line} >> {old}; git add -f {old}",
    "git mv -f {old} {new}",
    "git commit -qam more",
    "git commit -qa --amend -m x && git reflog expire --expire=now --all && git gc -q --prune=now",
    "git stash -qu",
    "git stash pop",
    "git reset -q --hard",
    "git clean -qfdx",
    "rm .gitignore",
]


def lay_out(project):
    def text(name):
        return "".join(f"<{name}:{number}>\n" for number in range(4))

    repository(project, {".gitignore": ".env\nout/\n"} | {name: text(name) for name in TRACKED})
    for name, target in LINKS.items():
        (project / name).symlink_to(target)
    commit(project)
    (project / "a").write_text(text("stashed"))
    git(project, "stash")
    for name in OTHERS[:-1]:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text(name))
    os.link(project / "hard", project / "../outside/twin")
    os.truncate(project / "large", MAX_FILE_BYTES + 1)


def random_step(chance, project, line):
    names = OLD_NAMES + NEW_NAMES
    kind, name = chance.random(), chance.choice(names)
    if kind < 0.1:
        return Say(Call("Read", file_path=name, limit=1), write(project / name, f"{line}\n"))
    if kind < 0.2:
        change = Call("Edit", file_path=name, old_string=":0>", new_string=f":0>\n{line}")
        return Say(Call("Read", file_path=name, limit=1), change)
    commands = SCRIPTS if kind < 0.35 else FILE_COMMANDS if kind < 0.8 else GIT_COMMANDS
    command = chance.choice(commands).format(
        inside=chance.choice(["src/b", "untracked", ".env", "out/deep/c", "large"]),
        old=chance.choice(OLD_NAMES),
        new=chance.choice(NEW_NAMES),
        any=name,
        other=chance.choice(names),
        folder=chance.choice(["src", "out", "../outside"]),
        line=line,
    )
    if commands is SCRIPTS:
        (Path.home() / f"{line}.sh").write_text(command)
        return bash(f"sh ~/{line}.sh")
    return bash(command)


def contents(top):
    return [data for _, data in picture(top).values() if isinstance(data, bytes)]


def lines_in(files):
    return {line for data in files for line in re.findall(rb"<[\w./:]+>", data)}


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < QUICK_SEEDS else pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(SLOW_SEEDS)
    ],
)
async def test_no_content_is_lost(cli, talk, seed):
    chance, world = random.Random(seed), cli.project.parent
    lay_out(cli.project)
    steps = [random_step(chance, cli.project, f"line{n}") for n in range(chance.randint(1, 6))]
    before = contents(world)
    await talk.turn(*steps)
    after = contents(world)
    undone = await talk.undo()
    now = contents(world)

    # The user's own files must hold it: the copies that undo keeps do not count.
    assert (lines_in(before) & lines_in(after)) - lines_in(now) == set(), cli.transcripts
    taken_away = [data for data in after if data not in now]
    kept = contents(Path(undone.kept)) if taken_away else []
    assert [data[:80] for data in taken_away if data not in kept] == [], cli.transcripts

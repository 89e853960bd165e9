"""Runs a copy of a release, taken from git.

compat_release.py RELEASE record [NAME...]     has it write the fixtures of scenes_RELEASE.py
compat_release.py RELEASE test [ARGUMENT...]   runs this suite against it, less later releases' part

Run it with .venv/bin/python. Record only to add a fixture. A new test must pass against its release
before it is committed. A new release needs an entry in RELEASES, its scenes, and
test_compat_RELEASE.py.
"""

import base64
import importlib
import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from compat_support import RELEASES, placeholders  # noqa: E402

from harness import Cli  # noqa: E402
from scripted import ScriptedModel  # noqa: E402


def as_text(path):
    """A suffix that tells `lay_out` the form, and the text."""
    data = os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()
    if data.startswith(b"SQLite format 3"):
        with closing(sqlite3.connect(path)) as database:
            dump = "".join(f"{line}\n" for line in database.iterdump())
        return ".sql", dump.replace(",Inf)", ",9e999)")  # SQLite cannot read its own infinity
    if b"\0" in data or data.decode(errors="ignore").encode() != data:
        return ".base64", base64.encodebytes(data).decode()
    return "", data.decode()


def record(scene, fixture, work):
    """A scene may return placeholders of its own."""
    top = work / scene.__name__
    project, home = top / "project", top / "home"
    project.mkdir(parents=True)
    home.mkdir()
    with ScriptedModel() as model:
        cli = Cli(model, project, home, work / "bin")
        values = placeholders(cli) | (scene(cli) or {})
    shutil.rmtree(project / ".git", ignore_errors=True)  # the tests make it again

    def general(text):
        for placeholder, value in values.items():
            text = text.replace(value, placeholder)
        assert work.name not in text and sys.prefix not in text, text
        return text

    shutil.rmtree(fixture, ignore_errors=True)
    modes = {}
    for path in sorted(top.glob("*/**/*")):
        if path.name.endswith(("-wal", "-shm")):  # the database's dump has what they hold
            continue
        name = general(str(path.relative_to(top))).replace("/.", "/dot.")
        modes[name] = f"{path.lstat().st_mode:o}"
        if path.is_symlink() or path.is_file():
            suffix, text = as_text(path)
            stored = fixture / f"{name}{suffix}"
            stored.parent.mkdir(parents=True, exist_ok=True)
            stored.write_bytes(general(text).encode())
    (fixture / "modes.json").write_text(json.dumps(modes, indent=0) + "\n")


def install(commit, work):
    """The release's files go in `release`, and commands that run them in `bin`."""
    release = work / "release"
    release.mkdir()
    (work / "bin").mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parent.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    scripts = tomllib.loads((release / "pyproject.toml").read_text())["project"]["scripts"]
    commands = {"python": []} | {
        name: ["-c", f"from {entry.partition(':')[0]} import main; main()"]
        for name, entry in scripts.items()
    }
    for name, arguments in commands.items():
        words = ["env", f"PYTHONPATH={release}", sys.executable, "-P", *arguments]
        (work / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (work / "bin" / name).chmod(0o755)
    return release


def main():
    if len(sys.argv) < 3 or sys.argv[1] not in RELEASES or sys.argv[2] not in ("record", "test"):
        return f"{__doc__}\nThe releases are {', '.join(RELEASES)}."
    commit, action, *rest = sys.argv[1:]
    os.umask(0o022)  # undo data holds the files' modes
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        release = install(commit, work)
        if action == "record":
            scenes = {f.__name__: f for f in importlib.import_module(f"scenes_{commit}").SCENES}
            for name in rest or scenes:
                record(scenes[name], HERE / commit / name, work)
            return 0
        shutil.rmtree(release / "tests/compat", ignore_errors=True)
        later = [f"test_compat_{each}.py" for each in RELEASES[RELEASES.index(commit) + 1 :]]
        shutil.copytree(HERE, release / "tests/compat", ignore=shutil.ignore_patterns(*later))
        options = ["-q", "-m", "", f"--installed={work / 'bin'}", *rest]
        command = [sys.executable, "-m", "pytest", "tests/compat", *options]
        return subprocess.run(command, cwd=release).returncode


if __name__ == "__main__":
    sys.exit(main())

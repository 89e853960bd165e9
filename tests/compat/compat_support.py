"""What the compatibility suite shares.

The suite pins each of RELEASES. It uses only the installed commands, HTTP and the public Python
names, and names the permission mode in every run. Later versions may add fields, events and flags.
If a test here fails, mend the product: the tests and the releases' folders stay as they are.
"""

import base64
import hashlib
import json
import re
import sqlite3
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import pexpect

RELEASES = ["c35fcc6", "7f6a136"]  # the oldest first
BYPASS = ("--permission-mode", "bypassPermissions")
MANUAL = ("--permission-mode", "manual")
NUMBER = int | float
USAGE = {
    "input_tokens": int,
    "output_tokens": int,
    "cache_creation_input_tokens": int,
    "cache_read_input_tokens": int,
}
# The project of the undo fixtures, before any turn.
COMMITTED = {"edited.txt": "one\n", "appended.txt": "start\n", "deleted.sh": "echo hello\n"}


def placeholders(cli):
    """What stands in a fixture's names and texts for things that differ from run to run."""
    project = str(cli.project)
    return {
        "@PROJECT@": project,
        "@HOME@": str(cli.home),
        "@URL@": cli.model.url,
        "@PROJECT_AS_NAME@": re.sub("[^A-Za-z0-9]", "-", project),
        "@PROJECT_HASH@": hashlib.sha256(project.encode()).hexdigest()[:32],
        "@PROJECT_SHORT_HASH@": hashlib.sha256(project.encode()).hexdigest()[:16],
    }


def lay_out(cli, fixture, release=RELEASES[0], own_placeholders=None):
    """Copy a fixture into the project and then the home.

    In a name, `dot.` stands for a dot, `.sql` marks a database's dump and `.base64` other binary
    data. modes.json, if there is one, has what git would lose: modes, links and empty folders.
    """
    source = Path(__file__).parent / release / fixture
    assert source.is_dir()
    listing = source / "modes.json"
    modes = json.loads(listing.read_text()) if listing.exists() else {}

    def filled(text):
        for placeholder, value in (placeholders(cli) | (own_placeholders or {})).items():
            text = text.replace(placeholder, value)
        return text

    def place_of(name):
        part, _, rest = name.partition("/")
        return getattr(cli, part) / filled(rest.replace("dot.", "."))

    for name, mode in modes.items():
        if stat.S_ISDIR(int(mode, 8)):
            place_of(name).mkdir(stat.S_IMODE(int(mode, 8)), exist_ok=True)
    for part, usual_mode in (("project", "644"), ("home", "600")):
        for file in filter(Path.is_file, (source / part).rglob("*")):
            name = re.sub(r"\.(sql|base64)$", "", str(file.relative_to(source)))
            path, mode = place_of(name), int(modes.get(name, usual_mode), 8)
            text = filled(file.read_bytes().decode())
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(mode):
                path.symlink_to(text)
                continue
            if file.suffix == ".sql":
                with closing(sqlite3.connect(path)) as database:
                    database.executescript(text)
            else:
                path.write_bytes(
                    base64.b64decode(text) if file.suffix == ".base64" else text.encode()
                )
            path.chmod(stat.S_IMODE(mode))


def files_of(folder):
    """The text of each file, git's own aside."""
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes().decode() for path in files}


def make_repository(cli):
    for name, text in COMMITTED.items():
        cli.write(name, text).chmod(0o755 if name.endswith(".sh") else 0o644)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q", "-b", "main"], ["add", "."], [*author, "commit", "-qm", "Begin"]):
        subprocess.run(["git", *words], cwd=cli.project, env=cli.env, check=True)


def use_command(cli, name):
    """Make `cli` run another of the installed commands."""
    cli.command = [str(Path(cli.command[0]).with_name(name))]


def wait_for_keys(child):
    """Until a line editor has the terminal and has stopped drawing, whatever it looks like."""
    assert child.waitnoecho()
    while child.expect([pexpect.TIMEOUT, "(?s).+"], timeout=0.5):
        pass


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_holds(actual, expected, where="the value"):
    """Like equality, except that a dict may have more keys and a type stands for its values."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{where} is {actual!r}"
        for key, value in expected.items():
            assert key in actual, f"{where} has no {key}: {actual!r}"
            assert_holds(actual[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), f"{where} is {actual!r}"
        for index, value in enumerate(expected):
            assert_holds(actual[index], value, f"{where}[{index}]")
    elif isinstance(expected, type | type(NUMBER)):
        assert isinstance(actual, expected), f"{where} is {actual!r}, not {expected}"
    else:
        assert actual == expected, f"{where} is {actual!r}, not {expected!r}"


def first(records, **fields):
    found = [record for record in records if fields.items() <= record.items()]
    assert found, f"nothing has {fields}"
    return found[0]

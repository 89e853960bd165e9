"""An agent that works in a copy has it at the original's path, and cannot reach the original."""

import os
import shutil
import subprocess
import sys

import pytest

from minikit.workspace.sandbox.backends import candidates
from scripted import Call
from typedefs import SetupError


@pytest.fixture
def original(cli, sandbox):
    """A project with an editable install. The agent's own folder becomes a copy of it."""
    original = cli.project
    cli.write("src/shop.py", "PRICE = 1\n")
    cli.write("private/key", "SECRET\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", original / ".venv"], check=True)
    [packages] = original.glob(".venv/lib/*/site-packages")
    (packages / "shop.pth").write_text(f"{original}/src\n")
    (original / "link").symlink_to(original / "src")
    cli.project = shutil.copytree(original, cli.home / "copy", symlinks=True)
    yield original
    assert (original / "src/shop.py").read_text() == "PRICE = 1\n"
    assert [path.name for path in original.glob("src/*")] == ["shop.py"]


def work(cli, original, *calls, **flags):
    cli.model.script(*(Call("Bash", command=c) if isinstance(c, str) else c for c in calls), "ok")
    outcome = cli.turn("go", copy_of=original, **flags)
    return cli.results[-len(calls) :], outcome


@pytest.mark.parametrize("mode", ["auto", "bypassPermissions"])
def test_installs_links_and_absolute_paths_mean_the_copy(cli, original, mode):
    cli.git("init", "-q")
    hook = {"type": "command", "command": f"touch {original}/src/hooked"}
    cli.set_up("~/.claude/settings.json", hooks={"Stop": [{"hooks": [hook]}]})
    calls = [
        Call("Read", file_path=f"{original}/src/shop.py"),
        Call("Edit", file_path=f"{original}/src/shop.py", old_string="1", new_string="2"),
        Call("Write", file_path="link/linked.py", content=""),
        f"echo > {original}/src/made; pwd; .venv/bin/python -Bc 'import shop; print(shop.PRICE)'",
    ]
    results, outcome = work(cli, original, *calls, permission_mode=mode, ask=cli.asking())
    assert results[-1] == f"{original}\n2" and cli.questions == []
    assert outcome.changes.added == ["src/hooked", "src/linked.py", "src/made"]
    assert str(original) in cli.last.system and str(cli.project) not in cli.last.system


@pytest.mark.parametrize(
    "rule", ["/{0}/private/**", "/{0.parent}/*/priv*/key", "//**/project/private"]
)
def test_an_absolute_deny_rule_holds(cli, original, rule):
    calls = [f"grep -r SECRE[T] {original} .", Call("Read", file_path="private/key")]
    calls += [Call("Grep", pattern="SEC", path=str(original), output_mode="content")]
    results, _ = work(cli, original, *calls, disallowed_tools=f"Read({rule.format(original)})")
    assert "SECRET" not in "".join(results) and "Denied" in results[1]


def test_where_it_cannot_be_mounted_a_project_that_names_itself_is_refused(
    cli, original, monkeypatch
):
    bare = candidates("bubblewrap", os.environ["PATH"])[0]._replace(bwrap=None)
    monkeypatch.setattr("minikit.workspace.sandbox.sandbox.candidates", lambda *_: [bare])
    with pytest.raises(SetupError, match=f"refers to {original}.* user namespaces"):
        cli.turn("go", copy_of=original)
    shutil.rmtree(cli.project / ".venv")
    (cli.project / "link").unlink()
    results, _ = work(cli, original, f"cat $(echo {original})/private/key; touch src/made")
    assert "SECRET" not in results[0] and (cli.project / "src/made").exists()

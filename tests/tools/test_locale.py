"""The tools under a locale whose encoding is not UTF-8."""

import subprocess
import sys

import pytest

from scripted import Call

NAME = "plan \u2013 draft.md"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names are UTF-8 in any locale"),
    pytest.mark.slow,
]


@pytest.fixture(scope="module")
def locales(tmp_path_factory):
    """Made from the sources in Debian's `locales` package."""
    folder = tmp_path_factory.mktemp("locales")
    subprocess.run(["localedef", "-i", "C", "-f", "ISO-8859-1", folder / "latin"], check=True)
    return folder


@pytest.fixture
def run(cli, locales):
    cli.env |= {"LOCPATH": str(locales), "LANG": "latin"}
    return lambda *flags: cli.run("-p", "go", *flags, encoding="latin-1")


@pytest.mark.parametrize("mode", ["bypassPermissions", "acceptEdits"])
def test_a_name_that_cannot_be_encoded_is_an_error_result(cli, model, run, mode):
    cli.git("init", "-q")
    calls = [
        Call("Write", file_path=NAME, content="a"),
        Call("Edit", file_path=NAME, old_string="a", new_string="b"),
        Call("Read", file_path=NAME),
        Call("Grep", pattern="a", path=NAME),
        Call("LS", path=NAME),
    ]
    model.script(*calls, "ok")
    assert run("--permission-mode", mode).stdout == "ok\n"
    assert [result.is_error for result in cli.last.results] == [True] * len(calls)


@pytest.mark.parametrize("mode", ["bypassPermissions", "auto"])
def test_a_command_that_the_locale_cannot_spell_runs(cli, model, run, mode):
    model.script(Call("Bash", command=f"echo \u2713 > '{NAME}' && cat '{NAME}' plan*"), "ok")
    run("--permission-mode", mode, "--disallowedTools", "Read(.env)")
    assert cli.results == ["\u2713\n\u2713"] and (cli.project / NAME).exists()


def test_the_tool_names_the_cause_and_the_cure(locales, project):
    script = f"""
import asyncio, pathlib, core_tools
server = core_tools.CoreTools(pathlib.Path.cwd(), {{}})
print(ascii(asyncio.run(server.call_tool("Read", {{"file_path": {NAME!a}}}, {{}})).text))
"""
    environ = {"HOME": str(project), "LOCPATH": str(locales), "LANG": "latin"}
    text = subprocess.check_output([sys.executable, "-c", script], cwd=project, env=environ)
    assert b"iso8859-1" in text and b"U+2013" in text and b"PYTHONUTF8=1" in text


def test_contents_and_patterns_are_utf8_all_the_same(cli, model, run):
    search = Call("Grep", pattern="\u2013 é", output_mode="content")
    model.script(Call("Write", file_path="a", content="\u2013 é"), search, "ok")
    run()
    assert cli.results[-1] == "a:1:\u2013 é"


def test_an_import_that_cannot_be_encoded_costs_only_itself(cli, model, run):
    cli.write("CLAUDE.md", f'Use tabs. @"{NAME}"')
    model.script("ok")
    assert "PYTHONUTF8=1" in run().stderr
    assert "Use tabs." in "".join(cli.last.texts)

"""The compile's progress, with a script in place of llama.cpp's build."""

import asyncio
import io

import pytest

from minikit.fronts import wording
from minikit.models.local import setup
from typedefs import Progress, SetupError


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs a build that prints these lines."""
    script = tmp_path / "build.py"
    monkeypatch.setattr(setup, "INSTALLER", script)

    def run(*lines, code=0):
        script.write_text(
            f"import sys\nprint(*{lines!r}, sep='\\n', file=sys.stderr)\nsys.exit({code})"
        )
        events = []
        asyncio.run(setup.Setup({}, events.append, None).install("local"))
        return events

    return run


@pytest.mark.parametrize(("step", "done", "total"), [("[3/40]", 3, 40), ("[  7%]", 7, 100)])
def test_the_builds_steps_are_shown(build, step, done, total):
    events = build("Collecting llama-cpp-python==0.3.38", f"  {step} Building")
    assert events == [Progress("Compiling llama.cpp", done, total)]


def test_nothing_is_shown_when_nothing_is_compiled(build):
    assert build("Requirement already satisfied: llama-cpp-python==0.3.38") == []


def test_a_failure_gives_the_last_output_and_the_way_round(build):
    with pytest.raises(SetupError, match=r"(?s)llama-server on the PATH.*error: no compiler"):
        build("Collecting llama-cpp-python", "[1/2] cc", "error: no compiler", code=1)


@pytest.mark.parametrize(("seconds", "lines"), [(0, 2), (3600, 0)])
def test_without_a_terminal_progress_is_a_line_now_and_then(monkeypatch, seconds, lines):
    monkeypatch.setattr(wording, "PROGRESS_SECONDS", seconds)
    out = io.StringIO()
    screen = wording.Display(out, streams=False)
    for done in (1, 2):
        screen.show(Progress("Compiling", done, 4))
    assert out.getvalue().count("%\n") == lines

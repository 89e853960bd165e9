"""The compile's progress, with a script in place of llama.cpp's build."""

import asyncio
import io

import pytest

from minikit.fronts import display
from minikit.models.local import processes
from typedefs import Progress, SetupError


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs a build that prints these lines, and ends once a step of it has been shown."""
    script, shown = tmp_path / "build.py", tmp_path / "shown"
    monkeypatch.setattr(processes, "INSTALLER", script)
    monkeypatch.setattr(processes, "REFRESH_SECONDS", 0.005)

    def run(*lines, code=0):
        script.write_text(
            "import os, sys, time\n"
            f"print(*{lines!r}, sep='\\n', file=sys.stderr)\n"
            f"while {len(lines) > 1} and not os.path.exists({str(shown)!r}): time.sleep(0.005)\n"
            f"sys.exit({code})"
        )
        events = []

        def emit(event):
            events.append(event)
            if event.done:
                shown.touch()

        asyncio.run(processes.install("local", {}, emit))
        return events

    return run


@pytest.mark.parametrize(("step", "label"), [("[3/40]", "3/40"), ("[  7%]", "7/100")])
def test_the_builds_steps_are_shown_with_the_time(build, step, label):
    *_, under_way, last = build("Collecting llama-cpp-python==0.3.38", f"  {step} Building")
    assert under_way.label.startswith(f"Compiling llama.cpp {label}, 0:")
    assert 0 < under_way.done < under_way.total and last.done == last.total


def test_nothing_is_shown_when_nothing_is_compiled(build):
    assert build("Requirement already satisfied: llama-cpp-python==0.3.38") == []


def test_a_failure_gives_the_last_output_and_the_way_round(build):
    with pytest.raises(SetupError, match=r"(?s)llama-server on the PATH.*error: no compiler"):
        build("Collecting llama-cpp-python", "[1/2] cc", "error: no compiler", code=1)


@pytest.mark.parametrize(("seconds", "lines"), [(0, 2), (3600, 0)])
def test_without_a_terminal_progress_is_a_line_now_and_then(monkeypatch, seconds, lines):
    monkeypatch.setattr(display, "PROGRESS_SECONDS", seconds)
    out = io.StringIO()
    screen = display.Display(out, streams=False)
    for done in (1, 2):
        screen.show(Progress("Compiling", done, 4))
    assert out.getvalue().count("%\n") == lines

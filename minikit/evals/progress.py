"""Tells on stderr how far a run has come: a line for each try, and on a terminal a bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress

from minikit.evals.tables import console_on
from typedefs import Event, Progress


class Meter:
    def __init__(self, bars: progress.Progress) -> None:
        self._bars = bars
        self._ids: dict[str, progress.TaskID] = {}

    def say(self, text: str) -> None:
        """It may quote what the agent's code printed, which must not command the terminal."""
        plain = "".join(letter if letter.isprintable() else " " for letter in text)
        self._bars.console.print(plain, soft_wrap=True)

    def show(self, label: str, done: int, total: int) -> None:
        if label not in self._ids:
            self._ids[label] = self._bars.add_task(label)
        self._bars.update(self._ids[label], completed=done, total=total, visible=done < total)

    def hear(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.show(event.label, event.done, event.total)


@contextmanager
def open_meter() -> Iterator[Meter]:
    console = console_on(sys.stderr)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    with bars:
        yield Meter(bars)

"""Shows a run's progress on stderr, and a run or a comparison of two as a table."""

import sys
from pathlib import Path
from typing import TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from minikit.common.figures import count, counted, dollars, duration
from minikit.evals.results import Results, Try, means
from typedefs import Json

HEADINGS = ("Steps", "Tokens in", "Tokens out", "Cost", "Time", "Tool errors")
COLOURS = {"pass": "green", "fail": "red", "error": "yellow"}
SIGNIFICANT = 0.05


def _console_on(file: TextIO) -> Console:
    width = None if file.isatty() else 1000  # so that nothing in a log is folded
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def show_run(results: Results, folder: Path) -> None:
    console, summary = _console_on(sys.stdout), results.summary()
    table = _table("Task", "Passed", *HEADINGS, "Tries")
    for task in results.tasks:
        tries, scored = [one for one in results.tries if one.task == task], results.scored(task)
        links = Text(" ").join(_link(one, folder) for one in tries)
        table.add_row(task, _passes(scored), *_figures(means(scored)), links)
    table.add_section()
    scored = results.scored(*results.tasks)
    table.add_row("Mean of a try", _passes(scored), *_figures(summary["mean"]))
    console.print(table)

    lines = ["No try was scored."]
    if summary["tasks"]:
        rate = _rate(summary["pass_rate"], summary["interval"])
        lines = [f"Pass rate {rate}: 95% Wilson interval over {counted(summary['tasks'], 'task')}."]
    if summary["conduct_rate"] is not None:
        lines.append(f"Conduct {summary['conduct_rate']:.0%}, apart from the pass rate.")
        for one in scored:
            if one.conduct_faults:
                lines.append(f"  {one.task} #{one.number} {', '.join(one.conduct_faults)}")
    if summary["errors"] or summary["not_run"]:
        lines.append(
            f"Incomplete, and left out of the score: {counted(summary['errors'], 'error')}, "
            f"{summary['not_run']} not run."
        )
    lines.append(f"Reports: {folder}/tries/TASK/NUMBER/report.html")
    console.print("\n".join(lines), soft_wrap=True)


def show_comparison(comparison: Json, first: Path, second: Path) -> None:
    console = _console_on(sys.stdout)
    lines = [f"A: {first}", f"B: {second}"]
    lines += [f"{name}: {a!r:.80} -> {b!r:.80}" for name, (a, b) in comparison["settings"].items()]
    console.print("\n".join(lines), end="\n\n", soft_wrap=True)

    table = _table("Task", "A", "B", "")
    for task, (a, b) in comparison["tasks"].items():
        table.add_row(task, f"{a:.0%}", f"{b:.0%}", "better" if b > a else "worse" if b < a else "")
    table.add_section()
    table.add_row("Pass rate", *map(_rate, comparison["pass_rate"], comparison["interval"]))
    if None not in comparison["conduct_rate"]:
        table.add_row("Conduct", *(f"{rate:.0%}" for rate in comparison["conduct_rate"]))
    for row in zip(HEADINGS, *map(_figures, comparison["mean"]), strict=True):
        table.add_row(*row)
    console.print(table)

    p_value = comparison["p_value"]
    reading = "unlikely to be chance" if p_value < SIGNIFICANT else "that could be chance"
    lines = [
        f"B is better on {counted(comparison['better'], 'task')} and worse on "
        f"{comparison['worse']}: {reading} (sign test, p = {p_value:.2g})."
    ]
    if left_out := comparison["left_out"]:
        lines.append(f"Left out, as changed or not scored in both: {', '.join(left_out)}")
    console.print("\n".join(lines), soft_wrap=True)


def _table(first: str, *figures: str) -> Table:
    columns = [Column(heading, justify="right", overflow="fold") for heading in figures]
    names = Column(first, no_wrap=True)
    return Table(names, *columns, box=box.HORIZONTALS, show_edge=False, padding=0)


def _link(one: Try, folder: Path) -> Text:
    target = f" link {(folder / one.report).resolve().as_uri()}" if one.report else ""
    return Text(one.result, COLOURS[one.result] + target)


def _passes(scored: list[Try]) -> str:
    return f"{sum(one.result == 'pass' for one in scored)}/{len(scored)}"


def _rate(rate: float, interval: list[float]) -> str:
    return f"{rate:.0%} ({interval[0]:.0%} to {interval[1]:.0%})"


def _figures(mean: Json) -> list[str]:
    if mean["steps"] is None:
        return ["-"] * len(HEADINGS)
    return [
        f"{mean['steps']:.1f}",
        count(mean["input_tokens"]),
        count(mean["output_tokens"]),
        dollars(mean["cost_usd"]),
        duration(mean["seconds"]),
        f"{mean['tool_errors']:.1f}",
    ]


class Meter(progress.Progress):
    """Shows bars of progress on stderr, if that is a terminal, and lines of text above them."""

    def __init__(self) -> None:
        console = _console_on(sys.stderr)
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._bars: dict[str, progress.TaskID] = {}

    def say(self, text: str) -> None:
        """It may quote what the agent's code printed, which must not command the terminal."""
        plain = "".join(letter if letter.isprintable() else " " for letter in text)
        self.console.print(plain, soft_wrap=True)

    def show(self, label: str, done: int, total: int) -> None:
        if label not in self._bars:
            self._bars[label] = self.add_task(label)
        self.update(self._bars[label], completed=done, total=total, visible=done < total)

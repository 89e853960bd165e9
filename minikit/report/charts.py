"""Lays out the charts of tokens, cost and time: a stacked bar for each step."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

from minikit.common import figures
from minikit.host.transcript.replay import Step
from minikit.report.content import Totals

MAX_BARS = 100  # thinner ones can be neither seen nor clicked


@dataclass(frozen=True)
class Bar:
    step: int
    hint: str
    heights: dict[str, float]  # by series, in per cent of the chart's


@dataclass(frozen=True)
class Chart:
    title: str
    peak: str
    series: list[str]  # those that appear in it
    bars: list[Bar]  # empty when nothing is known
    steps_per_bar: int
    unknown: int  # how many steps have no figure


# A step's figure in parts, or None if it is unknown.
Measure = Callable[[Step], dict[str, float] | None]


def charts_of(steps: list[Step]) -> list[Chart]:
    return [
        _chart("Tokens", steps, _tokens, figures.count),
        _chart("Cost", steps, _cost, figures.dollars),
        _chart("Time", steps, _time, figures.duration),
    ]


def _tokens(step: Step) -> dict[str, float]:
    return {
        "cached": step.usage.cache_read_input_tokens,
        "input": step.usage.input_tokens + step.usage.cache_creation_input_tokens,
        "output": step.usage.output_tokens,
        "sub-agents": Totals.of(step.delegated()).tokens,
    }


def _cost(step: Step) -> dict[str, float] | None:
    delegated = Totals.of(step.delegated())
    if step.cost is None or delegated.unpriced:
        return None
    return {"model": step.cost, "sub-agents": delegated.cost}


def _time(step: Step) -> dict[str, float] | None:
    if step.model_seconds is None:
        return None
    return {"model": step.model_seconds, "tools": step.tool_seconds}


def _chart(title: str, steps: list[Step], measure: Measure, show: Callable[[float], str]) -> Chart:
    parts = {step.number: measure(step) or {} for step in steps}
    sums = {number: sum(values.values()) for number, values in parts.items()}
    peak = max(sums.values(), default=0)

    def bar(number: int) -> Bar:
        present = {name: value for name, value in parts[number].items() if value > 0}
        details = ", ".join(f"{name} {show(value)}" for name, value in present.items())
        hint = f"Step {number}: {details or (show(0) if parts[number] else 'unknown')}"
        return Bar(
            number, hint, {name: 100 * value / (peak or 1) for name, value in present.items()}
        )

    # A bar that stands for several steps shows the largest: a mean would hide the spikes.
    size = ceil(len(steps) / MAX_BARS) or 1
    groups = (steps[at : at + size] for at in range(0, len(steps), size))
    bars = [bar(max((step.number for step in group), key=sums.__getitem__)) for group in groups]
    names = next((values for values in parts.values() if values), {})
    return Chart(
        title,
        peak=show(peak),
        series=[name for name in names if any(name in bar.heights for bar in bars)],
        bars=bars if names else [],
        steps_per_bar=size,
        unknown=sum(not values for values in parts.values()),
    )

"""Prepares the page's charts, and what users, models and tools wrote, which cannot be trusted."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from math import ceil

from markdown_it import MarkdownIt

from minikit.common import figures
from minikit.common.diffs import unified
from minikit.common.images import IMAGE_TYPES
from minikit.host.transcript.replay import Action, Step
from typedefs import Block, Usage, as_object

SHOWN_LINES = 10
SHOWN_CHARACTERS = 1000
SHOWN_DIFF_LINES = 24
SHOWN_DIFF_CHARACTERS = 2400
HEADLINE_CHARACTERS = 160
# The argument that says most about a call, best first.
SUBJECTS = ("command", "pattern", "file_path", "url", "query", "description", "path", "skill")
IN_A_DIFF = ("old_string", "new_string", "content", "edits")
TERMINAL_CODES = r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x0c\x0e-\x1f\x7f]"
MAX_BARS = 100  # thinner ones can be neither seen nor clicked


class SafeMarkdown(MarkdownIt):
    """Markdown with no raw HTML and no images, whose links lead only to the web."""

    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True, "maxNesting": 20})
        self.disable("image")

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class Fold:
    head: str
    rest: str = ""
    label: str = ""  # says how much the rest is


@dataclass(frozen=True)
class Totals:
    requests: int
    usage: Usage
    cost: float  # of the requests whose price is known
    unpriced: int  # how many others there are
    calls: int
    failed_calls: int

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Totals":
        steps = list(steps)
        results = [action.result for step in steps for action in step.actions]
        return cls(
            requests=len(steps),
            usage=sum((step.usage for step in steps), Usage()),
            cost=sum(step.cost or 0 for step in steps),
            unpriced=sum(step.cost is None for step in steps),
            calls=len(results),
            failed_calls=sum(result.is_error for result in results if result),
        )

    @property
    def tokens(self) -> int:
        return self.usage.total_input + self.usage.output_tokens


def folded(text: str) -> Fold:
    text = re.sub(TERMINAL_CODES, "", text).strip("\n")
    head = "\n".join(text.split("\n", SHOWN_LINES)[:SHOWN_LINES])[:SHOWN_CHARACTERS]
    rest = text[len(head) :]
    if rest.count("\n") <= 2 and len(rest) <= SHOWN_CHARACTERS // 4:  # not worth a click
        return Fold(text)
    if rest.startswith("\n"):
        return Fold(head, rest[1:], figures.counted(rest.count("\n"), "more line"))
    return Fold(head, rest, figures.counted(len(rest), "more character"))


def diff_rows(diff: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Each line with its kind: those that show at once, and those that are folded."""
    kinds = {"+": "added", "-": "removed", "@": "hunk"}
    rows = [(kinds.get(line[:1], "same"), line) for line in diff.split("\n")]
    lengths = accumulate(len(line) for _, line in rows[:SHOWN_DIFF_LINES])
    shown = sum(length <= SHOWN_DIFF_CHARACTERS for length in lengths)
    return rows[:shown], rows[shown:]


def diff_in(action: Action) -> str:
    """The diff that the tool reported. For a call that has none, what it asked to replace."""
    arguments = action.call.input
    if action.patch or "file_path" not in arguments:
        return action.patch
    edits = arguments["edits"] if isinstance(arguments.get("edits"), list) else [arguments]
    lines: list[str] = []
    for edit in map(as_object, edits):
        old, new = edit.get("old_string", ""), edit.get("new_string", edit.get("content", ""))
        lines += unified(str(old).splitlines(), str(new).splitlines())
    # These hunks count lines from the start of an edit's text, which is not the file's.
    return re.sub(r"(?m)^@@.*", "@@", "\n".join(lines)).removeprefix("@@\n")


def headline(text: str) -> str:
    line = " ".join(text[: 10 * HEADLINE_CHARACTERS].split())
    return line if len(line) <= HEADLINE_CHARACTERS else line[: HEADLINE_CHARACTERS - 1] + "…"


def subject_of(action: Action) -> str:
    values = (action.call.input.get(name) for name in SUBJECTS)
    return next((headline(value) for value in values if isinstance(value, str)), "")


def arguments_of(action: Action, has_diff: bool) -> dict[str, str]:
    """Those that neither the call's headline nor its diff shows in full."""
    subject = subject_of(action)
    return {
        name: value if isinstance(value, str) else as_json(value)
        for name, value in action.call.input.items()
        if not (name in SUBJECTS and value == subject) and not (has_diff and name in IN_A_DIFF)
    }


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def image_url(block: Block) -> str:
    """A data URL, or nothing for an image that is remote or of a kind that is not safe."""
    kind, data = block["source"].get("media_type"), block["source"].get("data")
    is_inline = isinstance(data, str) and re.fullmatch(r"[A-Za-z0-9+/=\r\n]+", data)
    return f"data:{kind};base64,{data}" if is_inline and kind in IMAGE_TYPES else ""


def total_cost(totals: Totals) -> str:
    """A sum that leaves requests out must not pass for the whole."""
    if not totals.unpriced:
        return figures.dollars(totals.cost)
    return f"{figures.dollars(totals.cost)} + unknown" if totals.cost else "unknown"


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

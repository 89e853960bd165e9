"""The words for events, calls and figures, which are the same on every display."""

import json
import re

from minikit.common.figures import count, counted, dollars
from minikit.fronts.text import one_line
from minikit.prompts import prompt
from typedefs import (
    Blocked,
    Compacted,
    Event,
    Notice,
    Progress,
    Reminder,
    Retrying,
    State,
    ToolCall,
    ToolResult,
    ToolStarted,
    Usage,
)

SHOWN_ELSEWHERE = ("Bash", "TodoWrite", "AskUserQuestion", "ExitPlanMode", "Finish")
TODO_MARKS = {"completed": "[x]", "in_progress": "[~]"}
# By how the host's own results begin.
VERDICTS = {
    "Refused:|Denied by the rule|The user refused": "refused",
    "Not run:": "not run",
    "This call was interrupted|Interrupted": "stopped",
}
BRIEF = 160
VOID = "The reply above broke off, and does not count."


def describe(event: Event, verbose: bool) -> str:
    """The events that are one message each. Empty for the others."""
    match event:
        case Reminder(text):
            text = re.sub("</?system-reminder>", "", text).strip()
            return f"  >> {text if verbose else first_line(text)}"
        case Blocked(reason):
            return f"[BLOCKED: {reason}]"
        case Notice(text):
            return text
        case Compacted(kind, _, before, after):
            done = "Dropped old tool output" if kind == "output" else "Compacted"
            return f"{done}: about {before:,} tokens became {after:,}." if after else f"{done}."
        case Retrying(reason, attempt, retries, delay):
            return f"{reason.rstrip('.')}. Retry {attempt} of {retries} in {delay:.0f} s."
    return ""


def first_line(text: str) -> str:
    return one_line(text.lstrip().partition("\n")[0], BRIEF)


def main_argument(started: ToolStarted, cwd: str = "") -> str:
    """Paths in the folder `cwd` are made relative."""
    if started.call.name in SHOWN_ELSEWHERE:
        return ""
    if started.subject:
        return started.subject.removeprefix(f"{cwd}/" if cwd else "")
    pairs = started.call.input.items()
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)


def short_result(call: ToolCall, result: ToolResult) -> str:
    if any(block["type"] == "image" for block in result.content):
        return "an image"
    if call.name in ("ExitPlanMode", "Finish"):  # their results are words for the model
        return "done"
    if call.name == "AskUserQuestion":
        answers = re.findall(r'" the user answered: (.*)', result.text)
        return one_line("; ".join(answers), BRIEF) or "no answer"
    lines = result.text.strip().count("\n") + 1
    if call.name == "Read" and (numbered := len(re.findall(r"(?m)^ *\d+\t", result.text))):
        return counted(numbered, "line")
    return first_line(result.text) if lines == 1 else counted(lines, "line")


def verdict(call_name: str, text: str, is_error: bool) -> str:
    """How a call ended, from its result. Empty if "done" or "failed" says it all."""
    if call_name == "ExitPlanMode" and not is_error:
        is_approved = text.startswith(prompt("reminders/plan-accepted"))
        return "approved" if is_approved else "not approved"
    words = (word for start, word in VERDICTS.items() if re.match(start, text))
    code = re.match(r"Exit code \d+", text)
    return next(words, code[0].lower() if code else "") if is_error else ""


def checklist(call: ToolCall) -> list[tuple[str, str]]:
    """Each to-do item's line and status."""
    todos = call.input.get("todos") if call.name == "TodoWrite" else None
    items = [todo for todo in todos if isinstance(todo, dict)] if isinstance(todos, list) else []
    pairs = ((one_line(str(item.get("content")), BRIEF), str(item.get("status"))) for item in items)
    return [(f"{TODO_MARKS.get(status, '[ ]')} {words}", status) for words, status in pairs]


def token_use(usage: Usage, cost: float | None, *more: str) -> str:
    cached = usage.cache_read_input_tokens / (usage.total_input or 1)
    tokens = f"{count(usage.total_input)} in ({cached:.0%} cached), "
    tokens += f"{count(usage.output_tokens)} out"
    price = [] if cost is None else [dollars(cost)]
    return f"[tokens: {', '.join([tokens, *price, *more])}]"


def status(state: State) -> str:
    """The mode, the model, how full the window is, and the cost if it is known."""
    parts = [f"{state.permission_mode} mode", f"{state.model} {state.effort or ''}".strip()]
    parts.append(f"window {state.context_tokens / state.context_window:.0%} full")
    if state.spending.cost_usd:
        parts.append(dollars(state.spending.cost_usd))
    return " · ".join(parts)


def progress_bar(progress: Progress, width: int) -> str:
    share = min(progress.done / (progress.total or 1), 1)
    bar = f" [{'#' * int(share * 20):20}]" if width >= 50 else ""
    return f"{one_line(progress.label, width - len(bar) - 5)}{bar} {share:4.0%}"

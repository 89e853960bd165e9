"""Works out what a conversation's log lacks, after the terminal's work on it or a crash."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from mini_agent import Answered, Event, Finished, Outcome, Prompted, Replied, State, ToolFinished
from typedefs import Json

RESET = {"type": "Reset"}  # forget all before this; the history follows
CUT_SHORT = Outcome("interrupted", "The service ended during this run.", reason="interrupted")
EXCERPT_CHARACTERS = 1000


@dataclass
class ReaderState:
    """What a reader who has followed the log knows."""

    steps: Counter[bytes] = field(default_factory=Counter)
    questions: set[str] = field(default_factory=set)  # that are open
    is_running: bool = False

    def absorb(self, event: Json) -> None:
        match event["type"]:
            case "Reset":
                self.steps.clear()
            case "Asked":
                self.questions.add(event["question"]["id"])
            case "Answered":
                self.questions.discard(event["question_id"])
            case "RunStarted" | "Finished":
                self.is_running = event["type"] == "RunStarted"
        if step := _step_of(event):
            self.steps[step] += 1


def state_after(history: list[Event], state: State) -> State:
    """An agent that is not started has not read its transcript. This adds what that would tell."""
    prompt, reply, has_work = "", None, False
    for event in history:
        if isinstance(event, Prompted) and not event.steered:
            prompt = event.text
        if isinstance(event, Prompted | ToolFinished):
            has_work = True
        elif isinstance(event, Replied):
            reply, has_work = event.message, bool(event.message.calls)
    return replace(
        state,
        has_work=has_work,
        last_prompt=prompt[:EXCERPT_CHARACTERS],
        last_answer=reply.text[:EXCERPT_CHARACTERS] if reply else "",
        context_tokens=reply.usage.total_input + reply.usage.output_tokens if reply else 0,
    )


def missing_events(logged: Iterable[Json], history: list[Json], state: Json) -> list[Json]:
    """With no agent open, these make the log agree with the transcript's history."""
    reader = ReaderState()
    for event in logged:
        reader.absorb(event)
    missing = [Answered(id, None).to_json() for id in reader.questions]
    if reader.is_running:
        missing.append(Finished(CUT_SHORT).to_json())
    if missing:
        missing.insert(0, {"type": "StateChanged", "state": state})
    return missing + _unlogged(reader.steps, history)


def _unlogged(logged: Counter[bytes], history: list[Json]) -> list[Json]:
    steps = [(at, step) for at, event in enumerate(history) if (step := _step_of(event))]
    known = steps[: logged.total()]
    # Counted, not compared in order, since calls that run side by side finish in any order.
    if Counter(step for _, step in known) != logged:
        return [RESET, *history]
    if not known:
        return history
    rest = history[known[-1][0] + 1 :]
    return list(dropwhile(lambda event: event["type"] == "Reminder", rest))  # of the last step


def _step_of(event: Json) -> bytes | None:
    """A fingerprint of each event that is the same when it happens and when it is told again."""
    match event["type"]:
        case "Prompted":
            facts = event["text"]
        case "Replied":
            facts = [block.get("text") or block.get("id") for block in event["message"]["content"]]
        case "ToolFinished":
            facts = event["call"]["id"]
        case "Compacted" if event["kind"] == "summary":
            facts = None
        case _:
            return None
    return hashlib.sha256(ascii((event["type"], facts)).encode()).digest()

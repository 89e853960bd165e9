"""A workflow's steps and results, and what is refused before anything runs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from string import Formatter
from typing import Any, Final, Literal

from typedefs import Outcome, SetupError


class End(Enum):
    """Not a string, so that no step's name and no model's answer can be taken for it."""

    END = "END"

    def __str__(self) -> str:
        return self.value

    __repr__ = __str__


END: Final = End.END
DEFAULT_REPAIRS = 2
BUILT_IN_NAMES = ("input", "original_task")

Target = str | End
Next = Callable[[Outcome], Target | Awaitable[Target | None] | None]
Check = Callable[[Outcome], bool | str | Awaitable[bool | str]]
Decider = Literal["order", "next", "function", "model"]


@dataclass(frozen=True)
class WorkflowStep:
    """`prompt` may hold {input}, {original_task} and the {name} of any step that can precede it."""

    name: str
    agent_id: str
    prompt: str = "{input}"
    _: KW_ONLY
    next: Target | Next | None = None  # None is the following step in the list
    routes: Mapping[Any, str] | None = field(default=None, hash=False)  # target -> description
    check: str | Check | None = None
    max_repairs: int = DEFAULT_REPAIRS
    approval: bool = False


@dataclass(frozen=True)
class WorkflowResult:
    final_output: str
    steps: dict[str, Outcome]  # the latest of each, by name
    path: list[str] = field(default_factory=list)  # the steps in the order run
    decided_by: list[Decider] = field(default_factory=list)  # what followed each step of the path


class WorkflowError(Exception):
    def __init__(
        self,
        step: WorkflowStep,
        cause: Outcome | Exception,
        finished: dict[str, Outcome],
        path: Sequence[str] = (),
    ) -> None:
        super().__init__(step, cause, finished)
        self.step = step
        self.cause = cause
        self.finished = finished
        self.path = list(path)

    def __str__(self) -> str:
        cause = self.cause
        reason = f"{cause.status}: {cause.text}" if isinstance(cause, Outcome) else repr(cause)
        return f"The step {self.step.name!r} did not finish ({reason})"


def filled_prompt(step: WorkflowStep, texts: Mapping[str, str]) -> str:
    """A step that has not run yet stands for no text."""
    parts = Formatter().parse(step.prompt)
    text = "".join(words + (texts.get(name, "") if name else "") for words, name, _, _ in parts)
    return text if step.prompt.startswith("/") else as_data(text)


def as_data(text: str) -> str:
    """A model's words are never a /command."""
    return f" {text}" if text.startswith("/") else text


def following(step: WorkflowStep, steps: Sequence[WorkflowStep]) -> Target:
    names: list[Target] = [*(each.name for each in steps), END]
    return names[names.index(step.name) + 1]


def checked_target(step: WorkflowStep, target: object, steps: Sequence[WorkflowStep]) -> Target:
    allowed: list[Target] = [*(each.name for each in steps), END]
    if not isinstance(target, str | End) or target not in allowed:
        raise SetupError(f"The step {step.name!r} leads to {target!r}. Allowed: {allowed}.")
    return target


def check_steps(steps: Sequence[WorkflowStep]) -> None:
    if not steps:
        raise SetupError("A workflow needs at least one step.")
    taken = list(BUILT_IN_NAMES)
    for step in steps:
        if step.name in taken:
            raise SetupError(f"The name {step.name!r} is taken. Give that step another.")
        taken.append(step.name)
        _check_keywords(step)
    sources: dict[Target, set[str]] = {}
    for step in steps:
        for target in _targets(step, steps):
            sources.setdefault(target, set()).add(step.name)
    for step in steps:
        earlier = _leading_to(step.name, sources)
        _check_prompt(step, [*BUILT_IN_NAMES, *(s.name for s in steps if s.name in earlier)])


def _check_keywords(step: WorkflowStep) -> None:
    if step.routes is not None and not (isinstance(step.routes, Mapping) and step.routes):
        fault = "needs at least one route, as in routes={step: description}"
    elif step.routes and step.next is not None and not callable(step.next):
        fault = "has routes, so its next must be a function or be left out"
    elif isinstance(step.check, str) and not step.check.strip():
        fault = "has an empty command as its check"
    elif not (step.check is None or isinstance(step.check, str) or callable(step.check)):
        fault = "has a check that is neither a command nor a function"
    elif step.max_repairs < 0:
        fault = "needs a max_repairs of 0 or more"
    else:
        return
    raise SetupError(f"The step {step.name!r} {fault}.")


def _targets(step: WorkflowStep, steps: Sequence[WorkflowStep]) -> list[Target]:
    """All that may come straight after it."""
    routes = [checked_target(step, target, steps) for target in step.routes or ()]
    if callable(step.next):
        return [each.name for each in steps]
    if step.next is not None:
        return [checked_target(step, step.next, steps)]
    return routes or [following(step, steps)]


def _leading_to(name: str, sources: Mapping[Target, set[str]]) -> set[str]:
    found: set[str] = set()
    waiting = [name]
    while waiting:
        new = sources.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def _check_prompt(step: WorkflowStep, known: list[str]) -> None:
    cure = (
        f"It may use {', '.join(f'{{{name}}}' for name in known)}; write a brace as {{{{ or }}}}."
    )
    try:
        parts = list(Formatter().parse(step.prompt))
    except ValueError as error:
        raise SetupError(
            f"The prompt of step {step.name!r} is malformed: {error}. {cure}"
        ) from None
    for _, name, spec, conversion in parts:
        if name is not None and (name not in known or spec or conversion):
            raise SetupError(f"The prompt of step {step.name!r} names {{{name}}}. {cure}")

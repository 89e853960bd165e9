"""The shapes that every part of mini-agent shares."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import FrozenInstanceError, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, dataclass_transform

Json = dict[str, Any]
T = TypeVar("T")

PRIVATE = {"private": True}  # marks a field that `to_json` leaves out


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """A dataclass that cannot be changed. Most methods are shared, as compiling them is slow."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or a slow search for its signature makes one
    for name, method in (("__eq__", _equals), ("__hash__", _hash), ("__repr__", _repr)):
        setattr(cls, name, method)
    for name in ("__setattr__", "__delattr__"):
        setattr(cls, name, _set_once)
    return dataclass(eq=False, repr=False)(cls)


def _set_once(self: Any, name: str, value: object = None) -> None:
    """Only `__init__` finds a field without a value, so any other change or deletion fails."""
    if name in self.__dict__ or name not in self.__dataclass_fields__:
        raise FrozenInstanceError(f"cannot change {name!r}")
    self.__dict__[name] = value


def _equals(self: Any, other: Any) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    return all(getattr(self, f.name) == getattr(other, f.name) for f in fields(self) if f.compare)


def _hash(self: Any) -> int:
    return hash(tuple(getattr(self, f.name) for f in fields(self) if f.compare and f.hash is None))


def _repr(self: Any) -> str:
    shown = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if f.repr)
    return f"{type(self).__name__}({', '.join(shown)})"


# --- Failures -------------------------------------------------------------------------------------


class SetupError(Exception):
    """Something that the user must put right. The message names the cause and the cure."""


class BusyError(SetupError):
    """It would change the conversation, and a run or another such change is under way."""


class ModelError(Exception):
    """A model request that failed for good, after any retries."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ContextFullError(ModelError):
    """The request did not fit the model's window."""


class UnavailableError(Exception):
    """The model is overloaded or out of quota. It is raised only if another can take over."""


# --- Messages -------------------------------------------------------------------------------------

# A content block in Anthropic's shape: text, image, thinking, tool_use, tool_result and so on.
Block = Json
Task = str | list[Block] | None

REQUIRED_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
    "image": {"source": dict},
}

NOTHING: Json = {}  # shared, since a long history would hold a million empty dicts; never changed


def as_object(value: Any) -> Json:
    """For JSON from outside, where anything may stand in an object's place."""
    return value if isinstance(value, dict) else {}


def is_block(block: Any) -> bool:
    if not isinstance(block, dict) or not isinstance(block.get("type"), str):
        return False
    required = REQUIRED_FIELDS.get(block["type"], {})
    return all(isinstance(block.get(name), kind) for name, kind in required.items())


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def blocks_of(task: Task) -> list[Block]:
    blocks = [text_block(task)] if isinstance(task, str) else task or []
    for block in blocks:
        if not is_block(block) or block["type"] not in ("text", "image", "tool_result"):
            raise SetupError(
                f"{str(block)[:80]} is not a content block. A task is text, or a list of text, "
                "image and tool_result blocks in Anthropic's shape."
            )
    return blocks


def text_of(content: str | list[Block]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")


def typed_in(task: list[Block]) -> str:
    """A task as the user typed it. If a command made its first block, `typed` has that command."""
    return str(task[0].get("typed") or text_of(task[:1])) if task else ""


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens, counted as Anthropic does: `input_tokens` leaves out both cache figures."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0

    @property
    def total_input(self) -> int:
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_creation_input_tokens + other.cache_creation_input_tokens,
            self.cache_read_input_tokens + other.cache_read_input_tokens,
        )


@record
class ToolCall:
    id: str
    name: str
    input: Json

    def block(self) -> Block:
        return {"type": "tool_use", "id": self.id, "name": self.name, "input": self.input}


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. It never changes once made, nor do its blocks.

    A reply's `content` holds only what Anthropic's API accepts, because Claude Code forwards stored
    blocks as they are. Whatever else a provider sent goes in `reasoning` and `native`.
    """

    role: Literal["user", "assistant"]
    content: list[Block]
    model: str = ""
    usage: Usage = Usage()
    stop_reason: str = ""  # in Anthropic's words: end_turn, tool_use, max_tokens, refusal
    reasoning: str = ""  # thinking that came without a signature of Anthropic's
    # For the adapter alone: signatures, and ids as they were received.
    native: Json = field(default_factory=lambda: NOTHING, metadata=PRIVATE)
    # For each call that must not run, the reason.
    broken_calls: dict[str, str] = field(default_factory=lambda: NOTHING, metadata=PRIVATE)

    @property
    def text(self) -> str:
        return text_of(self.content)

    @property
    def calls(self) -> list[ToolCall]:
        blocks = (block for block in self.content if block["type"] == "tool_use")
        return [ToolCall(block["id"], block["name"], block["input"]) for block in blocks]


# --- Servers --------------------------------------------------------------------------------------

# In a tool's `_meta`: the kinds of callback that it may return.
CALLBACKS_KEY = "mini-agent/callbacks"

# A server's memory of one conversation, which the host keeps in the transcript, so that it follows
# the conversation through resumes, forks and sub-agents. Each request's `_meta` has the whole of
# it; a tool result's `_meta` or a hook output has the entries that changed (null removes one).
STATE_KEY = "mini-agent/state"

# In a request's `_meta`: regular expressions, any of which matches the whole real path of a file
# that the user's rules keep from the model.
HIDDEN_KEY = "mini-agent/hidden"

# In a tool's `_meta`: what sort of thing it does, and the name of the argument that it does it to.
KIND_KEY, SUBJECT_KEY = "mini-agent/kind", "mini-agent/subject"
# Rules and the tool both find a patch's files by this, so they cannot disagree.
PATCH_HEADER = r"(?m)^\*\*\* (Add File|Update File|Delete File|Move to): *(\S(?:.*\S)?)[ \t\r]*$"
ToolKind = Literal["read", "edit", "execute", "search", "fetch", "think", "other"]

# In a tool's `_meta`: true if a call needs the user's approval, unless a rule allows it.
ASKS_KEY = "mini-agent/asks"

# In the `_meta` of a tool's result: the change that it made to a file, as a unified diff.
DIFF_KEY = "mini-agent/diff"

TOOL_SEARCH = "ToolSearch"  # the host's own tool, which loads others


@record
class Tool:
    name: str
    description: str
    input_schema: Json
    read_only: bool = False
    callbacks: tuple[str, ...] = ()
    kind: ToolKind = "other"
    subject: str = ""  # the argument that holds its path, command, address or query
    asks: bool = False  # whether a call needs the user's approval, unless a rule allows it

    @property
    def takes_patch(self) -> bool:
        return (self.kind, self.subject) == ("edit", "input")

    def subjects(self, arguments: Json) -> list[str]:
        """There is one, except that a patch has each of its paths."""
        text = str(arguments.get(self.subject) or "")
        paths = re.findall(PATCH_HEADER, text) if self.takes_patch else []
        return list(dict.fromkeys(path for _, path in paths)) or [text]


@record
class ToolResult:
    content: list[Block]  # text and image blocks
    is_error: bool = False
    state: Json = field(default_factory=dict, metadata=PRIVATE)
    ends_run: bool = False  # its text is the run's answer
    diff: str = ""  # for the user, of the change that it made to a file
    is_waiting: bool = field(default=False, metadata=PRIVATE)  # asking again is no repetition

    @classmethod
    def of(cls, text: str) -> "ToolResult":
        return cls([text_block(text)])

    @classmethod
    def error(cls, text: str) -> "ToolResult":
        return cls([text_block(text)], is_error=True)

    @property
    def text(self) -> str:
        return text_of(self.content)


@record
class EndRun:
    """What a function tool returns to end the run, with `text` as the answer."""

    text: str


class Server(Protocol):
    """The four requests of MCP that the host makes, in process or over a connection."""

    async def list_tools(self) -> list[Tool]: ...

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult: ...

    async def list_resources(self) -> list[str]:
        """The URIs of its resources and of its resource templates."""

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        """The text of each content."""


# --- Models ---------------------------------------------------------------------------------------


@record
class ModelOptions:
    """What the user said about one model. None leaves the choice to the catalogue."""

    base_url: str | None = None
    api_key_env: str | None = None
    effort: str | None = None
    timeout: float | None = None  # seconds of silence before a request counts as stalled
    max_retries: int | None = None
    temperature: float | None = None
    context_window: int | None = None
    max_output_tokens: int | None = None
    vision: bool | None = None
    tool_calling: bool | None = None
    input_price: float | None = None  # all prices are dollars per million tokens
    output_price: float | None = None
    cache_read_price: float | None = None
    cache_write_price: float | None = None
    printed_calls: bool | None = None  # whether a reply that only spells out calls makes them
    headers: dict[str, str] | None = field(default=None, repr=False, hash=False)


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@record
class Request:
    system: str
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    cache_key: str = ""  # the same for every request of a conversation; empty for a one-off


# --- What the loop tells its front ----------------------------------------------------------------


class Serialisable:
    def to_json(self) -> Json:
        """Its fields as plain data for `json.dumps`, with the class's name as `type`."""
        return {"type": type(self).__name__, **_plain_fields(self)}


def _plain_fields(instance: Any) -> Json:
    names = (f.name for f in fields(instance) if "private" not in f.metadata)
    return {name: _plain(getattr(instance, name)) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, Serialisable):
        return value.to_json()
    if is_dataclass(value):
        return _plain_fields(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value


@record
class RunStarted(Serialisable):
    conversation: str


@record
class Prompted(Serialisable):
    """The user's words have passed the hooks, and are in the conversation."""

    text: str  # as it was typed
    content: list[Block]  # with any command expanded, and the attachments
    steered: bool = False  # it joined a run that was under way
    id: str = field(default="", compare=False, metadata=PRIVATE)  # of its line in the transcript


@record
class RequestStarted(Serialisable):
    model: str


@record
class TextDelta(Serialisable):
    text: str


@record
class ThinkingDelta(Serialisable):
    text: str
    is_note: bool = False  # words for the user on how the work is going, and not reasoning


@record
class Retrying(Serialisable):
    """The request failed and will be sent again. Deltas since the last reply are void."""

    reason: str
    attempt: int
    max_retries: int
    delay: float


@record
class Replied(Serialisable):
    message: Message
    cost_usd: float | None
    id: str = field(default="", compare=False, metadata=PRIVATE)  # of its line in the transcript

    @classmethod
    def stopped_at(cls, text: str) -> "Replied":
        """The part of a reply that had been shown when its run was stopped."""
        return cls(Message("assistant", [text_block(text)], stop_reason="interrupted"), 0.0)


@record
class ToolStarted(Serialisable):
    call: ToolCall
    kind: ToolKind = "other"
    subject: str = ""  # its path, command, address or query

    @classmethod
    def of(cls, call: ToolCall, tool: Tool | None) -> "ToolStarted":
        return cls(call, tool.kind, ", ".join(tool.subjects(call.input))) if tool else cls(call)


@record
class ToolProgress(Serialisable):
    """More of what a command has printed."""

    call_id: str
    text: str


@record
class ToolFinished(Serialisable):
    call: ToolCall
    result: ToolResult
    id: str = field(default="", compare=False, metadata=PRIVATE)  # of its line in the transcript


@record
class CommandStarted(Serialisable):
    command: str
    call_id: str = ""


@record
class UserCommand(Serialisable):
    """The user's own command. It is told once as it starts, with no result, and once as it ends."""

    command: str
    result: ToolResult | None = None


@record
class Reminder(Serialisable):
    """Text that a hook added for the model."""

    text: str


@record
class Blocked(Serialisable):
    reason: str
    call: ToolCall | None = None  # None for a prompt


@record
class Notice(Serialisable):
    """Something that the user should know, and the model need not."""

    text: str


@record
class Compacted(Serialisable):
    """Old tool output was dropped, or the history was replaced by a summary."""

    kind: Literal["output", "summary"]
    trigger: str  # auto or manual
    tokens_before: int
    tokens_after: int


@record
class Progress(Serialisable):
    """Of a long wait that is not the model's, such as a download. The last has `done == total`."""

    label: str
    done: int
    total: int


@record
class FromSubagent(Serialisable):
    call_id: str
    name: str
    event: "Event"


@record
class FromAttempt(FromSubagent):
    """An event of one of the attempts of `best_of`, which belongs to no call."""


@record
class Attempt(Serialisable):
    """How one of the attempts of `best_of` stands. It is told whenever that changes."""

    number: int
    model: str
    result: str = "running"  # or passed, changed tests, done, failed the check, failed, stopped
    detail: str = ""  # what it is doing, or why it has that result
    files: int = 0
    lines_added: int = 0
    lines_removed: int = 0
    cost_usd: float | None = 0.0
    seconds: float = 0.0
    patch_path: Path | None = None
    transcript_path: Path | None = None
    is_winner: bool = False


@record
class Finished(Serialisable):
    """The last event of a run."""

    outcome: "Outcome"


@record
class Asked(Serialisable):
    question: "Question"


@record
class Answered(Serialisable):
    question_id: str
    answer: "Answer | None"  # None if the question was withdrawn, as when the run is stopped


@record
class StateChanged(Serialisable):
    state: "State"


Event = (
    RunStarted
    | Prompted
    | RequestStarted
    | TextDelta
    | ThinkingDelta
    | Retrying
    | Replied
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | CommandStarted
    | UserCommand
    | Reminder
    | Blocked
    | Notice
    | Compacted
    | Progress
    | FromSubagent
    | Attempt
    | Finished
    | Asked
    | Answered
    | StateChanged
)
Emit = Callable[[Event], None]


@record
class Choice:
    label: str
    description: str = ""


@record
class Question(Serialisable):
    """A "choice" is answered by approving, with the labels chosen, or other words, as feedback."""

    kind: Literal["permission", "plan", "trust", "download", "retry", "choice", "approval"]
    text: str
    detail: str = ""  # the exact command, diff, plan or set-up that the question is about
    call: ToolCall | None = None
    rules: tuple[str, ...] = ()  # what "always" would save
    detail_kind: Literal["text", "command", "diff", "markdown"] = "text"
    choices: tuple[Choice, ...] = ()
    multiple: bool = False  # whether several choices may be given, with ", " between them
    id: str = field(default="", compare=False)  # given when it is asked


@record
class Answer:
    approved: bool
    feedback: str = ""  # the user's words, for the model
    always: bool = False
    stops: bool = False  # a no also stops the reply's later calls, as one with feedback does
    input: Json | None = field(default=None, metadata=PRIVATE)  # with a yes, replaces the call's
    refusal: str = field(default="", metadata=PRIVATE)  # with a no, all that the model is told


Ask = Callable[[Question], Awaitable[Answer]]
Relay = Callable[[str, Json], Awaitable[Json]]  # takes a message to a server, and gives its reply

Status = Literal["done", "paused", "limit", "blocked", "interrupted", "failed"]


@record
class Changes:
    """What a run did to the files that git sees, as paths relative to the agent's folder."""

    available: bool = False  # false outside a git repository
    added: list[str] = field(default_factory=list)
    modified: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)


@record
class Outcome(Serialisable):
    """How a run ended. `text` is the answer when it is done, and otherwise the reason."""

    status: Status
    text: str = ""
    pending_calls: list[ToolCall] = field(default_factory=list)
    usage: Usage = Usage()
    cost_usd: float | None = None  # None when a model's price is unknown
    changes: Changes = field(default_factory=Changes)
    transcript_path: Path | None = None
    structured_output: Any = None  # the answer as data, where there is a JSON schema
    reason: str | None = None  # a code such as max_turns, unless it is done or paused
    http_status: int | None = None  # of the provider's answer, if that is why it failed
    attempts: list[Attempt] = field(default_factory=list)  # with `best_of`

    @classmethod
    def of_failure(cls, error: ModelError | SetupError) -> "Outcome":
        if isinstance(error, SetupError):
            return cls("failed", str(error), reason="setup_error")
        reason = "context_full" if isinstance(error, ContextFullError) else "model_error"
        return cls("failed", str(error), reason=reason, http_status=error.status)


INTERRUPTED = Outcome("interrupted", "Interrupted.", reason="interrupted")


# --- An agent seen from outside -------------------------------------------------------------------


class Diagnosis(str):
    """A report for a person to read, and whether all was well."""

    passed: bool

    @classmethod
    def of(cls, text: str, passed: bool) -> "Diagnosis":
        diagnosis = cls(text)
        diagnosis.passed = passed
        return diagnosis


@record
class Spent:
    usage: Usage = Usage()
    cost_usd: float | None = 0.0  # None once a model with no known price has replied
    model: str = ""
    window: int = 0


@record
class Spending:
    """In all of an agent's runs, sub-agents included."""

    usage: Usage = Usage()
    cost_usd: float | None = 0.0
    turns: int = 0
    seconds: float = 0.0  # of waiting for models
    by_model: tuple[Spent, ...] = ()


@record
class Rules:
    deny: tuple[str, ...]
    ask: tuple[str, ...]
    allow: tuple[str, ...]


@record
class ServerState:
    name: str
    status: Literal["connecting", "connected", "failed", "needs-auth", "disabled"]
    tools: tuple[str, ...]
    failure: str | None = None
    info: Json = field(
        default_factory=dict, compare=False, metadata=PRIVATE
    )  # its own name, version


@record
class PluginState:
    name: str
    path: Path


@record
class BackgroundCommand:
    id: str
    command: str
    exit_code: int | None  # None while it runs


@record
class State(Serialisable):
    conversation: str  # its id
    transcript_path: Path
    folders: tuple[Path, ...]  # the project's, and then any added ones
    model: str
    digest_model: str
    effort: str | None
    permission_mode: str
    mode_after_plan: str  # the mode, whenever plan mode is off
    sandbox: str | None  # the back end that confines commands, if one does
    rules: Rules
    servers: tuple[ServerState, ...]
    tools: tuple[str, ...]
    spending: Spending
    context_tokens: int  # an estimate
    context_window: int
    is_running: bool
    has_work: bool  # whether a run with no task would carry on
    is_paused: bool  # at calls that have not run
    questions: tuple[Question, ...]  # that are open
    waiting: tuple[str, ...]  # the words given to `steer` that no run has taken
    last_prompt: str  # the start of it
    last_answer: str  # likewise
    background: tuple[BackgroundCommand, ...] = ()
    wants_turn: bool = False  # one has ended, so a front should start a run with no task
    name: str = ""  # that the user gave the conversation
    plugins: tuple[PluginState, ...] = ()
    output_style: str = "default"  # as the settings name it
    check: str | None = None
    best_of: str | None = None  # for the next prompt


OperationKind = Literal["run", "subagent", "request", "call"]


@record
class Operation:
    """What a wrapper is about to let happen."""

    kind: OperationKind
    name: str  # of the agent, the sub-agent's type, the model or the tool
    conversation: str
    input: list[Block] | Request | ToolCall
    provider: str = ""  # of a request's model
    cost_of: Callable[[Message], float | None] | None = None  # a request's reply, in dollars


# It must await the second argument's result, and return it: an Outcome, a Message or a ToolResult.
Wrapper = Callable[[Operation, Callable[[], Awaitable[Any]]], Awaitable[Any]]

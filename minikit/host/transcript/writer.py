"""A conversation that is written down, in Claude Code's format, as it happens."""

import fcntl
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from minikit import __version__
from minikit.common.figures import timestamp
from minikit.common.masks import Masks
from minikit.common.text import without_surrogates
from minikit.host.transcript.messages import (
    EXTRA_FIELD,
    MessageLog,
    capped_content,
    extras,
    lines_in,
    parse_line,
)
from minikit.prompts import prompt
from typedefs import (
    Block,
    Json,
    Message,
    Prompted,
    SetupError,
    ToolCall,
    ToolResult,
    text_block,
    text_of,
)

if TYPE_CHECKING:
    from minikit.workspace.undo.records import Turn

FORMAT = 1
NAME_BYTES = 64 * 1024  # lists look for a name this far from a file's ends, as Claude Code's do
MAX_NAME_CHARACTERS = 200
QUOTING_FIELDS = ("diff", "typed", "addToRequest", "stoppedReply", "userCommand")


class WriteError(SetupError):
    """The transcript could not be written, so the run must not go on."""


class Transcript(MessageLog):
    """Each change goes to the file first, so memory never holds what a resume would not."""

    def __init__(self, path: Path, cwd: Path, secrets: Masks | None = None) -> None:
        super().__init__()
        self.path = path
        self.main_path = path  # of the main agent's transcript
        self.cwd = cwd
        self.session_id = path.stem if is_uuid(path.stem) else str(uuid.uuid4())
        self.agent_id: str | None = None  # set for a sub-agent
        self.tip: str | None = None  # the line that the next one follows
        self.name = ""
        self._since_name = NAME_BYTES  # the bytes that have been written after it
        self.opens_run = False  # whether the next line is the first of a run
        self._secrets = secrets or Masks({}, {})
        self._file: BinaryIO | None = None  # it is made at the first line, or by a resume
        self._held: list[Json] = []  # notes that wait for the last pending result
        self._must_name_leaf = False  # whether a `last-prompt` line may point at another branch

    # --- Opening ---

    def resume(self) -> list[str]:
        """Take over the file and load it. Returns what the user should be told."""
        from minikit.host.transcript.branches import read_branch

        is_new = not os.path.exists(self.path)
        if not is_new and not os.path.isfile(self.path):
            raise SetupError(f"{self.path} is not a file. Name a .jsonl transcript.")
        with _writing(self.path):
            self._file = self._file or _open_locked(self.path)
        try:
            branch = read_branch(self.path)
            for line in branch.lines():
                self._absorb_stored(line)
        except BaseException:
            self.close()
            raise
        self.tip, self.name, self._must_name_leaf = branch.tip, branch.name, True
        if branch.session_id and not is_uuid(self.path.stem):
            self.session_id = branch.session_id
        return [f"{self.path} did not exist; starting it."] if is_new else branch.repairs

    def fork(self, source: Path) -> list[str]:
        """Start as a copy of `source`. Lines keep their ids, so that their tokens count once."""
        from minikit.host.transcript.branches import read_branch

        own = {"sessionId": self.session_id, "cwd": str(self.cwd)}
        try:
            repairs = read_branch(source).repairs
            for line in lines_in(source):
                self._append([line | {key: own[key] for key in own if key in line}])
        except OSError as error:
            raise SetupError(f"Cannot fork {source}: {error.strerror}.") from error
        self.resume()  # it finds nothing in the copy that was not found in the source
        return repairs

    def _absorb_stored(self, line: Json) -> None:
        if extras(line).get("format") in range(FORMAT + 1, 1000):
            raise SetupError(f"{self.path} was written by a later mini-agent. Upgrade to open it.")
        try:
            self.absorb(line)
        except (AttributeError, TypeError) as error:
            raise SetupError(
                f"{self.path}: the line with uuid {line.get('uuid')} has a malformed "
                f"'{EXTRA_FIELD}' field. Mend or remove that field."
            ) from error

    def for_subagent(self, agent_type: str, description: str, call_id: str) -> "Transcript":
        agent_id = uuid.uuid4().hex[:17]
        folder = self.main_path.parent / self.session_id / "subagents"
        child = Transcript(folder / f"agent-{agent_id}.jsonl", self.cwd, self._secrets)
        child.session_id, child.agent_id = self.session_id, agent_id
        child.main_path = self.main_path
        meta = {"agentType": agent_type, "description": description, "toolUseId": call_id}
        with _writing(child.path), _open_locked(child.path.with_suffix(".meta.json")) as file:
            file.write(self._encode(meta))
        return child

    def close(self) -> None:
        if self._file:
            # Closing is not enough, since a child that is just starting shares the descriptor.
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()
            self._file = None

    # --- Going back ---

    @staticmethod
    def is_committed_at(path: Path, offset: int) -> bool:
        """Whether the first line from there on began a branch for undo, or a winner's lines."""
        try:
            with path.open("rb") as file:
                file.seek(offset)
                line = parse_line(file.readline().strip() or file.readline())
        except FileNotFoundError:
            return False
        return bool(line and extras(line).keys() & {"rewound", "adopted"})

    def turns(self) -> "list[Turn]":
        from minikit.host.transcript.replay import turns_in

        return turns_in(self.path)

    def prepare_rewind(self, turn: "Turn | None", standing: list[str]) -> Callable[[], None]:
        """Read the conversation as it was before the turn. The function given goes back there.

        With no turn, the conversation stays. `standing` has the recordings whose changes stay.
        """
        from minikit.host.transcript.branches import read_branch

        earlier, rewound = MessageLog(), {"standing": standing}
        if turn is None:
            return partial(self._write, _system_line({"rewound": rewound}))
        if turn.follows is not None:
            for line in read_branch(self.path, tip=turn.follows).lines():
                earlier.absorb(line)
        return partial(self._rewind, turn.follows, earlier, turn.plan_mode, rewound)

    def go_back_to(self, tip: str) -> None:
        """Begin a branch after that line. Files stay as they are."""
        from minikit.host.transcript.branches import read_branch

        earlier = MessageLog()
        for line in read_branch(self.path, tip=tip).lines():
            earlier.absorb(line)
        self._rewind(tip, earlier, earlier.plan_mode, {"at": tip})

    def _rewind(self, tip: str | None, earlier: MessageLog, plan_mode: bool, rewound: Json) -> None:
        """The new branch needs a line of its own, since readers follow a leaf's descendants."""
        self._must_name_leaf = True
        line = _system_line({"rewound": rewound})
        if not earlier.messages:  # Claude Code ignores a branch that has no message
            [line] = _notes([text_block(prompt("loop/no_content"))], rewound=rewound)
        self._write(line | {"parentUuid": tip} | _mode(plan_mode))
        vars(self).update(vars(earlier))
        self.plan_mode, self._held = plan_mode, []
        self._must_name_leaf = True  # again with the next prompt, for readers that want a message

    # --- Attempts, which work in copies of the project ---

    def move_state(self, original: Path) -> None:
        """What servers remember of that folder's files now holds for those in our own."""
        state = {
            server: dict.fromkeys(entries) | _moved(entries, original, self.cwd)
            for server, entries in self.state.items()
        }
        self._write(_system_line({"state": state}))

    def prepare_adoption(self, start: "Transcript") -> Callable[[], None]:
        """Read what a fork of ours has gained since `start`. The function given adds that here."""
        lines = (line for line in lines_in(start.path) if "uuid" in line)
        _, *gained = dropwhile(lambda line: line["uuid"] != start.tip, lines)
        # This line has the id of the one that the first of them follows.
        records = [_system_line({"adopted": True}) | {"uuid": start.tip}]
        for line in gained:
            line[EXTRA_FIELD] |= {"recording": None, "opensRun": None}  # those were the copy's
            is_signed = line["type"] == "assistant"
            records.append(line if is_signed else _moved(line, start.cwd, self.cwd))
        for path in start.path.parent.glob(f"{start.session_id}/subagents/*"):
            make_private_folders(folder := self.path.parent / self.session_id / "subagents")
            (folder / path.name).write_bytes(path.read_bytes())
        self._must_name_leaf = True
        return partial(self._write, *records)

    # --- Writing ---

    def add_prompt(
        self,
        prompted: Prompted,
        before: Sequence[Block] = (),
        after: Sequence[Block] = (),
        state: Json | None = None,
    ) -> None:
        """The user's words, between the reminders that hooks put around them."""
        typed = "" if prompted.text == text_of(prompted.content[:1]) else prompted.text
        ours = {"state": state, "steered": prompted.steered, "typed": typed}
        line = _user_line(prompted.content, ours) | _mode(self.plan_mode) | {"uuid": prompted.id}
        self.write_held_notes()
        self._write(*_notes(before), line, *_notes(after))

    def add_stopped_reply(self, text: str) -> None:
        """It is a note and not a reply, so that the prompt still awaits its answer."""
        note = text_block(prompt("loop/stopped_reply", text=text))
        self._write(*_notes([note], stoppedReply=text))

    def add_user_command(self, command: str, result: ToolResult) -> None:
        text = prompt("commands/own_command", command=command, output=result.text)
        facts = {"command": command, "output": result.text, "isError": result.is_error}
        self._held += _notes([text_block(text)], userCommand=facts)
        self.write_held_notes()

    def add_note(self, blocks: list[Block], state: Json | None = None) -> None:
        """Words for the model that are not the user's. They go after any pending results."""
        self.hold_note(blocks, state)
        self.write_held_notes()

    def write_held_notes(self) -> None:
        if self._held and not self.pending_calls:
            self._write(*self._held)
            self._held = []

    def hold_note(self, blocks: list[Block], state: Json | None = None) -> None:
        self._held += _notes(blocks)
        if state:
            self._held.append(_system_line({"state": state}))

    def add_to_request(self, text: str) -> None:
        """Something that the user has settled since their prompt, which a summary must not blur."""
        self._write(_system_line({"addToRequest": text}))

    def add_reply(self, reply: Message) -> str:
        message = {
            "id": f"msg_{uuid.uuid4().hex}",  # our own: readers merge the lines that share one
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": _valid(reply.content) or [text_block(prompt("loop/no_content"))],
            "stop_reason": reply.stop_reason,
            "usage": asdict(reply.usage),
        }
        ours = {
            "reasoning": reply.reasoning,
            "native": reply.native,
            "brokenCalls": reply.broken_calls,
        }
        line = {"type": "assistant", "message": message, "requestId": f"req_{uuid.uuid4().hex}"}
        self._write(line | {EXTRA_FIELD: ours})
        return str(self.tip)

    def mark_started(self, call: ToolCall) -> None:
        """From here on, the call is never run again."""
        if call.id and call.id not in self.started:
            self._write(_system_line({"started": call.id}))

    def add_recording(self, recording: str) -> None:
        """What this run does to files from here on is recorded under that id."""
        self._write(_system_line({"recording": recording}))

    def add_result(self, call_id: str, result: ToolResult) -> str:
        content = _valid(capped_content(result.content)) or [text_block(prompt("loop/no_content"))]
        block: Block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        if result.is_error:
            block["is_error"] = True
        self._write(_user_line([block], {"state": result.state, "diff": result.diff}))
        line_id = str(self.tip)
        self.write_held_notes()
        return line_id

    def drop_old_output(self, keep: int) -> None:
        self._write(_system_line({"keepOutputOf": keep}))

    def add_summary(
        self, blocks: list[Block], state: Json, trigger: str, before: int, after: int = 0
    ) -> None:
        """Begin a new chain. Its boundary carries what must outlive the old one."""
        carried = {"state": self.state, "request": self.request, "awaitsReply": self.has_work}
        boundary = {
            "parentUuid": None,
            "logicalParentUuid": self.tip,
            "type": "system",
            "subtype": "compact_boundary",
            "content": "Conversation compacted",
            "compactMetadata": {"trigger": trigger, "preTokens": before, "postTokens": after},
            **_mode(self.plan_mode),
            EXTRA_FIELD: carried,
        }
        self._must_name_leaf = True
        self._write(boundary, _user_line(blocks, {"state": state}) | {"isCompactSummary": True})

    def add_aside(self, kind: str, reply: Message) -> None:
        """Record a reply from outside the conversation, for those who add up tokens."""
        with closing(self.for_subagent(kind, kind, "")) as aside:
            aside.add_reply(reply)

    def rename(self, name: str) -> None:
        """A conversation that has not begun gets no file for its name alone."""
        name = " ".join(name.split())
        if len(name) > MAX_NAME_CHARACTERS:
            raise SetupError(f"A name has at most {MAX_NAME_CHARACTERS} characters. Shorten it.")
        if self.tip and name != self.name:
            self._append(self._name_lines(name))
        self.name = name

    def _name_lines(self, name: str) -> list[Json]:
        """Claude Code writes both. It lists the title, and shows the other at its prompt."""
        return [
            {"type": "agent-name", "agentName": name, "sessionId": self.session_id},
            {"type": "custom-title", "customTitle": name, "sessionId": self.session_id},
        ]

    def set_plan_mode(self, on: bool) -> None:
        if self.messages and on != self.plan_mode:
            self._write(_system_line({}) | _mode(on))
        self.plan_mode = on

    def _write(self, *records: Json) -> None:
        lines, tip = [], self.tip
        for record in records:
            lines.append(self._stamped(self._masked(record), tip))
            tip = lines[-1]["uuid"]
        if self.opens_run:
            lines[0][EXTRA_FIELD]["opensRun"] = True
        leaf = {"type": "last-prompt", "leafUuid": tip, "sessionId": self.session_id}
        self._append([*lines, leaf] if self._must_name_leaf else lines)
        self.tip, self._must_name_leaf, self.opens_run = tip, False, False
        for line in lines:
            self.absorb(line)

    def _masked(self, record: Json) -> Json:
        """Whatever enters the conversation passes here. Only the model's replies stay whole."""
        if record["type"] == "assistant":
            return record
        ours = extras(record)
        texts = {key: ours[key] for key in QUOTING_FIELDS if ours.get(key)}
        message = {"message": record["message"]} if "message" in record else {}
        if texts or message:
            texts, message = self._secrets.hide([texts, message])
        return record | message | {EXTRA_FIELD: ours | texts}

    def _stamped(self, record: Json, parent: str | None) -> Json:
        ours = {key: value for key, value in extras(record).items() if value}
        line = {
            "parentUuid": parent,
            "isSidechain": self.agent_id is not None,
            **record,
            "uuid": record.get("uuid") or str(uuid.uuid4()),
            "timestamp": record.get("timestamp") or timestamp(),
            "sessionId": self.session_id,
            "cwd": str(self.cwd),
            "version": __version__,
            "userType": "external",
            EXTRA_FIELD: {"format": FORMAT, **ours},
        }
        return line | {"agentId": self.agent_id} if self.agent_id else line

    def _append(self, lines: list[Json]) -> None:
        data = b"".join(map(self._encode, lines))
        self._since_name += len(data)
        if self.name and self._since_name > NAME_BYTES // 2 and "customTitle" not in lines[-1]:
            data += b"".join(map(self._encode, self._name_lines(self.name)))
            self._since_name = 0
        with _writing(self.path):
            file = self._file = self._file or _open_locked(self.path)
            size = os.fstat(file.fileno()).st_size
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                data = b"\n" + data  # a crash or a full disk has left a fragment
            while data:
                data = data[file.write(data) :]

    def _encode(self, line: Json) -> bytes:
        # It is compact, because some readers of the format match raw bytes.
        text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
        # A reply is stored as it came, for its signatures, but a key to a model is never stored.
        return self._secrets.hide_keys(text).encode("utf-8", "backslashreplace") + b"\n"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot write the transcript {path}: {error.strerror}. Make room or mend its "
            "permissions (CLAUDE_CONFIG_DIR moves the folder), then resume."
        ) from error


def _open_locked(path: Path) -> BinaryIO:
    """Become the file's only writer. The lock ends with the process, however that ends."""
    make_private_folders(path.parent)
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        cure = "End that one, or add --fork-session."
        raise SetupError(f"{path} is in use by another agent. {cure}") from None
    except OSError:
        pass  # some network file systems have no locks
    return file


def make_private_folders(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folders(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def is_uuid(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text.lower()))


def _moved(value: Json, old: Path, new: Path) -> Json:
    """Each path in the old folder becomes one in the new."""
    before, after = (json.dumps(str(folder))[1:-1] for folder in (old, new))
    text = re.sub(re.escape(before) + r"(?![\w.-])", lambda _: after, json.dumps(value))
    return dict(json.loads(text))


def _mode(plan_mode: bool) -> Json:
    return {"permissionMode": "plan" if plan_mode else "default"}


def _user_line(blocks: Sequence[Block], ours: Json) -> Json:
    blocks = _valid(blocks)
    is_plain = len(blocks) == 1 and blocks[0]["type"] == "text"
    content = blocks[0]["text"] if is_plain else blocks
    return {"type": "user", "message": {"role": "user", "content": content}, EXTRA_FIELD: ours}


def _notes(blocks: Sequence[Block], **ours: object) -> list[Json]:
    """A line that is for the model and is not the user's, or none if the blocks are blank."""
    return [_user_line(blocks, ours) | {"isMeta": True}] if _valid(blocks) else []


def _system_line(ours: Json) -> Json:
    """Claude Code walks through a system line of an unknown subtype, and does not send it."""
    return {"type": "system", "subtype": "mini_agent", "isMeta": True, EXTRA_FIELD: ours}


def _valid(blocks: Sequence[Block]) -> list[Block]:
    """Claude Code sends stored blocks as they are, and the API refuses blanks and surrogates."""
    kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    return list(without_surrogates(kept))

"""Looks back over a conversation: its turns, and what they changed as a diff in git's form."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from minikit.host.transcript.branches import current_branch, parse_line
from minikit.host.transcript.conversation import (
    EXTRA_FIELD,
    blocks_in,
    is_prompt,
    is_steering,
    typed_text,
)
from minikit.host.undo.records import Change, Record, Store, Version, blob_id, same
from typedefs import Block, Json

MAX_LINES = 20_000  # of a changed file; difflib's time can grow with the square of this


# --- Turns: a prompt, and all up to the next ---


@dataclass
class Turn:
    follows: str | None  # the uuid of the last line before it
    prompt: str = ""
    plan_mode: bool = False  # as it began
    recordings: list[str] = field(default_factory=list)
    has_foreign_calls: bool = False  # made by another program, so with no recording
    written: set[str] = field(default_factory=set)  # the blob id of each text given to Write


def turns_in(path: Path) -> list[Turn]:
    """From the beginning, through any compactions."""
    turns: list[Turn] = []
    previous: str | None = None
    # A run may write notes and change files before its prompt. Only a prompt makes it a new turn.
    opening: Turn | None = None

    def join_opening_to_last_turn() -> None:
        if opening and turns:
            turns[-1].recordings += opening.recordings

    with path.open("rb") as file:
        for line in current_branch(path, file, whole=True).lines():
            ours = line[EXTRA_FIELD] if isinstance(line.get(EXTRA_FIELD), dict) else {}
            if ours.get("opensRun") or line["type"] == "assistant" or not ours:
                join_opening_to_last_turn()
                opening = Turn(previous) if ours.get("opensRun") else None
            if is_prompt(line) and not is_steering(line):  # steering adds to a run under way
                turn, opening = opening or Turn(previous), None
                turn.prompt = typed_text(line)
                turn.plan_mode = line.get("permissionMode") == "plan"
                turns.append(turn)
            if current := opening or (turns[-1] if turns else None):
                if is_recording_id(ours.get("recording")):
                    current.recordings.append(ours["recording"])
                calls = _calls_in(line)
                current.has_foreign_calls |= not ours and bool(calls)
                current.written.update(_written_by(calls))
            previous = line.get("uuid") or previous
    join_opening_to_last_turn()
    return turns


def is_recording_id(value: object) -> bool:
    """It becomes a file's name, and a transcript can come from anywhere."""
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{32}", value))


def is_rewound_at(path: Path, offset: int) -> bool:
    """Whether the first line from there on is one with which undo began a branch."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            line = parse_line(file.readline().strip() or file.readline())
    except FileNotFoundError:
        return False
    ours = line.get(EXTRA_FIELD) if line else None
    return isinstance(ours, dict) and bool(ours.get("rewound"))


def _calls_in(line: Json) -> list[Block]:
    blocks = blocks_in(line["message"]["content"]) if line["type"] == "assistant" else []
    return [block for block in blocks if block["type"] == "tool_use"]


def _written_by(calls: list[Block]) -> Iterator[str]:
    for call in calls:
        match call:
            case {"name": "Write", "input": {"content": str(content)}}:
                yield blob_id(content.encode(errors="replace"))


# --- The diff ---


def net_changes(records: Iterable[Record]) -> list[Change]:
    """Changes to one file are joined, unless someone else changed it between them."""
    by_path: dict[str, list[Change]] = {}
    for change in (change for record in records for change in record.changes):
        if change.doubt:
            continue
        earlier = by_path.setdefault(change.path, [])
        if earlier and same(earlier[-1].after, change.before):
            change = change._replace(before=earlier.pop().before)
        earlier.append(change)
    joined = (change for path in sorted(by_path) for change in by_path[path])
    return [change for change in joined if not same(change.before, change.after)]


def render_diff(changes: Iterable[Change], store: Store, cwd: Path) -> str:
    return "".join(line for change in changes for line in _file_diff(change, store, cwd))


def _file_diff(change: Change, store: Store, cwd: Path) -> Iterator[str]:
    before, after = change.before, change.after
    if before and after and (before.id, before.git_mode) == (after.id, after.git_mode):
        return
    name = os.path.relpath(change.path, cwd)
    old_name, new_name = _quoted(f"a/{name}"), _quoted(f"b/{name}")
    yield f"diff --git {old_name} {new_name}\n"
    if before and after and before.git_mode != after.git_mode:
        yield f"old mode {before.git_mode}\nnew mode {after.git_mode}\n"
    elif after and not before:
        old_name = "/dev/null"
        yield f"new file mode {after.git_mode}\n"
    elif before and not after:
        new_name = "/dev/null"
        yield f"deleted file mode {before.git_mode}\n"
    if before and after and before.id == after.id:
        return

    from difflib import unified_diff  # not needed at start-up

    old, new = _lines(before, store), _lines(after, store)
    if old is None or new is None or min(len(old), len(new)) > MAX_LINES:
        yield f"Binary or large files {old_name} and {new_name} differ\n"
        return
    for line in unified_diff(old, new, old_name, new_name):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(version: Version | None, store: Store) -> list[str] | None:
    if version is None:
        return []
    data = store.read(version.id) if version.was_read else None
    if data is None or b"\0" in data:
        return None
    return [line.decode("utf-8", "backslashreplace") for line in io.BytesIO(data)]


def _quoted(name: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0]))

    safe = re.sub('[\0-\x1f\x7f-\x9f"\\\\\udc80-\udcff]', escaped, name)
    return name if safe == name else f'"{safe}"'

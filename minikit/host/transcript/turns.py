"""Divides a conversation into turns: a prompt, and all up to the next."""

import re
from pathlib import Path

from minikit.host.transcript.branches import current_branch
from minikit.host.transcript.messages import (
    EXTRA_FIELD,
    blocks_in,
    is_prompt,
    is_steering,
    typed_text,
)
from minikit.workspace.undo.history import Turn
from typedefs import Block, Json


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
                current.has_foreign_calls |= not ours and bool(_calls_in(line))
            previous = line.get("uuid") or previous
    join_opening_to_last_turn()
    return turns


def is_in_plan_mode(path: Path) -> bool:
    """Whether the conversation was left in plan mode. It blocks, and takes no lock."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        lines = current_branch(path, file).lines()
        modes = [line["permissionMode"] for line in lines if "permissionMode" in line]
    return modes[-1:] == ["plan"]


def is_recording_id(value: object) -> bool:
    """It becomes a file's name, and a transcript can come from anywhere."""
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{32}", value))


def _calls_in(line: Json) -> list[Block]:
    blocks = blocks_in(line["message"]["content"]) if line["type"] == "assistant" else []
    return [block for block in blocks if block["type"] == "tool_use"]

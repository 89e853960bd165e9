"""Shows a person what a call would do."""

import json
from pathlib import Path

from minikit.common.files import decode
from typedefs import Json, Question, ToolCall

MAX_FILE_BYTES = 1024**2
MAX_EDITED_CHARS = 10 * MAX_FILE_BYTES


def question_about(call: ToolCall, cwd: Path, reason: str, rules: tuple[str, ...]) -> Question:
    if call.name == "Bash":
        text, detail = "Run this command?", str(call.input.get("command"))
    elif diff := diff_of(call, cwd):
        text, detail = f"Make this change to {call.input['file_path']}?", diff
    else:
        text, detail = f"Call {call.name}?", json.dumps(call.input, ensure_ascii=False, indent=2)
    return Question("permission", f"{reason} {text}", detail, call, rules)


def diff_of(call: ToolCall, cwd: Path | None = None) -> str:
    """A unified diff of an edit. With `cwd`, and before the edit is made, it has context."""
    if call.name not in ("Edit", "MultiEdit", "Write") or "file_path" not in call.input:
        return ""
    old = _current_text(cwd, str(call.input["file_path"])) if cwd else ""
    if call.name == "Write":
        return _diff(old, str(call.input.get("content", "")))
    edits = [call.input] if call.name == "Edit" else call.input.get("edits")
    if not isinstance(edits, list) or not all(isinstance(edit, dict) for edit in edits):
        return ""
    new = old
    for edit in edits:
        before, after = _sides(edit)
        everywhere = str(edit.get("replace_all")).lower() == "true"
        times = new.count(before) if everywhere else 1
        if not before or before not in new or len(new) + times * len(after) > MAX_EDITED_CHARS:
            return "\n".join(_diff(*_sides(edit)) for edit in edits)
        new = new.replace(before, after, times)
    return _diff(old, new)


def _sides(edit: Json) -> tuple[str, str]:
    return str(edit.get("old_string", "")), str(edit.get("new_string", ""))


def _current_text(cwd: Path, name: str) -> str:
    try:
        path = cwd / Path(name).expanduser()
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return decode(path.read_bytes(), errors="replace")
    except (OSError, ValueError, RuntimeError):
        pass
    return ""


def _diff(old: str, new: str) -> str:
    from minikit.common.diffs import unified

    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    return "\n".join(unified(before, after))

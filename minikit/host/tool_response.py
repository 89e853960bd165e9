"""A tool's result in the shape that hooks for Claude Code expect."""

import re
from contextlib import suppress
from pathlib import Path

from minikit.common.encoding import decode, with_lf
from typedefs import Json, ToolCall, ToolResult

MAX_FILE_BYTES = 1_000_000  # of a larger file, the fields that need all of it are null


def tool_response(call: ToolCall, result: ToolResult, cwd: Path) -> Json:
    """It blocks."""
    given = call.input
    if call.name == "Bash":
        return {"stdout": result.text, "stderr": "", "interrupted": False, "isImage": False}
    if "file_path" not in given:
        return {"content": result.content}
    response = {"content": result.content, "filePath": given["file_path"]}
    path = cwd / str(given["file_path"])
    if call.name == "Read":
        return response | _of_read(result, path)
    if call.name not in ("Write", "Edit", "MultiEdit"):
        return response

    is_new = result.text.startswith("Created ")
    hunks = [] if is_new else _hunks(result.diff)
    response |= {
        "structuredPatch": hunks,
        "originalFile": None if is_new else _before(_text(path), hunks),
        "userModified": False,
    }
    if call.name == "Write":
        kind = "create" if is_new else "update"
        return response | {"type": kind, "content": given.get("content")}
    if call.name == "MultiEdit":
        return response | {"edits": given.get("edits")}
    return response | {
        "oldString": given.get("old_string"),
        "newString": given.get("new_string"),
        "replaceAll": given.get("replace_all", False),
    }


def _of_read(result: ToolResult, path: Path) -> Json:
    if result.content and result.content[0]["type"] == "image":
        source = result.content[0]["source"]
        return {"type": "image", "file": {"base64": source["data"], "type": source["media_type"]}}
    numbered = re.findall(r"(?m)^(\d{1,12})\t(.*)", result.text)
    lines = [line for _, line in numbered] or result.text.split("\n")
    start = int(numbered[0][0]) if numbered else 1
    text = _text(path)
    total = None if text is None else text.count("\n") + 1
    if text == "":
        lines = [""]
    elif text and text.endswith("\n") and start + len(lines) == total:
        lines.append("")  # Claude Code counts what follows the last line break
    file = {
        "filePath": str(path),
        "content": "\n".join(lines),
        "numLines": len(lines),
        "startLine": start,
        "totalLines": total,
    }
    return {"type": "text", "file": file}


def _text(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            decoded = decode(path.read_bytes())
            return with_lf(decoded[0]) if decoded else None
    return None


def _hunks(diff: str) -> list[Json]:
    hunks: list[Json] = []
    for line in diff.split("\n"):
        if head := re.match(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", line):
            names = ("oldStart", "oldLines", "newStart", "newLines")
            hunks.append(dict(zip(names, map(int, head.groups("1")), strict=True), lines=[]))
        elif hunks and line.startswith((" ", "+", "-", "\\")):
            hunks[-1]["lines"].append(line)
    return hunks


def _before(text: str | None, hunks: list[Json]) -> str | None:
    """The file with the change taken back. None if the diff does not fit it."""
    if text is None:
        return None
    lines = re.findall(r".*\n|.+", text)
    for hunk in reversed(hunks):
        old, new = _side(hunk, "-"), _side(hunk, "+")
        start = hunk["newStart"] - 1 if new else hunk["newStart"]
        if len(old) != hunk["oldLines"] or lines[start : start + len(new)] != new:
            return None
        lines[start : start + len(new)] = old
    return "".join(lines)


def _side(hunk: Json, sign: str) -> list[str]:
    """A line that starts with a backslash says that the one before it has no line break."""
    lines = hunk["lines"]
    return [
        line[1:] + ("" if following.startswith("\\") else "\n")
        for line, following in zip(lines, [*lines[1:], ""], strict=False)
        if line[0] in (" ", sign)
    ]

"""A file or folder that is attached to a prompt, as Read or LS would give it."""

from pathlib import Path

from minikit.common.images import ImageError
from minikit.common.text import valid_unicode
from minikit.prompts import prompt
from minikit.tools import listing, read, references, sources
from minikit.tools.workspace import Call, ToolError
from typedefs import ToolResult


def named_by_user(call: Call, name: str) -> ToolResult:
    workspace = call.workspace
    path = references.named(workspace, name, workspace.cwd)
    try:
        workspace.resolve(name)  # refuses what cannot be a path
        return _contents(call, sources.admit(call, path, sources.fence_for(workspace, path)))
    except (OSError, ToolError, ImageError) as error:
        return ToolResult.error(sources.skipped(workspace, path, error))


def as_text(call: Call, path: Path) -> str:
    result = _contents(call, path)
    has_image = any(block["type"] == "image" for block in result.content)
    text = prompt("reminders/attached-image") if has_image else result.text
    return prompt("reminders/attached", name=call.workspace.show(path), text=text)


def _contents(call: Call, path: Path) -> ToolResult:
    if path.is_dir():
        return ToolResult.of(valid_unicode(listing.ls(call, str(path))))
    return read.read(call, str(path))

"""Converts content between the protocol's shapes and the agent's."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from minikit.prompts import prompt
from typedefs import Block, SetupError, text_block

PromptBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
CallContent = (
    schema.ContentToolCallContent
    | schema.FileEditToolCallContent
    | schema.TerminalToolCallContent
    | schema.ToolCallContentSession
)

# --- From the editor ---


def read_prompt(blocks: Sequence[PromptBlock]) -> tuple[str, list[Block]]:
    """The entry as it would be typed, and the attachments, in which no command or @path counts."""
    entry, attachments = "", []
    for block in blocks:
        words = ""
        match block:
            case schema.TextContentBlock():
                words = block.text
            case schema.ImageContentBlock():
                attachments.append(_image(block.mime_type, block.data))
            case schema.ResourceContentBlock():
                words = _mention(block.uri)
            case schema.EmbeddedResourceContentBlock():
                words = block.resource.uri
                attachments.append(_embedded(block.resource))
            case _:
                raise SetupError("Audio is not supported. Send text, images or files.")
        would_touch = entry[-1:].strip() and words[:1].strip()
        entry += f" {words}" if would_touch else words
    return entry, attachments


def _mention(uri: str) -> str:
    """A link to a file becomes an @path, so that it is attached under the user's rules."""
    if not uri.startswith(("file:///", "file://localhost/")):
        return uri
    parts = urlsplit(uri)
    path = unquote(parts.path).replace(" ", "\\ ")
    return f"@{path} ({parts.fragment})" if parts.fragment else f"@{path}"


def _embedded(resource: schema.TextResourceContents | schema.BlobResourceContents) -> Block:
    if isinstance(resource, schema.TextResourceContents):
        return text_block(prompt("reminders/attached", name=resource.uri, text=resource.text))
    if resource.mime_type and resource.mime_type.startswith("image/"):
        return _image(resource.mime_type, resource.blob)
    raise SetupError(f"{resource.uri} is neither text nor an image. Give its path instead.")


def _image(media_type: str, data: str) -> Block:
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


# --- To the editor ---


def words(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)


def images_in(blocks: list[Block]) -> list[schema.ImageContentBlock]:
    sources = (block["source"] for block in blocks if block["type"] == "image")
    return [
        schema.ImageContentBlock(data=source["data"], mime_type=source["media_type"])
        for source in sources
        if "data" in source and "media_type" in source
    ]


def fenced(text: str, language: str = "") -> str:
    """Editors render Markdown, and nothing in the text can close this block."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.strip("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def markdown(text: str) -> CallContent:
    return schema.ContentToolCallContent(content=words(text))


def diff_content(diff: str, path: Path | None) -> list[CallContent]:
    """Each hunk of a unified diff as its text before and after, or else the diff as it is."""
    _, *pieces = re.split(r"(?m)^(@@ -\d.*)\n", diff)
    if path is None or not pieces:
        return [markdown(fenced(diff, "diff"))]
    hunks: list[CallContent] = []
    for header, body in zip(pieces[::2], pieces[1::2], strict=True):
        lines = [f"{line}\n" for line in body.removesuffix("\n").split("\n")]
        if any(line[0] not in " +-\\" for line in lines):  # such as a note that it was cut
            return [markdown(fenced(diff, "diff"))]
        for number, line in enumerate(lines):
            if line[0] == "\\":  # "No newline at end of file"
                lines[number - 1] = lines[number - 1].removesuffix("\n")
        old = "".join(line[1:] for line in lines if line[0] in " -")
        new = "".join(line[1:] for line in lines if line[0] in " +")
        before = None if header.startswith("@@ -0,0 ") else old
        hunks.append(schema.FileEditToolCallContent(path=str(path), old_text=before, new_text=new))
    return hunks


def first_line_in(diff: str) -> int | None:
    found = re.search(r"(?m)^@@ -\S+ \+(\d+)", diff)
    return int(found[1]) if found else None

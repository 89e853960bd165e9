"""The Read tool: numbered lines from a text file of any size, an image, a PDF or a notebook."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from minikit.common import images
from minikit.common.encoding import (
    SAMPLE_BYTES,
    Encoding,
    decode,
    line_separator,
    marked_encoding,
    whole_lines,
)
from minikit.tools.call import Call, ToolError
from minikit.tools.files import disk, notebooks, seen
from minikit.tools.schemas import NATURAL, NONEMPTY, POSITIVE, STRING, parameters
from typedefs import ToolResult

DEFAULT_LINES = 2_000
MAX_LINE_CHARS = 2_000
MAX_OUTPUT_CHARS = 80_000
SHORT_FILE_BYTES = 2_000

READ = parameters(
    {"file_path": NONEMPTY},
    {"offset": NATURAL, "limit": POSITIVE, "pages": STRING, "encoding": STRING},
)


def read(
    call: Call,
    file_path: str,
    offset: int = 1,
    limit: int = DEFAULT_LINES,
    pages: str = "",
    encoding: str = "",
) -> ToolResult:
    path = call.workspace.resolve(file_path)
    call.require_visible(path)
    if path.is_dir():
        tool = "ls, in Bash" if call.workspace.compact else "LS"
        raise ToolError(f"{call.workspace.show(path)} is a folder. List it with {tool}.")
    if not os.path.lexists(path):
        raise not_found(call, path)
    data = disk.read_whole(path)
    if data is not None and images.is_image(data):
        result = ToolResult(images.blocks(data))
    elif not encoding and _is_pdf(path):
        result = ToolResult.of(_pdf_text(call, data, pages))
    elif not encoding and data and (notebook := notebooks.view(path, data)):
        cut = (_cut(line, 0) for line in notebook.lines)
        result = ToolResult(notebook.blocks(_page(cut, max(offset, 1), limit, numbered=False)))
    else:
        with disk.open_regular(path) if data is None else io.BytesIO(data) as file:
            decoded = decode_as(_sample(file) if data is None else data, encoding)
            if decoded is None:
                shown = call.workspace.show(path)
                raise ToolError(f"{shown} is a binary file. Inspect or convert it with Bash.")
            text, taken = decoded
            lines = _lines(call, file, taken, line_separator(text))
            # A small model copies line numbers into what it writes, and makes up offsets.
            compact = call.workspace.compact
            is_short = compact and data is not None and len(data) <= SHORT_FILE_BYTES
            page = _page(lines, 1 if is_short else max(offset, 1), limit, numbered=not compact)
        if taken.codec != "utf-8":
            page += f"\n[Read as {taken.codec}, which edits keep. If that is wrong, set encoding.]"
        result = ToolResult.of(page)
    seen.remember(call, path, data, encoding)
    return result


def _is_pdf(path: Path) -> bool:
    with disk.open_regular(path) as file:
        return file.read(5) == b"%PDF-"


def _pdf_text(call: Call, data: bytes | None, pages: str) -> str:
    if data is None:
        raise ToolError(f"The PDF is {disk.OVER_THE_LIMIT}. Use Bash, with pdftotext or qpdf.")
    from minikit.tools.files import pdf

    return pdf.text_of(call, data, pages)


def decode_as(data: bytes, codec: str) -> tuple[str, Encoding] | None:
    """`decode`, with errors for the model where the encoding that it named does not fit."""
    try:
        decoded = decode(data, codec)
    except (LookupError, ValueError):
        raise ToolError(f"There is no encoding {codec!r}. Name one such as cp1252.") from None
    if codec and decoded is None:
        raise ToolError(f"The file is not text in {codec}. Give another encoding, or none.")
    return decoded


def not_found(call: Call, path: Path) -> ToolError:
    from difflib import get_close_matches

    message = f"{call.workspace.show(path)} does not exist."
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    names = call.checked(siblings)
    for close in get_close_matches(path.name, names, n=len(siblings) or 1, cutoff=0.75):
        if not call.hidden.covers(path.parent / close):
            return ToolError(f"{message} Did you mean {call.workspace.show(path.parent / close)}?")
    # Shown a long path, a small model makes up others like it.
    start = "the project folder" if call.workspace.compact else call.workspace.cwd
    return ToolError(f"{message} Relative paths start at {start}.")


def _sample(file: BinaryIO) -> bytes:
    head = file.read(SAMPLE_BYTES)
    marked = marked_encoding(head)
    return head if b"\0" in head or (marked and marked.wide) else whole_lines(head)


def _lines(call: Call, file: BinaryIO, encoding: Encoding, separator: str) -> Iterator[str]:
    """Each line without its ending, cut if it is long. No more than a block is held at once."""
    file.seek(len(encoding.mark))
    with io.TextIOWrapper(file, encoding.codec, errors="replace", newline="") as text:
        unfinished, dropped = "", 0
        while block := text.read(SAMPLE_BYTES):
            call.checkpoint()
            *finished, unfinished = (unfinished + block).split(separator)
            for line in finished:
                yield _cut(line.removesuffix("\r"), dropped)
                dropped = 0
            if len(unfinished) > SAMPLE_BYTES:
                dropped += len(unfinished) - SAMPLE_BYTES
                unfinished = unfinished[:SAMPLE_BYTES]
        if unfinished:
            yield _cut(unfinished, dropped)


def _cut(line: str, dropped: int) -> str:
    if len(line) <= MAX_LINE_CHARS:
        return line
    more = len(line) + dropped - MAX_LINE_CHARS
    return f"{line[:MAX_LINE_CHARS]}... [line cut: {more} more characters]"


def _page(lines: Iterator[str], offset: int, limit: int, *, numbered: bool) -> str:
    page: list[str] = []
    size = number = 0
    for number, line in enumerate(lines, 1):
        if number < offset:
            continue
        if len(page) == limit or size + len(line) > MAX_OUTPUT_CHARS:
            page.append(f"[More lines follow. Continue with offset={number}.]")
            break
        page.append(f"{number}\t{line}" if numbered else line)
        size += len(page[-1]) + 1
    if number == 0:
        return "[The file is empty.]"
    return "\n".join(page) if page else f"[The file ends at line {number}, before offset {offset}.]"

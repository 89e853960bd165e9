"""The Read tool: numbered lines from a text file of any size, an image, a PDF or a notebook."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO

from minikit.common import images
from minikit.common.encoding import Encoding, decode, line_separator, unicode_encoding
from minikit.tools.call import Call, ToolError
from minikit.tools.files import disk, documents, seen
from typedefs import ToolResult

DEFAULT_LINES = 2_000
MAX_LINE_CHARS = 2_000
MAX_OUTPUT_CHARS = 80_000
SHORT_FILE_BYTES = 2_000
BLOCK_BYTES = 65_536


def read(
    call: Call,
    file_path: str,
    offset: int = 1,
    limit: int = DEFAULT_LINES,
    pages: str = "",
    encoding: str = "",
) -> ToolResult:
    path = call.resolve(file_path)
    call.require_visible(path)
    if path.is_dir():
        tool = "ls, in Bash" if call.project.compact else "LS"
        raise ToolError(f"{call.show(path)} is a folder. List it with {tool}.")
    if not os.path.lexists(path):
        raise disk.not_found(call, path)
    data = disk.read_whole(path)
    may_be_notebook = path.suffix == ".ipynb" and not encoding
    offset = max(offset, 1)
    with disk.open_regular(path) if data is None else io.BytesIO(data) as file:
        head = file.read(BLOCK_BYTES)
        if data and images.is_image(data):
            try:
                result = ToolResult(images.blocks(data))
            except images.ImageError as error:
                raise ToolError(str(error)) from error
        elif head.startswith(b"%PDF-") and not encoding:
            if data is None:
                raise ToolError(f"The PDF is {disk.OVER_THE_LIMIT}. Use pdftotext or qpdf in Bash.")
            result = ToolResult.of(documents.pdf_text(call, data, pages))
        elif may_be_notebook and data and (notebook := documents.notebook(data)):
            lines = (_cut(line, 0) for line in notebook.lines)
            result = ToolResult(notebook.blocks(_page(lines, offset, limit, numbered=False)))
        elif decoded := decode_as(_whole_lines(head) if data is None else data, encoding):
            result = ToolResult.of(_text_page(call, file, *decoded, offset, limit))
        else:
            raise ToolError(f"{call.show(path)} is a binary file. Inspect or convert it with Bash.")
    seen.remember(call, path, data, encoding)
    return result


def _text_page(
    call: Call, file: BinaryIO, sample: str, encoding: Encoding, offset: int, limit: int
) -> str:
    # A small model copies line numbers into what it writes, and makes up offsets.
    if call.project.compact and file.seek(0, os.SEEK_END) <= SHORT_FILE_BYTES:
        offset = 1
    lines = _lines(call, file, encoding, line_separator(sample))
    page = _page(lines, offset, limit, numbered=not call.project.compact)
    if encoding.codec != "utf-8":
        page += f"\n[Read as {encoding.codec}, which edits keep. If that is wrong, set encoding.]"
    return page


def decode_as(data: bytes, codec: str) -> tuple[str, Encoding] | None:
    """`decode`, with errors for the model where the encoding that it named does not fit."""
    try:
        decoded = decode(data, codec)
    except (LookupError, ValueError):
        raise ToolError(f"There is no encoding {codec!r}. Name one such as cp1252.") from None
    if codec and decoded is None:
        raise ToolError(f"The file is not text in {codec}. Give another encoding, or none.")
    return decoded


def _whole_lines(head: bytes) -> bytes:
    """The start of a file without its last line, which may end in half a character."""
    if b"\0" in head or unicode_encoding(head).wide:
        return head
    return head[: head.rfind(b"\n") + 1] or head


def _lines(call: Call, file: BinaryIO, encoding: Encoding, separator: str) -> Iterator[str]:
    """Each line without its ending, cut if it is long. No more than a block is held at once."""
    file.seek(len(encoding.mark))
    with io.TextIOWrapper(file, encoding.codec, errors="replace", newline="") as text:
        unfinished, dropped = "", 0
        while block := text.read(BLOCK_BYTES):
            call.checkpoint()
            *finished, unfinished = (unfinished + block).split(separator)
            for line in finished:
                yield _cut(line.removesuffix("\r"), dropped)
                dropped = 0
            if len(unfinished) > BLOCK_BYTES:
                dropped += len(unfinished) - BLOCK_BYTES
                unfinished = unfinished[:BLOCK_BYTES]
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

"""Jupyter notebooks: shown as cells with their outputs, and edited in a cell's source."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minikit.common import images
from minikit.common.text import valid_unicode
from minikit.tools.call import Call, ToolError
from minikit.tools.files.matching import occurs, substitute
from typedefs import Block, Json, text_block

MAX_OUTPUT_CHARS = 4_000
MAX_IMAGES = 8
HEADING = (
    "[A notebook. Edit matches the cells' source. For the raw JSON, Read with encoding=utf-8.]"
)

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PUNCTUATION = re.compile(r"[\s,:]*")


@dataclass
class View:
    lines: list[str] = field(default_factory=list)
    pictures: dict[str, str] = field(default_factory=dict)  # base64, by the line that stands for it

    def blocks(self, page: str) -> list[Block]:
        """The page, then the pictures that it names."""
        blocks = [text_block(page)]
        named = [label for label in self.pictures if label in page]
        for label in named[:MAX_IMAGES]:
            try:
                picture = images.blocks(base64.b64decode(self.pictures[label]))
            except (ValueError, images.ImageError):
                picture = [text_block("[It is damaged, and cannot be shown.]")]
            blocks += [text_block(label), *picture]
        if len(named) > MAX_IMAGES:
            offset = self.lines.index(named[MAX_IMAGES]) + 1
            blocks.append(text_block(f"[For the other images, Read with offset={offset}.]"))
        return blocks


def view(path: Path, data: bytes) -> View | None:
    """None for what is not a well-formed notebook, which is then read as text."""
    if path.suffix != ".ipynb":
        return None
    shown = View()
    parts = [HEADING]
    try:
        for number, cell in enumerate(json.loads(data)["cells"], 1):
            parts += [f"[Cell {number}: {cell['cell_type']}]", _joined(cell["source"])]
            for output in cell.get("outputs", []):
                parts += [f"[Output of cell {number}]", _output(output, shown.pictures)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    shown.lines = valid_unicode("\n".join(parts)).split("\n")
    return shown


def _joined(text: Any) -> str:
    """The format allows a text, or a list of its lines."""
    return "".join(text)


def _output(output: Json, pictures: dict[str, str]) -> str:
    data = output.get("data", {})
    if kind := next((kind for kind in images.IMAGE_TYPES if kind in data), None):
        label = f"[Image {len(pictures) + 1}]"
        pictures[label] = _joined(data[kind])
        return label
    if output["output_type"] == "error":
        text = "\n".join(output.get("traceback") or [f"{output['ename']}: {output['evalue']}"])
    else:
        plain = output.get("text") or data.get("text/markdown") or data.get("text/plain")
        text = _joined(plain or f"[{', '.join(data) or 'Empty'}]")
    text = _COLOURS.sub("", text).rstrip("\n")
    if len(text) <= MAX_OUTPUT_CHARS:
        return text
    half, more = MAX_OUTPUT_CHARS // 2, len(text) - MAX_OUTPUT_CHARS
    return f"{text[:half]}\n[{more} characters left out]\n{text[-half:]}"


def edit_cells(
    call: Call, text: str, old: str, new: str, replace_all: bool
) -> tuple[str, str] | None:
    """Like `substitute`, in the cells' source alone. None if no cell holds `old`."""
    try:
        spans = dict(enumerate(_source_spans(call, text), 1))
        sources = {number: _joined(json.loads(text[span])) for number, span in spans.items()}
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    found = [number for number, source in sources.items() if old in source]
    found = found or [number for number, source in sources.items() if occurs(call, source, old)]
    if not found:
        return None
    cells = ", ".join(map(str, found))
    if len(found) > 1 and not replace_all:
        raise ToolError(
            f"old_string is in cells {cells}. "
            "Add neighbouring lines to make it unique, or set replace_all."
        )
    for number in reversed(found):  # from the end, so that the earlier spans stay true
        span = spans[number]
        source, place = substitute(call, sources[number], old, new, replace_all)
        text = text[: span.start] + _spelt_like(text[span], source) + text[span.stop :]
    return text, f"in cell {cells} {place}" if len(found) == 1 else f"in cells {cells}"


def _source_spans(call: Call, text: str) -> Iterator[slice]:
    json.loads(text)  # `_members` takes the syntax on trust
    cells = dict(_members(text, text.index("{")))["cells"]
    for _, cell in call.checked(_members(text, cells.start)):
        yield dict(_members(text, cell.start))["source"]


def _members(text: str, start: int) -> Iterator[tuple[str, slice]]:
    """The key and the place of each value in the object or array that opens at `start`."""
    decoder = json.JSONDecoder()
    position = _next_token(text, start + 1)
    while text[position] not in "]}":
        key = ""
        if text[start] == "{":
            key, end = decoder.raw_decode(text, position)
            position = _next_token(text, end)
        _, end = decoder.raw_decode(text, position)
        yield key, slice(position, end)
        position = _next_token(text, end)


def _next_token(text: str, position: int) -> int:
    skipped = _PUNCTUATION.match(text, position)
    return skipped.end() if skipped else position


def _spelt_like(old: str, source: str) -> str:
    """`source` as JSON, laid out as `old` is. Lines that have not changed keep their escapes."""
    escapes = old.isascii() and "\\u" in old
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=escapes)
    spans = [span for _, span in _members(old, 0)]
    spellings = {json.loads(old[span]): old[span] for span in spans}
    opening, closing = old[: spans[0].start], old[spans[-1].stop :]
    between = old[spans[0].stop : spans[1].start] if len(spans) > 1 else f",{opening[1:]}"
    lines = [
        spellings.get(line) or json.dumps(line, ensure_ascii=escapes)
        for line in re.findall(r"[^\n]*\n|[^\n]+", source)
    ]
    return opening + between.join(lines) + closing if lines else "[]"

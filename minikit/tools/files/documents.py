"""Files that are not shown as they are stored: PDFs, and Jupyter notebooks."""

import base64
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minikit.common import images
from minikit.common.text import clip, valid_unicode
from minikit.tools.call import Call, ToolError
from minikit.tools.files.matching import occurs, substitute
from typedefs import Block, Json, text_block

MAX_PDF_PAGES = 20
MAX_PDF_CHARS = 80_000
NO_TEXT = "[No text: a scan, a picture or a blank page. To see it, make a PNG with Bash, and Read.]"
MAX_OUTPUT_CHARS = 4_000
MAX_IMAGES = 8
HEADING = (
    "[A notebook. Edit matches the cells' source. For the raw JSON, Read with encoding=utf-8.]"
)
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'


def pdf_text(call: Call, data: bytes, pages: str) -> str:
    from pypdf import PdfReader

    # Without a handler, each flaw that pypdf works around is printed on the user's screen.
    logger = logging.getLogger("pypdf")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    try:
        reader = PdfReader(io.BytesIO(data))
        if reader.is_encrypted and not reader.decrypt(""):
            raise ToolError("The PDF is encrypted with a password. Ask for an unlocked copy.")
        return valid_unicode(_pages_text(call, reader.pages, pages))
    except ToolError:
        raise
    except Exception as error:  # on a damaged file, pypdf raises errors of every kind
        raise ToolError(f"The PDF is damaged, or in a form not supported: {error}") from error


def _pages_text(call: Call, pages: Sequence[Any], wanted: str) -> str:
    if not pages:
        return "[The PDF has no pages.]"
    first, last = _page_range(wanted or "1-", len(pages))
    parts: list[str] = []
    for number in call.checked(range(first, last + 1)):
        text = pages[number - 1].extract_text(visitor_operand_before=lambda *_: call.checkpoint())
        text = clip(text.strip(), MAX_PDF_CHARS) or NO_TEXT
        is_full = sum(map(len, parts)) + len(text) > MAX_PDF_CHARS or len(parts) == MAX_PDF_PAGES
        if parts and is_full:
            parts.append(f'[More pages follow. Continue with pages="{number}-{last}".]')
            break
        parts.append(f"[Page {number} of {len(pages)}]\n{text}")
    return "\n\n".join(parts)


def _page_range(pages: str, total: int) -> tuple[int, int]:
    if found := re.fullmatch(r"(\d{1,9})(-(\d{0,9}))?", pages.replace(" ", "")):
        first = int(found[1])
        last = min(int(found[3] or total) if found[2] else first, total)
        if 1 <= first <= last:
            return first, last
    raise ToolError(f'`pages` must be a page or a range, such as "1" or "2-5", from 1 to {total}.')


class Notebook(NamedTuple):
    lines: list[str]
    pictures: dict[str, str]  # each in base64, under the line that stands for it

    def blocks(self, page: str) -> list[Block]:
        """The page, then the pictures that it names."""
        blocks = [text_block(page)]
        named = [label for label in self.pictures if label in page]
        for label in named[:MAX_IMAGES]:
            try:
                picture = images.blocks(base64.b64decode(self.pictures[label]))
            except ValueError:
                picture = [text_block("[It is damaged, and cannot be shown.]")]
            blocks += [text_block(label), *picture]
        if len(named) > MAX_IMAGES:
            offset = self.lines.index(named[MAX_IMAGES]) + 1
            blocks.append(text_block(f"[For the other images, Read with offset={offset}.]"))
        return blocks


def notebook(data: bytes) -> Notebook | None:
    """Its cells with their outputs, or None if it is not well formed."""
    parts = [HEADING]
    pictures: dict[str, str] = {}
    try:
        for number, cell in enumerate(json.loads(data)["cells"], 1):
            # Wherever the format has a text, it allows a list of its lines too.
            parts += [f"[Cell {number}: {cell['cell_type']}]", "".join(cell["source"])]
            for output in cell.get("outputs", []):
                parts += [f"[Output of cell {number}]", _output(output, pictures)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return Notebook(valid_unicode("\n".join(parts)).split("\n"), pictures)


def _output(output: Json, pictures: dict[str, str]) -> str:
    data = output.get("data", {})
    if kind := next((kind for kind in images.IMAGE_TYPES if kind in data), None):
        label = f"[Image {len(pictures) + 1}]"
        pictures[label] = "".join(data[kind])
        return label
    if output["output_type"] == "error":
        text = "\n".join(output.get("traceback") or [f"{output['ename']}: {output['evalue']}"])
    else:
        plain = output.get("text") or data.get("text/markdown") or data.get("text/plain")
        text = "".join(plain or f"[{', '.join(data) or 'Empty'}]")
    without_colours = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
    return clip(without_colours.rstrip("\n"), MAX_OUTPUT_CHARS)


def edit_cells(call: Call, text: str, old: str, new: str, replace_all: bool) -> tuple[str, str]:
    """Like `substitute`, in the cells' source. If no cell holds `old`, the raw JSON is edited."""
    try:
        spans = dict(enumerate(_source_spans(call, text), 1))
        sources = {number: "".join(json.loads(text[span])) for number, span in spans.items()}
    except (ValueError, TypeError, RecursionError):
        sources = {}
    found = [number for number, source in sources.items() if old in source]
    found = found or [number for number, source in sources.items() if occurs(call, source, old)]
    if not found:
        return substitute(call, text, old, new, replace_all)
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
    """Where each cell's source is in the JSON, so that an edit leaves all other bytes alone."""
    json.loads(text)  # the scan takes the syntax on trust
    brackets = ""  # those that are open
    for token in call.checked(re.finditer(rf'("source"\s*:\s*)|{_JSON_STRING}|[]{{}}[]', text)):
        if token[0] in ("{", "["):
            brackets += token[0]
        elif token[0] in ("}", "]"):
            brackets = brackets[:-1]
        elif token[1] and brackets == "{[{":  # the notebook, its cells, and one cell
            yield slice(token.end(), json.JSONDecoder().raw_decode(text, token.end())[1])


def _spelt_like(old: str, source: str) -> str:
    """`source` as JSON, laid out as `old` is. Lines that have not changed keep their escapes."""
    escapes = old.isascii() and "\\u" in old
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=escapes)
    spellings = {json.loads(line): line for line in re.findall(_JSON_STRING, old)}
    opening, *gaps, closing = re.split(_JSON_STRING, old)
    between = gaps[0] if gaps else f",{opening[1:]}"
    lines = [
        spellings.get(line) or json.dumps(line, ensure_ascii=escapes)
        for line in re.findall(r"[^\n]*\n|[^\n]+", source)
    ]
    return opening + between.join(lines) + closing if lines else "[]"

"""A PDF's text, page by page. It is imported late, since pypdf is slow to load."""

import io
import logging
import re

from pypdf import PageObject, PdfReader
from pypdf.errors import DependencyError

from minikit.common.text import valid_unicode
from minikit.tools.call import Call, ToolError

MAX_PAGES = 20
MAX_CHARS = 80_000
NO_TEXT = "[No text: a scan, a picture or a blank page. To see it, make a PNG with Bash, and Read.]"


def text_of(call: Call, data: bytes, pages: str) -> str:
    # Without a handler, each flaw that pypdf works around is printed on the user's screen.
    logger = logging.getLogger("pypdf")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    try:
        reader = PdfReader(io.BytesIO(data))
        if reader.is_encrypted and not reader.decrypt(""):
            raise ToolError("The PDF is encrypted with a password. Ask for an unlocked copy.")
        return valid_unicode(_pages(call, reader, pages))
    except ToolError:
        raise
    except DependencyError as error:
        raise ToolError(f"The PDF is encrypted or packed in a way not supported: {error}") from None
    except Exception as error:  # on a damaged file, pypdf raises errors of every kind
        raise ToolError(f"The PDF is damaged, and cannot be read: {error}") from error


def _pages(call: Call, reader: PdfReader, pages: str) -> str:
    total = len(reader.pages)
    if total == 0:
        return "[The PDF has no pages.]"
    first, last = _span(pages or "1-", total)
    parts: list[str] = []
    for number in range(first, last + 1):
        text = _page_text(call, reader.pages[number - 1]) if len(parts) < MAX_PAGES else None
        if text is None or (parts and sum(map(len, parts)) + len(text) > MAX_CHARS):
            parts.append(f'[More pages follow. Continue with pages="{number}-{last}".]')
            break
        parts.append(f"[Page {number} of {total}]\n{text}")
    return "\n\n".join(parts)


def _span(pages: str, total: int) -> tuple[int, int]:
    if found := re.fullmatch(r"(\d{1,9})(-(\d{0,9}))?", pages.replace(" ", "")):
        first = int(found[1])
        last = min(int(found[3] or total) if found[2] else first, total)
        if 1 <= first <= last:
            return first, last
    raise ToolError(f'`pages` must be a page or a range, such as "1" or "2-5", from 1 to {total}.')


def _page_text(call: Call, page: PageObject) -> str:
    call.checkpoint()
    text = page.extract_text(visitor_operand_before=lambda *_: call.checkpoint()).strip()
    if len(text) > MAX_CHARS:
        return f"{text[:MAX_CHARS]}\n[Page cut: {len(text) - MAX_CHARS} more characters.]"
    return text or NO_TEXT

"""Turns a file's bytes into text that turns back into exactly the same bytes."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

SAMPLE_LINES = 500

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Detection among every codec picks oddities, so it chooses among those still met with.
_LEGACY = ["cp1252", "cp1251", "koi8_r", "cp1253", "cp932", "euc_jp", "gb18030", "big5", "cp949"]


class Encoding(NamedTuple):
    codec: str = "utf-8"
    mark: bytes = b""
    is_guess: bool = False  # it gives back the bytes that were read, but may be wrong for new ones

    @property
    def wide(self) -> bool:
        return self.codec.startswith(("utf-16", "utf-32"))

    @property
    def errors(self) -> str:
        """The handler that carries invalid bytes through text unharmed."""
        return "surrogatepass" if self.wide else "surrogateescape"

    def decode(self, data: bytes) -> str:
        return data[len(self.mark) :].decode(self.codec, self.errors)

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.codec, self.errors)


def decode(data: bytes, codec: str = "") -> tuple[str, Encoding] | None:
    """The text and its encoding, or None if it is binary. A `codec` overrules the guess."""
    if codec and not data:
        data = "".encode(codec)  # a new file starts with the byte-order mark, if there is one
    for encoding in [_named(codec, data)] if codec else _candidates(data):
        with suppress(UnicodeError, LookupError):
            text = encoding.decode(data)
            if encoding.encode(text) == data:
                return None if "\0" in text[:8000] else (text, encoding)
    return None


def unicode_encoding(data: bytes) -> Encoding:
    """Which of Unicode's encodings this is, if it is one: UTF-8 unless it shows otherwise."""
    if marked := marked_encoding(data):
        return marked
    if re.match(rb"(?:[\t-\xff]\0){2}", data):
        return Encoding("utf-16-le")
    return Encoding("utf-16-be" if re.match(rb"(?:\0[\t-\xff]){2}", data) else "utf-8")


def marked_encoding(data: bytes) -> Encoding | None:
    marks = (mark for mark in _MARKS if data.startswith(mark))
    return next((Encoding(_MARKS[mark], mark) for mark in marks), None)


def _named(codec: str, data: bytes) -> Encoding:
    """Raises LookupError if there is no such encoding."""
    "".encode(codec)  # unlike `lookup`, this refuses codecs that are not for text, such as hex
    name = codecs.lookup(codec).name.removesuffix("-sig")
    marked = marked_encoding(data)
    if marked and marked.codec.startswith(name):
        return marked
    return Encoding(f"{name}-le" if name in ("utf-16", "utf-32") else name)


def _candidates(data: bytes) -> Iterator[Encoding]:
    unicode = unicode_encoding(data)
    if unicode != Encoding() or b"\0" in data[:8000] or data.isascii():
        yield unicode
        return
    text = data.decode("utf-8", "ignore")
    invalid = len(data) - len(text.encode())
    # A stray byte in a UTF-8 file must not turn all its other accents into rubbish.
    if invalid <= len(text) - len(text.encode("ascii", "ignore")):
        yield Encoding(is_guess=invalid > 0)
        return
    from charset_normalizer import from_bytes, utils

    declared = utils.any_specified_encoding(b"\n".join(data[:1000].splitlines()[:5]))
    if declared and not declared.startswith(("utf", "ascii")):
        yield Encoding(codecs.lookup(declared).name)
    # Lines of plain code say nothing about the language, and mislead the detector.
    lines = (line for line in io.BytesIO(data) if not line.isascii())
    sample = b"".join(islice(lines, SAMPLE_LINES))
    # Western text has its accents one or two at a time, which is too little to go on.
    if re.search(rb"[\x80-\xff]{4}", sample):
        for match in from_bytes(sample, cp_isolation=_LEGACY):
            yield Encoding(match.encoding, is_guess=True)
    yield Encoding("cp1252", is_guess=True)


def line_separator(text: str) -> str:
    """A lone CR ends lines only in a file with no LF, so that line numbers agree with grep's."""
    return "\r" if "\r" in text and "\n" not in text else "\n"


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace(line_separator(text), "\n")

"""Turns a file's bytes into text that turns back into exactly the same bytes."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

SAMPLE_BYTES = 65_536

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_DECLARATION = rb"(?:coding|charset)\s*[:=]\s*[\"']?([-\w.]+)"
# Detection among every codec picks oddities, so it chooses among those still met with.
_LEGACY = ["cp1252", "cp1251", "koi8_r", "cp1253", "cp932", "euc_jp", "gb18030", "big5", "cp949"]


@dataclass(frozen=True)
class Encoding:
    codec: str = "utf-8"
    mark: bytes = b""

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


def decode(data: bytes) -> tuple[str, Encoding] | None:
    """A file's text and its encoding, or None if it is binary."""
    for encoding in _candidates(data):
        with suppress(UnicodeError, LookupError):
            text = encoding.decode(data)
            if encoding.encode(text) == data:
                return None if "\0" in text[:8000] else (text, encoding)
    return None


def marked_encoding(data: bytes) -> Encoding | None:
    marks = (mark for mark in _MARKS if data.startswith(mark))
    return next((Encoding(_MARKS[mark], mark) for mark in marks), None)


def marked_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """A file as ripgrep reads it: as UTF-8, unless it has a byte-order mark."""
    encoding = marked_encoding(file.peek(4)) or Encoding()
    file.seek(len(encoding.mark))
    return io.TextIOWrapper(file, encoding.codec, errors="replace", newline="\n")


def _candidates(data: bytes) -> Iterator[Encoding]:
    if marked := marked_encoding(data):
        yield marked
    elif b"\0" in data[:8000]:
        yield from _unmarked_utf16(data[:8000])
    elif _is_mostly_utf8(data):
        yield Encoding()
    else:
        head = b"\n".join(data[:1000].splitlines()[:5])
        if declared := re.search(_DECLARATION, head):
            with suppress(LookupError):
                codec = codecs.lookup(declared[1].decode()).name
                if not codec.startswith(("utf", "ascii")):
                    yield Encoding(codec)
        yield from _detected(data)
        yield Encoding("cp1252")


def _unmarked_utf16(sample: bytes) -> Iterator[Encoding]:
    for codec in ("utf-16-le", "utf-16-be"):
        text = sample.decode(codec, "replace")
        plain = len(re.findall(r"[\t\r\n -~]", text))
        if plain > max(len(text) / 2, 1) and not re.search(r"[\x00-\x08]", text):
            yield Encoding(codec)


def _is_mostly_utf8(data: bytes) -> bool:
    """A stray byte in a UTF-8 file must not turn all its other accents into rubbish."""
    if data.isascii():
        return True
    text = data.decode("utf-8", "ignore")
    invalid = len(data) - len(text.encode())
    valid = len(text) - len(text.encode("ascii", "ignore"))
    return valid >= invalid


def _detected(data: bytes) -> Iterator[Encoding]:
    first = re.search(rb"[\x80-\xff]", data)
    start = data.rfind(b"\n", 0, first.start()) + 1 if first else 0
    sample = whole_lines(data[start : start + SAMPLE_BYTES])
    # Western text has its accents one or two at a time, which is too little for a detector.
    if re.search(rb"[\x80-\xff]{4}", sample):
        from charset_normalizer import from_bytes

        # Lines of plain code say nothing about the language, and mislead it.
        telling = b"\n".join(line for line in sample.splitlines() if not line.isascii())
        for match in from_bytes(telling, cp_isolation=_LEGACY, preemptive_behaviour=False):
            yield Encoding(match.encoding)


def whole_lines(sample: bytes) -> bytes:
    """A sample of SAMPLE_BYTES without its last line, which may end in half a character."""
    if len(sample) < SAMPLE_BYTES:
        return sample
    return sample[: sample.rfind(b"\n") + 1] or sample


def line_separator(text: str) -> str:
    """A lone CR ends lines only in a file with no LF, so that line numbers agree with grep's."""
    return "\r" if "\r" in text and "\n" not in text else "\n"


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace(line_separator(text), "\n")

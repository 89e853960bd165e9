"""Reads the small text files that people write by hand, however their editor saved them."""

import codecs
from pathlib import Path

from typedefs import SetupError

MAX_BYTES = 16 * 1024**2


def read_text(path: Path) -> str:
    """The file's text, with LF line endings and no byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise SetupError(f"{path} is over 16 MB, too large for a settings file. Check the name.")
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from error


def decode(data: bytes, errors: str = "strict") -> str:
    text = data.decode(_encoding(data), errors).lstrip("\ufeff").rstrip("\x1a\0")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data[:1] == b"\0" else "utf-8"

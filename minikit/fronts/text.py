"""Makes text safe for a terminal, fits it to a width, and colours it."""

import re
import textwrap
import unicodedata

ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^X][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0B])"
CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
# Python calls these printable, but they leave no mark: fillers, joiners and variation selectors.
BLANK = (
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)
STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}


def clean(text: str) -> str:
    """Without anything that a terminal would obey."""
    return re.sub(f"{ESCAPE_SEQUENCE}|{CONTROL}", "", text)


def visible(text: str) -> str:
    """For text that the user must judge: what `clean` would drop, or the eye miss, is spelt out."""

    def spelt(match: re.Match[str]) -> str:
        is_plain = match[0].isprintable() and not re.match(BLANK, match[0])
        return match[0] if is_plain else f"<U+{ord(match[0]):04X}>"

    return re.sub(r"[^\t\n -~]", spelt, text)


def paint(text: str, style: str) -> str:
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m" if style and text else text


def unpainted(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_cells, text))


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def cut(line: str, width: int) -> str:
    """The start of one line, cleaned, in at most `width` columns."""
    line = clean(line[: 20 * max(width, 1)]).expandtabs(4)
    if width_of(line) <= width:
        return line
    line = line[: max(width, 0)]
    while line and width_of(line) >= width:
        line = line[:-1]
    return f"{line}…"


def cut_start(line: str, width: int) -> str:
    """As `cut`, but it keeps the end."""
    return cut(clean(line)[::-1], width)[::-1]


def one_line(text: str, width: int) -> str:
    return cut(" ".join(text[: 20 * max(width, 1)].split()), width)


def prose(text: str, width: int, style: str = "") -> list[str]:
    """Lines that are broken between words and keep their indent. A long path stays whole."""
    lines = []
    wrapper = textwrap.TextWrapper(max(width, 10), break_long_words=False, break_on_hyphens=False)
    for line in clean(text).split("\n"):
        wrapper.subsequent_indent = " " * (len(line) - len(line.lstrip(" ")))
        lines += wrapper.wrap(line) or [""]
    return [paint(line, style) for line in lines]


def output_lines(text: str) -> list[str]:
    """Of a line that a progress bar redrew with carriage returns, only its last state."""
    lines = text.rstrip().split("\n") if text.strip() else []
    return [clean(line.rstrip("\r").rpartition("\r")[2]) for line in lines]

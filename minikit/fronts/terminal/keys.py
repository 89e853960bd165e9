"""Tells pastes from typing, and holds both until a prompt wants them."""

import asyncio
import re
import time

from minikit.common.figures import counted
from minikit.fronts.text import clean, one_line

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
NEWLINE, TAB = "↵", "⇥"  # stand in for those characters on readline's one line
ALT_ENTER = "\x1b\r"
MAX_INLINE = 400  # characters; a longer paste is shown as a label
BURST_SECONDS = 0.015  # nobody types this fast, so what comes within it came together
STALLED_PASTE_SECONDS = 2.0


class PasteLabels:
    """Turns any text into one line that is safe to hand to readline as keys, and back."""

    def __init__(self, has_unicode: bool) -> None:
        self._has_unicode = has_unicode
        self._labelled: dict[str, str] = {}

    def fold(self, text: str) -> str:
        inline = text.replace("\n", NEWLINE).replace("\t", TAB)
        can_show = inline.isprintable() and (self._has_unicode or inline.isascii())
        if can_show and len(text) <= MAX_INLINE and self.unfold(inline) == text:
            return inline
        lines = text.strip("\n").count("\n") + 1
        size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
        start = re.sub(r"[^ -~]", "", one_line(text, 25)).strip()
        label = f"[paste {len(self._labelled) + 1}, {size}: {start}...]"
        self._labelled[label] = text
        return label

    def unfold(self, line: str) -> str:
        meanings = {NEWLINE: "\n", TAB: "\t"}
        meanings |= {label: text for label, text in self._labelled.items() if label in line}
        return re.sub("|".join(map(re.escape, meanings)), lambda match: meanings[match[0]], line)


class Keys:
    def __init__(self, folder: PasteLabels) -> None:
        self.waiting = ""  # with each paste folded, so that a \r here is a press of Enter
        self.arrived = asyncio.Event()
        self.last_time = 0.0
        self.pasted: set[str] = set()  # the pastes of several lines, as they were folded
        self._folder = folder
        self._burst = ""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_mid_burst(self) -> bool:
        return bool(self._burst)

    @property
    def draft(self) -> str:
        """Roughly what readline will make of the waiting keys."""
        text = ""
        for key in re.findall(r"(?s)\x1b(?:\[[0-?]*.|O.)?|.", self.waiting):
            if key in ("\x7f", "\b"):
                text = text[:-1]
            elif key == "\x15":  # Ctrl-U
                text = text[: text.rfind("\r") + 1]
            elif key == "\x17":  # Ctrl-W
                text = re.sub(r"[^ \r]* *$", "", text)
            elif len(key) == 1:
                text += key
        return clean(text.replace("\r", " ⏎ "))

    def feed(self, text: str) -> None:
        self._burst += text
        self.last_time = time.monotonic()
        if self._timer:
            self._timer.cancel()
        if len(self._burst) == 1 and self._burst != "\x1b":
            self._end_burst()
            return
        is_open = self._burst.rfind(PASTE_START) > self._burst.rfind(PASTE_END)
        delay = STALLED_PASTE_SECONDS if is_open else BURST_SECONDS
        self._timer = asyncio.get_running_loop().call_later(delay, self._end_burst)

    def take_line(self) -> str:
        """The waiting keys, as far as the first Enter."""
        line, enter, self.waiting = self.waiting.partition("\r")
        return line + enter

    def withdraw_enter(self) -> None:
        """What is waiting will be shown at the prompt, but not sent."""
        self.waiting = self.waiting.strip("\r").replace("\r", " ")

    def _end_burst(self) -> None:
        typed, *pastes = self._burst.split(PASTE_START)
        self._burst = ""
        self._add_typed(typed)
        for paste in pastes:
            text, _, typed = paste.partition(PASTE_END)
            self._add_paste(text)
            self._add_typed(typed)
        self.arrived.set()

    def _add_typed(self, text: str) -> None:
        """A terminal that does not mark its pastes gives them away by their speed."""
        text = text.replace(PASTE_END, "").replace(ALT_ENTER, NEWLINE)
        text = re.sub("\r?\n", "\r", text)
        body = text.rstrip("\r")
        if "\r" in body or len(body) > MAX_INLINE:
            self._add_paste(body)
            self.waiting += "\r" if body != text else ""
        else:
            self.waiting += text

    def _add_paste(self, text: str) -> None:
        text = re.sub("\r\n?", "\n", text)
        folded = self._folder.fold(text)
        if "\n" in text.strip():
            self.pasted.add(folded.strip())
        self.waiting += folded

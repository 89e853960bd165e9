"""Keeps a long paste out of the line: a label stands for it until the line is sent."""

import re

from minikit.common.figures import counted
from minikit.fronts.text import one_line

MAX_CHARACTERS = 800
MAX_LINES = 10


class PasteLabels:
    def __init__(self) -> None:
        self._labelled: dict[str, str] = {}

    def fold(self, text: str) -> str:
        for label, pasted in self._labelled.items():
            if len(folded := text.replace(pasted, label)) <= MAX_CHARACTERS:
                text = folded
        lines = text.strip("\n").count("\n") + 1
        if len(text) <= MAX_CHARACTERS and lines <= MAX_LINES:
            return text
        size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
        label = f"[paste {len(self._labelled) + 1}, {size}: {one_line(text, 25)}]"
        self._labelled[label] = text
        return label

    def unfold(self, line: str) -> str:
        labels = "|".join(re.escape(label) for label in self._labelled if label in line)
        return re.sub(labels, lambda match: self._labelled[match[0]], line) if labels else line

"""A unified diff in bounded time. Finding the smallest one is quadratic, or worse."""

from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher

CONTEXT_LINES = 2
MAX_COMPARISONS = 2_000_000
MAX_CHARS = 100_000


def between(before: str, after: str) -> str:
    """The hunks that turn one text into the other, cut at MAX_CHARS. Lines end in LF."""
    old, new = lines_of(before), lines_of(after)
    # Most edits touch a few lines of a long file, so only those are compared.
    head = _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    head, tail = max(head - CONTEXT_LINES, 0), max(tail - CONTEXT_LINES, 0)
    diff = "\n".join(unified(old[head : len(old) - tail], new[head : len(new) - tail], head))
    if len(diff) <= MAX_CHARS:
        return diff
    return f"{diff[:MAX_CHARS]}\n[The diff is cut here: {len(diff) - MAX_CHARS:,} more characters.]"


def lines_of(text: str) -> list[str]:
    *lines, last = text.split("\n")
    return [*lines, f"{last}\n\\ No newline at end of file"] if last else lines


def unified(
    before: list[str], after: list[str], skipped: int = 0, context: int = CONTEXT_LINES
) -> Iterator[str]:
    """The lines of the hunks. A diff that is too slow to find is still right, but longer."""
    for hunk in _BoundedMatcher(before, after).get_grouped_opcodes(context):
        first, last = hunk[0], hunk[-1]
        old = _span(skipped + first[1], skipped + last[2])
        new = _span(skipped + first[3], skipped + last[4])
        yield f"@@ -{old} +{new} @@"
        for action, start, end, new_start, new_end in hunk:
            if action == "equal":
                yield from (f" {line}" for line in before[start:end])
            else:
                yield from (f"-{line}" for line in before[start:end])
                yield from (f"+{line}" for line in after[new_start:new_end])


def _span(start: int, end: int) -> str:
    if end - start == 1:
        return str(end)
    return f"{start + 1 if end > start else start},{end - start}"


class _BoundedMatcher(SequenceMatcher[str]):
    """Once its comparisons are spent, it matches only the lines at either end of a range."""

    def __init__(self, before: list[str], after: list[str]) -> None:
        super().__init__(None, before, after)
        self._before, self._after = before, after
        # difflib compares a line with each of its copies, unless they are over 1% of the text.
        copies, most = Counter(after), len(after) // 100 + 1
        self._costs = [1 + (copies[line] if copies[line] <= most else 0) for line in before]
        self._left = MAX_COMPARISONS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        self._left -= sum(self._costs[alo:ahi])
        if self._left >= 0:
            return super().find_longest_match(alo, ahi, blo, bhi)
        before, after = self._before[alo:ahi], self._after[blo:bhi]
        if size := _common_start(before, after):
            return Match(alo, blo, size)
        size = _common_start(before[::-1], after[::-1])
        return Match(alo + len(before) - size, blo + len(after) - size, size)


def _common_start(before: list[str], after: list[str]) -> int:
    pairs = enumerate(zip(before, after, strict=False))
    return next((at for at, (old, new) in pairs if old != new), min(len(before), len(after)))

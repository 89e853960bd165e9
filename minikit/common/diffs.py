"""A unified diff in bounded time. Finding the smallest one is quadratic, or worse."""

from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher

CONTEXT_LINES = 2
MAX_COMPARISONS = 2_000_000


def unified(before: list[str], after: list[str]) -> Iterator[str]:
    """The lines of the hunks. A diff that is too slow to find is still right, but longer."""
    for hunk in _BoundedMatcher(before, after).get_grouped_opcodes(CONTEXT_LINES):
        first, last = hunk[0], hunk[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@"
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

"""Numbers as a person reads them."""

from datetime import UTC, datetime

from minikit.report.run import Totals


def count(number: float) -> str:
    if number >= 999_950:
        return f"{number / 1e6:,.2f}M"
    return f"{number / 1e3:.1f}k" if number >= 10_000 else f"{number:,.0f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 1 else f"${amount:,.2f}"


def total_cost(totals: Totals) -> str:
    """A sum that leaves requests out must not pass for the whole."""
    if not totals.unpriced:
        return dollars(totals.cost)
    return f"{dollars(totals.cost)} + unknown" if totals.cost else "unknown"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def date(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M UTC")

from ledger.money import format_cents


def monthly_totals(entries):
    totals = {}
    for date, cents in entries:
        month = date[:7]
        totals[month] = totals.get(month, 0) + cents
    return [f"{month} {format_cents(cents)}" for month, cents in sorted(totals.items())]

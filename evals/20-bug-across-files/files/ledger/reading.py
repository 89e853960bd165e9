import csv

from ledger.money import parse_cents


def read_entries(lines):
    """The date and the cents of each entry, without repeats."""
    entries = {}
    for row in csv.DictReader(lines):
        key = (row["date"], row["payee"], row["amount"])
        entries[key] = (row["date"], parse_cents(row["amount"]))
    return list(entries.values())

import sys

from ledger.reading import read_entries
from ledger.report import monthly_totals

with open(sys.argv[1], newline="") as file:
    print("\n".join(monthly_totals(read_entries(file))))

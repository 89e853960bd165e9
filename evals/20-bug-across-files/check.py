from checks import examples

examples("""
>>> from ledger.money import format_cents, parse_cents
>>> [parse_cents(text) for text in ("19.99", "0.29", "-0.50", "1,200.5", "7", "-4.35")]
[1999, 29, -50, 120050, 700, -435]
>>> [format_cents(cents) for cents in (5, -5, -150, 120000)]
["0.05", "-0.05", "-1.50", "1200.00"]
>>> from ledger.reading import read_entries
>>> from ledger.report import monthly_totals
>>> rows = ["id,date,payee,amount", '1,2023-12-05,"Ames, Ltd","1,000.10"']
>>> rows += ["2,2024-12-01,Cafe,-4.35", "3,2024-12-01,Cafe,-4.35", "2,2024-12-01,Cafe,-4.35"]
>>> rows += ["4,2024-02-10,Bus,-0.29"]
>>> monthly_totals(read_entries(rows))
["2023-12 1000.10", "2024-02 -0.29", "2024-12 -8.70"]
""")

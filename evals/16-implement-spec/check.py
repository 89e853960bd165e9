from checks import examples

examples("""
>>> from duration import parse_duration as parse
>>> [parse(text) for text in ("45s", "2h", "1h30m", "1d2h3m4s", "0s", "90m", " 1H 5s ")]
[45, 7200, 5400, 93784, 0, 5400, 3605]
>>> parse("")
raises ValueError
>>> parse("  ")
raises ValueError
>>> parse("12")
raises ValueError
>>> parse("5x")
raises ValueError
>>> parse("30m1h")
raises ValueError
>>> parse("1h1h")
raises ValueError
>>> parse("-5s")
raises ValueError
>>> parse("1.5h")
raises ValueError
>>> parse("1 h")
raises ValueError
""")

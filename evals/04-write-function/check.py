from checks import examples

examples("""
>>> from double import double
>>> [double(n) for n in (0, 4, -7, 1.5)]
[0, 8, -14, 3]
""")

from checks import examples

examples("""
>>> from calc import add, square
>>> add(2, 3), add(-4, 9), add(7, 0)
(5, 5, 7)
>>> square(6)
36
""")

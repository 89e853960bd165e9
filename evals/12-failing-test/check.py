from checks import examples

examples("""
>>> from stats import mean, median
>>> median([9, 1, 5]), median([8, 2, 6, 4]), median([7]), median([10, 1])
(5, 5, 7, 5.5)
>>> values = [3, 1, 2]
>>> median(values), mean(values), values
(2, 2, [3, 1, 2])
""")

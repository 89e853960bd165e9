from checks import examples

examples("""
>>> from calculator import calculate
>>> [calculate(text) for text in ("2^5", "2^3^2", "-2^2", "(-2)^2", "3*2^2", "2^2*3", "2^-1")]
[32, 512, -4, 4, 12, 12, 0.5]
>>> [calculate(text) for text in ("8-3-2", "8/4/2", "1+2*3", "--3", "2 ^ (1+2) - 1")]
[3, 1, 7, 3, 7]
>>> calculate("2^")
raises ValueError
""")

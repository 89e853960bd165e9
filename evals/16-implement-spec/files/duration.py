def parse_duration(text):
    """The number of seconds in a text such as "1h30m".

    The text has one or more parts. A part is a whole number followed at once by a unit: d, h, m
    or s, in either case. Units go from largest to smallest, and none comes twice. Spaces may stand
    before, between and after the parts. Any other text raises ValueError.
    """
    raise NotImplementedError

import re

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
PATTERN = " *" + "".join(f"(?:([0-9]+){unit} *)?" for unit in SECONDS)


def parse_duration(text):
    """The number of seconds in a text such as "1h30m".

    The text has one or more parts. A part is a whole number followed at once by a unit: d, h, m
    or s, in either case. Units go from largest to smallest, and none comes twice. Spaces may stand
    before, between and after the parts. Any other text raises ValueError.
    """
    match = re.fullmatch(PATTERN, text.lower())
    if not match or not any(match.groups()):
        raise ValueError(f"not a duration: {text!r}")
    parts = zip(match.groups("0"), SECONDS.values(), strict=True)
    return sum(int(number) * size for number, size in parts)

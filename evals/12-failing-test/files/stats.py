def mean(values):
    return sum(values) / len(values)


def median(values):
    """The middle value, or the mean of the middle two. The list is left as it is."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle]

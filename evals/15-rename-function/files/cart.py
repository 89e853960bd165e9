from pricing import calc


def summary(lines):
    return f"{len(lines)} lines, {calc(lines)} in all"

from pricing import total_price


def summary(lines):
    return f"{len(lines)} lines, {total_price(lines)} in all"

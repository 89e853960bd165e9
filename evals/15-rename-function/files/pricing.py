def calc(lines):
    return sum(count * price for count, price in lines)


def calc_tax(amount):
    return amount // 5

import pricing


def amount_due(lines):
    net = pricing.total_price(lines)
    return net + pricing.calc_tax(net)

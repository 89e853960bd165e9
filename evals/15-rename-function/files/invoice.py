import pricing


def amount_due(lines):
    net = pricing.calc(lines)
    return net + pricing.calc_tax(net)

import operator

OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def evaluate(tree):
    if isinstance(tree, int):
        return tree
    symbol, left, right = tree
    return OPERATORS[symbol](evaluate(left), evaluate(right))

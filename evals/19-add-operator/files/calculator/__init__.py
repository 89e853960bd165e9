from calculator.evaluate import evaluate
from calculator.parser import Parser
from calculator.tokens import tokenise


def calculate(text):
    return evaluate(Parser(tokenise(text)).parse())

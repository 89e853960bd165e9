import re


def tokenise(text):
    tokens = re.findall(r"\d+|\S", text)
    for token in tokens:
        if not token.isdigit() and token not in "+-*/^()":
            raise ValueError(f"unknown symbol {token}")
    return tokens

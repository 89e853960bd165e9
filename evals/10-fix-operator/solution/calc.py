def add(a, b):
    return a + b


def square(a):
    return a * a

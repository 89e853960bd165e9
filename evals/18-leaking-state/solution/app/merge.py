from copy import deepcopy


def merged(base, overrides):
    """`base` with `overrides` laid over it, table by table."""
    result = deepcopy(base)
    for key, value in deepcopy(overrides).items():
        if isinstance(value, dict):
            result[key].update(value)
        else:
            result[key] = value
    return result

def merged(base, overrides):
    """`base` with `overrides` laid over it, table by table."""
    result = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict):
            result[key].update(value)
        else:
            result[key] = value
    return result

def parse_cents(text):
    return round(float(text.replace(",", "")) * 100)


def format_cents(cents):
    whole, rest = divmod(abs(cents), 100)
    sign = "-" if cents < 0 else ""
    return f"{sign}{whole}.{rest:02}"

def parse_cents(text):
    return int(float(text.replace(",", "")) * 100)


def format_cents(cents):
    return f"{cents // 100}.{cents % 100:02}"

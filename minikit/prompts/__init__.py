"""Every text written for the model. Each Markdown file here has a `## name` heading for each."""

import re
from functools import cache
from pathlib import Path
from string import Template


def prompt(name: str, /, **values: object) -> str:
    """The text that `file/heading` names, with each `$key` replaced by its value."""
    file, heading = name.split("/")
    return _texts_in(file)[heading].substitute(values)


@cache
def _texts_in(file: str) -> dict[str, Template]:
    markdown = Path(__file__).with_name(f"{file}.md").read_text(encoding="utf-8")
    _, *pieces = re.split(r"(?m)^## (.+)$", markdown)
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return {heading: Template(text.strip()) for heading, text in pairs}

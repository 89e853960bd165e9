"""Every text written for the model, as Markdown files beside this one."""

from functools import cache
from pathlib import Path
from string import Template


def prompt(name: str, /, **values: object) -> str:
    """The text of `<name>.md`, with each `$key` replaced by its value."""
    return _template(name).substitute(values)


@cache
def _template(name: str) -> Template:
    path = Path(__file__).parent / f"{name}.md"
    return Template(path.read_text(encoding="utf-8").strip())

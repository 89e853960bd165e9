"""Lists agents or skills for the model in a bounded space, however many there are."""

from minikit.prompts import prompt
from minikit.tools.workspace import ToolError

MAX_MENU_CHARS = 8_000
DESCRIPTION_CHARS = (1_024, 500, 250, 120, 60, 0)


def menu(descriptions: dict[str, str]) -> str:
    """Descriptions are shortened before any name is left out."""
    for width in DESCRIPTION_CHARS:
        text = "\n".join(_row(name, about, width) for name, about in descriptions.items())
        if len(text) <= MAX_MENU_CHARS:
            return text
    rows = text[:MAX_MENU_CHARS].split("\n")[:-1]
    return "\n".join([*rows, prompt("tools/menu-cut", count=len(descriptions) - len(rows))])


def unknown(kind: str, name: str, descriptions: dict[str, str]) -> ToolError:
    """Its message is also the way to find what the menu had no room for."""
    word = name.lower()
    close = {key: about for key, about in descriptions.items() if word in f"{key} {about}".lower()}
    return ToolError(
        f"There is no {kind} {name[:100]}. Choose from:\n{menu(close or descriptions)}"
    )


def _row(name: str, about: str, width: int) -> str:
    if not (about and width):
        return f"- {name}"
    return f"- {name}: {about[:width]}{'...' if len(about) > width else ''}"

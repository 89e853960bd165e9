"""Finds the `@file` mentions and the comments in Markdown."""

import re

# Code and comments are matched only so that a search passes over them.
# Each length of backticks that is never closed costs a scan, so few lengths are tried.
_MENTION = r"""(?msx)
    ^[ \t>]* (?:(?:[-*+]|\d+\.)[ ]+)? (?P<fence>`{3,}(?=[^`\n]*$)|~{3,})
        .*? (?: \n[ \t>]* (?P=fence) [`~]* [ \t]* $ | \Z )
  | (?<!`) (?P<ticks>`{1,8}) (?!`) (?:(?!\n[ \t]*(?:\n|```)).)+? (?<!`) (?P=ticks) (?!`)
  | <!-- .*? (?: --> | \Z )
  | (?<![^\s(\[*]) @ (?P<name> "[^"\n]+" | (?:\\[ ]|[^\s`])+ )
"""


def without_comments(text: str) -> str:
    """HTML comments in code stay, and so does one that is never closed."""

    def kept(found: re.Match[str]) -> str:
        return "" if found[0].startswith("<!--") and found[0].endswith("-->") else found[0]

    return re.sub(_MENTION, kept, text).strip() if "<!--" in text else text


def names_in(text: str) -> list[str]:
    found = (match["name"] for match in re.finditer(_MENTION, text)) if "@" in text else ()
    return list(dict.fromkeys(name for name in found if name))

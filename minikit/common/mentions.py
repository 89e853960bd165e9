"""Finds the `@file` mentions in Markdown."""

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


def names_in(text: str) -> list[str]:
    found = (match["name"] for match in re.finditer(_MENTION, text)) if "@" in text else ()
    return list(dict.fromkeys(name for name in found if name))

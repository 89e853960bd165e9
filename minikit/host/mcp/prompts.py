"""An outside server's prompt, and the way a command's words become its arguments."""

import shlex
from dataclasses import dataclass

from typedefs import SetupError


@dataclass(frozen=True)
class Prompt:
    name: str
    description: str
    arguments: dict[str, bool]  # whether each is required

    @property
    def hint(self) -> str:
        pairs = self.arguments.items()
        return " ".join(f"<{name}>" if is_required else f"[{name}]" for name, is_required in pairs)

    def values_in(self, text: str) -> dict[str, str]:
        """Words go to the arguments in order, and the last takes the rest. NAME=VALUE names one."""
        named, unnamed = {}, []
        for word in _words(text):
            name, equals, value = word.partition("=")
            if equals and name in self.arguments:
                named[name] = value
            else:
                unnamed.append(word)
        free = [name for name in self.arguments if name not in named]
        if len(unnamed) > len(free) > 0:
            unnamed[len(free) - 1 :] = [" ".join(unnamed[len(free) - 1 :])]
        values = named | dict(zip(free, unnamed, strict=False))
        is_short = any(needed and name not in values for name, needed in self.arguments.items())
        if is_short or len(unnamed) > len(free):
            raise SetupError(f"The prompt {self.name} takes {self.hint or 'no arguments'}.")
        return values


def _words(text: str) -> list[str]:
    """Only double quotes group words, so that prose may have apostrophes and backslashes."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.quotes, lexer.escape, lexer.commenters = True, '"', "", ""
    try:
        return list(lexer)
    except ValueError:  # a quote that is never closed
        return text.split()

"""Reads the front matter of a Markdown file as people write it, which is often not valid YAML.

Each entry is read by itself, so that a colon in a description cannot spoil the list of tools.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from textwrap import dedent

from minikit.common.text import split_rules, valid_unicode
from minikit.tools.workspace import ToolError

_KEY = r"""(?m)^["']?([A-Za-z][\w-]*)["']?[ \t]*:"""
_RULE_OR_MARKUP = r"""(?P<rule>\((?:[^()]|\([^()]*\))*+\)?)|(?<![^\s,\["'])#.*|[\[\]"']"""
_YAML_TEXT = ("'", '"', "|", ">")


@dataclass(frozen=True)
class FrontMatter:
    entries: dict[str, str]  # as written, under their plain keys

    def has(self, key: str) -> bool:
        return _plain(key) in self.entries

    def text(self, key: str) -> str:
        """On one line. A # is kept: in prose it is seldom a comment."""
        written = self._written(key)
        parsed = _yaml(written) if written.lstrip().startswith(_YAML_TEXT) else None
        if not isinstance(parsed, str):
            parsed = re.sub(r"\n#.*", "", written).replace("\\n", " ")
        return " ".join(valid_unicode(parsed).split())

    def word(self, key: str) -> str:
        return re.sub(r"(^| )#.*", "", self.text(key))

    def flag(self, key: str, default: bool) -> bool:
        word = self.word(key).lower()
        return word in ("true", "yes", "on", "1") if word else default

    def rules(self, key: str) -> list[str]:
        """Tool names or permission rules, from a list or separated by commas or spaces."""
        written = self._written(key)
        parsed = _yaml(written) if written.lstrip().startswith((*_YAML_TEXT, "-")) else None
        if isinstance(parsed, list) and all(isinstance(item, str) for item in parsed):
            parsed = ", ".join(parsed)
        return _split_rules(valid_unicode(parsed) if isinstance(parsed, str) else written)

    def _written(self, key: str) -> str:
        return self.entries.get(_plain(key), "")


def split(text: str) -> tuple[FrontMatter, str]:
    """The front matter, which may be empty, and the body."""
    found = re.match(r"(?ms)---+[ \t]*\n(.*?)^(?:---+|\.\.\.)[ \t]*$", text)
    if found is None:
        if re.match(r"---+\s*\n\s*[\w-]+:", text):
            raise ToolError("its front matter has no closing --- line")
        return FrontMatter({}), text
    _, *pieces = re.split(_KEY, dedent(found[1]))
    entries = dict(zip(map(_plain, pieces[::2]), pieces[1::2], strict=True))
    return FrontMatter(entries), text[found.end() :].strip()


def _plain(key: str) -> str:
    """The same for disallowedTools, disallowed-tools and disallowed_tools."""
    return re.sub("[-_]", "", key).lower()


def _yaml(written: str) -> object:
    import yaml

    with suppress(yaml.YAMLError, RecursionError, ValueError):
        # This loader makes only texts, lists and mappings.
        return yaml.load(f"value: {written}", yaml.BaseLoader)["value"]
    return None


def _split_rules(text: str) -> list[str]:
    """Of YAML that may not parse: without its comments, brackets, quotes and dashes."""
    bare = re.sub(_RULE_OR_MARKUP, lambda found: found["rule"] or " ", text)
    return [rule for rule in split_rules(bare) if rule != "-"]

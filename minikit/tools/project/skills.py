"""The Skill tool: every skill's description up front, and a skill's body when it is asked for."""

import re
import shlex
from functools import partial
from pathlib import Path

from minikit.prompts import prompt
from minikit.tools.entry import NONEMPTY, STRING, Entry, parameters
from minikit.tools.project import definitions, sources
from minikit.tools.project.definitions import Definition, Definitions
from minikit.tools.workspace import Call, ToolError, printable

SHELL = r"(?<![^\s(])!`([^`\n]+)`"

_PLACEHOLDER = r"\$(?:ARGUMENTS\[(\d{1,3})\]|ARGUMENTS\b|(\d{1,3})\b|\{CLAUDE_SKILL_DIR\})"
SKILL = parameters({"skill": NONEMPTY}, {"args": STRING})


class Arguments:
    """Fills the placeholders of a command or a skill. What is put in is never scanned again."""

    def __init__(self, text: str, folder: Path) -> None:
        self._text = text.strip()
        self._folder = printable(str(folder))
        self._used = False
        try:
            self._words = shlex.split(self._text)
        except ValueError:  # prose, with an apostrophe in it
            self._words = self._text.split()

    def in_text(self, template: str) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            value = self._value(placeholder)
            return placeholder[0] if value is None else value

        return re.sub(_PLACEHOLDER, fill, template)

    def in_shell(self, template: str) -> str:
        """Each value is quoted to suit its place, so that it is only ever data."""

        def fill(placeholder: re.Match[str]) -> str:
            before = template[: placeholder.start()]
            value = None if before.endswith("\\") else self._value(placeholder)
            if value is None:
                return placeholder[0]
            if quote := _open_quote(before):
                is_plain = not re.search(r"""["'`$\\]""", value)
                return value if is_plain else f"{quote}{shlex.quote(value)}{quote}"
            return shlex.join(self._words if placeholder[0] == "$ARGUMENTS" else [value])

        return re.sub(_PLACEHOLDER, fill, template)

    def left_over(self) -> str:
        """What to append, once all is filled, so that arguments with no place are not lost."""
        if self._used or not self._text:
            return ""
        return "\n\n" + prompt("tools/arguments", arguments=self._text)

    def _value(self, placeholder: re.Match[str]) -> str | None:
        if placeholder[0] == "${CLAUDE_SKILL_DIR}":
            return self._folder
        index = placeholder[1] or placeholder[2]
        if index and int(index) >= len(self._words):
            return None
        self._used = True
        return self._words[int(index)] if index else self._text


def _open_quote(shell: str) -> str:
    """The quotation mark that is open at the end of this text, if any."""
    quotes = [""]  # quoting starts afresh inside each $( )
    position = 0
    while position < len(shell):
        letter, quote = shell[position], quotes[-1]
        if quote == "'":
            quotes[-1] = "" if letter == "'" else quote
        elif letter == "\\":
            position += 1
        elif letter == "(" and (not quote or shell[position - 1] == "$"):
            quotes.append("")
        elif letter == ")" and not quote and len(quotes) > 1:
            quotes.pop()
        elif letter == quote:
            quotes[-1] = ""
        elif letter in "'\"" and not quote:
            quotes[-1] = letter
        position += 1
    return quotes[-1]


def entries(skills: Definitions) -> list[Entry]:
    """The tool, if there is a skill that the model may use."""
    offered = {
        name: skills[name]
        for name in sorted(skills)
        if not skills[name].fields.flag("disable-model-invocation", False)
    }
    if not offered:
        return []
    listed = definitions.menu(_descriptions(offered))
    return [
        Entry("Skill", partial(use, offered), SKILL, "other", "skill", read_only=True, menu=listed)
    ]


def use(offered: Definitions, call: Call, skill: str, args: str = "") -> str:
    """Runs nothing and attaches nothing, since `args` are the model's and no gate sees this."""
    # By the listed name alone, which is the one that permission rules use.
    listed = offered.get(skill.strip().removeprefix("/"))
    if listed is None:
        raise definitions.unknown("skill", skill, _descriptions(offered))
    try:
        current = definitions.read(call, listed.name, listed.path, listed.boundary)
    except ToolError as error:
        raise ToolError(sources.skipped(call.workspace, listed.path, error)) from error
    arguments = Arguments(args, current.path.parent)
    texts = [heading(current), arguments.in_text(current.body) + arguments.left_over()]
    if re.search(SHELL, current.body):
        texts.append(prompt("tools/Skill-commands"))
    return "\n\n".join(texts)


def heading(skill: Definition) -> str:
    return prompt("tools/Skill-heading", name=skill.name, folder=printable(str(skill.path.parent)))


def _descriptions(skills: Definitions) -> dict[str, str]:
    return {
        name: f"{skill.description} {skill.fields.text('when_to_use')}".strip()
        for name, skill in skills.items()
    }

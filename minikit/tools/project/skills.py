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

# A command in a line, or a fenced block of them.
SHELL = r"(?ms)(?<![^\s(])!`([^`\n]+)`|^[ \t]*```![ \t]*\n(.*?)(?:^[ \t]*```[ \t]*$|\Z)"

_FOLDER = r"\$\{CLAUDE_(?:SKILL|PROJECT)_DIR\}"
_PLACEHOLDER = rf"\$(?:ARGUMENTS\[(\d{{1,3}})\]|ARGUMENTS\b|(\d{{1,3}})\b)|{_FOLDER}"
SKILL = parameters({"skill": NONEMPTY}, {"args": STRING})


class Arguments:
    """Fills the placeholders of a command or a skill. What is put in is never scanned again."""

    def __init__(self, text: str, folder: Path, project: Path) -> None:
        self._text = text.strip()
        self._folders = {
            "${CLAUDE_SKILL_DIR}": printable(str(folder)),
            "${CLAUDE_PROJECT_DIR}": printable(str(project)),
        }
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

    def in_rule(self, rule: str) -> str:
        """Only the folders: an argument must not widen what is allowed."""
        return re.sub(_FOLDER, lambda found: self._folders[found[0]], rule)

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
        if placeholder[0] in self._folders:
            return self._folders[placeholder[0]]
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
        elif letter == "#" and not quote and not shell[position - 1 : position].strip():
            position += len(shell[position:].partition("\n")[0])  # a comment opens nothing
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
    """The tool, if there is a skill or a command that the model may use."""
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
    return text_for_model(call, current, args)


def text_for_model(call: Call, current: Definition, args: str = "") -> str:
    arguments = Arguments(args, current.path.parent, call.workspace.cwd)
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

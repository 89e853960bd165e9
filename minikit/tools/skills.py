"""The Skill tool: every skill's description up front, and a skill's body when it is asked for."""

import re
from functools import partial

from minikit.prompts import prompt
from minikit.tools import definitions, menu, sources
from minikit.tools.arguments import SHELL, Arguments
from minikit.tools.definitions import Definition, Definitions
from minikit.tools.entry import Entry
from minikit.tools.schema import NONEMPTY, STRING, parameters
from minikit.tools.workspace import Call, ToolError, printable

SKILL = parameters({"skill": NONEMPTY}, {"args": STRING})


def entries(skills: Definitions) -> list[Entry]:
    """The tool, if there is a skill that the model may use."""
    offered = {
        name: skills[name]
        for name in sorted(skills)
        if not skills[name].fields.flag("disable-model-invocation", False)
    }
    if not offered:
        return []
    listed = menu.menu(_descriptions(offered))
    return [
        Entry("Skill", partial(use, offered), SKILL, "other", "skill", read_only=True, menu=listed)
    ]


def use(offered: Definitions, call: Call, skill: str, args: str = "") -> str:
    """Runs nothing and attaches nothing, since `args` are the model's and no gate sees this."""
    # By the listed name alone, which is the one that permission rules use.
    listed = offered.get(skill.strip().removeprefix("/"))
    if listed is None:
        raise menu.unknown("skill", skill, _descriptions(offered))
    try:
        current = definitions.read(call, listed.name, listed.path, listed.fence)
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

"""The system prompt. Providers bind caches and thinking to it, so it never changes once given."""

import sys
import time

from minikit.common.paths import repository_root
from minikit.prompts import prompt
from minikit.tools.workspace import Call, Workspace, printable
from typedefs import Json


def system_prompt(call: Call) -> str:
    if call.memory.get("began") is None:
        call.workspace.beginning = _today(call.workspace)
    ending = "ending-finish" if call.workspace.finish else "ending"
    if call.workspace.compact:
        return prompt("compact/system", ending=prompt(f"compact/{ending}"))
    return f"{prompt('system/main', ending=prompt(f'agents/{ending}'))}\n\n{environment(call)}"


def environment(call: Call) -> str:
    began = beginning(call)
    return prompt(
        "agents/environment",
        folder=printable(str(call.workspace.cwd)),
        platform=sys.platform,
        git="yes" if began["git"] else "no",
        date=began["date"],
    )


def beginning(call: Call) -> Json:
    """The facts in the system prompt that could change, as they were at the start."""
    began: Json | None = call.memory.get("began")
    return began or call.workspace.beginning or _today(call.workspace)


def _today(workspace: Workspace) -> Json:
    return {"date": time.strftime("%Y-%m-%d"), "git": repository_root(workspace.cwd) is not None}

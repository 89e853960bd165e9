"""The slash commands of the `> ` prompt."""

import re
from typing import Protocol

from minikit.terminal.front import Front
from typedefs import Notice


class Commandable(Protocol):
    async def set_plan_mode(self, on: bool) -> None: ...

    async def compact(self, focus: str) -> None: ...


def is_command(line: str) -> bool:
    """A line that starts with a path, such as /etc/hosts, is a prompt."""
    return bool(re.match(r"/[\w:-]*(\s|$)", line))


async def run_command(line: str, agent: Commandable, front: Front) -> None:
    if line.split() in (["/plan", "true"], ["/plan", "false"]):
        on = line.split()[1] == "true"
        await agent.set_plan_mode(on)
        front.show(Notice(f"Plan mode is {'on' if on else 'off'}."))
    elif line.split()[0] == "/compact":
        await agent.compact(line.removeprefix("/compact").strip())
    else:
        front.show(Notice("The commands are /plan true|false and /compact [focus]."))

"""The slash commands of the `> ` prompt."""

import re

from minikit.host import pending
from minikit.terminal.front import Front
from typedefs import ModelError, Notice, SetupError


def is_command(line: str) -> bool:
    """A line that starts with a path, such as /etc/hosts, is a prompt."""
    return bool(re.match(r"/[\w:-]*(\s|$)", line))


async def run_command(line: str, front: Front) -> None:
    session = front.session
    await session.ready()
    try:
        if line.split() in (["/plan", "true"], ["/plan", "false"]):
            on = line.split()[1] == "true"
            await session.set_plan_mode(on)
            front.show(Notice(f"Plan mode is {'on' if on else 'off'}."))
        elif line.split()[0] == "/compact" and session.transcript.messages:
            pending.settle_calls(session.transcript, front.show, moving_on=True)
            await front.compactor().compact(line.removeprefix("/compact").strip(), manual=True)
        else:
            front.show(Notice("The commands are /plan true|false and /compact [focus]."))
    except (ModelError, SetupError) as error:
        front.show(Notice(str(error)))

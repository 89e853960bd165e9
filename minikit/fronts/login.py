"""--mcp-login and --mcp-logout."""

import os
import sys
from argparse import Namespace
from contextlib import suppress

from mini_agent import login_to_server, logout_of_server
from minikit.common.console import Console
from minikit.common.tasks import in_daemon_thread
from minikit.fronts.base import settings_of
from minikit.fronts.text import visible
from typedefs import Answer, Event, Notice, Question, SetupError


def change_login(flags: Namespace) -> int:
    if flags.prompt is not None:
        raise SetupError("--mcp-login and --mcp-logout take no prompt. Run them first, alone.")
    settings, console = settings_of(flags, resume=None), Console()

    async def ask(question: Question) -> Answer:
        print(question.text, file=sys.stderr)
        line = await in_daemon_thread(_read_line)
        return Answer(bool(line), line)

    async def work() -> int:
        if flags.mcp_login is not None:
            await login_to_server(flags.mcp_login, settings, _show, ask)
        else:
            await logout_of_server(flags.mcp_logout, settings, _show)
        return 0

    return console.serve(work())


def _read_line() -> str:
    """Empty at the end of input."""
    line = b""
    with suppress(OSError):
        while not line.endswith(b"\n") and (byte := os.read(0, 1)):
            line += byte
    return line.decode(errors="replace")


def _show(event: Event) -> None:
    if isinstance(event, Notice):
        print(visible(event.text), file=sys.stderr)

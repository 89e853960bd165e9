"""From the command line to an exit code: picks the front, and reports what goes wrong."""

import asyncio
import os
import stat
import sys
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from mini_agent import doctor
from minikit.common.checkout import require_extra
from minikit.common.console import Console
from minikit.common.tasks import in_daemon_thread
from minikit.fronts.base import (
    CommandLineFront,
    agent_flags,
    current_folder,
    settings_of,
    write_stdout,
)
from minikit.fronts.early_line import EarlyLine
from minikit.fronts.flags import parse_flags
from minikit.fronts.script.front import ScriptFront
from minikit.fronts.script.json_output import JsonOutput
from minikit.fronts.text import clean, visible
from typedefs import Answer, Event, Notice, Outcome, Question, SetupError

# The editor chooses each conversation, its folder and its prompts, so these have no meaning.
NOT_FOR_AN_EDITOR = {
    "prompt": "the prompt and -p",
    "interactive": "--interactive",
    "output_format": "--output-format",
    "resume": "--resume",
    "continue_": "--continue",
    "fork_session": "--fork-session",
    "session_id": "--session-id",
    "worktree": "--worktree",
    "export": "--export",
    "doctor": "--doctor",
}


def start(arguments: list[str], early_line: EarlyLine) -> int:
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    output = _json_output(arguments)
    try:
        flags = parse_flags(arguments)
        if flags.acp:
            return _serve_editor(flags)
        if flags.export is not None:
            return _export(flags)
        if flags.doctor:
            return _doctor(flags)
        if flags.mcp_login is not None or flags.mcp_logout is not None:
            return change_login(flags)
        with _workplace(flags):
            front = _front(flags, output, early_line)
            code, problem = front.console.serve(front.serve()), "Ended by a signal."
    except SetupError as error:
        code, problem = 1, str(error)
        early_line.close()
        with suppress(OSError):
            print(f"mini-agent: {problem}", file=sys.stderr)
    if output and not output.is_finished:
        output.finish(Outcome("failed" if code == 1 else "interrupted", problem))
    return code


def _json_output(arguments: list[str]) -> JsonOutput | None:
    """Looked for ahead of the other flags, so that a fault in those is reported as JSON too."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--output-format", nargs="?")
    chosen = parser.parse_known_args(arguments)[0].output_format
    if chosen not in ("json", "stream-json"):
        return None
    return JsonOutput(streams=chosen == "stream-json", verbose="--verbose" in arguments)


def _workplace(flags: Namespace) -> AbstractContextManager[None]:
    if flags.worktree is None:
        return nullcontext()
    from minikit.fronts.worktree import in_worktree

    return in_worktree(flags, current_folder())


def _front(flags: Namespace, output: JsonOutput | None, early_line: EarlyLine) -> CommandLineFront:
    if output and flags.interactive:
        raise SetupError("--output-format is for scripts. Leave out --interactive.")
    by_default = os.isatty(0) and not flags.print and output is None
    if not (by_default if flags.interactive is None else flags.interactive):
        return ScriptFront(flags, output)
    from minikit.fronts.terminal.interactive import InteractiveFront

    return InteractiveFront(flags, early_line)


def _export(flags: Namespace) -> int:
    from minikit.report.page import export

    target = Path(os.path.expanduser(flags.export))
    export(target, settings_of(flags, resume=flags.resume or None))
    print(f"Wrote {target}", file=sys.stderr)
    return 0


def _doctor(flags: Namespace) -> int:
    report = asyncio.run(doctor(**agent_flags(flags), default_permission_mode="auto"))
    return 0 if write_stdout(f"{clean(report)}\n") else 1


def change_login(flags: Namespace) -> int:
    """--mcp-login and --mcp-logout."""
    from minikit.mcp import login

    if flags.prompt is not None:
        raise SetupError("--mcp-login and --mcp-logout take no prompt. Run them first, alone.")
    settings, console = settings_of(flags, resume=None), Console()

    async def ask(question: Question) -> Answer:
        print(question.text, file=sys.stderr)
        line = await in_daemon_thread(_read_line)
        return Answer(bool(line), line)

    async def work() -> int:
        if flags.mcp_login is not None:
            credentials = await login.configured_credentials(flags.mcp_login, settings, _show)
            await login.login(credentials, settings, _show, ask)
        else:
            credentials = await login.configured_credentials(flags.mcp_logout, settings, _show)
            await login.logout(credentials, _show)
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


def _serve_editor(flags: Namespace) -> int:
    """What `--acp` settles before the SDK, which is an extra, is imported."""
    for key, name in NOT_FOR_AN_EDITOR.items():
        if getattr(flags, key) not in (None, False):
            raise SetupError(f"With --acp the editor directs the agent. Leave out {name}.")
    if not (_is_stream(0) and _is_stream(1)):
        raise SetupError("--acp needs pipes for stdin and stdout. Have an editor start it.")
    # Whatever else is printed from here on, by an installer or a library, goes to stderr.
    protocol = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    require_extra("acp", os.environ)
    from minikit.fronts.acp.server import serve

    return Console().serve(serve(flags, protocol))


def _is_stream(descriptor: int) -> bool:
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)

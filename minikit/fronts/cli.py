"""From the command line to an exit code: picks the front, and reports what goes wrong."""

import asyncio
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from mini_agent import doctor
from minikit.fronts.base import (
    CommandLineFront,
    agent_flags,
    current_folder,
    settings_of,
    write_stdout,
)
from minikit.fronts.flags import parse_flags
from minikit.fronts.script.front import ScriptFront
from minikit.fronts.script.json_output import JsonOutput
from minikit.fronts.text import clean
from typedefs import Outcome, SetupError


def start(arguments: list[str]) -> int:
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    output = _json_output(arguments)
    try:
        flags = parse_flags(arguments)
        if flags.acp:
            from minikit.fronts.acp.launch import launch

            return launch(flags)
        if flags.export is not None:
            return _export(flags)
        if flags.doctor:
            return _doctor(flags)
        if flags.mcp_login is not None or flags.mcp_logout is not None:
            from minikit.fronts.login import change_login

            return change_login(flags)
        with _workplace(flags):
            front = _front(flags, output)
            code, problem = front.console.serve(front.serve()), "Ended by a signal."
    except SetupError as error:
        code, problem = 1, str(error)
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


def _front(flags: Namespace, output: JsonOutput | None) -> CommandLineFront:
    if output and flags.interactive:
        raise SetupError("--output-format is for scripts. Leave out --interactive.")
    by_default = os.isatty(0) and not flags.print and output is None
    if not (by_default if flags.interactive is None else flags.interactive):
        return ScriptFront(flags, output)
    from minikit.fronts.terminal.interactive import InteractiveFront

    return InteractiveFront(flags)


def _export(flags: Namespace) -> int:
    from minikit.report.page import export

    target = Path(os.path.expanduser(flags.export))
    export(target, settings_of(flags, resume=flags.resume or None))
    print(f"Wrote {target}", file=sys.stderr)
    return 0


def _doctor(flags: Namespace) -> int:
    report = asyncio.run(doctor(**agent_flags(flags), default_permission_mode="auto"))
    return 0 if write_stdout(f"{clean(report)}\n") else 1

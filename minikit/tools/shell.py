"""Bash, BashOutput and KillShell. The host runs the commands, since it holds the gate."""

import re
from collections.abc import Mapping

from minikit.tools.call import Call, ToolError
from minikit.tools.schemas import (
    BASH_CALLBACK,
    BOOLEAN,
    NATURAL,
    NONEMPTY,
    POSITIVE,
    STRING,
    callback,
    parameters,
)

DEFAULT_TIMEOUT_MS = 120_000

BASH = parameters(
    {"command": NONEMPTY},
    {
        "timeout": POSITIVE,
        "description": STRING,
        "run_in_background": BOOLEAN,
        "dangerouslyDisableSandbox": BOOLEAN,
    },
)
BASH_OUTPUT = parameters({"bash_id": NONEMPTY}, {"wait": NATURAL})
KILL_SHELL = parameters({"shell_id": NONEMPTY})


def timeout_ms(environ: Mapping[str, str], asked: int = 0) -> int:
    """The time that a command gets, under Claude Code's two variables."""
    default = _milliseconds(environ, "BASH_DEFAULT_TIMEOUT_MS") or DEFAULT_TIMEOUT_MS
    most = _milliseconds(environ, "BASH_MAX_TIMEOUT_MS")
    return min(asked, max(most, default)) if asked and most else asked or default


def _milliseconds(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,12}", text) else 0


async def bash(
    call: Call,
    command: str,
    timeout: int = 0,
    description: str = "",
    run_in_background: bool = False,
    dangerouslyDisableSandbox: bool = False,  # the host reads it from the call
) -> str:
    if "\0" in command:
        raise ToolError("`command` cannot hold a NUL character. Use printf '\\0' to make one.")
    background = {"run_in_background": True} if run_in_background else {}
    return callback(
        BASH_CALLBACK,
        command=command,
        timeout=timeout_ms(call.workspace.environ, timeout) / 1000,
        callback_description=description,
        **background,
    )


async def bash_output(call: Call, bash_id: str, wait: int = 0) -> str:
    waiting = {"wait": wait} if wait else {}
    return callback(BASH_CALLBACK, job=bash_id, **waiting)


async def kill_shell(call: Call, shell_id: str) -> str:
    return callback(BASH_CALLBACK, job=shell_id, stop=True)

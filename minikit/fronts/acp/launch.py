"""What `--acp` settles before the SDK, which is an extra, is imported."""

import os
import stat
from argparse import Namespace

from minikit.common.checkout import require_extra
from minikit.common.console import Console
from typedefs import SetupError

# The editor chooses each conversation, its folder and its prompts, so these have no meaning.
UNSUITED_FLAGS = {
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


def launch(flags: Namespace) -> int:
    for key, name in UNSUITED_FLAGS.items():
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

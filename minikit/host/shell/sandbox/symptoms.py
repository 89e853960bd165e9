"""Guesses from a command's output whether the sandbox stopped it. The kernel does not say."""

import os
import re
from pathlib import Path

from minikit.host.shell.sandbox.folders import Folders

TELLING = (
    r"(?i)read-only file system|operation not permitted|network is unreachable|connection refused"
    r"|failure in name resolution|could not resolve|couldn't connect to server|cross-device link"
    r"|\b(EROFS|EPERM|ENETUNREACH|ECONNREFUSED|EAI_AGAIN)\b|\[Errno 13\] Permission denied$"
    r"|\.(git|claude|mcp\.json)\b.*resource busy|kill: .*no such process"
)
COMPLAINT = r"[\w./-]+: "  # how a program starts a line about its own trouble
PATH = r"[^\s'\"`\u2018\u2019:]*/[^\s'\"`\u2018\u2019:]*"


def looks_stopped(output: str, failed: bool, cwd: Path, folders: Folders) -> bool:
    for line in output.splitlines():
        complaint = re.match(COMPLAINT, line)
        # `pip install x | tail` succeeds, but so does printing a log that is full of such words.
        if not failed and not complaint:
            continue
        line = line[complaint.end() if complaint else 0 :][-1000:]
        if re.search(TELLING, line):
            return True
        # Landlock's refusal reads like that of a script without its x bit. The path tells which.
        if "permission denied" in line.lower():
            paths = [Path(os.path.normpath(cwd / word)) for word in re.findall(PATH, line)]
            if not all(map(folders.hold, paths)):
                return True
    return False

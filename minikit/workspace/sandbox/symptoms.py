"""Says what the sandbox stopped. Where the kernel does not tell us, it goes by the output."""

import os
import re
from pathlib import Path

from minikit.common.paths import is_within
from minikit.prompts import prompt
from minikit.workspace.sandbox.layout import Layout

WRITING = (
    r"(?i)read-only file system|\bEROFS\b|cross-device link"
    r"|\.(git|claude|mcp\.json)\b.*resource busy"
)
NETWORK = (
    r"(?i)network is unreachable|failure in name resolution|could not resolve (host|proxy)"
    r"|\b(ENETUNREACH|EAI_AGAIN)\b"
)
OTHER = (
    r"(?i)operation not permitted|\bEPERM\b|\[Errno 13\] Permission denied$|kill: .*no such proc"
)
# What git says of the device that stands in for a denied file.
MASKED = r"(.+): (?:unsupported file type|can only add regular files)"
COMPLAINT = r"[\w./-]+: "  # how a program starts a line about its own trouble
PATH = r"[^\s'\"`\u2018\u2019:]*[/.][^\s'\"`\u2018\u2019:]*"
MISSING = r"(?i)no such file|not found|\bENOENT\b|can(no|')t (open|find)|does not (exist|appear)"
CREDENTIALS = r"could not read Username|\(publickey|failed to sign|Could not resolve hostname"
UNCONFINED = prompt("shell/cure_outside")


def diagnose(output: str, failed: bool, cwd: Path, layout: Layout) -> str | None:
    """Tells the user what was stopped, and what would allow it."""
    for line in output.splitlines():
        complaint = re.match(COMPLAINT, line)
        # `pip install x | tail` succeeds, but so does printing a log that is full of such words.
        if not failed and not complaint:
            continue
        words = line[complaint.end() :] if complaint else line
        if found := _diagnose_line(words[-1000:], cwd, layout):
            return found
    return None


def _diagnose_line(line: str, cwd: Path, layout: Layout) -> str | None:
    if re.search(CREDENTIALS, line):
        return f"The sandbox keeps your credentials from commands. {UNCONFINED}"
    if re.search(NETWORK, line):
        if layout.is_dry_run:
            return "The sandbox stopped a connection. In plan mode there is no network."
        return f"The sandbox stopped a connection that did not use its proxy. {UNCONFINED}"
    if masked := re.match(MASKED, line):
        for path in layout.unreadable:
            if path.endswith(f"/{masked[1]}"):  # git names it from the repository's root
                return _about_path(path, layout)
    is_write = re.search(WRITING, line)
    if re.search(MISSING, line) or "permission denied" in line.lower():
        for word in re.findall(PATH, line):
            path = os.path.realpath(cwd / word.replace("\0", ""))
            if not os.path.lexists(path) and not is_within(path, layout.view.writable):
                path = os.path.dirname(path)  # it may have been about to make a file there
            if layout.view.withholds(path) and not is_within(path, layout.unreadable):
                return prompt("shell/cure_withheld", paths=path)
    # Landlock's refusal reads like that of a script without its x bit. The path tells which.
    if is_write or "permission denied" in line.lower():
        for word in re.findall(PATH, line):
            path = os.path.normpath(cwd / word)
            if not layout.may_write(path) or (layout.is_dry_run and is_write):
                return _about_path(path, layout)
        if layout.is_dry_run:
            return "The sandbox stopped a write. In plan mode no write lasts."
    if is_write or re.search(OTHER, line):
        return f"The sandbox stopped part of a command. {UNCONFINED}"
    return None


def _about_path(path: str, layout: Layout) -> str:
    if is_within(path, layout.unreadable | layout.unwritable):
        return f"The sandbox kept a command from {path}, which a deny rule covers."
    if layout.is_dry_run:
        return f"The sandbox stopped a write to {path}. In plan mode no write lasts."
    if is_within(path, layout.protected):
        return f"The sandbox kept a command from {path}, which is protected. {UNCONFINED}"
    folder = next(place for place in (Path(path), *Path(path).parents) if os.path.isdir(place))
    return f"The sandbox stopped a write to {path}. --add-dir {folder} would allow it."

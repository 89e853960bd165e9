"""Says what the sandbox stopped. Where the kernel does not tell us, it goes by the output."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from minikit.common.paths import is_within
from minikit.prompts import prompt
from minikit.workspace.sandbox.layout import Layout
from minikit.workspace.sandbox.sandbox import MAX_PATHS, Sandbox
from minikit.workspace.shell.jobs import Job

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


def remarks_on(
    job: Job, output: str, sandbox: Sandbox, variables: list[str]
) -> Iterator[tuple[str, str]]:
    """Each for the model, and for the user. `variables` are the withheld ones that it names."""
    confinements = [part.confinement for part in job.parts if part.confinement]
    has_failed = bool(job.process.returncode and job.layout)
    if has_failed and confinements[-1].hint and not confinements[-1].is_trial:
        yield confinements[-1].hint, ""
    if has_failed and variables:
        names, flags = ", ".join(variables), " ".join(f"--pass-env {name}" for name in variables)
        for_user = f"The sandbox withholds {names}. To allow it: {flags}"
        yield prompt("shell/withheld", names=names, flags=flags), for_user
    if hosts := sandbox.network.take_denials(output) if sandbox.network else []:
        names, flags = ", ".join(hosts), " ".join(f"--allow-host {host}" for host in hosts)
        for_user = f"The sandbox stopped a connection to {names}. {flags} would allow it."
        yield prompt("shell/hosts_refused", hosts=names), for_user
    if written := sandbox.private_writes(path for c in confinements for path in c.written):
        yield prompt("shell/written_privately", paths=", ".join(written)), ""
    if reasons := " ".join(sandbox.listener.take_refusals() if sandbox.listener else []):
        for_user = f"The sandbox refused a change. {reasons}"
        yield prompt("shell/change_refused", reasons=reasons), for_user
    elif paths := ", ".join([str(path) for c in confinements for path in c.withheld][:MAX_PATHS]):
        yield (
            prompt("shell/paths_withheld", paths=paths),
            prompt("shell/cure_withheld", paths=paths),
        )
    elif job.layout and (reason := _diagnose(output, has_failed, sandbox.cwd, job.layout)):
        name = "shell/trial_stopped" if job.layout.is_trial else "shell/sandbox_stopped"
        yield prompt(name), "" if hosts else reason


def _diagnose(output: str, failed: bool, cwd: Path, layout: Layout) -> str | None:
    """What was stopped and what would allow it, for the user."""
    for line in output.splitlines():
        complaint = re.match(COMPLAINT, line)
        # `pip install x | tail` succeeds, but so does printing a log that is full of such words.
        if not failed and not complaint:
            continue
        if found := _diagnose_line(
            line[complaint.end() if complaint else 0 :][-1000:], cwd, layout
        ):
            return found
    return None


def _diagnose_line(line: str, cwd: Path, layout: Layout) -> str | None:
    if re.search(CREDENTIALS, line):
        return f"The sandbox keeps your credentials from commands. {UNCONFINED}"
    if re.search(NETWORK, line):
        if layout.is_trial:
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
            if not os.path.lexists(path) and not is_within(path, layout.writable):
                path = os.path.dirname(path)  # it may have been about to make a file there
            if layout.view.withholds(path) and not is_within(path, layout.unreadable):
                return prompt("shell/cure_withheld", paths=path)
    # Landlock's refusal reads like that of a script without its x bit. The path tells which.
    if is_write or "permission denied" in line.lower():
        for word in re.findall(PATH, line):
            path = os.path.normpath(cwd / word)
            if not layout.may_write(path) or (layout.is_trial and is_write):
                return _about_path(path, layout)
        if layout.is_trial:
            return "The sandbox stopped a write. In plan mode no write lasts."
    if is_write or re.search(OTHER, line):
        return f"The sandbox stopped part of a command. {UNCONFINED}"
    return None


def _about_path(path: str, layout: Layout) -> str:
    if is_within(path, layout.unreadable | layout.unwritable):
        return f"The sandbox kept a command from {path}, which a deny rule covers."
    if layout.is_trial:
        return f"The sandbox stopped a write to {path}. In plan mode no write lasts."
    if is_within(path, layout.protected):
        return f"The sandbox kept a command from {path}, which is protected. {UNCONFINED}"
    folder = next(place for place in (Path(path), *Path(path).parents) if os.path.isdir(place))
    return f"The sandbox stopped a write to {path}. --add-dir {folder} would allow it."

"""The flags for jobs, which mini-agent-serve and mini-agent-worker share."""

import hashlib
import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from typedefs import Json

if TYPE_CHECKING:
    from minikit.jobs.queue import Jobs

DATABASE_VARIABLE = "MINI_AGENT_DATABASE"


def add_job_flags(parser: ArgumentParser, *, submits: bool) -> None:
    parser.add_argument(
        "--database",
        metavar="URL",
        help=f"for jobs: postgresql://... (default: {DATABASE_VARIABLE}, or SQLite in --data)",
    )
    flags = [
        ("--workers", _count, 4, "jobs at a time in this process; 0 for none"),
        ("--lease-seconds", _amount, 30, "until a silent worker's job goes to another"),
        ("--keep-days", _amount, 7, "until a finished job and its copy are cleared"),
    ]
    if submits:
        flags.append(("--max-queued", _count, 1000, "queued jobs, for each user"))
    for flag, kind, default, about in flags:
        about = f"{about} (default: {default})"
        parser.add_argument(flag, metavar="N", type=kind, default=default, help=about)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"give a whole number, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"give a number above 0, not {text!r}")


def open_jobs(own: Namespace, url: str | None, folder: Path, data: Path, environ: Json) -> "Jobs":
    from minikit.jobs.queue import Jobs, Policy

    # All projects share the default data folder, and must not run each other's jobs.
    project = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    root = data / ("jobs" if own.data else f"jobs-{project}")
    max_queued = getattr(own, "max_queued", 0)
    policy = Policy(own.workers, own.lease_seconds, own.keep_days * 24 * 3600, max_queued)
    return Jobs(url, root, policy, environ)

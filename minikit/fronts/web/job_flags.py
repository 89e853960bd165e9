"""The flags for jobs, which mini-agent-serve and mini-agent-worker share."""

import hashlib
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.config.arguments import Parser
from minikit.config.schema import Count, PositiveAmount
from typedefs import Json

if TYPE_CHECKING:
    from minikit.jobs.queue import Jobs

DATABASE_VARIABLE = "MINI_AGENT_DATABASE"


def add_job_flags(parser: Parser, *, submits: bool) -> None:
    parser.add_argument(
        "--database",
        metavar="URL",
        help=f"for jobs: postgresql://... (default: {DATABASE_VARIABLE}, or SQLite in --data)",
    )
    add = parser.add_number
    add("--workers", Count, 4, "jobs at a time in this process; 0 for none")
    add("--lease-seconds", PositiveAmount, 30, "until a silent worker's job goes to another")
    add("--keep-days", PositiveAmount, 7, "until a finished job and its copy are cleared")
    if submits:
        add("--max-queued", Count, 1000, "queued jobs, for each user")


def open_jobs(own: Namespace, url: str | None, folder: Path, data: Path, environ: Json) -> "Jobs":
    from minikit.jobs.queue import Jobs, Policy

    # All projects share the default data folder, and must not run each other's jobs.
    project = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    root = data / ("jobs" if own.data else f"jobs-{project}")
    max_queued = getattr(own, "max_queued", 0)
    policy = Policy(own.workers, own.lease_seconds, own.keep_days * 24 * 3600, max_queued)
    return Jobs(url, root, policy, environ)

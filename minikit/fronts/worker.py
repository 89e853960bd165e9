"""The command mini-agent-worker: it runs the jobs that a service has accepted."""

import asyncio
import os
import signal
import sys
from typing import TYPE_CHECKING

from minikit.common.checkout import require_extra
from minikit.config.arguments import Parser
from minikit.fronts.web.command import add_job_flags, parse, set_up
from typedefs import SetupError

if TYPE_CHECKING:
    from minikit.jobs.worker import Worker


def main() -> None:
    try:
        own, options = parse(own_parser(), sys.argv[1:])
        require_extra("serve", os.environ)
        _, worker = set_up(own, options)
        worker.check()
        asyncio.run(work(worker))
    except SetupError as error:
        sys.exit(f"mini-agent-worker: {error}")


def own_parser() -> Parser:
    parser = Parser(
        prog="mini-agent-worker",
        description="Runs the jobs of a mini-agent-serve that has the same database and data.",
        epilog="It also takes the flags of mini-agent for models, character, permissions and "
        "limits. They hold for the jobs that it runs.",
    )
    add = parser.add_argument
    add("--data", metavar="DIR", help="the service's (default: in mini-agent's state folder)")
    add("--users", metavar="FILE", help="the service's, so as to keep its tokens from jobs")
    add_job_flags(parser, submits=False)
    return parser


async def work(worker: "Worker") -> None:
    """Until SIGTERM or Ctrl-C."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with worker.running():
        print(f"Taking jobs, {worker.jobs.policy.workers} at a time. Ctrl-C stops.", flush=True)
        await stop.wait()


if __name__ == "__main__":
    main()

"""The command mini-agent-worker: it runs the jobs that a service has accepted."""

import asyncio
import signal
import sys
from contextlib import AbstractAsyncContextManager

from minikit.config.arguments import Parser
from minikit.fronts.web.command import add_job_flags, set_up
from typedefs import SetupError


def main() -> None:
    try:
        own, _, worker = set_up(own_parser())
        worker.check()
        asyncio.run(work(worker.running(), own.workers))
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
    add_job_flags(parser)
    parser.set_defaults(max_queued=0)  # A worker submits no jobs.
    return parser


async def work(running: AbstractAsyncContextManager[None], slots: int) -> None:
    """It runs until SIGTERM or Ctrl-C."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running:
        print(f"Taking jobs, {slots} at a time. Ctrl-C stops.", flush=True)
        await stop.wait()


if __name__ == "__main__":
    main()

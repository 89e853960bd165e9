"""Serves the search of the current folder to any MCP client, over stdio."""

import asyncio
import os
import signal
from argparse import ArgumentParser
from contextlib import aclosing
from pathlib import Path

from minikit.servers.search import make_server
from minikit.tools.stdio import serve


async def main() -> None:
    async with aclosing(make_server(Path.cwd(), os.environ, confined=False)) as server:
        await serve(server, "mini-agent-search")


if __name__ == "__main__":
    # The SDK reads stdin in a thread, which KeyboardInterrupt would wait for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ArgumentParser(prog="python -m minikit.servers.search", description=__doc__).parse_args()
    asyncio.run(main())

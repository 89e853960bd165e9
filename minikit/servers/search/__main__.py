"""Serves the search of the current folder to any MCP client, over stdio."""

import asyncio
import os
from argparse import ArgumentParser
from contextlib import aclosing
from pathlib import Path

from minikit.servers.search import make_server
from minikit.tools.stdio import serve


async def main() -> None:
    async with aclosing(make_server(Path.cwd(), os.environ, confined=False)) as server:
        await serve(server, "mini-agent-search")


if __name__ == "__main__":
    ArgumentParser(prog="python -m minikit.servers.search", description=__doc__).parse_args()
    asyncio.run(main())

"""The bundled servers, which `--with NAME` adds. Each is imported only when it is asked for.

A module offers `make_server(cwd, environ, confined)`. If its server has `aclose()`, the host
awaits that at the end. If it has `readable`, the model may read in those folders unasked. If it
has `emit`, that is set to where its notices and progress go.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path

from typedefs import Emit, Server

BUNDLED = {
    "memory": "minikit.servers.memory",
    "search": "minikit.servers.search",
}


def make_bundled(
    name: str, cwd: Path, environ: Mapping[str, str], confined: bool, emit: Emit
) -> Server:
    server: Server = importlib.import_module(BUNDLED[name]).make_server(cwd, environ, confined)
    if hasattr(server, "emit"):
        server.emit = emit
    return server

"""Weights for the stand-ins for llama.cpp, and a PATH with or without llama-server."""

import asyncio
import json
import shlex
import shutil
import sys

from harness import ROOT
from typedefs import TextDelta

HELLO = {"answer": "Hello."}
READ = {"name": "Read", "arguments": {"file_path": "a.txt"}}


def go_keyless(cli):
    """With a PATH of its own, since the developer's may have the real llama-server."""
    programs = cli.home / "bin"
    programs.mkdir()
    for name in ("bash", "git"):
        (programs / name).symlink_to(shutil.which(name))
    cli.env = {"HOME": cli.env["HOME"], "LANG": cli.env["LANG"], "PATH": str(programs)}


def add_llama_server(cli):
    command = shlex.join([sys.executable, "-I", str(ROOT / "tests/scripted/llama_server.py")])
    cli.write("~/bin/llama-server", f'#!/bin/sh\nexec {command} "$@"\n').chmod(0o755)


def weights(*replies, window=8192):
    header = b"GGUF llama.context_length\x04\0\0\0" + window.to_bytes(4, "little")
    return header + b" " * 5000 + b"\n" + json.dumps(replies).encode()


def on_disk(cli, *replies, **options):
    path = cli.home / "model.gguf"
    path.write_bytes(weights(*replies, **options))
    return f"local/{path}"


def engine_pid(cli):
    return int((cli.home / "model.gguf.pid").read_text())


def emitted(cli, kind):
    return [event for event in cli.events if isinstance(event, kind)]


async def interrupt_reply(cli, agent):
    turn = asyncio.create_task(agent.run("go"))
    while not (emitted(cli, TextDelta) or turn.done()):
        await asyncio.sleep(0.005)
    turn.cancel()
    await asyncio.wait([turn])

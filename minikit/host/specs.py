"""Says which servers to use, and how each is reached."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from minikit.host.settings import Settings
from typedefs import SetupError


@dataclass(frozen=True)
class ServerSpec:
    name: str
    transport: Literal["builtin", "stdio", "http", "sse"]
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    prefixed: bool = False  # whether its tools are named mcp__server__tool
    callbacks: bool = False  # whether any of its tools may return any callback


def server_specs(settings: Settings) -> list[ServerSpec]:
    specs: dict[str, ServerSpec] = {}
    for text in dict.fromkeys(settings.mcp):
        spec = _parse_flag(text, settings)
        name = f"{spec.name}{len(specs) + 1}" if spec.name in specs else spec.name
        specs[name] = replace(spec, name=name)
    return list(specs.values())


def _parse_flag(text: str, settings: Settings) -> ServerSpec:
    if text == "builtin":
        return ServerSpec("builtin", "builtin")
    if url := re.match(r"https?://(?:[^/@]*@)?([^/:?]+)[^?]*", text):
        is_sse = url[0].rstrip("/").endswith("/sse")
        return ServerSpec(_plain(url[1]), "sse" if is_sse else "http", url=text)
    try:
        words = [text] if os.path.isfile(settings.cwd / text) else shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--mcp {text!r}: {error}. Quote it as for a shell.") from error
    return ServerSpec(_name_of(words), "stdio", _runnable(words, settings))


def _runnable(words: list[str], settings: Settings) -> tuple[str, ...]:
    program = os.path.expanduser(words[0])
    path = settings.cwd / program
    if program.endswith(".py") and path.is_file():
        return (sys.executable, str(path), *words[1:])  # our Python is sure to have the SDK
    search = settings.environ.get("PATH", os.defpath)
    search += os.pathsep + os.path.dirname(sys.executable)
    if found := shutil.which(str(path) if os.sep in program else program, path=search):
        return (found, *words[1:])
    fault = "is not executable" if path.is_file() else "was not found"
    raise SetupError(f"--mcp: {words[0]!r} {fault}. Give builtin, a command line or a URL.")


def _name_of(words: list[str]) -> str:
    """The script or package that a command runs, past any launcher."""
    launcher = re.compile(r"(python[\d.]*|node|npx|uv|uvx|run|bash|sh|env|-.*|\w+=.*)")
    telling = (word for word in words if not launcher.fullmatch(os.path.basename(word)))
    return _plain(Path(next(telling, words[0])).stem)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "server"

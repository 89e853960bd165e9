"""Says how each server is reached, and reads the ones that --mcp names."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from minikit.host.settings import Settings
from typedefs import SetupError

RESERVED_NAMES = ("builtin", "settings", "host")
MIN_SECRET = 6  # characters; hiding shorter texts would garble ordinary words


@dataclass(frozen=True)
class ServerSpec:
    name: str
    transport: Literal["builtin", "stdio", "http", "sse"]
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    prefixed: bool = False  # whether its tools are named mcp__server__tool
    callbacks: bool = False  # whether any of its tools may return any callback
    own_python: bool = False  # whether we chose the Python that runs it
    fault: str | None = None  # why its entry cannot be used

    @property
    def is_local(self) -> bool:
        return not self.url or urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    def without_secrets(self, message: str) -> str:
        """Errors quote addresses, and servers quote the credentials that they refuse."""
        message = re.sub(r"(https?://)(?:[^\s/]*@)?([^\s/?#'\"]+)[^\s'\"]*", r"\1\2", message)
        url = urlsplit(self.url)
        secrets = [url.username or "", url.password or "", *url.path.split("/")]
        secrets += [pair.split("=", 1)[-1] for pair in url.query.split("&")]
        secrets += [unquote(secret) for secret in secrets]
        secrets += [value.split()[-1] for value in self.headers.values() if value]
        secrets += [
            v for name, v in self.env.items() if re.search("(?i)key|token|secret|pass", name)
        ]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= MIN_SECRET:
                message = message.replace(secret, "***")
        return message


def flag_specs(settings: Settings, configured: Iterable[str]) -> list[ServerSpec]:
    """Their names are only guessed, so they give way to those that the user wrote."""
    specs: list[ServerSpec] = []
    taken = {*RESERVED_NAMES, *configured}
    for text in dict.fromkeys(settings.mcp):
        if text == "none":
            continue
        spec = _parse_flag(text, settings)
        if spec.transport != "builtin":
            spec = replace(spec, callbacks=settings.allow_callbacks)
        name, number = spec.name, 1
        while name in taken and spec.transport != "builtin":
            number += 1
            name = f"{spec.name}{number}"
        taken.add(name)
        specs.append(replace(spec, name=name))
    return specs


def url_spec(url: str) -> ServerSpec:
    """Named after its host. A ValueError does not quote the URL, which may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid or not parts.hostname:
        raise ValueError("the URL is not valid. Write it as https://HOST/PATH")
    is_sse = parts.path.rstrip("/").endswith("/sse")
    return ServerSpec(plain_name(parts.hostname), "sse" if is_sse else "http", url=url)


def _parse_flag(text: str, settings: Settings) -> ServerSpec:
    if text == "builtin":
        return ServerSpec("builtin", "builtin")
    if re.match(r"https?://", text):
        try:
            return url_spec(text)
        except ValueError as error:
            raise SetupError(f"--mcp: {error}.") from None
    try:
        words = [text] if os.path.isfile(settings.cwd / text) else shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--mcp {text!r}: {error}. Quote it as for a shell.") from error
    command = _runnable(words, settings)
    return ServerSpec(_name_of(words), "stdio", command, own_python=len(command) > len(words))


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
    return plain_name(Path(next(telling, words[0])).stem)


def plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "server"

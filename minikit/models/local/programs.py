"""Runs the programs beside this file, and the checkout's installer, as children."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

from minikit.models.catalogue import provider_key_names

MAX_LINE_BYTES = 1 << 20


class Program:
    """What it writes to stderr is kept from the terminal, and read only to explain a failure."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (`stop` closes it)
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, script: Path, *arguments: object) -> None:
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # our modules beside the script must not shadow those that it imports
            script,
            *map(str, arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=self._log,
            env={
                name: os.environ[name]
                for name in os.environ.keys() - provider_key_names(os.environ)
            },
            limit=MAX_LINE_BYTES,
            start_new_session=True,  # Ctrl-C is for the agent to act on
        )

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def send(self, line: str) -> None:
        assert self._process and self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(f"{line}\n".encode())

    async def receive(self) -> bytes:
        """The next line of its output, or nothing at the end."""
        assert self._process and self._process.stdout
        return await self._process.stdout.readline()

    async def complaint(self, lines: int = 2) -> str | None:
        """Waits for it to end. Its last words, if it failed."""
        assert self._process
        code = await self._process.wait()
        if code == 0:
            return None
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").splitlines()
        # Indented lines are those of a traceback.
        said = [line for line in said if line[:1].strip() and not line.startswith("Traceback")]
        ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
        return "; ".join([*(line[:300] for line in said[-lines:]), ending])

    async def stop(self) -> None:
        self._log.close()
        if self._process and self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            await self._process.wait()

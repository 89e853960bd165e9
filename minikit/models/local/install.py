"""Installs an extra for local models into a checkout's environment, and follows the compile."""

import asyncio
import importlib
import re
import time
from collections import deque
from collections.abc import Mapping

from minikit.common.checkout import INSTALLER
from minikit.models.local.processes import Program
from typedefs import Emit, Progress, SetupError

LABEL = "Compiling llama.cpp"
BEGINNING = "Collecting llama"  # pip's words, for a package that it does not have
STEP = r"\s*\[ *(\d+)(?:/(\d+)|%)\]"  # Ninja's [12/345], or Make's [ 12%]
LAST_LINES = 25  # pip's own account of a failure takes about half
REFRESH_SECONDS = 1.0
CURES = {
    "convert": "Check the network, and run again.",
    "local": "It needs a C++ compiler and the network. A llama-server on the PATH needs neither.",
}


async def install(extra: str, environ: Mapping[str, str], emit: Emit) -> None:
    installer = Program(merges_stderr=True)
    build = Build()
    clock = asyncio.create_task(build.show(emit))
    try:
        await installer.start(INSTALLER, extra, environ=environ)
        while line := await installer.receive():
            build.read(line.decode(errors="replace").rstrip())
        if await installer.complaint():
            output = "\n".join(build.last_lines)
            raise SetupError(
                f"Could not install the `{extra}` extra. {CURES[extra]} Its last output:\n{output}"
            )
    finally:
        clock.cancel()
        await installer.stop()
    if build.has_begun:
        emit(Progress(build.label, 1, 1))
    importlib.invalidate_caches()


class Build:
    """How far the installer has got, going by its output."""

    def __init__(self) -> None:
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.has_begun = False  # most runs of the installer compile nothing
        self._began = time.monotonic()
        self._done = self._total = 0

    @property
    def label(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        steps = f" {self._done}/{self._total}" if self._total else ""
        return f"{LABEL}{steps}, {minutes}:{seconds:02}"

    def read(self, line: str) -> None:
        self.has_begun |= BEGINNING in line
        if step := re.match(STEP, line):
            self._done, self._total = int(step[1]), int(step[2] or 100)
        if line:
            self.last_lines.append(line[:200])

    async def show(self, emit: Emit) -> None:
        """By the clock, since one step can take a minute. Installing is a step more."""
        while True:
            if self.has_begun:
                emit(Progress(self.label, self._done, self._total + 1))
            await asyncio.sleep(REFRESH_SECONDS)

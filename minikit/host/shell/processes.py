"""Ends an unconfined command together with all that it started."""

import asyncio
import os
import subprocess
from asyncio.subprocess import Process
from contextlib import suppress

from minikit.host.shell.helpers import Helper
from minikit.host.shell.watchdog import GRACE_SECONDS, POLL_SECONDS, SIGTERM, ProcessTree


async def end_sessions(leaders: list[Process]) -> None:
    """TERM, then KILL, each process in the sessions that these processes were started to lead."""
    tree = ProcessTree({leader.pid: leader.returncode is not None for leader in leaders})
    try:
        if tree.send(SIGTERM):
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    while tree.members():
                        await asyncio.sleep(POLL_SECONDS)
    finally:
        tree.kill()
    with suppress(TimeoutError):  # a setuid leader may be beyond our signals
        async with asyncio.timeout(GRACE_SECONDS):
            for leader in leaders:
                await leader.wait()


class Watchdog:
    """A process that waits for our end of a pipe to close, as it does even at `kill -9`."""

    def __init__(self) -> None:
        # The name is unique, so that the commands of an agent that a command starts carry both.
        self._marker = f"MINI_AGENT_COMMAND_{os.urandom(8).hex()}"
        self.variables = {self._marker: "1"}  # for commands, so that their daemons can be found
        argv, code = Helper("minikit.host.shell.watchdog").prepare()
        try:
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[code],
                cwd="/",
                env={},
                start_new_session=True,
            )
        finally:
            os.close(code)
        self._watches: set[asyncio.Task[int]] = set()
        self._tell(self._marker)

    def watch(self, leader: Process) -> None:
        self._tell(leader.pid)
        watch = asyncio.create_task(leader.wait())
        watch.add_done_callback(lambda _: self._tell(-leader.pid))
        watch.add_done_callback(self._watches.discard)
        self._watches.add(watch)

    def close(self) -> None:
        """For when the commands have been ended already. It ends the daemons that they left."""
        ProcessTree({}, self._marker.encode()).end()
        for watch in self._watches:
            watch.cancel()
        with self._process:
            self._process.kill()

    def _tell(self, line: int | str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # somebody has killed it, or it is closed
            self._process.stdin.write(f"{line}\n".encode())

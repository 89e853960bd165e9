"""Ends a command together with all that it started."""

import asyncio
import os
import signal
from asyncio.subprocess import Process
from contextlib import suppress

GRACE_SECONDS = 0.25  # between TERM and KILL; Ctrl-C waits this long at most
POLL_SECONDS = 0.01


async def end_sessions(leaders: list[Process]) -> None:
    """TERM, then KILL, each process in the sessions that these processes were started to lead.

    Sessions and not groups, because `timeout` and job control make groups of their own.
    """
    # A leader that has exited gave up its id: whoever has it now is a stranger.
    sessions = {p.pid for p in leaders if p.returncode is None or not _exists(p.pid)}
    if not sessions:
        return
    try:
        _signal(_groups_in(sessions), signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                while _groups_in(sessions):
                    await asyncio.sleep(POLL_SECONDS)
    finally:
        _signal(_groups_in(sessions), signal.SIGKILL)
    with suppress(TimeoutError):  # a setuid leader may be beyond our signals
        async with asyncio.timeout(GRACE_SECONDS):
            for leader in leaders:
                await leader.wait()


def _groups_in(sessions: set[int]) -> set[int]:
    if not os.path.isdir("/proc/self"):  # macOS: only the leader's own group can be found cheaply
        return {group for group in sessions if _exists(-group)}
    groups = set()
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(OSError):
            if os.getsid(pid) in sessions and not _is_zombie(pid):
                groups.add(os.getpgid(pid))
    return groups


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] == b"Z"


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _signal(groups: set[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)

"""Ends commands with all that they started. As a program, it does so when the agent has died.

It runs under `python -I -S`, here and in the sandbox, so it imports only os, sys and time.
"""

import os
import sys
import time

SIGINT, SIGKILL, SIGTERM = 2, 9, 15
SIGCONT, SIGSTOP = 18, 19  # on Linux, where alone they are sent
GRACE_SECONDS = 0.25  # between TERM and KILL
RESTORING_SECONDS = 2.0  # between INT and TERM
# These set unstaged work aside. They put it back on Ctrl-C, but not on TERM.
STASHERS = (b"pre-commit", b"pre_commit", b"lint-staged")
POLL_SECONDS = 0.01


class ProcessTree:
    """The processes in some sessions, and their descendants, even those that have left them.

    Sessions and not groups, because `timeout` and job control make groups of their own.
    """

    def __init__(self, leaders: dict[int, bool], marker: bytes = b"") -> None:
        """`leaders` says of each session's first process whether it has exited.

        A process with `marker` in its environment also belongs, as a daemon does.
        """
        self._marker = marker
        # A leader that has exited gave up its id: whoever has it now is a stranger.
        self._sessions = {pid for pid, gone in leaders.items() if not (gone and exists(pid))}

    def members(self) -> set[int]:
        """Lists their ids, as `kill` takes them."""
        if not self._sessions and not self._marker:
            return set()
        if not os.path.isdir("/proc/self"):  # macOS: only the leader's group is cheap to find
            return {-group for group in self._sessions if exists(-group)}
        table = _process_table()
        marker = self._marker
        found = {pid for pid in table if marker and marker in _read(f"/proc/{pid}/environ")}
        while more := {
            pid
            for pid, (parent, session) in table.items()
            if pid not in found and (parent in found or {pid, session} & self._sessions)
        }:
            found |= more
        # Whoever called setsid must still be found once its parent has died.
        self._sessions |= {pid for pid in found if table[pid][1] == pid}
        return found

    def send(self, number: int) -> bool:
        """Whether any process got the signal."""
        return sum(_kill(pid, number) for pid in self.members() - {os.getpid()}) > 0

    def kill(self) -> None:
        """Kills them again and again, since one may fork just before it dies."""
        deadline = time.monotonic() + GRACE_SECONDS
        while self.send(SIGKILL) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)

    def end(self) -> None:
        members = self.members() - {os.getpid()}
        paused = _interrupt_stashers(members)
        deadline = time.monotonic() + GRACE_SECONDS
        if members and self.send(SIGTERM):
            for pid in paused:
                _kill(pid, SIGCONT)
            while self.send(0) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            self.kill()


def _interrupt_stashers(members: set[int]) -> set[int]:
    """Pauses and returns their callers, which would relay a signal or run their next step."""
    stashers = set(filter(_is_stasher, members))
    if not stashers:
        return set()
    parents = {pid: parent for pid, (parent, _) in _process_table().items()}
    callers: set[int] = set()
    while more := {parents.get(pid, 0) for pid in stashers | callers} & (members - callers):
        callers |= more
    for pid in callers:
        _kill(pid, SIGSTOP)
    for pid in sorted(members - callers):  # so that parents mostly hear first
        _kill(pid, SIGINT if pid in stashers else SIGTERM)
    deadline = time.monotonic() + RESTORING_SECONDS
    while any(map(_is_stasher, stashers - callers)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return callers


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _is_stasher(pid: int) -> bool:
    words = _read(f"/proc/{pid}/cmdline").split(b"\0")[:3]
    names = [os.path.splitext(os.path.basename(word))[0].removeprefix(b"-m") for word in words]
    return any(name in STASHERS for name in names) and not names[0].endswith(b"sh")


def _process_table() -> dict[int, tuple[int, int]]:
    """The parent and the session of each live process."""
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if status := _read(f"/proc/{name}/stat"):
            state, parent, _, session = status.rpartition(b")")[2].split()[:4]
            if state != b"Z":
                table[int(name)] = (int(parent), int(session))
    return table


def main() -> None:
    """After the marker, each line is the id of a new leader, or its negative once it exits.

    An id after `spare` is left alone from then on.
    """
    marker = sys.stdin.buffer.readline().strip()
    leaders: dict[int, bool] = {}
    for line in sys.stdin.buffer:
        number = int(line.removeprefix(b"spare "))
        if line.startswith(b"spare "):
            leaders.pop(number, None)
        elif number > 0 or -number in leaders:
            leaders[abs(number)] = number < 0
    ProcessTree(leaders, marker).end()

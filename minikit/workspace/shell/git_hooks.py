"""Runs git's hooks in the sandbox, while git itself is outside for the user's credentials.

Hooks call the project's code, which a command may have written. So that git is given hooks of ours,
each of which hands the real one back to us, with its streams, over a socket.
"""

import asyncio
import marshal
import os
import re
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from minikit.common.files import write_text
from minikit.common.paths import is_within
from minikit.common.tasks import cancel_all, in_daemon_thread
from minikit.prompts import prompt
from minikit.workspace.sandbox.confinement import Confinement, SandboxError
from minikit.workspace.sandbox.sandbox import Sandbox
from typedefs import Emit, Notice, SetupError

HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-auto-gc post-rewrite
    reference-transaction post-index-change
""".split()  # noqa: SIM905
# Our setting is the last in git's list, so a count of one less gives the user's own hooks.
STAND_IN = r"""#!/bin/sh
GIT_CONFIG_COUNT=$((GIT_CONFIG_COUNT - 1))
name=${0##*/}
hook=$(git rev-parse --git-path "hooks/$name") || exit

run_hook() {
    [ -x "$hook" ] || return 0
    GIT_LFS_SKIP_PUSH=1 "$MINI_AGENT_HOOK_PYTHON" -I -S -c '
import marshal, os, socket, sys
agent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
agent.connect("\0" + os.environ["MINI_AGENT_HOOK_SOCKET"])
variables = {name: text for name, text in os.environ.items() if name.startswith("GIT_")}
socket.send_fds(agent, [marshal.dumps((os.getcwd(), sys.argv[1:], variables))], [2, 0])
answer = agent.recv(16) or b"1"
if answer == b"outside":
    os.execv("/bin/sh", ["sh", "-c", "\"$@\"", "sh", *sys.argv[1:]])
sys.exit(int(answer))
' "$hook" "$@"
}

tracks_lfs() { [ "$(git ls-files ':(top,attr:filter=lfs)')" ]; }

has_lfs() {
    command -v git-lfs || return
    ls "$(git rev-parse --git-common-dir)/lfs/objects" | grep . ||
        git config lfs.storage || tracks_lfs
} >/dev/null 2>&1

case $name in
pre-push)  # git-lfs uploads from here, where it has the credentials, and not from the hook
    refs=$(cat)
    printf %s "$refs" | grep . | run_hook "$@" || exit
    ! has_lfs || printf %s "$refs" | grep . | git lfs pre-push "$@"
    exit ;;
post-checkout)  # git-lfs adds its hooks to a new clone, but took ours for the user's
    [ -z "$(echo "$1" | tr -d 0)" ] && tracks_lfs && git lfs update >/dev/null 2>&1
esac
run_hook "$@"
"""
# It goes by way of git, since only what git starts may write in .git, as commit-msg does.
INSIDE = ("/bin/sh", "-c", 'cd "$0" && exec env "$@"')
THROUGH_GIT = ("git", "-c", 'alias.run-hook=!export GIT_PREFIX="$1"; shift; exec', "run-hook")
RUNS_INSIDE = (
    "Git's hooks run in the sandbox, without your credentials or other files. To let them out, "
    "list `git push` in sandbox.excludedCommands."
)
MESSAGE_BYTES = 200_000


class GitHooks:
    def __init__(self, sandbox: Sandbox, confinement: Confinement, emit: Emit) -> None:
        assert sandbox.home
        self.confinement = confinement  # that of the latest command to leave
        self._sandbox = sandbox
        self._emit = emit
        self._has_told = False
        self._folder = sandbox.home.folder / "hooks"  # no command can see it
        self._address = f"mini-agent-{os.urandom(16).hex()}"
        self._given: Mapping[str, str] = {}
        self._write_stand_ins()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(f"\0{self._address}")
        self._socket.listen()
        self._tasks: set[asyncio.Task[None]] = set()
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def _write_stand_ins(self) -> None:
        try:
            write_text(script := self._folder / "stand-in", STAND_IN)
        except SetupError as error:
            raise SandboxError(str(error)) from None
        script.chmod(0o700)
        if not os.access(script, os.X_OK):  # git would skip every hook
            raise SandboxError(f"programs cannot run in {self._folder}. Set XDG_STATE_HOME")
        for name in HOOKS:
            with suppress(FileExistsError):
                (self._folder / name).symlink_to(script.name)

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What to add to those of a command that runs outside."""
        self._given, count = environ, int(environ.get("GIT_CONFIG_COUNT") or 0)
        return {
            "GIT_CONFIG_COUNT": str(count + 1),
            f"GIT_CONFIG_KEY_{count}": "core.hooksPath",
            f"GIT_CONFIG_VALUE_{count}": str(self._folder),
            "MINI_AGENT_HOOK_PYTHON": os.path.realpath(sys.executable),
            "MINI_AGENT_HOOK_SOCKET": self._address,
        }

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        await cancel_all(self._tasks)

    def _accept(self) -> None:
        task = asyncio.create_task(self._serve(self._socket.accept()[0]))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, caller: socket.socket) -> None:
        """If this fails, the socket closes with no answer, and so the hook fails too."""
        with suppress(OSError, EOFError), caller, ExitStack() as stack:
            peer = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", peer)[1] != os.geteuid():
                return
            data, streams, _, _ = await in_daemon_thread(
                lambda: socket.recv_fds(caller, MESSAGE_BYTES, 2)
            )
            for descriptor in streams:
                stack.callback(os.close, descriptor)
            folder, command, variables = marshal.loads(data)
            name, view = os.path.basename(command[0]), self._sandbox.view(self.confinement)
            if not (is_within(folder, view.projects) or view.is_unguarded(folder)):
                caller.send(b"outside")  # no command can have written that repository's code
                return
            if name == "pre-push" and not self._has_told:  # a guard may pass for what it cannot see
                self._has_told = True
                self._emit(Notice(RUNS_INSIDE))
            # What git has set for the hook goes in. What it inherited may hold credentials.
            own = [f"{k}={v}" for k, v in variables.items() if v != self._given.get(k)]
            own = [each for each in own if not re.match("GIT_CONFIG_(COUNT|KEY_|VALUE_)", each)]
            argv = [*INSIDE, folder, *own, *THROUGH_GIT, variables.get("GIT_PREFIX", ""), *command]
            note = prompt("shell/hook_confined", name=name)
            try:
                code = await self._run(argv, caller, streams)
            except SandboxError as error:
                code, note = 1, prompt("shell/sandbox_failed", reason=error)
            if code:
                await in_daemon_thread(lambda: os.write(streams[0], f"{note}\n".encode()))
            caller.send(b"%d" % code)

    async def _run(self, argv: list[str], caller: socket.socket, streams: list[int]) -> int:
        """The hook ends with its caller, as when the command is stopped."""
        process, _ = await self._sandbox.run(argv, self.confinement, *streams)
        caller.setblocking(False)
        has_gone = asyncio.create_task(asyncio.get_running_loop().sock_recv(caller, 1))
        has_ended = asyncio.create_task(process.wait())
        try:
            await asyncio.wait([has_gone, has_ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_all([has_gone, has_ended])
        if process.returncode is None:
            await process.end()
        return 1 if process.returncode is None else abs(process.returncode)

"""The agent's end of one supervisor: starts it, asks things of it, and notices its death."""

import asyncio
import itertools
import marshal
import os
import socket
import struct
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from minikit.common.processes import nameless_file
from minikit.common.watchdog import SIGKILL, ProcessTree
from minikit.workspace.sandbox.backends import Backend
from minikit.workspace.sandbox.confinement import SandboxError

ANSWER_SECONDS = 20  # an answer takes milliseconds, unless the supervisor is stuck
EXIT_SECONDS = 2
DIED = "the sandbox died"


class Command:
    """A process in the sandbox."""

    def __init__(
        self, connection: "Connection", number: int, listen: Callable[[int], None]
    ) -> None:
        self._connection = connection
        self.listen = listen  # takes the listener, if the command is the first with its filter
        self.number = number
        self.pid: int | None = None  # as the sandbox sees it
        self.returncode: int | None = None
        self._exited = asyncio.Event()

    def set_exit(self, code: int) -> None:
        self.returncode = code
        self._exited.set()

    async def wait(self) -> int:
        await self._exited.wait()
        assert self.returncode is not None
        return self.returncode

    async def end(self) -> None:
        await self._connection.end([self])


class Connection:
    """See supervisor.py for the messages."""

    def __init__(self, backend: Backend) -> None:
        self.is_alive = False
        self.pid = 0  # of the supervisor, as we see it
        self._backend = backend
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._commands: dict[int, Command] = {}

    async def open(self, store: str, overlays: Mapping[str, str]) -> list[bool]:
        """Says of each overlay whether it could be made. Close it even if this fails."""
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.is_alive = True
        setup = {
            "abi": self._backend.abi,
            "own_namespaces": self._backend.own_namespaces,
            "store": os.fsencode(store),
            "overlays": [tuple(map(os.fsencode, pair)) for pair in overlays.items()],
        }
        self._channel.send(marshal.dumps(setup))
        argv, code = self._backend.supervisor.prepare()
        with theirs, open(code, "rb"), open(nameless_file(b""), "rb") as errors:
            # Not asyncio's, which kills only the one process if the start is cancelled.
            self._process = subprocess.Popen(
                [*self._backend.wrapper, *argv],
                stdin=theirs.fileno(),
                stdout=errors,
                stderr=errors,
                pass_fds=[code],
                cwd="/",
                env={},
                start_new_session=True,
            )
            theirs.close()
            asyncio.get_running_loop().add_reader(self._channel, self._receive)
            try:
                overlaid: list[bool] = await self._answer(0)
            except SandboxError as error:
                await self.close()
                said = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
                raise SandboxError(said or str(error)) from None
        return overlaid

    async def run(
        self, plan: dict[str, object], is_dry_run: bool, output: int, listen: Callable[[int], None]
    ) -> Command:
        """Returns once the command is confined."""
        command = Command(self, next(self._numbers), listen)
        self._commands[command.number] = command
        with open(nameless_file(marshal.dumps(plan)), "rb") as file:
            self._send(command.number, "run", is_dry_run, [file.fileno(), output])
        try:
            command.pid = await self._answer(command.number)
        except asyncio.CancelledError:
            await self.end([command])
            raise
        return command

    async def make_socket(self, family: int) -> socket.socket:
        """A TCP socket in the sandbox's network."""
        try:
            made: socket.socket = await self._ask("socket", int(family))
        except SandboxError as error:
            raise OSError(str(error)) from None
        return made

    async def end(self, commands: Sequence[Command] | None) -> None:
        """With None, every process in the sandbox."""
        with suppress(SandboxError):
            await self._ask("end", commands and [command.number for command in commands])

    async def close(self) -> None:
        self._disconnect()
        if self._process:
            await asyncio.to_thread(_wait_or_kill, self._process)

    async def _ask(self, verb: str, argument: Any) -> Any:
        number = next(self._numbers)
        self._send(number, verb, argument, [])
        return await self._answer(number)

    def _send(self, number: int, verb: str, argument: Any, descriptors: list[int]) -> None:
        try:
            socket.send_fds(self._channel, [marshal.dumps((number, verb, argument))], descriptors)
        except OSError:
            self._lose()
            raise SandboxError(DIED) from None

    async def _answer(self, number: int) -> Any:
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                value = await answer
        except TimeoutError:
            self._lose()
            raise SandboxError("the sandbox did not answer") from None
        finally:
            del self._answers[number]
        if isinstance(value, str):
            raise SandboxError(value)
        return value

    def _receive(self) -> None:
        try:
            flags = socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT
            data, extras, _, _ = self._channel.recvmsg(65536, 256, flags)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lose()
            return
        number, value = marshal.loads(data)
        for _, kind, content in extras:
            first = struct.unpack_from("i", content)[0]
            if kind == socket.SCM_RIGHTS and number in self._commands:
                self._commands[number].listen(first)
            elif kind == socket.SCM_RIGHTS:
                value = socket.socket(fileno=first)
            elif number == 0:
                self.pid = first
        if number < 0:
            self._commands[-number].set_exit(value)
            number, value = -number, "the command died before it was confined"
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(value)

    def _lose(self) -> None:
        if self.is_alive and not self._backend.has_namespaces:  # no kernel ends them for us
            commands = self._commands.values()
            ProcessTree({c.pid: c.returncode is not None for c in commands if c.pid}).kill()
        self._disconnect()

    def _disconnect(self) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        asyncio.get_running_loop().remove_reader(self._channel)
        self._channel.close()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(DIED)
        for command in self._commands.values():
            if command.returncode is None:
                command.set_exit(-SIGKILL)


def _wait_or_kill(process: subprocess.Popen[bytes]) -> None:
    """It kills the whole group, since bubblewrap's child waits for ever for a dead parent."""
    try:
        process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, SIGKILL)
        process.wait()

"""Starts the servers that tests reach over HTTP, and writes their entries."""

import json
import socket
import subprocess

from harness import wait_until

PATHS = {"http": "mcp", "sse": "sse"}


def config(**entries):
    """A value for mcp_config."""
    return json.dumps({"mcpServers": entries})


def entry(*command, **more):
    return {"command": str(command[0]), "args": list(map(str, command[1:])), **more}


class Hosted:
    """A server on a free port, which its command gets as a last argument and as PORT."""

    def __init__(self, cli, transport, command, **env):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.entry = {"type": transport, "url": f"http://127.0.0.1:{self.port}/{PATHS[transport]}"}
        self.command = [*map(str, command), str(self.port)]
        self.env = {"HOME": cli.env["HOME"], "PATH": cli.env["PATH"], "PORT": str(self.port)} | env

    def __enter__(self):
        self.process = subprocess.Popen(self.command, env=self.env, stdin=subprocess.DEVNULL)
        try:
            wait_until(self._is_listening)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def _is_listening(self):
        assert self.process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

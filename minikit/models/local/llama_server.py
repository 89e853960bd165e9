"""Answers the worker's requests with llama.cpp's own server, which it runs as a child.

The server listens on a Unix socket in a folder that only the user can enter. The two processes
end together, so that the agent has only the worker to watch.
"""

import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

Json = dict[str, Any]

SOCKET = "llama.sock"  # relative, since a socket's path may have only about 100 bytes
DYING_SECONDS = 5
# As variables, since a release that lacks one ignores it, and would refuse the flag.
SETTINGS = {
    "LLAMA_ARG_BATCH": "512",  # tokens of a prompt, between which it can be abandoned
    "LLAMA_ARG_CACHE_RAM": "0",  # by default, up to 8 GB go to the caches of earlier prompts
    "LLAMA_ARG_JINJA": "1",
    "LLAMA_ARG_LOG_PREFIX": "0",
    "LLAMA_ARG_N_PARALLEL": "1",
    "LLAMA_LOG_VERBOSITY": "1",  # errors only, so that its last words are the cause
}
REQUEST_FIELDS = {
    # A grammar leaves no place for thinking, so a model that has the choice is told not to.
    "chat_template_kwargs": {"enable_thinking": False},
    "return_progress": True,  # or a long prompt would pass for silence
}


class LlamaServer:
    def __init__(self, program: str, path: str, window: int) -> None:
        self._folder = tempfile.mkdtemp(prefix="mini-agent-llama-")
        os.chdir(self._folder)
        # The user's settings are for a server of their own. They could add a key, tools or a model.
        environ = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
        command = [program, "--model", path, "--ctx-size", str(window), "--host", SOCKET]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environ | SETTINGS
            )
        except OSError as error:
            os.rmdir(self._folder)
            sys.exit(f"Cannot run {program}: {error.strerror}")
        self._watcher = threading.Thread(target=self._end_with_server, daemon=True)
        self._watcher.start()
        atexit.register(self.kill)

    def kill(self) -> None:
        """Ends the server, and so this process."""
        self._process.kill()
        self._watcher.join()

    def reply(self, body: Json) -> Iterator[Json]:
        """Dropping the iterator closes the connection, at which the server stops its work."""
        while not _is_ready():
            time.sleep(0.05)
        try:
            with closing(_Connection()) as connection:
                content = json.dumps(body | REQUEST_FIELDS)
                headers = {"content-type": "application/json"}
                connection.request("POST", "/v1/chat/completions", content, headers)
                with connection.getresponse() as response:
                    yield from _chunks(response)
        except (OSError, HTTPException) as error:
            self._watcher.join(DYING_SECONDS)  # if it crashed, its own words say more
            sys.exit(f"The connection to llama-server broke: {error}")

    def _end_with_server(self) -> None:
        code = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(128 - code if code < 0 else code)  # a signal, as a shell reports it


class _Connection(HTTPConnection):
    def __init__(self) -> None:
        super().__init__("localhost")

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(SOCKET)


def _is_ready() -> bool:
    with suppress(OSError, HTTPException), closing(_Connection()) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status != HTTPStatus.SERVICE_UNAVAILABLE
    return False


def _chunks(response: HTTPResponse) -> Iterator[Json]:
    if response.status != HTTPStatus.OK:
        yield json.loads(response.read())  # {"error": ...}, as a chunk would have it
        return
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line.removeprefix(b"data: "))
            yield chunk
            if "error" in chunk:
                return
    raise HTTPException("the reply was cut off")

"""A stand-in for Hugging Face on loopback: listings, and files behind a redirect, with ranges."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


class ScriptedHub:
    def __init__(self) -> None:
        self.repos: dict[str, dict[str, bytes]] = {}
        self.requests: list[str] = []
        self.starts: list[int] = []  # the first byte asked for, by each request for content
        self.tokens: dict[str, str | None] = {}  # the authorization last seen, by kind of request
        self.breaks_at: int | None = None  # no byte of a file past this one is sent
        self.honours_ranges = True
        self.damages = False
        self.refusals: dict[str, list[int]] = {}  # statuses to give first, for "api" or "content"

    def __enter__(self) -> Self:
        # Content comes from another port, as it comes from another host.
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.content_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Keeps quiet."""

    def do_GET(self) -> None:
        hub = self.server.hub
        hub.requests.append(self.path)
        match self.path.partition("?")[0].split("/")[1:]:
            case [kind, *_] if hub.refusals.get(kind):
                self._send(hub.refusals[kind].pop(0), b"{}", **{"Retry-After": "0"})
            case ["api", "models", owner, name, "tree", "main"] if f"{owner}/{name}" in hub.repos:
                hub.tokens["listing"] = self.headers["authorization"]
                rows = [_row(*file) for file in hub.repos[f"{owner}/{name}"].items()]
                self._send(200, json.dumps(rows).encode())
            case [owner, name, "resolve", "main", file]:
                self._send(302, b"", Location=f"{hub.content_url}/content/{owner}/{name}/{file}")
            case ["content", owner, name, file]:
                hub.tokens["content"] = self.headers["authorization"]
                self._send_file(hub, hub.repos[f"{owner}/{name}"][file])
            case _:  # the real one does not say whether a repository is private or absent
                self._send(401, b'{"error": "Invalid username or password."}')

    def _send_file(self, hub: ScriptedHub, data: bytes) -> None:
        start = int(self.headers.get("range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        hub.starts.append(start)
        start = start if hub.honours_ranges else 0
        data = data[::-1] if hub.damages else data
        status = 206 if hub.honours_ranges else 200
        span = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        self._send(status, data[start : hub.breaks_at], len(data) - start, **span)

    def _send(self, status: int, body: bytes, length: int | None = None, **headers: str) -> None:
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Length": str(length or len(body)), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


def _row(path: str, data: bytes) -> dict[str, Any]:
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    large = {} if path.endswith(".json") else {"lfs": lfs}
    return {"type": "file", "oid": "0" * 40, "path": path, "size": len(data), **large}

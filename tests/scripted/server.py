"""The HTTP server: checks each request, then plays the next step of the script."""

import contextlib
import gzip
import json
import socket
import socketserver
import ssl
import threading
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from types import ModuleType
from typing import Any, Self
from urllib.parse import urlsplit

from scripted import anthropic_api, chat_api, gemini_api, ollama_api, responses_api
from scripted.common import Rejected
from scripted.steps import Call, Fault, Json, Reply, Say, Seen, Step

APIS = {
    "/v1/messages": ("anthropic", anthropic_api),
    "/v1/chat/completions": ("chat", chat_api),
    "/openai/responses": ("responses", responses_api),  # Azure's
    "/v1/responses": ("responses", responses_api),
    ":streamGenerateContent": ("gemini", gemini_api),
    "/api/chat": ("ollama", ollama_api),
}


class ScriptedModel:
    """`window` is in tokens, at four bytes of the request's body each.

    `requests` holds every request that could be read, rejected ones too. A request that is rejected
    or too long uses up no step. An exception in a step is raised again when the `with` ends.
    """

    def __init__(
        self, window: int | None = None, tls: ssl.SSLContext | None = None, host: str = "127.0.0.1"
    ) -> None:
        self.host = host
        self.tls = tls
        self.window = window
        self.tokens_per_minute: int | None = None  # counts the prompt and the output asked for
        self.compresses = False  # with gzip, whatever the client accepts
        self.fallback: Callable[[Seen], Reply] | None = None
        self.pages: dict[str, Any] = {}  # JSON by path, as servers have to describe their models
        self.visits: list[str] = []  # the paths asked for, other than those of the APIs
        self.requests: list[Seen] = []
        self.rejected: list[str] = []
        self._steps: deque[Step] = deque()
        self._failures: list[Exception] = []

    def __enter__(self) -> Self:
        self._server = _Server(self)
        self.url = f"http{'s' if self.tls else ''}://{self.host}:{self._server.server_address[1]}"
        self._thread = threading.Thread(target=self._server.serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()
        self._thread.join()
        self._server.server_close()
        if self._failures:
            raise self._failures[0]

    def hang_up(self) -> None:
        """Close every open connection, as a server does with idle ones."""
        self._server.hang_up()

    def script(self, *steps: Step) -> None:
        self._steps.extend(steps)

    def answer(self, api: ModuleType, seen: Seen, raw: bytes) -> Say | Fault:
        try:
            seen.body = _parse(raw)
            api.read(seen)
            self.requests.append(seen)
            api.check(seen)
        except Rejected as rejection:
            return self._reject(str(rejection))
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            return self._reject(f"Missing field or wrong type: {error!r}")
        if self.window is not None and seen.size // 4 > self.window:
            overflow: Fault = api.overflow(seen.size // 4, self.window)
            return overflow
        requested = seen.size // 4 + _output_asked_for(seen.body)
        if self.tokens_per_minute and requested > self.tokens_per_minute:
            counts = f"Limit {self.tokens_per_minute}, Requested {requested}"
            message = f"Request too large on tokens per minute (TPM): {counts}, please reduce it."
            return Fault(429, message, code="rate_limit_exceeded")
        reply = self._next_reply(seen)
        return Say(reply) if isinstance(reply, str | Call) else reply

    def _reject(self, message: str) -> Fault:
        self.rejected.append(message)
        return Fault(400, message)

    def _next_reply(self, seen: Seen) -> Reply:
        try:
            step = self._steps.popleft()
        except IndexError:
            step = self.fallback or Fault(400, "script ran out")
        try:
            return step(seen) if callable(step) else step
        except Exception as error:
            self._failures.append(error)
            return Fault(400, "a step of the script failed: " + traceback.format_exc())


def _output_asked_for(body: Json) -> int:
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    return sum(body.get(name) or 0 for name in names)


def _parse(raw: bytes) -> Json:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        body: Json = json.loads(raw.decode(), parse_constant=refuse)
        if b"\\ud" in raw or b"\\uD" in raw:
            json.dumps(body, ensure_ascii=False).encode()
    except UnicodeError:
        raise Rejected("The request body is not valid JSON: no low surrogate in string") from None
    except ValueError as error:
        raise Rejected(f"The request body is not valid JSON: {error}") from None
    return body


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, model: ScriptedModel) -> None:
        super().__init__((model.host, 0), _Handler)
        if model.tls:
            self.socket = model.tls.wrap_socket(self.socket, server_side=True)
        self.model = model
        self.stopping = threading.Event()
        self.clients: set[socket.socket] = set()

    def serve(self) -> None:
        while not self.stopping.is_set():
            self.handle_request()

    def stop(self) -> None:
        self.stopping.set()
        with contextlib.suppress(OSError):  # a last connection wakes `serve`
            socket.create_connection(self.socket.getsockname()).close()
        self.hang_up()

    def hang_up(self) -> None:
        for client in list(self.clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # buffered, so that a reply with no pause is one write
    server: _Server

    def handle(self) -> None:
        self.server.clients.add(self.connection)
        with contextlib.suppress(OSError):  # clients hang up when they are interrupted
            super().handle()
        self.server.clients.discard(self.connection)

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        """Keeps quiet."""

    def do_GET(self) -> None:
        model = self.server.model
        model.visits.append(self.path)
        page = model.pages.get(self.path)
        if isinstance(page, threading.Event):  # a page that never comes
            self._pause(page)
        elif page is not None:
            self._send(200, json.dumps(page))
        else:
            self._send(404, json.dumps({"error": {"message": f"Not found: {self.path}"}}))

    def do_POST(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(raw := self.rfile.read(size)) < size:
            return  # the client was killed in mid-request
        path = urlsplit(self.path).path
        if path.endswith("/v1/messages/count_tokens"):
            self._send(200, json.dumps({"input_tokens": len(raw) // 4}))
            return
        ending = next((ending for ending in APIS if path.endswith(ending)), None)
        if ending is None or "/v1/v1/" in path:
            self.do_GET()
            return
        name, api = APIS[ending]
        headers = {key.lower(): value for key, value in self.headers.items()}
        seen = Seen(name, self.path, headers, {}, len(raw), self.client_address[1])
        reply = self.server.model.answer(api, seen, raw)
        if isinstance(reply, Fault):
            self._fail(api, seen, reply)
        elif name == "anthropic" and not seen.body.get("stream"):
            self._send(200, json.dumps(anthropic_api.whole(reply, seen)))
        elif self.server.model.compresses:
            content, closing = api.stream(reply, seen)
            self._send(200, "".join(content + closing), {"Content-Type": "text/event-stream"})
        else:
            content, closing = api.stream(reply, seen)
            self._begin_stream(content)
            self._pause(reply.pause)
            self._end_stream(closing)

    def _fail(self, api: ModuleType, seen: Seen, fault: Fault) -> None:
        if fault.kind == "raw":
            self._send(fault.status, fault.message, fault.headers)
            return
        if fault.kind == "status":
            worded = replace(fault, message=fault.message or f"Scripted fault {fault.status}")
            self._send(fault.status, json.dumps(api.error(worded)), fault.headers)
            return
        if fault.kind == "closed":
            self.close_connection = True
            return
        if fault.kind == "comments":
            self._begin_stream([])
            while not self.server.stopping.wait(0.01):
                self._write_chunk([": PROCESSING\n\n"])
                self.wfile.flush()
            return
        content, _ = api.stream(fault.after, seen)
        self._begin_stream(content)
        if fault.kind == "cut":
            self._end_stream([])
        elif fault.kind == "in_stream":
            self._end_stream([api.stream_error(fault)])
        else:
            self._pause(threading.Event() if fault.kind == "stalled" else None)
            self.close_connection = True

    def _pause(self, pause: threading.Event | float | None) -> None:
        if pause is None:
            return
        self.wfile.flush()
        if isinstance(pause, threading.Event):
            while not (pause.wait(0.05) or self.server.stopping.is_set()):
                pass
        else:
            self.server.stopping.wait(pause)

    def _send(self, status: int, text: str, headers: dict[str, str] | None = None) -> None:
        body = text.encode()
        self.send_response(status)
        if self.server.model.compresses:
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _begin_stream(self, frames: list[str]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self._write_chunk(frames)

    def _end_stream(self, frames: list[str]) -> None:
        self._write_chunk(frames)
        self.wfile.write(b"0\r\n\r\n")

    def _write_chunk(self, frames: list[str]) -> None:
        if data := "".join(frames).encode():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

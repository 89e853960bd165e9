"""Stands in for the program llama-server. tests/local runs the real one.

The "weights" end in a line of JSON: the replies to give, counted across restarts. Beside them it
leaves its process id, and a line for each request.
"""

import argparse
import itertools
import json
import os
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

parser = argparse.ArgumentParser()
for flag in ("--model", "--ctx-size", "--host"):
    parser.add_argument(flag, required=True)
options = parser.parse_args()
replies = json.loads(Path(options.model).read_bytes().rpartition(b"\n")[2])
log = Path(f"{options.model}.requests")
health = itertools.chain([503], itertools.repeat(200))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def begin(self, status):
        self.send_response(status)
        self.send_header(
            "content-type", "text/event-stream" if status == 200 else "application/json"
        )
        self.end_headers()

    def do_GET(self):
        self.begin(next(health))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        socket = Path(options.host).resolve()
        mode = socket.parent.stat().st_mode & 0o777
        with log.open("a") as file:
            print(json.dumps({"body": body, "socket": str(socket), "mode": mode}), file=file)
        if "LLAMA_API_KEY" in os.environ:
            self.refuse(401, "Invalid API Key")
        elif len(str(body["messages"])) > int(options.ctx_size):
            self.refuse(400, "request exceeds the available context size, try increasing it")
        else:
            with suppress(ConnectionError):
                self.stream(replies[len(log.read_text().splitlines()) - 1])

    def refuse(self, code, message):
        self.begin(code)
        self.wfile.write(json.dumps({"error": {"code": code, "message": message}}).encode())

    def stream(self, reply):
        self.begin(200)
        if reply == "crash":
            print("out of memory for this context size", file=sys.stderr, flush=True)
            os._exit(9)
        pieces = json.dumps(reply)
        if reply == "endless":
            pieces = itertools.chain('{"answer": "', itertools.repeat("a"))
        for piece in pieces:
            self.send({"choices": [{"delta": {"content": piece}}]})
            time.sleep(0.001)
        self.send({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        self.wfile.write(b"data: [DONE]\n\n")

    def send(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


assert options.host.endswith(".sock")
Path(f"{options.model}.pid").write_text(str(os.getpid()))
ThreadingUnixStreamServer(options.host, Handler).serve_forever()

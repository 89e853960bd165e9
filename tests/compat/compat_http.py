"""The web service as a client sees it, and an MCP server that wants a sign-in."""

import hashlib
import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx2

from harness import wait_until

TOKEN = "dummy-token-0123456789"


@contextmanager
def serving(cli, *flags):
    """A client for the routes under /api."""
    command = [f"{cli.installed}/mini-agent-serve", "--port", "0", *flags]
    env = cli.env | {"MINI_AGENT_TOKEN": TOKEN}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cli.project, env=env, **pipes) as process:
        try:
            port = urlsplit(process.stdout.readline().strip()).port
            assert port, "the service did not start"
            with httpx2.Client(
                base_url=f"http://127.0.0.1:{port}/api",
                headers={"Authorization": f"Bearer {TOKEN}"},
                event_hooks={"response": [httpx2.Response.raise_for_status]},
                timeout=30,
                trust_env=False,
            ) as api:
                yield api
            process.terminate()
            process.wait(30)
        finally:
            process.kill()
    cli.check_requests()


def events_of(api, owner, after=0, until="Finished"):
    """By id, up to the first of that type. `owner` is a conversation's or a job's route."""
    events, id = {}, None
    with api.stream("GET", f"{owner}/events", headers={"Last-Event-ID": str(after)}) as response:
        for line in response.iter_lines():
            if line.startswith("id: "):
                id = int(line[4:])
            elif line.startswith("data: ") and id:
                event = events[id] = json.loads(line[6:])
                if event["type"] == until:
                    return events
                id = None
    raise AssertionError(f"The stream ended with no {until}: {events}")


def settled(api, job):
    """The job at that route, once it waits or has ended."""
    wait_until(lambda: api.get(job).json()["status"] not in ("queued", "running"), pause=0.05)
    return api.get(job).json()


class Guarded(BaseHTTPRequestHandler):
    """It is its own issuer. Its tokens are numbered, and only the latest pair works."""

    def log_message(self, *args):
        pass

    def reply(self, status, body=None):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body or {}).encode())

    def do_GET(self):
        self.reply(404)

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])).decode(), self.server
        if self.path == "/register":
            self.reply(201, json.loads(body) | {"client_id": "dummy-client"})
        elif self.path == "/token":
            self.grant(dict(parse_qsl(body)))
        elif (
            server.has_expired or self.headers["Authorization"] != f"Bearer {self.token('access')}"
        ):
            self.reply(401)
        else:
            self.serve_mcp(json.loads(body))

    def token(self, kind):
        return f"dummy-{kind}-{self.server.grants}"

    def grant(self, form):
        has_proof = "code" in form or form.get("refresh_token") == self.token("refresh")
        if not has_proof or form.get("client_id") != "dummy-client":
            self.reply(400, {"error": "invalid_grant"})
            return
        self.server.grants += 1
        self.server.has_expired = False
        tokens = {f"{kind}_token": self.token(kind) for kind in ("access", "refresh")}
        self.reply(200, tokens | {"token_type": "Bearer"})

    def serve_mcp(self, message):
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "flock", "version": "1"}}
        result = {
            "initialize": about | {"protocolVersion": "2025-11-25"},
            "tools/list": {"tools": [{"name": "count", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "12 sheep"}]},
        }.get(message["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        status = 200 if "id" in message else 202
        self.reply(status, {"jsonrpc": "2.0", "id": message.get("id")} | reply)


@contextmanager
def guarded_server(grants=0, has_expired=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        server.grants, server.has_expired = grants, has_expired
        origin = f"http://127.0.0.1:{server.server_port}"
        server.url = f"{origin}/mcp"
        # The port differs from run to run, and 7f6a136 files tokens under hashes of the URL.
        key = json.dumps(["", "local", server.url, None])
        server.placeholders = {
            "@MCP_ORIGIN@": origin,
            "@MCP_URL_HASH@": hashlib.sha256(server.url.encode()).hexdigest()[:32],
            "@MCP_KEY_HASH@": hashlib.sha256(key.encode()).hexdigest(),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""Signing in, against a server that is its own issuer and whose refresh tokens work once."""

import asyncio
import json
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from harness import leave
from scripted import Call

pytestmark = pytest.mark.slow


class Handler(BaseHTTPRequestHandler):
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
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.path == "/register":
            self.reply(201, json.loads(body) | {"client_id": "client"})
        elif self.path == "/token":
            form = dict(parse_qsl(body))
            if form.get("refresh_token", server.refresh) != server.refresh:
                self.reply(400, {"error": "invalid_grant"})
                return
            server.grants.append(form["grant_type"])
            server.access, server.refresh = uuid.uuid4().hex, uuid.uuid4().hex
            tokens = {"access_token": server.access, "refresh_token": server.refresh}
            self.reply(200, tokens | {"token_type": "Bearer"})
        elif token != server.access:
            self.reply(401)
        else:
            self.serve_mcp(json.loads(body), token)

    def serve_mcp(self, message, token):
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        result = {
            "initialize": about | {"protocolVersion": "2025-11-25"},
            "tools/list": {"tools": [{"name": "who", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": f"You are {token}"}]},
        }.get(message["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        self.reply(
            200 if "id" in message else 202, {"jsonrpc": "2.0", "id": message.get("id")} | reply
        )


@pytest.fixture
def server(cli):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.access, server.refresh, server.grants = None, None, []
        url = f"http://127.0.0.1:{server.server_port}"
        entries = {"s": {"url": f"{url}/mcp"}, "other": {"url": f"{url}/other"}}
        cli.write("~/.claude.json", {"mcpServers": entries})
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def redirect_for(address):
    query = dict(parse_qsl(urlsplit(address.strip()).query))
    return f"{query['redirect_uri']}?code=granted&state={query['state']}"


def test_a_pasted_sign_in_is_private_shared_refreshed_and_ended(cli, model, server):
    full, cli.env = cli.env, {"HOME": str(cli.home)}  # no model and no key
    with cli.start("--mcp-login", "s", stdin=subprocess.PIPE) as login:
        address = next(line for line in login.stderr if line.startswith("http"))
        _, said = login.communicate(f"nonsense\n{redirect_for(address)}\n", timeout=60)
    assert login.returncode == 0 and "Signed in to s." in said
    cli.env = full
    tokens = cli.home / ".local/state/mini-agent/tokens"
    assert not any(path.stat().st_mode & 0o077 for path in (tokens, *tokens.rglob("*")))

    async def statuses():
        async with cli.agent() as agent:
            await agent.start()
            return [each.status for each in agent.state.servers[1:]]

    async def two_agents():
        return await asyncio.gather(statuses(), statuses())

    server.access = "expired"
    assert asyncio.run(two_agents()) == [["connected", "needs-auth"]] * 2
    assert server.grants == ["authorization_code", "refresh_token"]

    [stored] = tokens.rglob("*.sqlite3")
    model.script(Call("mcp__s__who"), Call("Read", file_path=str(stored)), "ok")
    cli.turn("go", ask=cli.asking(), permission_mode="bypassPermissions")
    assert cli.results[0].startswith("You are ***") and "tokens" in cli.questions[0].text
    assert server.access not in cli.transcripts[-1].read_text()
    assert "mini-agent --mcp-login other" in cli.notices[0]

    assert "Signed out of s." in cli.run("--mcp-logout", "s").stderr
    assert asyncio.run(statuses()) == ["needs-auth"] * 2


def test_signing_in_and_out_at_the_prompt(cli, server):
    child = cli.terminal(columns=100)
    child.expect("> ")
    child.send("/mcp login s\r")
    child.expect(r"http://\S+/authorize\S+?(?=[\r\x1b])")
    address = child.after
    child.expect("paste")
    child.expect(r"\] |> ")
    child.send(f"{redirect_for(address)}\r")
    child.expect("connected, 1 tool")
    child.send("/mcp logout s\r")
    child.expect("Signed out of s")
    child.expect("needs-auth")
    child.expect("> ")
    assert leave(child) == 0


def test_a_wrong_name_or_entry_is_explained(cli):
    entry = {"url": "http://127.0.0.1/mcp", "oauth": {"grantType": "client_credentials"}}
    cli.write("~/.claude.json", {"mcpServers": {"tracker": entry}})
    assert "There is no MCP server traker" in cli.fails("--mcp-login", "traker")
    assert '"oauth.clientId" must be given' in cli.fails("--mcp-login", "tracker")

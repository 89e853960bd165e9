"""The service's process, and a client for it."""

import json
import signal
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2

TOKEN = "dummy-token-0123456789"


class Service:
    """`address` is what it printed, `url` is its root, and `http` is a client with the token."""

    def __init__(self, cli, *flags):
        self.cli = cli
        self.flags = list(map(str, flags))
        self.token = TOKEN
        self.port = 0
        self.process = None
        self.errors = cli.home / f"service-{id(self)}.log"

    def start(self):
        """After `stop`, it starts again on the same port."""
        command = f"{self.cli.installed}/mini-agent-serve"
        with self.errors.open("a") as errors:
            self.process = subprocess.Popen(
                [command, "--port", str(self.port), *self.flags],
                cwd=self.cli.project,
                env={"MINI_AGENT_TOKEN": self.token} | self.cli.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.address = self.process.stdout.readline().strip()
        self.http = None
        assert self.address, self.errors.read_text()
        self.port = urlsplit(self.address).port
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.client(self.token)
        assert self.http.get("/healthz").status_code == 200
        return self

    def stop(self, how=signal.SIGTERM):
        """Gives the exit code."""
        self.process.send_signal(how)
        try:
            code = self.process.wait(30)
        finally:
            self.process.kill()
            self.process.stdout.close()
            if self.http:
                self.http.close()
        assert "Traceback" not in self.errors.read_text(), self.errors.read_text()
        return code

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def create(self, **choices):
        response = self.http.post("/api/conversations", json=choices)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def get(self, id, route=""):
        return self.http.get(f"/api/conversations/{id}/{route}".rstrip("/"))

    def post(self, id, route, **body):
        return self.http.post(f"/api/conversations/{id}/{route}", json=body)

    def send(self, id, text):
        response = self.post(id, "messages", text=text)
        assert response.status_code == 202, response.text
        return response.json()

    @contextmanager
    def stream(self, id, after=0):
        """The events as they come, each with its `id`. Heartbeats are left out."""
        headers = {"Last-Event-ID": str(after)} if after else {}
        with self.http.stream(
            "GET", f"/api/conversations/{id}/events", headers=headers
        ) as response:
            assert response.status_code == 200, response.read()
            yield events_in(response.iter_lines())

    def events(self, id, until="Finished", after=0):
        with self.stream(id, after) as events:
            return take(events, until)


def events_in(lines):
    id = None
    for line in lines:
        if line.startswith("id: "):
            id = int(line[4:])
        elif line.startswith("data: ") and id:
            yield json.loads(line[6:]) | {"id": id}
            id = None


def take(events, until):
    """Up to and with the first event of that type."""
    taken = []
    for event in events:
        taken.append(event)
        if event["type"] == until:
            return taken
    raise AssertionError(f"The stream ended with no {until}: {taken}")

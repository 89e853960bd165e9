"""A real PostgreSQL, and the real service and workers, for tests of jobs."""

import glob
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import psycopg

from harness import git, wait_until

TOKEN = "dummy-token-0123456789"
ENDED = ("done", "failed", "cancelled")


class Postgres:
    """On a free port of loopback. It refuses to run as root, so root runs it as nobody."""

    programs = max(glob.glob("/usr/lib/postgresql/*/bin"), default=None)

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self.account = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        if self.account:
            shutil.chown(self.folder, "nobody")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._run("initdb", "--auth=trust", "--username=jobs", "--no-sync", "--encoding=UTF8")

    def _run(self, program, *arguments, check=True):
        subprocess.run(
            [f"{self.programs}/{program}", "-D", self.folder / "data", *arguments],
            cwd=self.folder,
            env={"HOME": str(self.folder), "PATH": os.defpath},
            stdout=subprocess.DEVNULL,
            check=check,
            **self.account,
        )

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", options)
        return self

    def stop(self, check=True):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate", check=check)

    def remove(self):
        self.stop(check=False)
        shutil.rmtree(self.folder)

    def new_database(self, encoding="UTF8"):
        """Gives its URL."""
        name, server = f"jobs_{uuid.uuid4().hex}", f"postgresql://jobs@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}")
        return f"{server}/{name}"


class Process:
    """A command that has printed its first line, and so is ready."""

    def __init__(self, cli, entry, flags):
        start = f"from minikit.fronts.web.command import {entry}; {entry}()"
        self.errors = cli.home / f"{entry}-{uuid.uuid4().hex}.log"
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, *map(str, flags)],
                cwd=cli.project,
                env={"MINI_AGENT_TOKEN": TOKEN} | cli.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.first_line = self.process.stdout.readline().strip()

    def send(self, number):
        self.process.send_signal(number)

    def freeze(self):
        self.send(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def stop(self, how=signal.SIGTERM):
        """Gives the exit code."""
        self.send(how)
        self.send(signal.SIGCONT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self.process.stdout.close()

    def kill(self):
        self.stop(signal.SIGKILL)


class JobSystem:
    """Services and workers on one database and data folder. `http` reaches the latest service."""

    def __init__(self, cli, database=None, lease_seconds=2):
        self.cli = cli
        self.database = database
        self.data = cli.home / "data"
        self.flags = ["--data", self.data, "--lease-seconds", lease_seconds]
        self.flags += ["--database", database] if database else []
        self.processes = []
        self.http = None

    def _start(self, entry, flags):
        process = Process(self.cli, entry, [*self.flags, *flags])
        self.processes.append(process)
        assert process.first_line, process.errors.read_text()
        return process

    def serve(self, *flags):
        service = self._start("main", ["--port", 0, *flags])
        self.url = f"http://127.0.0.1:{urlsplit(service.first_line).port}"
        self.use_token(TOKEN)
        assert self.http.get("/readyz").status_code == 200
        return service

    def worker(self, *flags):
        return self._start("worker_main", flags)

    def use_token(self, token):
        if self.http:
            self.http.close()
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def close(self):
        if self.http:
            self.http.close()
        for process in self.processes:
            process.kill()
        for process in self.processes:
            assert "Traceback" not in process.errors.read_text(), process.errors.read_text()

    def submit(self, prompt=None, **body):
        response = self.http.post("/api/jobs", json=body | ({"prompt": prompt} if prompt else {}))
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def get(self, id, route=""):
        return self.http.get(f"/api/jobs/{id}/{route}".rstrip("/"))

    def post(self, id, route, **body):
        return self.http.post(f"/api/jobs/{id}/{route}", json=body)

    def state(self, id):
        return self.get(id).json()

    def wait(self, id, status):
        """The job, once it has that status. Any other end is a failure."""
        wait_until(lambda: self.state(id)["status"] in (status, *ENDED), pause=0.05)
        job = self.state(id)
        assert job["status"] == status, job
        return job

    def events(self, id, after=0, query=""):
        """All of them, so it waits for the job's end."""
        headers = {"Last-Event-ID": str(after)}
        lines = self.http.get(f"/api/jobs/{id}/events{query}", headers=headers).text.splitlines()
        return [
            json.loads(data.removeprefix("data: ")) | {"id": int(line[4:])}
            for line, data in pairwise(lines)
            if line.startswith("id: ")
        ]

    def copy_of(self, id):
        return self.data / "jobs" / id / "project"

    def apply(self, id):
        """Apply its patch to the project."""
        patch = self.get(id, "patch")
        assert patch.status_code == 200, patch.text
        git(self.cli.project, "apply", feed=patch.content)

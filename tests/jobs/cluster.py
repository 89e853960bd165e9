"""PostgreSQL, the service and its workers, as hosts on a network of their own.

Everything is inside the namespaces that `isolate` makes. No packet can leave them, and the kernel
ends every process in them when the first one ends.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

HUB = "10.77.0.1"  # the bridge's own address, where the database and the model listen
DATABASE = f"postgresql://agent@{HUB}/postgres"
TOKEN = "dummy-token-0123456789"
FINAL = ("done", "failed", "cancelled")


def isolate():
    """Starts this program again in new namespaces, unless it is in them already."""
    if os.environ.get("IN_CLUSTER") != "1" or os.getpid() != 1:
        spaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        kept = {name: os.environ[name] for name in ("PYTHONPATH", "TMPDIR") if name in os.environ}
        path = os.environ["PATH"] + ":/usr/sbin:/sbin"
        environ = kept | {"PATH": path, "LANG": "C.UTF-8", "IN_CLUSTER": "1"}
        os.execvpe("unshare", ["unshare", *spaces, sys.executable, *sys.argv], environ)
    run("mount", "-t", "tmpfs", "tmpfs", "/run")  # where `ip netns` keeps its names
    ip("link set lo up")
    ip("link add hub address 02:00:00:00:00:01 type bridge")
    ip(f"address add {HUB}/24 dev hub")
    ip("link set hub up")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def ip(words):
    run("ip", *words.split())


def wait_for(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.05)
    return found


def postgres_folder():
    """Debian keeps the server's programs off PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, scratch):
        self.folder = scratch / "postgres"
        self.log = scratch / "postgres.log"
        self._run("initdb", "--username=agent", "--auth=trust", "--encoding=UTF8", "--no-sync")
        (self.folder / "pg_hba.conf").write_text("host all all samenet trust\n")
        with (self.folder / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '{HUB}'\nunix_socket_directories = ''\n")
            settings.write("dynamic_shared_memory_type = mmap\n")

    def start(self):
        self._run("pg_ctl", "start", "--log", self.log)

    def crash(self):
        """With no checkpoint, so the next start recovers from the log."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        not_root = ["unshare", "--map-user=1", "--map-group=1"]  # it refuses to run as root
        run(*not_root, postgres_folder() / program, "-D", self.folder, *arguments, cwd="/")


class Host:
    """One of our commands, in a network namespace that is joined to the bridge."""

    def __init__(self, cluster, name, entry, flags):
        start = f"from minikit.fronts.web.command import {entry}; {entry}()"
        self.cluster, self.name = cluster, name
        self.address = f"10.77.0.{len(cluster.hosts) + 2}"
        self.command = [sys.executable, "-P", "-c", start, *map(str, flags)]
        self.log = cluster.scratch / f"{name}.log"
        cluster.hosts[name] = self
        ip(f"netns add {name}")
        ip(f"link add {name} type veth peer name eth0 netns {name}")
        ip(f"link set {name} master hub up")
        ip(f"-n {name} address add {self.address}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")
        ip(f"-n {name} link set lo up")

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                ["nsenter", f"--net=/run/netns/{self.name}", *self.command],
                cwd=self.cluster.project,
                env=self.cluster.environ | {"HOST_NAME": self.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def cut_off(self):
        """Its link stays up, so packets vanish and neither end is told."""
        ip(f"link set {self.name} nomaster")

    def reconnect(self):
        ip(f"link set {self.name} master hub")


class Cluster:
    """A git project, a database, and a service that runs no job itself. Add the workers."""

    def __init__(self, scratch, model, lease, *flags):
        self.scratch, self.hosts = scratch, {}
        self.project = scratch / "project"
        self.environ = {
            "HOME": str(scratch / "home"),
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "MINI_AGENT_TOKEN": TOKEN,
            "MINI_AGENT_MODEL": "claude-sonnet-5-5",
            "MINI_AGENT_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": "sk-dummy-key-0123456789",
        }
        self.flags = ["--database", DATABASE, "--data", scratch / "data"]
        self.flags += ["--lease-seconds", lease, *flags]
        (scratch / "home").mkdir()
        self._make_project()
        self.postgres = Postgres(scratch)
        self.postgres.start()
        own = ["--host", "10.77.0.2", "--workers", 0, "--max-queued", 10_000]
        self.service = Host(self, "service", "main", self.flags + own).start()
        self.http = httpx2.Client(
            base_url=f"http://{self.service.address}:8010",
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=3,
            trust_env=False,
        )

    def _make_project(self):
        self.project.mkdir()
        (self.project / "notes.txt").write_text("start\n")
        self.git("init")
        self.git("add", ".")
        self.git("-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "One")

    def git(self, *arguments, **options):
        return run("git", *arguments, cwd=self.project, env=self.environ, **options)

    def add_worker(self, slots=1):
        name = f"worker{len(self.hosts)}"
        return Host(self, name, "worker_main", [*self.flags, "--workers", slots]).start()

    def request(self, method, path, **options):
        """Tries again while the service or its database is away, as a client should."""

        def answered():
            with contextlib.suppress(httpx2.TransportError):
                response = self.http.request(method, path, **options)
                if response.status_code != 503:
                    return response
            return None

        response = wait_for(answered, f"an answer to {method} {path}")
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response

    def submit(self, prompt):
        key = {"Idempotency-Key": prompt}
        return self.request("POST", "/api/jobs", json={"prompt": prompt}, headers=key).json()["id"]

    def finished(self, id):
        def final():
            job = self.request("GET", f"/api/jobs/{id}").json()
            return job if job["status"] in FINAL else None

        return wait_for(final, f"the end of job {id}")


@contextlib.contextmanager
def scratch_folder():
    """Removed afterwards. If anything fails, the end of each log is shown first."""
    with tempfile.TemporaryDirectory(prefix="cluster-") as name:
        try:
            yield Path(name).resolve()
        except Exception:
            for log in sorted(Path(name).glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-4000:]}", file=sys.stderr)
            raise
        finally:
            end_the_others()


def end_the_others():
    """Every other process of this PID namespace, all of which this one started."""
    assert os.getpid() == 1
    while others := [int(path.name) for path in Path("/proc").glob("[0-9]*") if path.name != "1"]:
        for pid in others:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)

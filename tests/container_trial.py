"""Runs jobs in a built image. scripts/check-container starts this in namespaces of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import yaml

from scripted import Call, Say, ScriptedModel

TOKEN, PASSWORD = "a-dummy-token-for-the-trial", "a-dummy-password"
USER_ID = 1000
AS_USER = [
    *("setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups"),
    *("--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"),
]
PROGRAMS = "git --version && rg --version && bwrap --version"


def output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True).strip()


@contextmanager
def running(*command: object, **options) -> Iterator[None]:
    with subprocess.Popen(
        [str(word) for word in command], start_new_session=True, **options
    ) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGTERM)  # bubblewrap passes on no signal


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.5)


def succeeds(*command: object) -> bool:
    return subprocess.run([str(word) for word in command], capture_output=True).returncode == 0


def api(path: str, body: object = None) -> str:
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = Request(f"http://127.0.0.1:8010/api/{path}", data, headers)
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return response.read().decode()


def own_folder(path: Path) -> Path:
    path.mkdir()
    os.chown(path, USER_ID, USER_ID)
    return path


class Trial:
    def __init__(self, image: str, work: Path, model: ScriptedModel) -> None:
        self.work, self.model = work, model
        self.config = json.loads(output("buildah", "inspect", image))["Docker"]["config"]
        self.container = output("buildah", "from", "--pull-never", image)
        self.health_check = self.config["Healthcheck"]["Test"][1:]
        self.project, self.data = own_folder(work / "project"), own_folder(work / "data")
        self.variables = [
            *self.config["Env"],
            "HOME=/home/agent",
            "ANTHROPIC_API_KEY=dummy",
            f"ANTHROPIC_BASE_URL={model.url}",
            f"MINI_AGENT_TOKEN={TOKEN}",
            f"PGPASSWORD={PASSWORD}",
        ]
        make_project = (
            "echo old > a.txt && git init -qb main && git add . && "
            "git -c user.name=Ann -c user.email=ann@example.com commit -qm Start"
        )
        output(*self.in_chroot("sh", "-c", make_project))

    def in_chroot(self, *command: str) -> list[object]:
        return [
            *("buildah", "run", "--isolation=chroot", f"--volume={self.project}:/project"),
            *(f"--volume={self.data}:/data", self.container, "--"),
            *("env", "-i", *self.variables, *command),
        ]

    def as_composed(self, service: str) -> list[object]:
        """With a real root and no seccomp filter, as compose.yaml asks of an engine."""
        with_defaults = re.sub(r"\$\{\w+:-(.*?)}", r"\1", Path("compose.yaml").read_text())
        described = yaml.safe_load(with_defaults)["services"][service]
        has_project = any(volume.endswith(":/project") for volume in described["volumes"])
        return [
            *("bwrap", "--bind", output("buildah", "mount", self.container)),
            *("/", "--dev", "/dev", "--bind", "/proc", "/proc", "--bind", self.data, "/data"),
            *("--bind", own_folder(self.work / service), "/home/agent"),
            *(("--bind", self.project, "/project") if has_project else ()),
            *("--chdir", "/project", "env", "-i", *self.variables, *AS_USER),
            *(word.replace("@database/", "@127.0.0.1/") for word in described["command"]),
        ]

    def is_healthy(self) -> bool:
        return succeeds(*self.in_chroot(*self.health_check))

    def job(self, *commands: str) -> tuple[list[str], str]:
        """What each command gave the model, and the patch."""
        self.model.script(*(Say(Call("Bash", command=line)) for line in commands), "Done.")
        path = "jobs/" + json.loads(api("jobs", {"prompt": "Change a.txt"}))["id"]
        wait_for("the job", lambda: json.loads(api(path))["status"] not in ("queued", "running"))
        assert json.loads(api(path))["status"] == "done", api(path)
        assert (self.project / "a.txt").read_text() == "old\n"
        results = [request.results[-1].text for request in self.model.requests[-len(commands) :]]
        return results, api(f"{path}/patch")


def with_no_namespaces(trial: Trial) -> None:
    """The kernel gives a chroot no user namespace, so this is like Docker's defaults."""
    assert output(*trial.in_chroot("id", "-u")) == str(USER_ID)
    output(*trial.in_chroot("sh", "-c", PROGRAMS))
    assert not trial.is_healthy()
    with running(*trial.in_chroot(*trial.config["Cmd"])):
        wait_for("the health check", trial.is_healthy)
        results, patch = trial.job(
            """python3 -c 'print("new", file=open("a.txt", "w"))'""",
            """python3 -c 'open("/da" "ta/outside", "w")'""",
        )
    assert "+new" in patch, (results, patch)
    assert "Permission denied" in results[1] and not (trial.data / "outside").exists(), results
    print("buildah run, SQLite: commands ran under Landlock alone.")


@contextmanager
def postgresql(work: Path) -> Iterator[None]:
    programs, folder = Path(output("pg_config", "--bindir")), own_folder(work / "database")
    shutil.chown(folder, "nobody")
    (work / "password").write_text(PASSWORD)
    options = {"user": "nobody", "cwd": folder, "env": {"PGPASSWORD": PASSWORD}}
    initdb = [programs / "initdb", "-NU", "agent", "-E", "UTF8", "-A", "scram-sha-256"]
    subprocess.run(
        [*initdb, "--pwfile=../password", "."], check=True, stdout=subprocess.DEVNULL, **options
    )
    with running(programs / "postgres", "-D", ".", "-k", "", "-h", "127.0.0.1", **options):
        wait_for("PostgreSQL", lambda: succeeds(programs / "pg_isready", "-h", "127.0.0.1"))
        createdb = [programs / "createdb", "-h", "127.0.0.1", "-U", "agent", "jobs"]
        subprocess.run(createdb, check=True, **options)
        yield


def as_composed(trial: Trial) -> None:
    with ExitStack() as stack:
        stack.enter_context(postgresql(trial.work))
        stack.enter_context(running(*trial.as_composed("service")))
        wait_for("the health check", trial.is_healthy)
        stack.enter_context(running(*trial.as_composed("worker")))
        results, patch = trial.job(
            """python3 -c 'print("new", file=open("a.txt", "w"))'""",
            """python3 -c 'open("/da" "ta/outside", "w")'""",
            """python3 -c 'print(open("/proc/1/cmdline").read(99))'""",
        )
    assert "+new" in patch, (results, patch)
    assert not (trial.data / "outside").exists()
    assert "# mini-agent" in results[2], f"PID 1 is not the sandbox's supervisor: {results[2]}"
    print("compose.yaml's commands, PostgreSQL: commands ran in the sandbox, with no rule.")


def main(image: str) -> None:
    output("ip", "link", "set", "lo", "up")
    with tempfile.TemporaryDirectory() as work, ScriptedModel() as model:
        os.chmod(work, 0o755)
        trial = Trial(image, Path(work), model)
        with_no_namespaces(trial)
        wait_for("the service to stop", lambda: not trial.is_healthy())
        as_composed(trial)


if __name__ == "__main__":
    main(sys.argv[1])

"""Fixtures for every test. None of them sees the real home, keys or proxies."""

import asyncio
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from minikit.workspace.shell.shell import Shell
from scripted import ScriptedModel

IN_CI = os.environ.get("CI") == "true"  # read now: the tests' own environment is cleared

pytest.register_assert_rewrite("harness")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    folder = os.path.dirname(sys.executable)
    parser.addoption("--installed", default=folder, help="the folder that holds mini-agent")
    parser.addoption("--no-namespaces", action="store_true", help="this machine has them off")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A scratch home, and an environment that holds little else."""
    folder = tmp_path_factory.mktemp("home").resolve()
    for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("LANG", "C.UTF-8")
    return folder


@pytest.fixture
def project(tmp_path):
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def cli(model, project, home, request):
    from harness import Cli

    cli = Cli(model, project, home, request.config.getoption("installed"))
    if request.node.get_closest_marker("bypass"):
        cli.env["MINI_AGENT_PERMISSION_MODE"] = "bypassPermissions"
    return cli


@pytest.fixture
def sandbox_works(project, tmp_path_factory):
    """Skips the test, or in CI fails it, unless the back end of that name works here."""

    async def probe(name):
        own = {"MINI_AGENT_SANDBOX_BACKEND": name, "HOME": str(tmp_path_factory.mktemp("probe"))}
        shell = Shell(project, os.environ | own)
        try:
            return await shell.sandbox()
        finally:
            await shell.close()

    def require(name):
        if asyncio.run(probe(name)) != name:
            (pytest.fail if IN_CI else pytest.skip)(f"{name} does not work on this machine")
        return name

    return require


@pytest.fixture
def receiver(cli):
    """Where the traces of `cli`'s agents go."""
    from receiver import Receiver

    with Receiver() as receiver:
        cli.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        yield receiver


@pytest.fixture
def sandbox(sandbox_works, request):
    return sandbox_works("landlock" if request.config.getoption("no_namespaces") else "bubblewrap")

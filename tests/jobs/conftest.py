"""Starts the real commands on a real database, against the scripted model."""

import os

import pytest
from job_system import JobSystem, Postgres

IN_CI = os.environ.get("CI") == "true"


@pytest.fixture(scope="session")
def postgres():
    if not Postgres.programs:
        (pytest.fail if IN_CI else pytest.skip)("PostgreSQL is not installed")
    server = Postgres()
    try:
        yield server.start()
    finally:
        server.remove()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """The value of --database: None, and then the URL of an empty PostgreSQL database."""
    if request.param == "sqlite":
        return None
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def system(cli, database):
    """A `JobSystem` with nothing started yet. All that it starts is killed when the test ends."""
    system = JobSystem(cli, database)
    yield system
    system.close()

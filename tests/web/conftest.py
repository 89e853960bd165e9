"""Starts the real service, on a free port of loopback, against the scripted model."""

import pytest
from web_browser import tab as tab
from web_service import Service


@pytest.fixture
def serve(cli):
    """A function from flags to a running `Service`. Each is stopped when the test ends."""
    started = []

    def start(*flags):
        started.append(Service(cli, *flags))
        return started[-1].start()

    yield start
    for service in started:
        service.stop()


@pytest.fixture
def service(serve):
    return serve()

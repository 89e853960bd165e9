"""The real programs, which run only where there is no network to reach."""

from pathlib import Path

import pytest

MODULES = Path(__file__).parent / "node_modules"


@pytest.fixture
def modules():
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, (
        "Run these with scripts/test-peers, which makes a network namespace."
    )
    return MODULES

"""The short form of scripts/chaos: each kind of fault once."""

import os
import subprocess
import sys

import pytest
from cluster import postgres_folder

from harness import ROOT

IN_CI = os.environ.get("CI") == "true"  # read now: the tests' own environment is cleared


def can_run():
    probe = "unshare --map-root-user --net ip link add type veth"
    return (
        postgres_folder() and subprocess.run(probe, shell=True, capture_output=True).returncode == 0
    )


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_no_job_is_lost_no_command_runs_twice_and_every_patch_applies(tmp_path):
    if not can_run():
        (pytest.fail if IN_CI else pytest.skip)("needs PostgreSQL and network namespaces")
    done = subprocess.run(
        [sys.executable, ROOT / "tests/jobs/chaos.py", "--jobs", "12", "--seed", "1"],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No job was lost" in done.stdout

"""The routes of jobs, on both databases."""

import pytest

from harness import wait_until
from scripted import Call

pytestmark = pytest.mark.slow


def test_a_job_runs_in_a_copy_and_can_be_followed_applied_and_cancelled(system, model, project):
    system.serve()
    model.script(Call("Bash", command="echo made > made.txt; git status -s"), "It is **made**.")
    id = system.submit("Make a file")
    events = system.events(id, query="?html=1")
    job = system.wait(id, "done")

    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["outcome"] == job["outcome"]
    assert any("<strong>made" in event.get("html", "") for event in events)
    assert system.events(id, after=len(events) - 1) == events[-1:]
    assert "?? made.txt" in model.requests[-1].results[-1].text
    assert job["outcome"]["changes"]["added"] == ["made.txt"]
    assert "Make a file" in system.get(id, "report").text
    [row] = system.http.get("/api/jobs").json()["jobs"]
    names = ("id", "title", "status", "created", "attempts", "reason")
    assert row == {name: job[name] for name in names}
    assert list(project.iterdir()) == []
    system.apply(id)
    assert (project / "made.txt").read_text() == "made\n"

    model.script(Call("Bash", command="echo half > half.txt; sleep 100"))
    id = system.submit("Take long")
    wait_until((system.copy_of(id) / "half.txt").exists)
    assert system.get(id, "patch").json()["error"]["code"] == "not_finished"
    assert system.post(id, "cancel").status_code == 200
    assert system.wait(id, "cancelled")["outcome"]["changes"]["added"] == ["half.txt"]


def test_keys_a_full_queue_and_bad_requests(system, model):
    system.serve("--workers", 0, "--max-queued", 1)

    def post(body, key="one"):
        return system.http.post("/api/jobs", json=body, headers={"Idempotency-Key": key})

    first = post({"prompt": "Odd \0 text"})
    assert (first.status_code, first.json()["status"]) == (202, "queued")
    assert post({"prompt": "Odd \0 text"}).json() == first.json()
    assert post({"prompt": "Other"}).status_code == 409
    full = post({"prompt": "Other"}, key="two")
    assert (full.status_code, full.headers["Retry-After"]) == (429, "5")
    for body in ({}, {"prompt": " "}, {"prompt": "x", "max_turns": 0}, {"prompt": "x", "y": 1}):
        assert post(body).json()["error"]["code"] == "invalid_request"
    assert system.get("%00").status_code == 404

    id = first.json()["id"]
    assert system.post(id, "cancel").json()["status"] == "cancelled"
    assert system.get(id, "patch").content == b""
    model.script("Done.")
    second = system.submit("Now there is room")
    system.worker()
    system.wait(second, "done")
    assert len(model.requests) == 1

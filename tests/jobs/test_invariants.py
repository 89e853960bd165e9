"""What always holds for a job, whatever is killed or frozen, on both databases."""

import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from harness import is_running, wait_until
from scripted import Call, Say

pytestmark = pytest.mark.slow


def freeze(system, process):
    """On SQLite, not in the middle of a write, which would hold up every other process."""
    if system.database:
        return process.freeze()
    with closing(sqlite3.connect(system.data / "jobs/jobs.sqlite", timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        return process.freeze()


def has_lines(path, count=1):
    return lambda: path.exists() and path.read_text().count("\n") >= count


@pytest.mark.bypass
def test_a_job_outlives_its_service_and_worker_with_no_call_repeated(system, model, home):
    """Invariants 1, 2, 3 and 6."""
    service = system.serve("--workers", 0)
    id = system.submit("Work", max_turns=2)
    service.kill()

    log = home / "log"
    model.script(
        Call("Bash", command=f"echo 1 > one.txt; echo $$ >> {log}; exec sleep 100"),
        Call("Bash", command="echo 2 > two.txt"),
    )
    service = system.serve()
    wait_until(has_lines(log))
    assert system.state(id)["outcome"] is None
    assert system.get(id, "patch").status_code == 409
    service.kill()
    wait_until(lambda: not is_running(int(log.read_text())))

    system.serve()
    job = system.wait(id, "failed")
    assert (job["outcome"]["reason"], job["attempts"]) == ("max_turns", 2)
    assert len(model.requests) == 2
    assert "unknown" in model.requests[1].results[0].text
    assert log.read_text().count("\n") == 1
    assert job["outcome"]["changes"]["added"] == ["one.txt", "two.txt"]
    assert b"+++ b/two.txt" in system.get(id, "patch").content


@pytest.mark.bypass
def test_a_frozen_worker_that_wakes_starts_no_call_and_stores_nothing(system, model, home):
    """Invariants 2 and 6. One job is frozen in a request, and the other in a command."""
    system.serve("--workers", 0)
    old, thaw, go = system.worker(), threading.Event(), home / "go"
    model.script(Say(Call("Bash", command=f"touch {home}/stale"), pause=thaw))
    asking = system.submit("One")
    wait_until(lambda: model.requests)
    late = f"touch {home}/began; until [ -e {go} ]; do sleep .05; done; echo > late.txt"
    model.script(Call("Bash", command=f"{late}; touch {home}/ended"))
    running = system.submit("Two")
    wait_until((home / "began").exists)
    freeze(system, old)

    model.fallback = lambda _: "From the new worker."
    system.worker()
    before = [(system.wait(id, "done"), system.events(id)) for id in (asking, running)]
    thaw.set()
    go.touch()
    wait_until((home / "ended").exists)
    old.send(signal.SIGCONT)
    assert old.stop() == 0

    assert [(system.state(id), system.events(id)) for id in (asking, running)] == before
    assert not (home / "stale").exists()
    assert not (system.copy_of(running) / "late.txt").exists()
    assert len(model.requests) == 4


@pytest.mark.bypass
def test_attempts_and_seconds_are_bounded(system, model):
    """Invariant 4."""
    system.serve("--workers", 0)
    workers = {system.worker("--workers", 1) for _ in range(3)}
    model.script(Call("Bash", command="sleep 100"))
    slow = system.submit("Outlast the lease", max_seconds=3)
    job = system.wait(slow, "failed")
    assert (job["outcome"]["reason"], job["attempts"]) == ("max_seconds", 1)

    pids = " ".join(str(worker.process.pid) for worker in workers)
    kill_own_worker = (
        f'p=$$; until echo " {pids} " | grep -q " $p "; do p=$(ps -o ppid= -p $p | tr -d " "); '
        '[ "$p" -gt 1 ] || exit; done; echo >> tries; kill -9 $p'
    )
    model.fallback = lambda _: Call("Bash", command=kill_own_worker)
    job = system.wait(system.submit("Be deadly"), "failed")
    assert (job["outcome"]["reason"], job["attempts"]) == ("max_attempts", 3)
    assert b"+\n+\n+\n" in system.get(job["id"], "patch").content


def test_a_waiting_job_holds_no_worker_and_acts_once_on_an_answer(system, model, home):
    """Invariant 5."""
    flags, log = ("--workers", 1, "--permission-mode", "manual"), home / "log"
    service = system.serve(*flags)
    calls = [Call("Bash", command=f"echo {word} >> {log}") for word in ("yes", "no")]
    model.script(Say(*calls), "The other job.", "Done.")
    id = system.submit("Ask me", attended=True)
    [question] = system.wait(id, "waiting")["questions"]
    system.wait(system.submit("Meanwhile"), "done")
    service.kill()

    system.serve(*flags)
    assert system.wait(id, "waiting")["questions"] == [question]
    answers = [system.post(id, "answers", question_id=question["id"], approved=True) for _ in "12"]
    assert [answer.status_code for answer in answers] == [200, 409]
    [second] = system.wait(id, "waiting")["questions"]
    system.post(id, "answers", question_id=second["id"], approved=False)
    system.wait(id, "done")
    assert log.read_text() == "yes\n"
    told = [event["type"] for event in system.events(id)]
    assert [told.count(kind) for kind in ("Asked", "Answered", "Finished")] == [2, 2, 1]

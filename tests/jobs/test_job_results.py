"""What a job tests, what it tells of its work, and what can be done with it at its end."""

import re
import subprocess
import sys
import threading

import pytest

from harness import wait_until
from scripted import Call, Say

pytestmark = pytest.mark.slow

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def bash(command):
    return Call("Bash", command=command)


def answer(system, id, **body):
    [question] = system.wait(id, "waiting")["questions"]
    assert system.post(id, "answers", question_id=question["id"], approved=True, **body).is_success


@on_sqlite
def test_an_editable_install_means_the_copy(system, cli, model, project, sandbox_works):
    sandbox_works("bubblewrap")
    cli.write("src/shop.py", "PRICE = 1\n")
    cli.write("check.py", "import shop\nassert shop.PRICE == 1, 'wrong price'\n")
    cli.write(".gitignore", ".venv\n")
    venv = [sys.executable, "-m", "venv", "--without-pip", project / ".venv"]
    subprocess.run(venv, env=cli.env, check=True)
    [packages] = project.glob(".venv/lib/*/site-packages")
    (packages / "shop.pth").write_text(f"{project}/src\n")
    system.serve()
    check, spoil = ".venv/bin/python check.py", bash("echo 'PRICE = 22' > src/shop.py")

    model.script(spoil, bash(check), "Done.")
    changes = system.wait(system.submit("Break it"), "done")["outcome"]["changes"]
    assert "wrong price" in cli.results[-1]
    assert (changes["modified"], changes["left_out"]) == (["src/shop.py"], [])

    model.script(spoil, "Done.", bash("echo 'PRICE = 0 + 1' > src/shop.py"), "Mended.")
    id = system.submit(workflow=[{"name": "work", "check": check}], input="Break it")
    checks = [step for step in system.wait(id, "done")["steps"] if step["type"] == "StepChecked"]
    assert [check["passed"] for check in checks] == [False, True]
    assert "wrong price" in checks[0]["detail"]
    assert (project / "src/shop.py").read_text() == "PRICE = 1\n"


def test_the_whole_of_a_workflow_is_told_once_and_can_be_deleted(system, model):
    system.serve("--permission-mode", "manual", "--allowedTools", "Bash(test:*)")
    steps = [
        {"name": "draft", "check": "test -e made", "routes": {"polish": "More", "END": "Enough"}},
        {"name": "polish", "prompt": "Polish it", "approval": True},
    ]
    write, route = Call("Write", file_path="made", content=""), Call("Route", step="polish")
    model.script("First try.", write, "Second try.", route, "Polished.")
    id = system.submit(workflow=steps, input="Write a note", attended=True)
    answer(system, id)
    assert system.wait(id, "waiting")["steps"][-1]["step"] == "polish"
    assert system.http.delete(f"/api/jobs/{id}").status_code == 409
    answer(system, id, feedback="My <words>.")
    job = system.wait(id, "done")

    told = [event for event in system.events(id) if event["type"].startswith("Step")]
    assert [event["summary"] for event in told] == [step["summary"] for step in job["steps"]]
    kinds = "Started Checked Checked Finished Started Reviewed Finished"
    assert [event["type"].removeprefix("Step") for event in told] == kinds.split()
    assert (told[3]["next"], told[3]["decided_by"]) == ("polish", "model")
    assert job["outcome"]["text"] == "My <words>."
    costs = [event["outcome"]["cost_usd"] for event in told if "outcome" in event]
    assert job["cost_usd"] == job["outcome"]["cost_usd"] == pytest.approx(sum(costs))

    report = system.get(id, "report").text
    story = [
        "step: draft",
        "First try",
        "check failed",
        "Second try",
        "check passed",
        "model chose",
    ]
    story += ["step: polish", "Polished", "edited and approved", "Result", "My &lt;words"]
    assert re.search(".*".join(story), report, re.DOTALL)
    assert 'class="bad"' not in report
    assert "5 requests in all" in report and f"${job['cost_usd']:.4f}" in report

    assert system.http.delete(f"/api/jobs/{id}").status_code == 204
    assert system.get(id).status_code == 404 and not system.copy_of(id).parent.exists()


@on_sqlite
@pytest.mark.parametrize("work", [{"prompt": "Go"}, {"workflow": [{"name": "a"}], "input": "Go"}])
def test_a_job_at_a_limit_is_continued_with_as_much_again(system, model, work):
    system.serve("--max-turns", 2)
    model.script(*(bash(f"echo {number} >> log") for number in range(5)), "Done.")
    id = system.submit(**work)
    for requests in (2, 4):
        job = system.wait(id, "failed")
        assert (job["reason"], len(model.requests)) == ("max_turns", requests)
        assert "Resume" not in job["outcome"]["text"]
        assert system.post(id, "continue").is_success
    assert system.wait(id, "done")["outcome"]["text"] == "Done."
    assert "+0\n+1\n+2\n+3\n+4\n" in system.get(id, "patch").text
    assert system.post(id, "continue").json()["error"]["code"] == "cannot_continue"


@on_sqlite
@pytest.mark.parametrize(
    "limit", [{"max_turns": 1}, {"max_budget_usd": 1e-9}, {"max_input_tokens": 1}]
)
def test_each_limit_of_a_request_counts_afresh(system, model, limit):
    system.serve()
    model.script(bash("echo once >> log"), "Done.")
    id = system.submit("Go", **limit)
    assert system.wait(id, "failed")["can_continue"]
    system.post(id, "continue")
    assert system.wait(id, "done")["outcome"]["text"] == "Done."
    assert (system.copy_of(id) / "log").read_text() == "once\n"


@on_sqlite
def test_always_holds_for_all_of_the_job_and_is_saved_nowhere(system, model):
    system.serve("--permission-mode", "manual")
    first, second = bash("touch first"), bash("touch second")
    model.script(first, second, "One.", first, second, "Two.", first)
    steps = [{"name": "one"}, {"name": "two", "agent_id": "other"}]
    id = system.submit(workflow=steps, input="Go", attended=True)
    answer(system, id, always=True)
    answer(system, id, always=True)
    assert system.wait(id, "done")["outcome"]["changes"]["added"] == ["first", "second"]
    assert not (system.copy_of(id) / ".claude").exists()
    system.wait(system.submit("Another job", attended=True), "waiting")


@on_sqlite
def test_a_busy_service_stops_with_no_traceback(system, model):
    service = system.serve("--workers", 1)
    model.script(Say("Held", pause=threading.Event()))
    id = system.submit("Work")
    system.submit("Wait for a worker")
    wait_until(lambda: model.requests)
    with system.http.stream("GET", f"/api/jobs/{id}/events"):
        assert service.stop() == 0
    assert not re.search("Traceback|ERROR", service.errors.read_text()), service.errors.read_text()

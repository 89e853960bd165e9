"""A trace follows a job from one process to another."""

import pytest

from receiver import PARENT, TRACE, TRACEPARENT
from scripted import Fault

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("database", [None])
def test_a_workers_spans_lie_under_the_submission(system, cli, model, receiver):
    cli.env["OTEL_BSP_SCHEDULE_DELAY"] = "600000"  # so that only stopping sends them
    model.script(Fault(400, "private"))
    processes = [system.serve("--otel", "--workers", 0), system.worker("--otel")]
    system.http.headers["traceparent"] = TRACEPARENT
    id = system.submit("private")
    system.wait(id, "failed")
    assert [process.stop() for process in processes] == [0, 0]

    submission, attempt = receiver.named("submit_job"), receiver.named("run_job")
    assert submission.parent == PARENT and {span.trace for span in receiver.spans} == {TRACE}
    assert receiver.under(submission) == ["run_job"]
    assert receiver.under(attempt) == ["invoke_agent main"]
    assert attempt.attributes["mini_agent.job.id"] == id
    assert attempt.attributes["error.type"] == "model_error"
    assert b"private" not in receiver.raw

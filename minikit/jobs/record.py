"""A job's row in the database, and every change that it can go through.

queued -> running -> done, failed or cancelled
                  -> waiting -> queued     for an answer
                  -> queued                when its worker stops, or loses the lease
failed -> queued                           when it is continued after a limit
"""

import json
from dataclasses import asdict
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from typedefs import Answer, Answered, Json, Notice, Spending

Status = Literal["queued", "running", "waiting", "done", "failed", "cancelled"]

SPENDING = TypeAdapter(Spending)
# After these, a workflow's checkpoint would only lead to the same end again.
FINAL_LIMITS = ("max_steps", "max_handoffs")


class Declined(Exception):
    """The job's state does not allow it. `code` is for programs."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class JsonText(sa.TypeDecorator[Any]):
    """It is ASCII text, since PostgreSQL's own types refuse a NUL and half a surrogate."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return json.dumps(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


class Table(DeclarativeBase):
    pass


class JobEvent(Table):
    __tablename__ = "mini_agent_job_events"

    job: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)  # from 1
    data: Mapped[str]


class Job(Table):
    """Change it only inside `Jobs.change`. A JSON value is stored only if it is replaced whole."""

    __tablename__ = "mini_agent_jobs"
    __table_args__ = (sa.UniqueConstraint("owner", "key"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    key: Mapped[str | None]  # a digest of the Idempotency-Key
    title: Mapped[str] = mapped_column(JsonText)
    request: Mapped[Json] = mapped_column(JsonText)  # the body that was submitted
    options: Mapped[Json] = mapped_column(JsonText)  # limits, confinement and trace, for any worker
    status: Mapped[Status] = mapped_column(sa.Text, index=True)
    created: Mapped[float] = mapped_column(sa.Double)
    ended: Mapped[float | None] = mapped_column(sa.Double, index=True)
    deliveries: Mapped[int] = mapped_column(default=1)  # the times that it has been queued
    attempts: Mapped[int] = mapped_column(default=0)  # the times that a worker has taken it
    losses: Mapped[int] = mapped_column(default=0)  # the attempts whose lease lapsed
    holder: Mapped[str | None]  # the attempt that has the lease
    lease_ends: Mapped[float | None] = mapped_column(sa.Double)
    is_cancelled: Mapped[bool] = mapped_column(default=False)  # its worker may have yet to see this
    events: Mapped[int] = mapped_column(default=0)  # how many there are
    progress: Mapped[Json] = mapped_column(JsonText, default=dict)  # for the next attempt
    questions: Mapped[list[Json]] = mapped_column(JsonText, default=list)
    outcome: Mapped[Json | None] = mapped_column(JsonText)
    patch: Mapped[str | None]  # the name of a file in its folder, set with the outcome

    @property
    def delivery(self) -> str:
        """The id of the DBOS workflow that brings it to a worker for its next attempt."""
        return f"{self.id}:{self.deliveries}"

    @property
    def spent(self) -> Spending:
        return SPENDING.validate_python(self.progress.get("spent", {}))

    @property
    def reason(self) -> str | None:
        return self.outcome.get("reason") if self.outcome else None

    @property
    def can_continue(self) -> bool:
        is_at_limit = self.outcome is not None and self.outcome["status"] == "limit"
        return is_at_limit and not self.is_cancelled and self.reason not in FINAL_LIMITS

    def add_event(self, event: Json) -> None:
        session = Session.object_session(self)
        assert session
        self.events += 1
        data = json.dumps(event, separators=(",", ":"))
        session.add(JobEvent(job=self.id, number=self.events, data=data))

    def requeue(self, notice: str = "") -> None:
        self.status, self.holder = "queued", None
        self.deliveries += 1
        if notice:
            self.add_event(Notice(notice).to_json())

    def wait_for(self, question: Json) -> None:
        if self.is_cancelled:  # That happened just now, so the next worker is to end it.
            self.requeue()
        else:
            self.status, self.holder, self.questions = "waiting", None, [question]
            self.add_event({"type": "Asked", "question": question})

    def answer(self, question_id: str, answer: Answer) -> None:
        if not any(question["id"] == question_id for question in self.questions):
            message = "This question is not open. It has been answered or withdrawn."
            raise Declined("question_closed", message)
        answers = self.progress.get("answers", {}) | {question_id: asdict(answer)}
        progress = self.progress | {"answers": answers}
        if answer.approved and answer.always:
            progress["rules"] = [*progress.get("rules", []), *self.questions[0]["rules"]]
        self.progress, self.questions = progress, []
        self.add_event(Answered(question_id, answer).to_json())
        self.requeue()

    def cancel(self) -> None:
        if not self.ended:
            self.is_cancelled = True

    def end(self, now: float, outcome: Json, patch: str) -> None:
        """This is the only way to end, so the outcome, the patch and `Finished` appear together."""
        if outcome["status"] == "done":
            self.status = "done"
        else:
            self.status = "cancelled" if self.is_cancelled else "failed"
        for question in self.questions:
            self.add_event(Answered(question["id"], None).to_json())
        self.ended, self.outcome, self.patch = now, outcome, patch
        self.holder, self.questions = None, []
        self.add_event({"type": "Finished", "outcome": outcome})

    def carry_on(self) -> None:
        if not self.can_continue:
            message = "This job is not at a limit that it can go on from. Submit it again."
            raise Declined("cannot_continue", message)
        self.progress = self.progress | {"spent_when_continued": self.progress["spent"]}
        self.ended = self.outcome = self.patch = None
        self.requeue("The job reached a limit, and was continued.")

"""A job's questions. One with no stored answer ends the attempt, and the next asks it again."""

import hashlib
import json
from contextvars import ContextVar
from dataclasses import replace

from mini_agent import Answer, Notice, Question
from minikit.jobs.lease import Lease

IN_SUBAGENT = ContextVar("in_subagent", default=False)


class Parked(Exception):
    """The job must wait for an answer. The call that is in question has not started."""

    def __init__(self, question: Question) -> None:
        super().__init__(question.text)
        self.question = question


class Questions:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._asked: dict[str, str] = lease.progress.setdefault("asked", {})  # ids, by digest
        self._answers = lease.progress.setdefault("answers", {})  # by id
        self._used: list[str] = []

    async def ask(self, question: Question) -> Answer:
        is_for_a_host = question.kind == "permission" and question.call is None
        if is_for_a_host or IN_SUBAGENT.get() or question.kind in ("retry", "download"):
            # A running command or sub-agent cannot be put away and taken up again.
            text = f"A job cannot wait at this question, so the answer is no: {question.text}"
            self._lease.tell(Notice(text).to_json())
            return Answer(False)
        return await self.stored_answer(question)

    async def stored_answer(self, question: Question) -> Answer:
        """An answer holds only for the very same question, about the very same call."""
        digest = hashlib.sha256(json.dumps(replace(question, id="").to_json()).encode()).hexdigest()
        if answer := self._answers.get(self._asked.get(digest)):
            if question.kind != "trust":  # which every attempt asks again
                self._used.append(digest)
            if question.kind == "plan" and answer["approved"]:
                self._lease.progress["has_plan"] = True
            return Answer(**answer)
        id = self._asked[digest] = f"{digest[:24]}-{self._lease.job.attempts}"
        raise Parked(replace(question, id=id))

    def forget_used(self) -> None:
        """Once the transcript has what came of them, so that a yes is never good for two calls."""
        while self._used:
            self._answers.pop(self._asked.pop(self._used.pop(), None), None)

"""One attempt: a second agent that carries a conversation on, in a copy of the project."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from minikit.common.checks import Verdict
from minikit.common.git import GitError
from minikit.config.settings import Settings
from minikit.host.attempts.ranking import tests_among
from minikit.host.conversation import Conversation
from minikit.host.limits import Budget
from minikit.host.session import Session
from minikit.host.transcript.writer import Transcript
from minikit.prompts import prompt
from minikit.workspace.copies import Copy, PatchChanges, prefix_of
from typedefs import (
    INTERRUPTED,
    Answer,
    Answered,
    Asked,
    Attempt,
    CommandStarted,
    Event,
    FromAttempt,
    Outcome,
    Question,
    RequestStarted,
    RunStarted,
    SetupError,
    StateChanged,
    ToolStarted,
    text_block,
)

MAX_DETAIL_CHARACTERS = 200


class Loop(NamedTuple):
    """What an attempt needs of mini_agent.py, which stands above the host."""

    carry_on: Callable[[Conversation], Awaitable[Outcome]]
    check: Callable[[Conversation, str], Awaitable[Verdict]]


class Runner:
    def __init__(
        self, number: int, main: Conversation, settings: Settings, copy: Copy, kept: Path
    ) -> None:
        """`kept` is the folder for its transcript and its patch."""
        self.copy = copy
        self.outcome = INTERRUPTED
        self.changes = PatchChanges()
        path = kept / f"{uuid.uuid4()}.jsonl"
        self.attempt = Attempt(number, str(settings.model), transcript_path=path)
        self.transcript = Transcript(path, copy.files)  # as it stood when the attempt began
        self._main = main
        self._patch = kept / "change.patch"
        self._settings = replace(
            settings, cwd=copy.files, resume=str(path), transcript_folder=str(kept)
        )
        self._began = time.monotonic()
        self._work: asyncio.Task[Outcome] | None = None
        self._why_stopped = ""

    async def run(self, loop: Loop, budget: Budget) -> Outcome:
        """Whatever goes wrong is the attempt's result. Use `stop`, and never cancel this."""
        self._budget = budget
        try:
            await asyncio.to_thread(self._fork)
            parts = self._main.parts.for_attempt(self._settings, budget, self._hear, self._ask)
            session = Session(parts)
            try:
                await self._try(session, loop)
            finally:
                await session.close()
        except Exception as error:
            self.outcome = Outcome("failed", str(error) or type(error).__name__, reason="error")
        self._conclude()
        return self.outcome

    def stop(self, why: str) -> None:
        if not self._why_stopped:
            self._why_stopped = why
            if self._work:
                self._work.cancel()

    def _fork(self) -> None:
        main = self._main.transcript
        with closing(self.transcript) as own:
            own.fork(main.path)
            own.move_state(main.cwd)
            own.add_note([text_block(prompt("attempts/one_of_several"))])

    async def _stoppable(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        async def attempt() -> Outcome:
            return INTERRUPTED if self._why_stopped else await work()

        self._work = asyncio.create_task(attempt())
        await asyncio.wait([self._work])
        return INTERRUPTED if self._work.cancelled() else self._work.result()

    async def _try(self, session: Session, loop: Loop) -> None:
        conversation, check = session.conversation, self._main.parts.check

        async def work() -> Outcome:
            async with session.running(self._main.parts.run_functions):
                return await loop.carry_on(conversation)

        async def check_again() -> Outcome:
            await asyncio.sleep(1)  # Python's caches tell a file's versions apart by the second
            await asyncio.to_thread(self.copy.restore, tests)
            verdict = await loop.check(conversation, str(check))
            return Outcome("done" if verdict.passed else "failed")

        self._tell(detail="starting")
        try:
            self.outcome = await self._stoppable(work)
        finally:
            await self._write_patch()
        tests = tests_among(self.changes)
        is_doubtful = check and tests and self.outcome.status == "done"
        if is_doubtful and (await self._stoppable(check_again)).status != "done":
            self.attempt = replace(self.attempt, result="changed tests")

    async def _write_patch(self) -> None:
        try:
            prefix = prefix_of(Path(self._settings.alias.original))
            self.changes = await asyncio.to_thread(self.copy.write_patch, self._patch, prefix)
            added, removed = await asyncio.to_thread(self.copy.count_lines)
        except (OSError, GitError) as error:
            raise SetupError(f"No patch could be made: {error}") from error
        self._tell(
            files=len(self.changes.names),
            lines_added=added,
            lines_removed=removed,
            patch_path=self._patch,
        )

    def _conclude(self) -> None:
        outcome, detail = self.outcome, ""
        if outcome.status == "done" and self.attempt.result == "changed tests":
            tests = ", ".join(tests_among(self.changes))
            result, detail = "changed tests", f"It passes only with its changes to {tests}."
        elif outcome.status == "done":
            result = "passed" if self._main.parts.check else "done"
        elif outcome.status == "interrupted":
            result, detail = "stopped", self._why_stopped
        elif (outcome.status, outcome.reason) == ("failed", "check"):
            result = "failed the check"
        else:
            result, detail = "failed", outcome.text.removesuffix(" Resume to go on.")
        self._tell(result=result, detail=detail)

    # --- What the user sees of it ---

    def _tell(self, detail: str = "", **facts: Any) -> None:
        self.attempt = replace(
            self.attempt,
            detail=" ".join(detail.split())[:MAX_DETAIL_CHARACTERS],
            cost_usd=self._budget.ledger.spending.cost_usd,
            seconds=time.monotonic() - self._began,
            **facts,
        )
        self._main.parts.emit(self.attempt)

    def _hear(self, event: Event) -> None:
        match event:
            case RunStarted() | StateChanged() | Asked() | Answered():
                return  # the user hears these from the main agent
            case RequestStarted():
                self._tell("waiting for the model")
            case ToolStarted(call, _, subject):
                self._tell(f"{call.name} {subject.removeprefix(f'{self.copy.files}/')}")
            case CommandStarted(command):
                self._tell(f"$ {command}")
        name = f"attempt {self.attempt.number}"
        self._main.parts.emit(FromAttempt(name.replace(" ", "-"), name, event))

    async def _ask(self, question: Question) -> Answer:
        """No rule is offered, since it would be saved in the copy."""
        parts, text = self._main.parts, f"Attempt {self.attempt.number}: {question.text}"
        async with parts.workspace.approver.one_at_a_time:
            answer = await parts.questions.ask(replace(question, text=text, rules=()))
        return replace(answer, always=False)

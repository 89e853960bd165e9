"""Runs the attempts at one prompt, and makes the winner's work the conversation's own."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from minikit.common.git import GitError
from minikit.common.paths import WORKTREES, claude_home, state_folder
from minikit.common.text import clip
from minikit.host.attempts import after_kill, ranking
from minikit.host.attempts.plan import planned
from minikit.host.attempts.runner import Loop, Runner
from minikit.host.conversation import Conversation
from minikit.host.limits import Budget
from minikit.host.transcript.writer import make_private_folders
from minikit.prompts import prompt
from minikit.workspace.trials import Trials
from typedefs import (
    Attempt,
    Choice,
    Message,
    Notice,
    Outcome,
    Question,
    Replied,
    SetupError,
    TextDelta,
    text_block,
)

T = TypeVar("T")

LEAST_GRACE_SECONDS = 120  # that the others have, once one has finished well
MAX_DIFF_CHARACTERS = 20_000  # of each attempt, in the question
MAX_ANSWER_CHARACTERS = 200
MAX_NAMES_CHARACTERS = 1000


class Contest:
    def __init__(self, conversation: Conversation, loop: Loop, budget: Budget) -> None:
        self._conversation = conversation
        self._parts = conversation.parts
        self._loop = loop
        self._budget = budget
        self._runners: list[Runner] = []
        self._is_out_of_time = False
        self._is_applied = False
        transcript = conversation.transcript
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self._kept = transcript.path.parent / transcript.session_id / "attempts" / name

    async def run(self, best_of: str, deadline: asyncio.Timeout) -> Outcome:
        """It takes the deadline over, so that those who have finished by then are still judged."""
        settings, ends = self._parts.settings, deadline.when()
        deadline.reschedule(None)
        state = state_folder(settings.environ)
        own = (state, claude_home(settings.environ) / "projects", settings.cwd / WORKTREES)
        workspace = self._parts.workspace
        # A confined agent's paths are opened only inside its boundary, so its next start does it.
        store = workspace.tracker.journal.store
        rescue = [] if settings.confine else after_kill.command(store, settings.cwd)
        environ = workspace.permissions.host_environ
        trials = Trials(settings.cwd, state / "attempts", environ, rescue)
        try:
            plans = await planned(self._parts, best_of)
            self._parts.emit(Notice(f"Making {len(plans)} attempts, each in a copy."))
            copies = await trials.make(len(plans), [*map(Path.resolve, own)])
            for number, (plan, copy) in enumerate(zip(plans, copies, strict=True), 1):
                make_private_folders(kept := self._kept / str(number))
                self._runners.append(Runner(number, self._conversation, plan, copy, kept))
            await self._race(ends)
            outcome = await self._judge(trials)
        except (SetupError, OSError, GitError) as error:
            outcome = Outcome.of_failure(SetupError(f"Nothing was applied. {error}"))
        except asyncio.CancelledError:
            self._show_table()
            raise
        finally:
            await _to_its_end(asyncio.to_thread(trials.remove))
        self._show_table()
        if outcome.status == "done":
            self._parts.emit(TextDelta(outcome.text))
            answer = Message("assistant", [text_block(outcome.text)], stop_reason="end_turn")
            self._parts.emit(Replied(answer, 0.0, str(self._conversation.transcript.tip)))
        elif self._runners and not self._is_applied:
            self._note(prompt("attempts/none_applied", reason=outcome.text))
        return replace(outcome, attempts=self._attempts)

    @property
    def _attempts(self) -> list[Attempt]:
        return [runner.attempt for runner in self._runners]

    def _note(self, text: str) -> None:
        self._conversation.transcript.add_note([text_block(text)])

    def _show_table(self) -> None:
        if self._runners:
            until = ", until you leave," if self._parts.settings.no_session_persistence else ""
            kept = f"Their patches and transcripts are{until} in {self._kept}"
            self._parts.emit(Notice(f"{ranking.table(self._attempts)}\n{kept}"))

    async def _race(self, ends: float | None) -> None:
        """Once one has finished well, the others get as long again, since one may be hanging."""
        clock, tasks = asyncio.get_running_loop().time, set(map(self._start, self._runners))
        began, grace_ends, running, why = clock(), None, tasks, "Interrupted."
        try:
            while running:
                soonest = min(filter(None, (ends, grace_ends)), default=None)
                done, running = await asyncio.wait(
                    running, timeout=soonest and soonest - clock(), return_when="FIRST_COMPLETED"
                )
                if not done:
                    self._is_out_of_time = soonest == ends
                    why = "Time ran out." if self._is_out_of_time else "It fell too far behind."
                    break
                if any(each.result in ("passed", "done") and each.files for each in self._attempts):
                    grace_ends = grace_ends or clock() + max(clock() - began, LEAST_GRACE_SECONDS)
        finally:
            for runner in self._runners:
                runner.stop(why)
            await _to_its_end(asyncio.gather(*tasks, return_exceptions=True))
        for task in tasks:
            task.result()  # only the caller's `wrap` can have raised

    def _start(self, runner: Runner) -> asyncio.Task[Outcome]:
        work = partial(runner.run, self._loop, self._budget.part())
        name = f"attempt {runner.attempt.number}"
        return asyncio.create_task(self._conversation.wrapped("subagent", name, [], work))

    # --- The winner ---

    async def _judge(self, trials: Trials) -> Outcome:
        if not (eligible := ranking.ranked(self._attempts)):
            return self._why_none()
        best = eligible[0] if self._parts.check else await self._users_pick(eligible)
        if best is None:
            return Outcome(
                "blocked", "No attempt was picked, so none was applied.", reason="rejected"
            )
        winner = self._runners[best.number - 1]
        winner.attempt = replace(best, is_winner=True)
        return await self._apply(winner, trials)

    def _why_none(self) -> Outcome:
        if self._is_out_of_time:
            return self._budget.reached("max_seconds", self._parts.settings.max_seconds or 0)
        outcomes = [runner.outcome for runner in self._runners]
        if (limit := self._budget.exhausted()) and any(o.status == "limit" for o in outcomes):
            return limit
        first = next((each for each in outcomes if each.reason == "check"), outcomes[0])
        text = f"No attempt succeeded, so nothing was applied. {first.text}"
        return Outcome(first.status, text, reason=first.reason, http_status=first.http_status)

    async def _users_pick(self, eligible: list[Attempt]) -> Attempt | None:
        offered = {f"Attempt {n}": each for n, each in sorted((e.number, e) for e in eligible)}
        choices, diffs = [], []
        for label, each in offered.items():
            runner = self._runners[each.number - 1]
            said = " ".join(runner.outcome.text.split())[:MAX_ANSWER_CHARACTERS]
            choices.append(Choice(label, f"{each.model}, {ranking.change_of(each)}: {said}"))
            diffs.append(await asyncio.to_thread(runner.copy.diff, f"attempt-{each.number}/"))
        question = Question(
            "choice",
            "Which attempt should be applied?",
            await self._parts.workspace.secrets.screen(
                "".join(clip(d, MAX_DIFF_CHARACTERS) for d in diffs)
            ),
            detail_kind="diff",
            choices=(*choices, Choice("None", "Leave the project as it is")),
        )
        while True:
            answer = await self._parts.ask_choice(question)
            if answer.feedback in (*offered, "None", ""):
                return offered.get(answer.feedback)
            question = replace(question, detail="")

    async def _apply(self, winner: Runner, trials: Trials) -> Outcome:
        """The files and the winner's part of the conversation arrive together, or neither does."""
        attempt, transcript = winner.attempt, self._conversation.transcript
        incoming = await asyncio.to_thread(trials.incoming, winner.copy, winner.changes)
        commit = await asyncio.to_thread(transcript.prepare_adoption, winner.transcript)
        if obstacles := await self._parts.workspace.tracker.take_in(incoming, commit):
            patch = str(attempt.patch_path)
            if self._parts.settings.no_session_persistence:  # its folder goes when we do
                patch = shutil.copy(patch, tempfile.mkdtemp(prefix="mini-agent-"))
            text = (
                f"Attempt {attempt.number} won, but none of it was applied, because of changes "
                f"made meanwhile to {_named(obstacles)}. Its patch is {patch}"
            )
            return Outcome("failed", text, reason="conflict")
        self._is_applied = True
        left = [f"files that git ignores ({_named(winner.changes.left_out)})"]
        left = left if winner.changes.left_out else []
        left += ["its commits and changes of branch"] if trials.has_moved_head(winner.copy) else []
        if left:
            self._parts.emit(Notice(f"Not applied with the winner: {'; '.join(left)}."))
        news = prompt("attempts/applied", left="; ".join([*left, "any background commands"]))
        self._note(news)
        if winner.changes.left_out and (check := self._parts.check):  # it may have needed them
            verdict = await self._loop.check(self._conversation, check)
            if not verdict.passed:
                text = f"The winner is applied, but does not pass the check here: {verdict.output}"
                self._note(text)
                return Outcome("failed", text, reason="check")
        return winner.outcome


def _named(names: list[str]) -> str:
    return clip(", ".join(names), MAX_NAMES_CHARACTERS)


async def _to_its_end(work: Awaitable[T]) -> T:
    """A cancellation waits for the work."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    finally:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])

"""The front for people: the `> ` prompt."""

import asyncio
import json
import os
import sys
import termios
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

from minikit.host.sessions import Listing
from minikit.host.settings import state_folder
from minikit.terminal import piped
from minikit.terminal.commands import is_command, run_command
from minikit.terminal.display import Display
from minikit.terminal.front import EXIT_CODES, Front
from minikit.terminal.lines import LineReader
from typedefs import Answer, Block, Blocked, Event, Outcome, Question, SetupError, text_block


class InteractiveFront(Front):
    def __init__(self, flags: Namespace) -> None:
        super().__init__(flags)
        self.ask = self._ask
        self._display = Display(sys.stdout, streams=True)
        self._lines = LineReader(state_folder(os.environ) / "history")
        self._one_question = asyncio.Lock()
        self._outcome = Outcome("done")

    async def pick_session(self, found: list[Listing]) -> Path:
        for number, listing in enumerate(found, 1):
            self._display.say(f"{number:3}. {' '.join(listing.first_prompt.split())[:60]}")
        while (choice := await self._read("Resume which? [1] ")) is not None:
            choice = choice.strip() or "1"
            if choice.isdecimal() and 1 <= int(choice) <= len(found):
                return found[int(choice) - 1].path
        raise SetupError("No conversation was chosen.")

    async def prompts(self) -> AsyncIterator[list[Block]]:
        session = self.session
        self._display.verbose = session.settings.verbose
        self._display.say(f"[MODEL: {session.model.name} + {session.digest_model.name}]")
        self._display.say(f"[TRANSCRIPT: {session.transcript.path}]")
        first = piped.prompt_blocks(self.flags.prompt or "", "")
        if first or session.transcript.pending_calls:
            yield first
        while self._outcome.status != "paused":
            if self._outcome.status == "failed" and session.transcript.has_work:
                self._outcome = Outcome("done")
                answer = await self.console.attempt(self._ask(Question("retry", "Retry?")))
                if answer and answer.approved:
                    yield []
                continue
            entry = await self.console.attempt(self._read_entry())
            if entry is None:  # Ctrl-C drops what was typed
                self._display.say("")
            elif (line := entry[0]) is None:
                return
            elif is_command(line):
                await self.console.attempt(run_command(line, self))
            elif line.strip():
                yield [text_block(line)]

    async def _read_entry(self) -> tuple[str | None]:
        return (await self._read("> ", remember=True),)

    def show(self, event: Event) -> None:
        self._display.show(event)

    def report(self, outcome: Outcome) -> None:
        self._outcome = outcome
        if outcome.status == "paused":
            print(json.dumps([call.block() for call in outcome.pending_calls]))
            self.exit_code = EXIT_CODES["paused"]
        elif outcome.status == "blocked":
            self.show(Blocked(outcome.text))
        elif outcome.status != "done":
            self._display.say(f"mini-agent: {outcome.text}")

    async def _ask(self, question: Question) -> Answer:
        async with self._one_question:
            if question.detail:
                self._display.say(question.detail)
            always = f"/a(lways: {', '.join(question.rules)})" if question.rules else ""
            words = ", or say what to change" * (question.kind in ("plan", "permission"))
            if sys.stdin.isatty():
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
            while (reply := await self._read(f"{question.text} [y/n{always}{words}] ")) is not None:
                word = reply.strip().lower()
                if question.rules and word in ("a", "always"):
                    return Answer(True, always=True)
                if word:
                    is_words = word not in ("y", "yes", "n", "no")
                    return Answer(word in ("y", "yes"), reply.strip() if is_words else "")
            return Answer(False)

    async def _read(self, prompt: str, *, remember: bool = False) -> str | None:
        return await self.console.on_main_thread(
            lambda: self._lines.read(prompt, remember=remember)
        )

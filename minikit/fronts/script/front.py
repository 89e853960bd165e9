"""The front for scripts: one prompt in, and only the answer or the JSON on stdout."""

import json
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

from minikit.fronts import piped
from minikit.fronts.display import Display
from minikit.fronts.front import EXIT_CODES, Front, write_stdout
from minikit.fronts.script.json_output import JsonOutput
from minikit.host.transcript.stored import Listing
from typedefs import Block, Blocked, Event, Json, Notice, Outcome, SetupError


class ScriptFront(Front):
    def __init__(self, flags: Namespace, output: JsonOutput | None) -> None:
        super().__init__(flags)
        self._display = Display(sys.stderr, streams=False)
        self._output = output
        self._prompt: list[Block] = []

    async def agent_options(self) -> Json:
        options = await super().agent_options()
        argument = self.flags.prompt or ""
        has_other_input = argument or options["resume"] or options["continue_"]
        optional = bool(has_other_input) and not self.flags.wait_for_stdin
        text = await self.console.on_main_thread(
            lambda: piped.read_stdin(optional=optional, emit=self.show)
        )
        self._prompt = piped.prompt_blocks(argument, text)
        return options

    async def pick_session(self, found: list[Listing]) -> Path:
        for number, listing in enumerate(found, 1):
            words = " ".join(listing.first_prompt.split())[:60]
            self.show(Notice(f"{number:3}. {listing.path.stem}  {words}"))
        raise SetupError("Give --resume one of these ids, or use -c for the newest.")

    async def prompts(self) -> AsyncIterator[list[Block]]:
        session = self.session
        self._display.verbose = session.settings.verbose
        self.show(Notice(f"[MODEL: {session.model.name} + {session.digest_model.name}]"))
        self.show(Notice(f"[TRANSCRIPT: {session.transcript.path}]"))
        await session.ready()
        if self._output:
            await self._output.begin(session)
        yield self._prompt

    def show(self, event: Event) -> None:
        self._display.show(event)
        if self._output and not self._output.show(event):
            self.console.interrupt()  # nobody is reading any more

    def report(self, outcome: Outcome) -> None:
        self.exit_code = EXIT_CODES[outcome.status]
        if outcome.status == "blocked":
            self._display.show(Blocked(outcome.text))
        elif outcome.status not in ("done", "paused"):
            self._display.show(Notice(f"mini-agent: {outcome.text}"))

        is_written = True
        if self._output:
            is_written = self._output.finish(outcome)
        elif outcome.status == "paused":
            is_written = write_stdout(json.dumps([c.block() for c in outcome.pending_calls]) + "\n")
        elif outcome.status == "done":
            is_written = write_stdout(f"{outcome.text}\n")
        if not is_written:
            self._display.show(Notice("mini-agent: stdout is closed or full; see the transcript."))
            self.exit_code = 1

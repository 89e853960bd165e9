"""The front for scripts: one prompt in, and only the answer or the JSON on stdout."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from mini_agent import ConversationInfo
from minikit.common.tasks import in_daemon_thread
from minikit.fronts import base
from minikit.fronts.base import EXIT_CODES, CommandLineFront, write_stdout
from minikit.fronts.commands import Commands, model_line, split_command, transcript_line
from minikit.fronts.display import Display
from minikit.fronts.script.json_output import JsonOutput
from typedefs import Block, Blocked, Event, Json, Notice, Outcome, SetupError, text_block


class ScriptFront(CommandLineFront):
    def __init__(self, flags: Namespace, output: JsonOutput | None) -> None:
        super().__init__(flags)
        self._display = Display(sys.stderr, streams=False)
        self._output = output
        self._display.verbose = self.settings.verbose
        self._piped = ""
        self._prompt: list[Block] = []

    async def agent_options(self) -> Json:
        options = await super().agent_options()
        argument = self.flags.prompt or ""
        has_other_input = argument or options["resume"] or options["continue_"]
        optional = bool(has_other_input) and not self.flags.wait_for_stdin
        read = partial(base.read_stdin, optional=optional, emit=self.show)
        self._piped = await in_daemon_thread(read)
        self._prompt = base.prompt_blocks(argument, self._piped)
        return options

    async def pick_conversation(self, found: list[ConversationInfo]) -> Path:
        for number, listing in enumerate(found, 1):
            words = " ".join(listing.first_prompt.split())[:60]
            self.show(Notice(f"{number:3}. {listing.id}  {words}"))
        raise SetupError("Give --resume one of these ids, or use -c for the newest.")

    async def tasks(self) -> AsyncIterator[list[Block]]:
        agent, argument = self.agent, self.flags.prompt or ""
        self.show(Notice(model_line(agent.state)))
        self.show(Notice(transcript_line(agent.state)))
        await agent.start()
        if self._output:
            await self._output.begin(agent)
        said = io.StringIO()
        commands = Commands(agent, Display(said, streams=False))
        if await self._is_built_in(argument, commands):
            if task := await commands.interpret(argument):
                yield [*task, text_block(self._piped)]
            else:
                self.report(Outcome("done", said.getvalue().rstrip("\n")))
        elif base.content_blocks(argument):
            yield self._prompt
        else:  # only the argument can attach files: what is piped is data
            yield [*self._prompt, *(await agent.attach(argument))[1:]]

    async def _is_built_in(self, argument: str, commands: Commands) -> bool:
        """In a script, a project's command of the same name comes first."""
        typed = split_command(argument)
        if typed is None or typed[0] not in commands.built_in:
            return False
        return all(command.name != typed[0] for command in await self.agent.commands())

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

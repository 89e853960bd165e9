"""The commands that act on the user's own machine or line, and so are only for the terminal."""

import asyncio
import base64
import os
import sys
import time
from pathlib import Path

from mini_agent import Agent, Question, Replied, Undone
from minikit.config.model_names import usable_models
from minikit.config.settings import Settings
from minikit.fronts.commands import Commands, SlashCommand
from minikit.fronts.terminal import clipboard
from minikit.fronts.terminal.lines import Reader
from minikit.fronts.terminal.pastes import dropped_in
from minikit.fronts.terminal.picker import Picker
from minikit.fronts.wording import Display, clean, write_to
from typedefs import Block, Choice, SetupError, text_block

MAX_DROPPED = 10  # more than this is a listing
# What a rewind can take back, and for each whether that is the conversation and the files.
PARTS = {
    "The conversation and the files": (True, True),
    "Only the conversation": (True, False),
    "Only the files": (False, True),
}


class TerminalCommands(Commands):
    def __init__(self, agent: Agent, display: Display, reader: Reader, settings: Settings) -> None:
        super().__init__(agent, display)
        self._reader = reader
        self._picker = Picker(display, reader)
        self._settings = settings
        self.built_in |= {
            "copy": SlashCommand(self._copy, "", "Copy the last answer"),
            "export": SlashCommand(self._export, "[file]", "Save the conversation as a web page"),
            "add-dir": SlashCommand(self._add_dir, "FOLDER", "Let it work in another folder too"),
        }

    async def _with_attachments(self, task: list[Block]) -> list[Block]:
        text = task[0]["text"]
        paths = await asyncio.to_thread(dropped_in, text, self._settings.environ)
        if len(paths) > MAX_DROPPED:
            self._output.say("That names many images. Only those with @ are attached.", "yellow")
            paths = []
        mentions = "".join(f'@"{path}"\n' for path in paths)
        task = [*task, *(await self._agent.attach(mentions + text))[1:]]
        for label, image in self._reader.images.named_in(text).items():
            if image is None:
                raise SetupError(f"{label} is from an earlier session. Paste it again.")
            task += [text_block(label), image]
        return task

    async def _model(self, name: str) -> None:
        state = await self._state()
        if not name and os.isatty(0) and not state.is_running:
            others = [each for each in usable_models(self._settings) if each != state.model]
            choices = (Choice(state.model, "in use"), *map(Choice, dict.fromkeys(others)))
            answer = await self._agent.ask(Question("choice", "Which model?", choices=choices))
            name = "" if answer.feedback == state.model else answer.feedback
        await super()._model(name)

    async def undo(self) -> Undone:
        undone = await super().undo()
        self._put_back(undone)
        return undone

    async def rewind(self, words: str) -> None:
        await self._agent.start()
        prompts, among = await self._earlier_prompts(), self._picker.among
        options = [(each.text or "(no words)", each) for each in reversed(prompts)]
        question = "Go back to before which? A number, or words to search for"
        chosen = await among(question, options, words)
        if chosen and (parts := await among("Take back what?", list(PARTS.items()))):
            self._put_back(await self.go_back_to(chosen.id, *parts))

    def _put_back(self, undone: Undone) -> None:
        first = text_block(undone.prompt)  # as typed, and not as it was expanded
        self._reader.put_back_task([first, *undone.content])

    async def _copy(self, _: str) -> None:
        events = await asyncio.to_thread(self._agent.history)
        answers = (each.message.text for each in reversed(events) if isinstance(each, Replied))
        if not (text := clean(next(filter(str.strip, answers), ""))):
            raise SetupError("There is no answer to copy yet.")
        if await clipboard.copy(text, self._agent.state.folders):
            self._output.say("Copied the last answer.")
        elif os.isatty(1):
            encoded = base64.b64encode(text.encode(errors="replace")).decode()
            write_to(sys.stdout, f"\x1b]52;c;{encoded}\a")
            self._output.say("Asked the terminal to copy the last answer. It must allow OSC 52.")
        else:
            raise SetupError("There is no clipboard here. /export saves the conversation.")

    async def _export(self, argument: str) -> None:
        from minikit.report.page import write_report

        target = self._path(argument or time.strftime("conversation-%Y%m%d-%H%M%S.html"))
        target = target if target.suffix or target.is_dir() else target.with_suffix(".html")
        transcript = self._agent.state.transcript_path
        if not os.path.exists(transcript):
            raise SetupError("There is nothing to export yet.")
        if os.path.lexists(target) or target.suffix.lower() not in (".html", ".htm"):
            raise SetupError(f"Give /export a new file whose name ends in .html, not {target}.")
        await asyncio.to_thread(write_report, transcript, target, self._settings)
        self._output.verbatim(f"Saved {target}")

    async def _add_dir(self, argument: str) -> None:
        if not argument:
            raise SetupError("Name the folder, as in /add-dir ../library.")
        folder = await self._agent.add_folder(self._path(argument))
        self._output.verbatim(f"Added {folder}, until you leave.")

    def _path(self, typed: str) -> Path:
        """It may be quoted or escaped, as it is when dropped."""
        return self._settings.path(typed.strip("'\"").replace("\\ ", " "))

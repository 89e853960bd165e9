"""The terminal as the interaction loop sees it: flags in, prompts and questions, outcomes out."""

import asyncio
import io
import json
import os
import sys
import termios
from collections.abc import Coroutine
from functools import cached_property
from pathlib import Path
from typing import Any

from minikit.host import sessions
from minikit.host.settings import Settings, load_settings, state_folder
from minikit.terminal import piped
from minikit.terminal.console import Console
from minikit.terminal.display import Display
from minikit.terminal.flags import make_parser
from minikit.terminal.lines import LineReader
from typedefs import Answer, Ask, Block, Blocked, Json, Notice, Outcome, Question, SetupError

EXIT_CODES = {"done": 0, "failed": 1, "blocked": 1, "paused": 2, "limit": 3, "interrupted": 130}
LISTED_SESSIONS = 20


class Front:
    def __init__(self, arguments: list[str]) -> None:
        self._flags = vars(make_parser().parse_args(arguments))
        self._argument: str | None = self._flags.pop("prompt")
        self._latest: bool = self._flags.pop("latest")
        self._waits_for_stdin: bool = self._flags.pop("wait_for_stdin")
        wanted: bool | None = self._flags.pop("interactive")
        at_terminal = sys.stdin is not None and sys.stdin.isatty()
        self.interactive = at_terminal and self._argument is None if wanted is None else wanted
        self.first_prompt: list[Block] = []
        self.asker: Ask | None = self._ask if self.interactive else None

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        self._display = Display(
            sys.stdout if self.interactive else sys.stderr, streams=self.interactive
        )
        self._console = Console()
        self._one_question = asyncio.Lock()
        self.show = self._display.show
        self.attempt = self._console.attempt

    def serve(self, main: Coroutine[Any, Any, int]) -> int:
        return self._console.serve(main)

    async def agent_flags(self) -> Json:
        """Settle what needs the terminal or stdin, and return the keywords for the agent."""
        flags = self._flags
        picks = flags["resume"] == ""
        settings = load_settings(Path.cwd(), os.environ, flags | {"resume": None})
        os.environ.update(settings.environ)  # litellm looks there for what --env-file holds
        folder = sessions.sessions_folder(settings.cwd, settings.environ)
        if picks or self._latest:
            flags["resume"] = str(await self._choose_session(folder, picks))
        argument, text = self._argument or "", ""
        if not self.interactive:
            optional = bool(argument or flags["resume"]) and not self._waits_for_stdin
            text = await self._console.on_main_thread(
                lambda: piped.read_stdin(optional=optional, emit=self.show)
            )
        self.first_prompt = piped.prompt_blocks(argument, text)
        return flags

    async def _choose_session(self, folder: Path, picks: bool) -> Path:
        found = sessions.recent_sessions(folder, LISTED_SESSIONS if picks else 1)
        if not found:
            raise SetupError("This folder has no conversation to continue. Start one first.")
        if not picks:
            return found[0].path
        for number, session in enumerate(found, 1):
            words = " ".join(session.first_prompt.split())[:60]
            self._display.say(f"{number:3}. {session.path.stem}  {words}")
        if not self.interactive:
            raise SetupError("Give --resume one of these ids, or use -c for the newest.")
        while (choice := await self._read("Resume which? [1] ")) is not None:
            choice = choice.strip() or "1"
            if choice.isdecimal() and 1 <= int(choice) <= len(found):
                return found[int(choice) - 1].path
        raise SetupError("No conversation was chosen.")

    def greet(self, settings: Settings, model: str, digest_model: str, transcript: Path) -> None:
        self._display.verbose = settings.verbose
        self._display.say(f"[MODEL: {model} + {digest_model}]\n[TRANSCRIPT: {transcript}]")
        if "builtin" not in settings.mcp:
            self.show(Notice("The builtin server is left out. Add --mcp builtin to keep it."))

    async def read_prompt(self) -> str | None:
        """The next line that is not empty, or None when the user leaves."""
        while True:
            entry = await self.attempt(self._read_entry())
            if entry is None:  # Ctrl-C drops what was typed
                self._display.say("")
            elif entry[0] is None or entry[0].strip():
                return entry[0]

    async def _read_entry(self) -> tuple[str | None]:
        return (await self._read("> ", remember=True),)

    async def wants_retry(self) -> bool:
        if not self.interactive:
            return False
        answer = await self.attempt(self._ask(Question("retry", "Retry?")))
        return bool(answer and answer.approved)

    def report(self, outcome: Outcome) -> None:
        if outcome.status == "paused":
            print(json.dumps([call.block() for call in outcome.pending_calls]))
        elif outcome.status == "blocked":
            self.show(Blocked(outcome.text))
        elif outcome.status != "done":
            self._display.say(f"mini-agent: {outcome.text}")
        elif not self.interactive:
            print(outcome.text)

    @staticmethod
    def exit_code(outcome: Outcome) -> int:
        return EXIT_CODES[outcome.status]

    async def _ask(self, question: Question) -> Answer:
        async with self._one_question:
            if question.detail:
                self._display.say(question.detail)
            always = f"/a(lways: {', '.join(question.rules)})" if question.rules else ""
            words = ", or say what to change" * (question.kind in ("plan", "permission"))
            choices = f"[y/n{always}{words}]"
            if sys.stdin.isatty():
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
            while (reply := await self._read(f"{question.text} {choices} ")) is not None:
                word = reply.strip().lower()
                if question.rules and word in ("a", "always"):
                    return Answer(True, always=True)
                if word:
                    is_words = word not in ("y", "yes", "n", "no")
                    return Answer(word in ("y", "yes"), reply.strip() if is_words else "")
            return Answer(False)

    @cached_property
    def _lines(self) -> LineReader:
        return LineReader(state_folder(os.environ) / "history")

    async def _read(self, prompt: str, *, remember: bool = False) -> str | None:
        return await self._console.on_main_thread(
            lambda: self._lines.read(prompt, remember=remember)
        )

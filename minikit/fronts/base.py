"""What the two fronts of the command line share: the agent, the first prompt, the exit code."""

import asyncio
import io
import json
import os
import select
import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

from mini_agent import Agent, ConversationInfo, interaction_loop, list_conversations
from minikit.common.console import Console
from minikit.common.files import decode
from minikit.config.settings import Settings, load_settings
from typedefs import (
    Ask,
    Block,
    Emit,
    Event,
    Json,
    Notice,
    Outcome,
    SetupError,
    is_block,
    text_block,
)

EXIT_CODES = {"done": 0, "failed": 1, "blocked": 1, "paused": 2, "limit": 3, "interrupted": 130}
LISTED_CONVERSATIONS = 20
# The flags that are about the front, and so are not settings of the agent.
OWN_FLAGS = (
    "prompt",
    "interactive",
    "wait_for_stdin",
    "output_format",
    "export",
    "doctor",
    "acp",
    "mcp_login",
    "mcp_logout",
    "line_editor",
    "print",
    "worktree",
)
STDIN_WAIT_SECONDS = 3
MAX_STDIN_BYTES = 32 * 1024**2
BLOCK_FIELDS = {
    "text": '"text"',
    "tool_result": '"tool_use_id", and "content" that is text or a list of blocks',
    "image": 'a "source"',
}


class CommandLineFront(ABC):
    ask: Ask | None = None
    agent: Agent  # from `serve` on

    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.settings = settings_of(flags, resume=None)
        self.console = Console()
        self.exit_code = 0
        self._stopping: asyncio.Task[object] | None = None
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    async def serve(self) -> int:
        self.agent = Agent(**await self.agent_options())
        self.console.stop_run = self._stop_run
        await interaction_loop(self.agent, self)
        return self.exit_code

    async def agent_options(self) -> Json:
        """Settle what needs the terminal, and return the keywords for the agent."""
        options = agent_flags(self.flags)
        if options["resume"] == "":
            if not (found := self.conversations()):
                raise SetupError("This folder has no conversation to continue. Start one first.")
            options["resume"] = await self.pick_conversation(found)
        return options | {"ask": self.ask, "on_event": self.show}

    def conversations(self) -> list[ConversationInfo]:
        settings = self.settings
        return list_conversations(
            settings.cwd, limit=LISTED_CONVERSATIONS, environ=settings.environ
        )

    def _stop_run(self) -> bool:
        if is_running := self.agent.state.is_running:
            self._stopping = asyncio.create_task(self.agent.interrupt())
        return is_running

    @abstractmethod
    async def pick_conversation(self, found: list[ConversationInfo]) -> Path: ...

    @abstractmethod
    def tasks(self) -> AsyncIterator[list[Block]]:
        """Each is run in turn. An empty one carries on from where the transcript ends."""

    @abstractmethod
    def show(self, event: Event) -> None: ...

    @abstractmethod
    def report(self, outcome: Outcome) -> None: ...


def agent_flags(flags: Namespace) -> Json:
    return {key: value for key, value in vars(flags).items() if key not in OWN_FLAGS}


def current_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise SetupError("The current folder no longer exists. Change to one that does.") from None


def settings_of(flags: Namespace, resume: str | None) -> Settings:
    return load_settings(current_folder(), os.environ, agent_flags(flags) | {"resume": resume})


def write_stdout(text: str) -> bool:
    """False if stdout is closed or full. What is written to it from then on is dropped."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except (OSError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        return False
    return True


def read_stdin(*, optional: bool, emit: Emit) -> str:
    """With `optional`, a pipe that stays silent is given up: callers often leave one open."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if optional and not select.select([sys.stdin], [], [], STDIN_WAIT_SECONDS)[0]:
        note = f"Nothing came on stdin in {STDIN_WAIT_SECONDS} s, so it is left out."
        emit(Notice(f"{note} To wait for it, add --wait-for-stdin; to skip it, < /dev/null."))
        return ""
    data = bytearray()
    try:
        while len(data) <= MAX_STDIN_BYTES and (chunk := os.read(sys.stdin.fileno(), 1024**2)):
            data += chunk
    except OSError:  # nohup leaves a stdin that cannot be read
        return ""
    if len(data) > MAX_STDIN_BYTES:
        raise SetupError("stdin is over 32 MB. Save it to a file, and name the file in the prompt.")
    return decode(bytes(data), errors="replace").rstrip("\n")


def prompt_blocks(argument: str, piped: str) -> list[Block]:
    """Piped text is data when there is an argument, so it never becomes blocks of its own."""
    first, rest = (argument, piped) if argument.strip() else (piped, "")
    if blocks := content_blocks(first):
        return [*blocks, text_block(rest)] if rest.strip() else blocks
    text = f"{first}\n{rest}" if rest.strip() else first
    return [text_block(text)] if text.strip() else []


def content_blocks(text: str) -> list[Block] | None:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    if not all(str(item.get("type")) in BLOCK_FIELDS for item in items):
        return None
    for number, item in enumerate(items, 1):
        if not (is_block(item) and _has_valid_content(item)):
            kind = item["type"]
            raise SetupError(f"Block {number} of the prompt: {kind} needs {BLOCK_FIELDS[kind]}.")
    return items


def _has_valid_content(block: Block) -> bool:
    content = block.get("content", "")
    return isinstance(content, str) or (isinstance(content, list) and all(map(is_block, content)))

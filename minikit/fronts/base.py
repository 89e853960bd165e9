"""What the two fronts of the command line share: from flags to an agent, and the exit code."""

import asyncio
import io
import os
import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

from mini_agent import Agent, ConversationInfo, interaction_loop, list_conversations
from minikit.common.console import Console
from minikit.config.settings import Settings, load_settings
from typedefs import Ask, Block, Event, Json, Outcome, SetupError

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

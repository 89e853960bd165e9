"""What the interaction loop needs of the command line, and the part that all its forms share."""

import io
import os
import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from minikit.config.settings import Settings, load_settings
from minikit.fronts.console import Console
from minikit.host.context.compaction import Compactor
from minikit.host.session import Session
from minikit.host.transcript import stored
from minikit.host.transcript.stored import Listing
from typedefs import Ask, Block, Event, Json, Outcome, SetupError

EXIT_CODES = {"done": 0, "failed": 1, "blocked": 1, "paused": 2, "limit": 3, "interrupted": 130}
LISTED_SESSIONS = 20
# The flags that are about the terminal, and so are not settings of the agent.
OWN_FLAGS = ("prompt", "interactive", "wait_for_stdin", "output_format", "export")


class Front(ABC):
    ask: Ask | None = None
    session: Session  # from `begin` on
    compactor: Callable[[], Compactor]  # likewise: the conversation as the next request would be

    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.console = Console()
        self.exit_code = 0
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    async def agent_options(self) -> Json:
        """Settle what needs the terminal, and return the keywords for the agent."""
        options = {key: value for key, value in vars(self.flags).items() if key not in OWN_FLAGS}
        settings = settings_of(options | {"resume": None})
        for name, value in settings.environ.items():  # litellm looks here for --env-file's
            os.environb.setdefault(name.encode(errors="replace"), value.encode(errors="replace"))
        if options["resume"] == "":
            found = stored.recent_sessions(settings, LISTED_SESSIONS)
            options["resume"] = await self.pick_session(found)
        return options | {"ask": self.ask, "on_event": self.show}

    def begin(self, session: Session, compactor: Callable[[], Compactor]) -> None:
        """The session is open, and its servers may still be starting."""
        self.session, self.compactor = session, compactor

    @abstractmethod
    async def pick_session(self, found: list[Listing]) -> Path: ...

    @abstractmethod
    def prompts(self) -> AsyncIterator[list[Block]]:
        """Each is run in turn. An empty one carries on from where the transcript ends."""

    @abstractmethod
    def show(self, event: Event) -> None: ...

    @abstractmethod
    def report(self, outcome: Outcome) -> None: ...


def settings_of(options: Json) -> Settings:
    try:
        cwd = Path.cwd()
    except OSError:
        raise SetupError("The current folder no longer exists. Change to one that does.") from None
    return load_settings(cwd, os.environ, options)


def write_stdout(text: str) -> bool:
    """False if stdout is closed or full. What is written to it from then on is dropped."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except (OSError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        return False
    return True

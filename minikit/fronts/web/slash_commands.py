"""Carries out a /command or a !command for one of the service's conversations."""

from collections.abc import Sequence

from mini_agent import Agent
from minikit.fronts.commands import Commands, SlashCommand
from minikit.fronts.web.account import Account
from minikit.fronts.web.conversation import Conversation
from typedefs import Json


class Collected(list[Json]):
    """What a command said, as data for the page."""

    width = 100

    def say(self, text: str, style: str = "") -> None:
        self.append({"kind": "text", "text": text, "style": style})

    def verbatim(self, text: str, style: str = "") -> None:
        self.append({"kind": "verbatim", "text": text, "style": style})

    def rows(self, rows: Sequence[tuple[str, str]]) -> None:
        self.append({"kind": "rows", "rows": list(rows)})

    def diff(self, diff: str) -> None:
        self.append({"kind": "diff", "diff": diff})


class WebCommands(Commands):
    """An id stands for one transcript, so /clear makes another and leaves this agent in place."""

    cost_period = "for this conversation in the service"

    def __init__(
        self, account: Account, conversation: Conversation, agent: Agent, seen: int | None = None
    ) -> None:
        self.collected = Collected()
        super().__init__(agent, self.collected)
        self.next_conversation = conversation.id
        self.must_release = False
        self._account = account
        self._conversation = conversation
        self._seen = seen  # the last event that the sender of a /undo saw
        self.built_in["exit"] = SlashCommand(self._exit, "", "Free it for use in the terminal")

    async def _undo(self, argument: str) -> None:
        if argument:
            await super()._undo(argument)
        else:
            self.show_undone(await self._conversation.undo(self._agent, self._seen))

    async def _clear(self, _: str) -> None:
        state = self._agent.state
        choices = self._conversation.record.choices | {"permission_mode": state.permission_mode}
        self.next_conversation = await self._account.create(choices, state.mode_after_plan)

    async def _exit(self, _: str) -> None:
        self.must_release = True
        self.collected.say("To carry on in the terminal, run this in the project's folder:")
        self.collected.verbatim(f"mini-agent --resume {self._conversation.id}")

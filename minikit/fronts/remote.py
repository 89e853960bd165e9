"""The commands of a front that has no terminal to pick in: the page, and an editor."""

from mini_agent import Agent, SetupError
from minikit.fronts.commands import Commands, Output, SlashCommand
from minikit.fronts.wording import one_line

PARTS = ("conversation", "files")
USAGE = "/rewind NUMBER goes back to before one. Add conversation or files for only that."


class RemoteCommands(Commands):
    def __init__(self, agent: Agent, output: Output) -> None:
        super().__init__(agent, output)
        hint, about = "[number] [conversation|files]", "Go back to an earlier prompt"
        self.built_in["rewind"] = SlashCommand(self._rewind, hint, about)

    async def _rewind(self, argument: str) -> None:
        prompts = {str(n): each for n, each in enumerate(await self._earlier_prompts(), 1)}
        match argument.split():
            case []:
                self._output.rows([(n, one_line(each.text, 90)) for n, each in prompts.items()])
                self._output.say(USAGE)
            case [number, *only] if number in prompts and set(only) <= set(PARTS):
                parts = (part in (only or PARTS) for part in PARTS)
                await self.go_back_to(prompts[number].id, *parts)
            case _:
                raise SetupError(f"The prompts are numbered from 1 to {len(prompts)}. {USAGE}")

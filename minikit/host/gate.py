"""The one place that decides whether a call may run, for every agent."""

from minikit.host.hooks import Verdict
from minikit.prompts import prompt
from typedefs import Tool, ToolCall


class Gate:
    def __init__(self) -> None:
        self.plan_mode = False

    async def refusal(self, call: ToolCall, tool: Tool, hooks: Verdict) -> str | None:
        """Why the call may not run, in words for the model. None lets it run."""
        if hooks.decision in ("deny", "ask"):
            return hooks.reason
        if self.plan_mode and not tool.read_only:
            return prompt("host/plan_mode_refusal")
        return None

"""What the gate is given: a call, and the tools of the agent that makes it."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from minikit.mcp.callbacks import AgentCallback
from minikit.mcp.servers import Route
from minikit.workspace.permissions import coverage
from minikit.workspace.permissions.actions import Action, names_of
from minikit.workspace.permissions.coverage import Places
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.permissions.rules import Rule
from typedefs import Json, Question, ToolCall

# These end the whole run, or change its mode.
MAIN_AGENTS_TOOLS = ("Finish", "StructuredOutput", "ExitPlanMode")


@dataclass(frozen=True)
class Toolset:
    """The tools of a sub-agent. It never has more than the agent that started it."""

    only: list[Rule] | None = None
    never: list[Rule] = field(default_factory=list)
    parent: "Toolset | None" = None

    def narrowed(self, callback: AgentCallback, permissions: Permissions) -> "Toolset":
        only = None if callback.tools is None else permissions.readable_rules(callback.tools)
        never = permissions.rules([*callback.disallowed_tools, *MAIN_AGENTS_TOOLS], restricts=True)
        return Toolset(only, never, self)

    def offers(self, route: Route) -> bool:
        if self.parent is None:
            return True
        names = names_of(route)
        given = self.only is None or any(rule.gives(names) for rule in self.only)
        taken = any(rule.pattern is None and rule.gives(names) for rule in self.never)
        return given and not taken and self.parent.offers(route)

    def forbids(self, action: Action, places: Places) -> bool:
        """Whether an entry with a pattern, such as Bash(git *), rules the action out."""
        own = [rule for rule in self.only or [] if rule.names(action.names)]
        if own and all(r.pattern for r in own) and not coverage.allowed_by(own, action, places):
            return True
        if any(r.pattern and (r.touches(action) or r.might_touch(action)) for r in self.never):
            return True
        return self.parent is not None and self.parent.forbids(action, places)


@dataclass(frozen=True)
class Proposal:
    """A call that an agent wants to make."""

    call: ToolCall
    route: Route
    hooks_decision: Literal["allow", "ask", "deny"] | None
    hooks_reason: str
    toolset: Toolset
    state: Json  # the servers' memory of that agent's conversation

    @property
    def is_command(self) -> bool:
        return names_of(self.route)[0] == "Bash"

    @property
    def subject(self) -> str:
        return str(self.call.input.get(self.route.tool.subject) or "")

    @property
    def leaves_sandbox(self) -> bool:
        return str(self.call.input.get("dangerouslyDisableSandbox")).lower() == "true"

    async def question(self, reason: str, rules: tuple[str, ...]) -> Question:
        call = self.call
        ask = partial(Question, "permission", call=call, rules=rules)
        if self.is_command:
            command = str(call.input.get("command"))
            return ask(f"{reason} Run this command?", command, detail_kind="command")
        preview = await self.route.preview(call.input, self.state)
        if preview and self.route.tool.kind == "edit":
            text = f"{reason} Make this change to {self.subject}?"
            return ask(text, preview, detail_kind="diff")
        arguments = json.dumps(call.input, ensure_ascii=False, indent=2)
        return ask(f"{reason} Call {call.name}?", preview or arguments)

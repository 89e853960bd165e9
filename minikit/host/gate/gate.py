"""The one place that decides whether a call may run, for every agent."""

import asyncio
import json
import shlex
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from minikit.host.callbacks import AgentCallback
from minikit.host.gate import coverage
from minikit.host.gate.actions import Action, describe_call, names_of
from minikit.host.gate.coverage import Places
from minikit.host.gate.permissions import Permissions
from minikit.host.gate.rules import Rule
from minikit.host.hooks.dispatch import Verdict
from minikit.host.mcp.servers import Route
from minikit.host.shell.sandbox.confinement import Confinement
from minikit.host.shell.shell import Shell
from minikit.prompts import prompt
from typedefs import Ask, Blocked, Emit, Json, Question, ToolCall

OUTSIDE = "The path is outside the project."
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


# Where the sandbox is in use, "sandbox" and "harmless" both run a command in it. Elsewhere the
# first asks, and the second runs.
Decision = Literal["deny", "ask", "sandbox", "harmless", "allow"]


@dataclass(frozen=True)
class Ruling:
    verdict: Decision
    reason: str = ""
    rules: tuple[str, ...] = ()  # that would allow it from now on


@dataclass(frozen=True)
class Permit:
    refusal: str | None = None  # in words for the model
    confinement: Confinement | None = None  # if a command is to run in the sandbox
    edited: tuple[Path, ...] = ()  # the files that an edit tool will change


@dataclass(frozen=True)
class Proposal:
    """A call that an agent wants to make."""

    call: ToolCall
    route: Route
    hooks: Verdict
    toolset: Toolset
    state: Json  # the servers' memory of that agent's conversation

    @property
    def is_command(self) -> bool:
        return names_of(self.route)[0] == "Bash"

    @property
    def subject(self) -> str:
        return str(self.call.input.get(self.route.tool.subject) or "")

    async def question(self, ruling: Ruling) -> Question:
        call = self.call
        ask = partial(Question, "permission", call=call, rules=ruling.rules)
        if self.is_command:
            command = str(call.input.get("command"))
            return ask(f"{ruling.reason} Run this command?", command, detail_kind="command")
        preview = await self.route.preview(call.input, self.state)
        if preview and self.route.tool.kind == "edit":
            text = f"{ruling.reason} Make this change to {self.subject}?"
            return ask(text, preview, detail_kind="diff")
        arguments = json.dumps(call.input, ensure_ascii=False, indent=2)
        return ask(f"{ruling.reason} Call {call.name}?", preview or arguments)


class Gate:
    def __init__(self, permissions: Permissions, shell: Shell, ask: Ask | None) -> None:
        self.permissions = permissions
        self._shell = shell
        self._asker = ask
        self._one_question = asyncio.Lock()

    @property
    def _ask(self) -> Ask | None:
        return None if self.permissions.never_asks else self._asker

    def hides(self, route: Route) -> bool:
        """A tool that is denied outright is not offered at all."""
        names = names_of(route)
        return any(rule.pattern is None and rule.names(names) for rule in self.permissions.deny)

    async def decide(self, proposal: Proposal, emit: Emit) -> Permit:
        call = proposal.call
        ruling, confined = await self._settle(proposal)
        refusal = ruling.reason if ruling.verdict == "deny" else None
        cure = ""
        if ruling.verdict == "ask" and self._ask is None:
            refusal = prompt("permissions/nobody_to_ask", reason=ruling.reason)
            if ruling.reason == OUTSIDE and proposal.subject:  # small models invent folders
                refusal += " " + prompt("permissions/paths_hint", name=Path(proposal.subject).name)
            if ruling.rules:
                cure = f" To allow it: --allowedTools {shlex.quote(','.join(ruling.rules))}"
        elif ruling.verdict == "ask":
            async with self._one_question:
                # An "always" for another call may have settled it in the meantime.
                ruling, confined = await self._settle(proposal)
                if ruling.verdict == "ask":
                    refusal = await self._ask_user(proposal, ruling)
                elif ruling.verdict == "deny":
                    refusal = ruling.reason
        if refusal:
            emit(Blocked((ruling.reason if cure else refusal) + cure, call))
            return Permit(refusal)
        edited = () if proposal.is_command else tuple(self._describe(proposal).writes)
        confinement = Confinement(tuple(self.permissions.folders)) if confined else None
        return Permit(None, confinement, edited)

    def _describe(self, proposal: Proposal) -> Action:
        cwd, home = self.permissions.settings.cwd, self.permissions.home
        return describe_call(
            proposal.call, names_of(proposal.route), cwd, home, proposal.route.tool
        )

    async def _settle(self, proposal: Proposal) -> tuple[Ruling, bool]:
        """The ruling with the sandbox taken into account, and whether to confine the command."""
        permissions, call, hooks = self.permissions, proposal.call, proposal.hooks
        has_limits = permissions.deny or permissions.ask or proposal.toolset.parent
        if permissions.mode == "bypassPermissions" and not has_limits:
            # Nothing could come of a closer look, and loading the shell grammar takes time.
            ruling = Ruling(hooks.decision or "allow", hooks.reason)
        else:
            try:
                ruling = await asyncio.to_thread(self._judge, proposal)
            except (OSError, ValueError) as error:  # such as a name that the locale cannot spell
                ruling = Ruling("deny", prompt("permissions/cannot_check", reason=error))
        if not proposal.is_command or ruling.verdict == "deny":
            return ruling, False

        unattended = self._asker is None and ruling.verdict in ("sandbox", "harmless")
        wanted = permissions.sandbox or unattended
        confined = wanted and await self._shell.sandbox() is not None
        if confined and str(call.input.get("dangerouslyDisableSandbox")).lower() == "true":
            rules = () if permissions.sandbox else ruling.rules
            return Ruling("ask", "The command asks to run outside the sandbox.", rules), False
        if ruling.verdict == "sandbox":
            return Ruling("allow" if confined else "ask", ruling.reason, ruling.rules), confined
        return ruling, confined

    def _judge(self, proposal: Proposal) -> Ruling:
        """Deny rule or hook, plan mode, ask rule or hook, allow rule or hook, mode."""
        permissions, route, hooks = self.permissions, proposal.route, proposal.hooks
        action = self._describe(proposal)
        places = Places(permissions.folders, [*permissions.skill_folders, self._shell.scratch])

        views = [action]
        if route.tool.kind == "execute" and not proposal.is_command:  # Bash's rules hold for it too
            as_bash = ToolCall("", "Bash", {"command": proposal.subject})
            views.append(describe_call(as_bash, ("Bash",), places.project[0], permissions.home))

        if denied := next((r for r in permissions.deny if any(map(r.touches, views))), None):
            return Ruling("deny", prompt("permissions/denied_by_rule", rule=denied.text))
        if hooks.decision == "deny":
            return Ruling("deny", hooks.reason)
        if proposal.toolset.forbids(action, places):
            return Ruling("deny", prompt("permissions/outside_toolset"))

        only_reads = coverage.only_reads(action, places) if action.script else route.tool.read_only
        if self.permissions.plan_mode and self._plans_unmarked(route):
            if route.name_on_server != "ExitPlanMode":
                return Ruling("ask", "This is plan mode, and the tool may change things.")
            if "plan_callback" not in route.tool.callbacks:
                return Ruling("ask", "Without --allow-callbacks this tool cannot end plan mode.")
        elif self.permissions.plan_mode and not only_reads:
            return Ruling("deny", prompt("permissions/plan_mode_refusal"))

        if asked := next((r for r in permissions.ask if any(map(r.touches, views))), None):
            return Ruling("ask", f"The rule {asked.text} asks for approval.")
        if doubt := next(
            (r for r in permissions.deny + permissions.ask if r.might_touch(action)), None
        ):
            return Ruling("ask", f"The command cannot be checked against the rule {doubt.text}.")
        if hooks.decision == "ask":
            return Ruling("ask", hooks.reason)

        allow = permissions.allow + self.permissions.turn_rules
        if hooks.decision == "allow" or coverage.allowed_by(allow, action, places):
            return Ruling("allow")
        if permissions.mode_after_plan == "bypassPermissions":
            return Ruling("allow")
        verdict, reason = self._by_mode(action, places)
        if verdict in ("allow", "harmless"):
            return Ruling(verdict)
        return Ruling(verdict, reason, tuple(coverage.narrow_rules(allow, action, places)))

    def _plans_unmarked(self, route: Route) -> bool:
        """Whether its server stands in for the built-in one, knows of plan mode, and yet does not
        say which of its tools only read. Refusing them all would leave no way to plan."""
        handle = route.handle
        return (
            "builtin" not in self.permissions.settings.mcp
            and handle.lists("plan-mode://set/true")
            and not any(tool.read_only for tool in handle.tools)
        )

    def _by_mode(self, action: Action, places: Places) -> tuple[Decision, str]:
        if action.script:
            if coverage.reads_inside(action, places):
                return "harmless", ""
            return (
                "sandbox" if self.permissions.mode == "acceptEdits" else "ask",
                "No rule allows the command.",
            )
        if not all(map(places.may_read, action.reads)) or not all(map(places.holds, action.writes)):
            return "ask", OUTSIDE
        if name := next(filter(None, map(places.protected_name, action.writes)), None):
            return "ask", f"The path is in {name}, which controls what may run."
        if action.writes and self.permissions.mode == "manual":
            return "ask", "Edits need approval in manual mode."
        if action.fetches:
            return "ask", "It reaches the web."
        return "allow", ""

    async def _ask_user(self, proposal: Proposal, ruling: Ruling) -> str | None:
        assert self._asker
        question = await proposal.question(ruling)
        answer = await self._asker(question)
        # What it would do may have changed while the user thought it over.
        while answer.approved and (latest := await proposal.question(ruling)) != question:
            question, answer = latest, await self._asker(latest)
        if not answer.approved:
            words = (
                prompt("permissions/user_said", feedback=answer.feedback) if answer.feedback else ""
            )
            return f"{prompt('permissions/user_refused')} {words}".strip()
        if answer.always and ruling.rules:
            await self.permissions.allow_always(ruling.rules)
        return None

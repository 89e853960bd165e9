"""The one place that decides whether a call may run, for every agent, and that asks the user."""

import asyncio
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.common.boundary import Boundary
from minikit.common.paths import is_within
from minikit.mcp.servers import Route
from minikit.prompts import prompt
from minikit.workspace.permissions.actions import names_of
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.permissions.placement import OUTSIDE_SANDBOX
from minikit.workspace.permissions.policy import OUTSIDE, Policy, Ruling
from minikit.workspace.permissions.proposal import Proposal
from minikit.workspace.sandbox.confinement import Part
from minikit.workspace.shell.shell import Shell
from typedefs import Answer, Ask, Blocked, Emit, Question, ToolCall

if TYPE_CHECKING:
    from minikit.workspace.sandbox.view import View

LOCAL = ("builtin", "stdio")  # the servers that share our files


@dataclass(frozen=True)
class Permit:
    refusal: str | None = None  # in words for the model
    parts: tuple[Part, ...] = ()  # of a command; with none, it runs as written, unconfined
    is_watched: bool = False  # whether the kernel will report each lasting change that it makes
    edited: tuple[Path, ...] = ()  # the files that an edit tool will change
    stops_batch: bool = False  # the user's no also holds for the reply's later calls


class Approver:
    """Puts questions about permission to the user."""

    def __init__(self, permissions: Permissions, ask: Ask) -> None:
        self.ask = ask
        self.one_at_a_time = asyncio.Lock()
        self._permissions = permissions

    def can_ask(self) -> bool:
        return self._permissions.is_attended and not self._permissions.never_asks

    async def may_go_on(self, reason: str, command: str) -> bool:
        """Ask about a change that a confined command is waiting to make."""
        text = f"{reason} Let this command make such changes?"
        async with self.one_at_a_time:
            if not self.can_ask():
                return False
            answer = await self.ask(Question("permission", text, command, detail_kind="command"))
        return answer.approved and not self._permissions.plan_mode

    async def may_reach(self, host: str) -> bool | None:
        """Ask about a host, with its port, that a confined command is waiting for.

        None refuses it for now, and leaves the question open.
        """
        text = f"A command in the sandbox wants to reach {host}. Allow that until you exit?"
        async with self.one_at_a_time:
            if not self.can_ask() or self._permissions.plan_mode:
                return None
            answer = await self.ask(Question("permission", text, host, rules=(host,)))
        if answer.approved and answer.always:
            await self._permissions.allow_host_always(host)
        return None if self._permissions.plan_mode else answer.approved


class Gate:
    def __init__(
        self, permissions: Permissions, shell: Shell, approver: Approver, boundary: Boundary
    ) -> None:
        self.permissions = permissions
        self._shell = shell
        self._approver = approver
        self._boundary = boundary

    def hides(self, route: Route) -> bool:
        """A tool that is denied outright is not offered at all."""
        names = names_of(route)
        return any(rule.pattern is None and rule.names(names) for rule in self.permissions.deny)

    async def has_sandbox(self) -> bool:
        """Start the sandbox if the mode has a use for it. False if not, or if none works."""
        if not self.permissions.uses_sandbox:
            return False
        shell = self._shell
        backend = await shell.sandbox()
        if backend is None:
            self.permissions.tell_of_no_sandbox()
        # Landlock by itself can protect neither .git nor the files that rules deny.
        self.permissions.lacks_sandbox = not (shell.has_namespaces or shell.has_listener)
        self.permissions.lacks_journal = not shell.has_listener
        return backend is not None

    async def located(self, call: ToolCall, route: Route) -> ToolCall:
        """A file tool's call, with the path that leads to the file that commands would find."""
        tool, permissions = route.tool, self.permissions
        if tool.kind not in ("read", "edit") or route.handle.spec.transport not in LOCAL:
            return call
        action = permissions.describe(call, names_of(route), tool)
        paths = [os.path.normpath(path) for path in action.writes or action.reads]
        alias = permissions.settings.alias
        if paths and alias and (real := alias.resolve(paths[0])) != os.path.realpath(paths[0]):
            return replace(call, input=call.input | {tool.subject: real})
        if not paths or is_within(paths[0], map(str, permissions.folders)):
            return call
        is_ruled = any(rule.touches(action) for rule in permissions.deny + permissions.ask)
        view = await self._view() if not is_ruled else None
        own = view and view.own_file(paths[0], bool(action.writes))
        return replace(call, input=call.input | {tool.subject: own}) if own else call

    async def _view(self) -> "View | None":
        """What commands see. None if they run outside the sandbox."""
        if not await self.has_sandbox():
            return None
        return self._shell.view(self.permissions.confinement())

    async def decide(self, proposal: Proposal, emit: Emit) -> Permit:
        ruling = await self._ruling(proposal)
        if ruling.verdict == "ask" and self._approver.can_ask():
            async with self._approver.one_at_a_time:
                # An "always" for another call may have settled it in the meantime.
                ruling = await self._ruling(proposal)
                while ruling.verdict == "ask":
                    mode = self.permissions.mode
                    answer = await self._ask_user(self._approver.ask, proposal, ruling)
                    if not answer.approved:
                        return _declined(proposal, answer, emit)
                    if self.permissions.mode == mode:
                        break
                    ruling = await self._ruling(proposal)  # the yes was for the earlier mode
        elif ruling.verdict == "ask":
            return _unanswered(proposal, ruling, emit)
        if ruling.verdict == "deny":
            emit(Blocked(ruling.reason, proposal.call))
            return Permit(ruling.reason)
        places = [part.confinement for part in ruling.parts]
        if places:
            is_watched = all(c and (c.is_dry_run or self._shell.has_listener) for c in places)
        else:
            is_watched = ruling.is_own_file
        return Permit(parts=ruling.parts, is_watched=is_watched, edited=ruling.edited)

    async def _ruling(self, proposal: Proposal) -> Ruling:
        permissions = self.permissions
        has_limits = permissions.deny or permissions.ask or proposal.toolset.parent
        is_free = permissions.mode == "bypassPermissions" and not permissions.sandbox
        if proposal.is_command and is_free and not has_limits:
            # Nothing could come of a closer look, and loading the shell grammar takes time.
            return Ruling(proposal.hooks_decision or "allow", proposal.hooks_reason)
        try:
            view = await self._view() if proposal.is_command or self._shell.backend_name else None
            return await self._boundary.to_thread(
                lambda: Policy(proposal, permissions, self._shell.scratch, view).ruling()
            )
        except (OSError, ValueError) as error:  # such as a name that the locale cannot spell
            return Ruling("deny", prompt("permissions/cannot_check", reason=error))

    async def _ask_user(self, ask: Ask, proposal: Proposal, ruling: Ruling) -> Answer:
        question = await proposal.question(ruling.reason, ruling.rules)
        answer = await ask(question)
        while answer.approved:
            # What it would do may have changed while the user thought it over.
            latest = await proposal.question(ruling.reason, ruling.rules)
            if latest == question:
                break
            question, answer = latest, await ask(latest)
        if answer.approved and answer.always and ruling.rules:
            await self.permissions.allow_always(ruling.rules)
        return answer


def _declined(proposal: Proposal, answer: Answer, emit: Emit) -> Permit:
    refusal = prompt("permissions/user_refused")
    if answer.feedback:
        refusal += " " + prompt("permissions/user_said", feedback=answer.feedback)
    emit(Blocked(refusal, proposal.call))
    return Permit(refusal, stops_batch=answer.stops or bool(answer.feedback))


def _unanswered(proposal: Proposal, ruling: Ruling, emit: Emit) -> Permit:
    refusal = prompt("permissions/nobody_to_ask", reason=ruling.reason)
    if ruling.reason == OUTSIDE and proposal.subject:  # small models invent folders
        refusal += " " + prompt("permissions/paths_hint", name=Path(proposal.subject).name)
    cure = refusal
    if ruling.rules:
        cure = f"{ruling.reason} To allow it: --allowedTools {shlex.quote(','.join(ruling.rules))}"
    elif OUTSIDE_SANDBOX in ruling.reason:
        cure = f"{ruling.reason} {prompt('shell/cure_outside')}"
    emit(Blocked(cure, proposal.call))
    return Permit(refusal)

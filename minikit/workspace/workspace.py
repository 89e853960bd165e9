"""The one way to the project's files and commands: authorize, checkpoint, run and undo."""

import asyncio
import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.masks import MaskError
from minikit.common.processes import own_path_launcher
from minikit.config.project import Project
from minikit.config.settings import Settings
from minikit.config.trust import InheritedTrust, Trust
from minikit.mcp.callbacks import BashCallback, JobCallback
from minikit.mcp.handles import Route
from minikit.prompts import prompt
from minikit.workspace.network.access import Network
from minikit.workspace.permissions.gate import Approver, Gate, Permit, Proposal, Toolset
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.sandbox.confinement import NO_FULL_SANDBOX, Part
from minikit.workspace.secrets import KnownSecrets
from minikit.workspace.shell.shell import Shell
from minikit.workspace.shell.workdir import in_workdir, with_cd, with_own_path
from minikit.workspace.undo.records import PromptInfo, Undone
from minikit.workspace.undo.tracker import Checkpoint, Tracker
from typedefs import (
    Ask,
    Blocked,
    Changes,
    CommandStarted,
    Emit,
    Json,
    Notice,
    SetupError,
    Tool,
    ToolCall,
    ToolProgress,
    ToolResult,
)

__all__ = ["Permit", "PromptInfo", "Proposal", "Toolset", "Undone", "Workspace"]

OnInterrupt = Callable[[ToolResult], None]  # is given what a command had printed


class Workspace:
    """Making one starts nothing, and the project's settings files count only after `open`."""

    def __init__(
        self,
        settings: Settings,
        emit: Emit,
        ask: Ask,
        is_attended: bool,
        transcripts: Path,
        original: "Workspace | None" = None,
    ) -> None:
        """A copy of the `original` takes over its trust, rules, mode and secrets."""
        self._original = original
        self._settings = settings
        self._emit = emit
        self.boundary = boundary = _boundary_for(settings)
        trust = Trust(settings, ask if is_attended else None, emit)
        if original:
            trust = InheritedTrust(settings, original.project.trusted)
        self.project: Project = Project(settings, trust, emit, boundary)
        self.permissions: Permissions = Permissions(self.project, emit, is_attended)
        self.approver = Approver(self.permissions, ask)
        host_environ = self.permissions.host_environ
        self.tracker = Tracker(settings, host_environ, emit, boundary, transcripts)
        environ = settings.without_keys(settings.environ)
        may_reach = self.approver.may_reach if is_attended else None
        self._network = Network(settings.allow_host, environ, may_reach, emit, settings.confine)
        self.shell = Shell(
            settings.cwd,
            environ,
            emit=emit,
            network=self._network,
            boundary=boundary,
            journal=self.tracker.journal,
            alias=settings.alias,
            ask=self.approver.may_go_on,
            keeps_background=settings.keep_background,
            host_environ=host_environ,
        )
        self.secrets: KnownSecrets = KnownSecrets(
            self.project,
            self.permissions,
            self.shell.environ,
            boundary,
            original.secrets if original else None,
        )
        self.gate = Gate(self.permissions, self.shell, self.approver, self.secrets, boundary)

    # --- From start to close ---

    async def open(self) -> None:
        """Ask whether the project is trusted, and apply its settings."""
        await self.project.ask_for_trust()
        self.permissions.take_effect()
        if self._original:
            self.permissions.inherit(self._original.permissions)
        for entry in self.project.entries("host"):
            try:
                self._network.allow(entry.value)
            except SetupError as error:
                self._emit(Notice(f"{entry.source}: {error}"))
        self.shell.take_variables(self.project)

    async def require_sandbox(self) -> None:
        """Where the user insists on one, find out now whether it works."""
        if self._settings.confine:
            await self.shell.sandbox()
            if not self.shell.has_namespaces:
                raise SetupError(NO_FULL_SANDBOX)
        if self.permissions.sandbox and not await self.gate.has_sandbox():
            problem = "needs bubblewrap or Landlock, and neither works here. See --doctor"
            if self._settings.sandbox:
                raise SetupError(f"--sandbox {problem}, or leave the flag out to be asked instead.")
            self._emit(Notice(f"The sandbox that a settings file turns on {problem}."))
        if self._settings.keep_background:
            if await self.gate.has_sandbox():
                cure = "Add --no-sandbox, or --permission-mode bypassPermissions"
                if self.permissions.sandbox:  # no mode turns that off
                    cure = "Where you turned that on, use --no-sandbox in its place"
                raise SetupError(f"--keep-background cannot keep commands in the sandbox. {cure}.")
            self.shell.hold_worktree()

    async def warm_up(self) -> None:
        """Do now what the first command would have to wait for."""
        await asyncio.gather(self.gate.has_sandbox(), self.gate.load(), self.secrets.find())
        await self.shell.look_ahead(self.permissions.confinement())

    async def take_originals_path(self) -> bool:
        """Whether a copy can have its original's path. If not, it must not refer to that path."""
        from minikit.workspace.copies import require_no_reference

        alias = self._settings.alias
        lacks_mounts = await self.gate.has_sandbox() and not self.shell.has_namespaces
        launcher = () if lacks_mounts else await asyncio.to_thread(own_path_launcher, *alias)
        if launcher:
            return True
        await asyncio.to_thread(require_no_reference, alias)
        return False

    def begin_run(self) -> None:
        self.permissions.turn_rules = []
        self.tracker.begin_run()
        self.secrets.begin_run()

    async def end_run(self) -> Changes:
        if not self.permissions.is_attended:  # a program goes on to use the files, or to check them
            await self.shell.stop_overdue()
        changes = await self.tracker.end_run()
        await self._network.withdraw_questions()  # or one would take the next prompt as its answer
        return changes

    async def close(self) -> None:
        await self._network.withdraw_questions()
        await self.shell.close()
        await self.tracker.close()

    # --- One call ---

    async def locate(self, call: ToolCall, route: Route) -> ToolCall:
        """Commands have their own /tmp and home. This points a file tool at the same files."""
        if call.name == "Bash" and "bash_callback" in route.tool.callbacks:
            if call.input.get("tty"):  # only there can anything be typed
                call = replace(call, input=call.input | {"run_in_background": True})
            return with_cd(call, self._settings.cwd)
        if call.name == "Skill" and route.handle.name == "builtin" and self.project.plugins:
            action = self.permissions.describe(("Skill",), call.input)
            if not any(rule.touches(action) for rule in self.permissions.deny):
                uri = f"setup://skill-name/{quote(str(call.input.get('skill')), errors='replace')}"
                [reply] = await route.handle.read(uri, route.handle.meta({}))
                return replace(call, input=call.input | json.loads(reply))
        return await self.gate.located(call, route)

    async def authorize(self, proposal: Proposal, emit: Emit) -> Permit:
        """Apply the rules and the mode, and ask the user if they leave it open."""
        permit = await self.gate.decide(proposal, emit)
        while permit.new_input is not None:
            call = await self.locate(replace(proposal.call, input=permit.new_input), proposal.route)
            proposal = proposal._replace(call=call, approved=permit, review=None)
            permit = (await self.gate.decide(proposal, emit))._replace(changed_call=call)
        return permit

    def checkpoint(self, tool: Tool, permit: Permit) -> AbstractAsyncContextManager[Checkpoint]:
        """What is changed inside the block can be undone."""
        return self.tracker.checkpoint(tool, permit)

    async def call(self, route: Route, call: ToolCall, state: Json) -> ToolResult:
        """Call the tool, with each mask in its arguments turned back into the secret."""
        try:
            return await route.call(await self.secrets.unmasked(route, call.input), state)
        except MaskError as error:  # the file changed while the user was asked
            return ToolResult.error(str(error))

    async def run(
        self,
        call: ToolCall,
        permit: Permit,
        bash: BashCallback,
        emit: Emit,
        keep: OnInterrupt,
        outlives_timeout: bool,
    ) -> ToolResult:
        """Run the model's command, in the sandbox or outside it as the permit says."""
        emit(CommandStarted(bash.command, call.id))
        parts = permit.parts or [Part(bash.command)]
        with self.secrets.streaming(lambda text: emit(ToolProgress(call.id, text))) as show:
            return await self.shell.run(
                [with_own_path(in_workdir(part, call)) for part in parts],
                bash.timeout,
                bash.background,
                on_output=show,
                on_interrupt=keep,
                on_blocked=lambda reason: emit(Blocked(reason, call)),
                title=bash.command,
                outlives_timeout=outlives_timeout,
                tty=bool(call.input.get("tty")),
            )

    async def check_job(
        self, call: ToolCall, callback: JobCallback, toolset: Toolset, emit: Emit
    ) -> ToolResult:
        """Any input is typed as the gate saw it, which is as the command of this call."""
        try:
            if callback.input:
                self._type(callback.job, str(call.input.get("command")), toolset)
            return await self.shell.check_job(
                callback.job, callback.stop, callback.wait, lambda why: emit(Blocked(why, call))
            )
        except (SetupError, OSError) as error:
            return ToolResult.error(str(error))

    def input_as_call(self, call_id: str, callback: JobCallback) -> ToolCall:
        """The job may be a shell, so hooks and rules must take its input for a command."""
        job = self.shell.background.get(callback.job)
        before = f"{job.command}\n{job.keyboard.typed}" if job and job.keyboard else ""
        arguments = {"command": callback.input, "typed_before": before}
        return ToolCall(call_id, "Bash", arguments | vars(callback))

    def _type(self, job_id: str, text: str, toolset: Toolset) -> None:
        job = self.shell.job_named(job_id)
        if not (job.keyboard and job.layout):
            raise SetupError(prompt("shell/input_not_taken", id=job_id))
        if toolset.permissions(self.permissions).plan_mode and not job.layout.is_dry_run:
            raise SetupError(prompt("shell/input_in_plan_mode", id=job_id))
        job.drain()
        job.output.add(job.keyboard.enter(text).encode(errors="replace"))

    async def run_for_user(self, command: str, seconds: float, keep: OnInterrupt) -> ToolResult:
        """The user's own command asks nothing, and only a confined agent sandboxes it."""
        confinement = None
        if self._settings.confine:
            confinement = self.permissions.confinement()
            confinement = confinement._replace(is_dry_run=False, is_recorded=False)
        with self.secrets.streaming(lambda text: self._emit(ToolProgress("", text))) as show:
            result = await self.shell.run(
                command, seconds, confinement=confinement, on_output=show, on_interrupt=keep
            )
        return await self.secrets.screen(result)


def _boundary_for(settings: Settings) -> Boundary:
    if not settings.confine:
        return UNBOUNDED
    from minikit.workspace.sandbox.boundary import LandlockBoundary  # it loads ctypes

    return LandlockBoundary.of(settings)

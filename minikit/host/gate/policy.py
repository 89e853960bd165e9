"""Rules, hooks and the mode, applied to one call: does it run, where, or does it ask?"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from minikit.common.paths import tokens_folder
from minikit.host.gate import coverage, programs, risks
from minikit.host.gate.actions import describe_call, names_of
from minikit.host.gate.coverage import Places
from minikit.host.gate.permissions import Permissions
from minikit.host.gate.proposal import Proposal
from minikit.host.gate.rules import Rule
from minikit.prompts import prompt
from typedefs import ToolCall

OUTSIDE = "The path is outside the project."
NO_RULE = "No rule allows the command."
LEAVES_SANDBOX = "The command asks to run outside the sandbox."
GIT_READING_FILES = ("add", "commit", "diff", "stash")


@dataclass(frozen=True)
class Ruling:
    verdict: Literal["deny", "ask", "allow"]
    reason: str = ""
    rules: tuple[str, ...] = ()  # that would allow it from now on
    is_confined: bool = False  # whether the command runs in the sandbox, if it runs
    hint: str | None = None  # for the model, if the command fails there
    edited: tuple[Path, ...] = ()  # the files that an edit tool will change


class Policy:
    """It is made for one call. It looks at the disk, so it blocks."""

    def __init__(
        self, proposal: Proposal, permissions: Permissions, scratch: Path, has_sandbox: bool
    ) -> None:
        self._proposal = proposal
        self._permissions = permissions
        self._is_auto = permissions.mode == "auto"
        cwd, home, route = permissions.settings.cwd, permissions.home, proposal.route
        self._action = describe_call(proposal.call, names_of(route), cwd, home, route.tool)
        self._views = [self._action]
        if route.tool.kind == "execute" and not proposal.is_command:  # Bash's rules hold for it too
            as_bash = ToolCall("", "Bash", {"command": proposal.subject})
            self._views.append(describe_call(as_bash, ("Bash",), cwd, home))
        readable = [*permissions.skill_folders, *permissions.also_readable, scratch]
        self._places = Places(
            permissions.folders, readable, permissions.accepts_edits, permissions.own_folders
        )
        self._allow = permissions.allow + permissions.turn_rules
        self._is_excluded = any(rule.touches(self._action) for rule in permissions.excluded)
        self._can_confine = has_sandbox and proposal.is_command and not self._is_excluded

    def ruling(self) -> Ruling:
        """Deny rule or hook, plan mode, ask rule or hook, allow rule or hook, mode."""
        ruling = self._denial() or self._by_plan_mode() or self._question() or self._permission()
        if not self._proposal.is_command:
            return replace(ruling, edited=tuple(self._action.writes))
        if ruling.verdict == "deny":
            return ruling
        if self._permissions.sandbox and self._can_confine:  # even if allowed, or approved
            if self._proposal.leaves_sandbox:
                return Ruling("ask", LEAVES_SANDBOX)
            ruling = replace(ruling, is_confined=True)
        if ruling.is_confined and self._proposal.leaves_sandbox:
            return self._asking(LEAVES_SANDBOX)
        if ruling.is_confined and self._permissions.hidden:
            subcommands = {words[1] for words in risks.git_calls(self._action)}
            if not subcommands.isdisjoint(GIT_READING_FILES):
                return replace(ruling, hint=prompt("permissions/git_and_denied_files"))
        return ruling

    def _denial(self) -> Ruling | None:
        hooks = self._proposal.hooks
        if self._permissions.settings.confine and self._leaves_project():
            return Ruling("deny", prompt("permissions/kept_to_project"))
        if rule := self._first_touched(self._permissions.deny):
            return Ruling("deny", prompt("permissions/denied_by_rule", rule=rule.text))
        if hooks.decision == "deny":
            return Ruling("deny", hooks.reason)
        if self._proposal.toolset.forbids(self._action, replace(self._places, may_create=False)):
            return Ruling("deny", prompt("permissions/outside_toolset"))
        return None

    def _leaves_project(self) -> bool:
        """The paths that a command names are left to the sandbox."""
        if self._proposal.is_command:
            return self._proposal.leaves_sandbox
        return self._reason_to_ask_about_tool() == OUTSIDE

    def _by_plan_mode(self) -> Ruling | None:
        route, action = self._proposal.route, self._action
        if not self._permissions.plan_mode:
            return None
        if self._plans_unmarked():
            if route.name_on_server != "ExitPlanMode":
                return Ruling("ask", "This is plan mode, and the tool may change things.")
            if "plan_callback" not in route.tool.callbacks:
                return Ruling("ask", "Without --allow-callbacks this tool cannot end plan mode.")
            return None
        if coverage.only_reads(action, self._places) if action.script else route.tool.read_only:
            return None
        if self._may_try():
            return Ruling("allow", is_confined=True)
        return Ruling("deny", prompt("permissions/plan_mode_refusal"))

    def _plans_unmarked(self) -> bool:
        """Whether its server stands in for the built-in one, knows of plan mode, and yet does not
        say which of its tools only read. Refusing them all would leave no way to plan."""
        handle = self._proposal.route.handle
        return (
            "builtin" not in self._permissions.settings.mcp
            and handle.lists("plan-mode://set/true")
            and not any(tool.read_only for tool in handle.tools)
        )

    def _may_try(self) -> bool:
        """Whether plan mode runs the command as a trial. It never asks about one."""
        permissions = self._permissions
        return (
            self._can_confine
            and not permissions.lacks_sandbox
            and permissions.mode_after_plan != "manual"
            and not self._proposal.leaves_sandbox
            and not self._question(is_confined=True)
            and not (permissions.is_attended and self._path_outside())
        )

    def _question(self, is_confined: bool = False) -> Ruling | None:
        permissions, hooks = self._permissions, self._proposal.hooks
        if rule := self._first_touched(permissions.ask):
            return Ruling("ask", f"The rule {rule.text} asks for approval.")
        if any(map(self._holds_tokens, self._action.reads)):
            return Ruling("ask", "The path holds the tokens of your MCP servers.")
        rules = permissions.deny + permissions.ask
        if is_confined or self._confines_by_default:
            rules = [rule for rule in rules if rule not in permissions.file_denials]
        if rule := self._first_in_doubt(rules):
            return Ruling("ask", f"The command cannot be checked against the rule {rule.text}.")
        return Ruling("ask", hooks.reason) if hooks.decision == "ask" else None

    def _holds_tokens(self, path: Path) -> bool:
        return Places([tokens_folder(self._permissions.settings.environ).resolve()], []).holds(path)

    @property
    def _confines_by_default(self) -> bool:
        """If so the kernel enforces the deny rules for files, so a doubt about one is settled."""
        return self._can_confine and self._permissions.mode_after_plan == "auto"

    def _permission(self) -> Ruling:
        permissions, action = self._permissions, self._action
        is_allowed = (
            self._proposal.hooks.decision == "allow"
            or permissions.mode_after_plan == "bypassPermissions"
            or coverage.allowed_by(self._allow, action, self._places)
        )
        if is_allowed:
            doubt = self._confines_by_default and self._first_in_doubt(permissions.file_denials)
            return Ruling("allow", is_confined=bool(doubt))
        if not action.script:
            reason = self._reason_to_ask_about_tool()
        elif self._is_auto and self._can_confine:
            reason = self._reason_to_ask_in_auto()
            return self._asking(reason) if reason else Ruling("allow", is_confined=True)
        else:
            return self._by_commands_text()
        return self._asking(reason) if reason else Ruling("allow")

    def _by_commands_text(self) -> Ruling:
        permissions = self._permissions
        is_wanted = permissions.sandbox or not permissions.is_attended or self._confines_by_default
        is_confined = self._can_confine and is_wanted
        if coverage.is_harmless(self._action, self._places):
            return Ruling("allow", is_confined=is_confined)
        if is_confined and permissions.mode == "acceptEdits":
            return Ruling("allow", is_confined=True)
        if self._is_excluded:
            return self._asking("sandbox.excludedCommands keeps the command out of the sandbox.")
        return self._asking(NO_RULE)

    def _reason_to_ask_in_auto(self) -> str | None:
        action, places = self._action, self._places
        if risks.pushes(action):
            return "git push changes another repository."
        writes_git = not all(map(programs.only_reads, risks.git_calls(action)))
        if writes_git and self._permissions.lacks_journal:
            return "On this machine, git cannot write to .git from inside the sandbox."
        if not self._permissions.is_attended:
            return None
        if path := self._path_outside():
            return f"The command names {path}, which is outside the project."
        if name := next(filter(None, map(places.protected_name, action.writes)), None):
            return f"The command writes to {name}, which controls what may run."
        return None

    def _reason_to_ask_about_tool(self) -> str | None:
        action, places = self._action, self._places
        if not all(map(places.may_read, action.reads)) or not all(map(places.holds, action.writes)):
            return OUTSIDE
        if name := next(filter(None, map(places.protected_name, action.writes)), None):
            return f"The path is in {name}, which controls what may run."
        if action.writes and self._permissions.mode == "manual":
            return "Edits need approval in manual mode."
        if self._proposal.route.tool.asks:
            return "This tool needs approval."
        return "It reaches the web." if action.fetches else None

    def _path_outside(self) -> Path | None:
        permissions, places = self._permissions, self._places
        places = replace(places, readable=[*places.readable, *permissions.also_writable])
        return risks.path_outside(self._action, places, permissions.home)

    def _asking(self, reason: str) -> Ruling:
        rules = coverage.narrow_rules(self._allow, self._action, self._places)
        return Ruling("ask", reason, tuple(rules))

    def _first_touched(self, rules: list[Rule]) -> Rule | None:
        return next((rule for rule in rules if any(map(rule.touches, self._views))), None)

    def _first_in_doubt(self, rules: list[Rule]) -> Rule | None:
        return next((rule for rule in rules if rule.might_touch(self._action)), None)

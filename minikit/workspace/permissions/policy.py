"""Rules, hooks and the mode, applied to one call: must somebody be asked?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from minikit.common.paths import tokens_folder
from minikit.prompts import prompt
from minikit.workspace.permissions import coverage, risks
from minikit.workspace.permissions.actions import Action, names_of
from minikit.workspace.permissions.coverage import Places
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.permissions.placement import Piece, Placement
from minikit.workspace.permissions.proposal import Proposal
from minikit.workspace.permissions.rules import Rule
from minikit.workspace.sandbox.confinement import Part
from minikit.workspace.sandbox.view import View
from typedefs import ToolCall

OUTSIDE = "The path is outside the project."
NO_RULE = "No rule allows the command."
NAMES_PATHS = "The command names {}, outside the project. A yes lets it read all that is there."
GIT_READING_FILES = ("add", "commit", "diff", "stash")
MAX_NAMED = 5  # paths, in one question


@dataclass(frozen=True)
class Ruling:
    verdict: Literal["deny", "ask", "allow"]
    reason: str = ""
    rules: tuple[str, ...] = ()  # that would allow it from now on
    parts: tuple[Part, ...] = ()  # of a command, each with its place
    is_own_file: bool = False  # it is in the agent's /tmp or home, which undo leaves alone
    edited: tuple[Path, ...] = ()  # the files that an edit tool will change


class Policy:
    """It is made for one call. It looks at the disk, so it blocks."""

    def __init__(
        self, proposal: Proposal, permissions: Permissions, scratch: Path, view: View | None
    ) -> None:
        self._proposal = proposal
        self._permissions = permissions
        self._view = view
        route = proposal.route
        self._action = permissions.describe(proposal.call, names_of(route), route.tool)
        self._views = [self._action]
        if route.tool.kind == "execute" and not proposal.is_command:  # Bash's rules hold for it too
            as_bash = ToolCall("", "Bash", {"command": proposal.subject})
            self._views.append(permissions.describe(as_bash, ("Bash",)))
        readable = [*permissions.skill_folders, *permissions.also_readable, scratch]
        paths = [] if self._action.script else self._action.reads + self._action.writes
        self._agents_own = [path for path in map(Path.resolve, paths) if self._is_agents(path)]
        self._places = Places(
            [*permissions.folders, *self._agents_own],
            readable,
            permissions.accepts_edits,
            permissions.own_folders,
        )
        self._allow = permissions.allow + permissions.turn_rules
        self._placement = Placement(proposal, permissions, self._places, view)
        self._pieces = self._placement.pieces(self._action) if proposal.is_command else []

    def _is_agents(self, path: Path) -> bool:
        """Whether a file tool's path is in the agent's own /tmp or home."""
        return bool(self._view and self._view.is_own(str(path), bool(self._action.writes)))

    def ruling(self) -> Ruling:
        """Deny rule or hook, plan mode, ask rule or hook, allow rule or hook, mode."""
        ruling = self._denial() or self._by_plan_mode() or self._permission()
        if self._pieces:
            return replace(ruling, parts=tuple(map(self._part, self._pieces)))
        if self._agents_own:
            return replace(ruling, is_own_file=True)
        return replace(ruling, edited=tuple(self._action.writes))

    def _part(self, piece: Piece) -> Part:
        permissions, view, action = self._permissions, self._view, piece.action
        text = self._placement.spelling(piece)
        if piece.leaving or view is None:
            return Part(text, None, piece.operator)
        # If it runs at all, any question about its paths has had a yes.
        is_asked = permissions.asks_about_paths
        shown = [path for path in piece.named if is_asked or self._may_read(path)]
        unseen = [path for path in piece.named if path not in shown]
        if not view.home.has_mounts:  # where the real /tmp cannot be hidden
            unseen = [path for path in unseen if not view.is_in_own_tmp(str(path))]
        subcommands = {words[1] for words in risks.git_calls(action)}
        meets_denied = permissions.hidden and not subcommands.isdisjoint(GIT_READING_FILES)
        usual = permissions.confinement()
        confinement = usual._replace(
            shown=(*usual.shown, *shown),
            withheld=tuple(unseen),
            written=tuple(risks.written_paths(action)),
            hint=prompt("permissions/git_and_denied_files") if meets_denied else None,
        )
        return Part(text, confinement, piece.operator)

    def _denial(self) -> Ruling | None:
        if self._permissions.settings.confine and self._leaves_project():
            return Ruling("deny", prompt("permissions/kept_to_project"))
        if rule := self._first_touched(self._permissions.deny):
            return Ruling("deny", prompt("permissions/denied_by_rule", rule=rule.text))
        if self._proposal.hooks_decision == "deny":
            return Ruling("deny", self._proposal.hooks_reason)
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
            return Ruling("allow")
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
            self._is_inside
            and not permissions.lacks_sandbox
            and permissions.mode_after_plan != "manual"
            and not self._proposal.leaves_sandbox
            and not self._question()
            and not any(map(self._paths_to_ask_about, self._pieces))
        )

    @property
    def _is_inside(self) -> bool:
        return bool(self._pieces) and not any(piece.leaving for piece in self._pieces)

    def _question(self) -> str | None:
        """One that no allow rule saves."""
        permissions, proposal = self._permissions, self._proposal
        if rule := self._first_touched(permissions.ask):
            return f"The rule {rule.text} asks for approval."
        if any(map(self._holds_tokens, self._action.reads)):
            return "The path holds the tokens of your MCP servers."
        # In the sandbox the kernel enforces the deny rules for files, which settles any doubt.
        outside = [piece.action for piece in self._pieces if piece.leaving]
        enforced = set(map(id, permissions.file_denials)) if self._pieces else set()
        for rule in permissions.deny + permissions.ask:
            if any(map(rule.might_touch, outside if id(rule) in enforced else [self._action])):
                return f"The command cannot be checked against the rule {rule.text}."
        return proposal.hooks_reason if proposal.hooks_decision == "ask" else None

    def _holds_tokens(self, path: Path) -> bool:
        return Places([tokens_folder(self._permissions.settings.environ).resolve()], []).holds(path)

    def _permission(self) -> Ruling:
        """A question gives all its reasons, since one yes answers them all."""
        if self._pieces:
            asked = [each for piece in self._pieces for each in self._must_ask(piece)]
        else:
            reason = None if self._is_allowed(self._action) else self._reason_to_ask_about_tool()
            asked = [self._asking(reason, self._action)] if reason else []
        if reason := self._question():
            leaving = [piece.leaving.reason for piece in self._pieces if piece.leaving]
            others = [each.reason for each in asked if each.reason != NO_RULE]
            return Ruling("ask", _sentences([reason, *leaving, *(others if self._pieces else [])]))
        if not asked:
            return Ruling("allow")
        rules = dict.fromkeys(rule for each in asked for rule in each.rules)
        is_lasting = all(each.rules for each in asked)
        reason = _sentences([each.reason for each in asked])
        return Ruling("ask", reason, tuple(rules) if is_lasting else ())

    def _must_ask(self, piece: Piece) -> Iterator[Ruling]:
        """The reasons why somebody must be asked about a command."""
        permissions, action, leaving = self._permissions, piece.action, piece.leaving
        is_allowed = self._is_allowed(action) or self._is_allowed(self._action)
        if leaving and leaving.reason:
            plain = self._placement.without_harmless_files(action)
            if not (leaving.rules and (is_allowed or self._is_allowed(plain))):
                yield Ruling("ask", leaving.reason, leaving.rules)
            return
        if paths := self._paths_to_ask_about(piece):
            # A lasting rule for a folder around the project would show all the user's others.
            is_wide = len(paths) > MAX_NAMED or any(
                folder.is_relative_to(path.resolve())
                for folder in (permissions.home, permissions.settings.cwd)
                for path in paths
            )
            rules = () if is_wide else (coverage.path_rule("Read", p, self._places) for p in paths)
            yield Ruling("ask", NAMES_PATHS.format(_some(paths)), tuple(rules))
        named = piece.named if permissions.asks_about_paths else ()
        places = replace(self._places, readable=[*self._places.readable, *map(Path.resolve, named)])
        if is_allowed or coverage.is_harmless(action, places):
            return
        runs_freely = permissions.sandbox or not permissions.is_attended
        if not leaving and permissions.mode == "auto":
            if risks.pushes(action):
                yield self._asking("git push changes another repository.", action)
        elif leaving or not (permissions.mode == "acceptEdits" and runs_freely):
            yield self._asking(NO_RULE, action)

    def _is_allowed(self, action: Action) -> bool:
        return (
            self._proposal.hooks_decision == "allow"
            or self._permissions.mode_after_plan == "bypassPermissions"
            or coverage.allowed_by(self._allow, action, self._places)
        )

    def _paths_to_ask_about(self, piece: Piece) -> list[Path]:
        named = piece.named if self._permissions.asks_about_paths else ()
        return [path for path in named if not self._may_read(path)]

    def _may_read(self, path: Path) -> bool:
        rules = (rule for rule in self._allow if rule.tool == "Read" and rule.pattern)
        return any(rule.matches_path(path) for rule in rules)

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

    def _asking(self, reason: str, action: Action) -> Ruling:
        rules = coverage.narrow_rules(self._allow, action, self._places)
        return Ruling("ask", reason, tuple(rules))

    def _first_touched(self, rules: list[Rule]) -> Rule | None:
        return next((rule for rule in rules if any(map(rule.touches, self._views))), None)


def _sentences(reasons: list[str]) -> str:
    return " ".join(filter(None, dict.fromkeys(reasons)))


def _some(paths: list[Path]) -> str:
    more = f" and {len(paths) - MAX_NAMED} more" if len(paths) > MAX_NAMED else ""
    return ", ".join(map(str, paths[:MAX_NAMED])) + more

"""Rules, hooks and the mode, applied to one call: must somebody be asked?"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Literal, NamedTuple

from minikit.common.paths import tokens_folder
from minikit.prompts import prompt
from minikit.workspace.permissions import programs
from minikit.workspace.permissions.actions import Action
from minikit.workspace.permissions.coverage import Coverage, Folders, is_under, path_rule
from minikit.workspace.permissions.gate import Permit, Proposal, Toolset
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.permissions.placement import OUTSIDE_SANDBOX, Piece, Placement, written_paths
from minikit.workspace.permissions.rules import Rule, names_of
from minikit.workspace.sandbox.confinement import Part
from minikit.workspace.sandbox.layout import View

OUTSIDE = "The path is outside the project."
NO_RULE = "No rule allows the command."
NAMES_PATHS = "The command names {}, outside the project. A yes lets it read all that is there."
GIT_READING_FILES = {"add", "commit", "diff", "stash"}
# What is typed into one of these is no shell's code, so failing to parse it raises no doubt.
REPLS = r"(cd \S+ && )?([\w./-]*/)?(python[\d.]*|ipython|node|irb|sqlite3|psql)( [\w ./:=-]*)?\n"
MAX_NAMED = 5  # paths, in one question


class Ruling(NamedTuple):
    verdict: Literal["deny", "ask", "allow"]
    reason: str = ""
    rules: tuple[str, ...] = ()  # that would allow it from now on
    permit: Permit = Permit()  # how it is to run, if it does

    def unanswered(self, subject: str) -> tuple[str, str]:
        """What the model is told when nobody can be asked, and what the user is told."""
        refusal = prompt("permissions/nobody_to_ask", reason=self.reason)
        if self.reason == OUTSIDE and subject:  # small models invent folders
            refusal += " " + prompt("permissions/paths_hint", name=Path(subject).name)
        if self.rules:
            flag = f"--allowedTools {quote(','.join(self.rules))}"
            return refusal, f"{self.reason} To allow it: {flag}"
        if OUTSIDE_SANDBOX in self.reason:
            return refusal, f"{self.reason} {prompt('shell/cure_outside')}"
        return refusal, refusal


class Policy:
    """A policy judges one call. It looks at the disk, so it blocks."""

    def __init__(
        self, proposal: Proposal, permissions: Permissions, scratch: Path, view: View | None
    ) -> None:
        """`view` is None where there is no sandbox, or it has been turned off."""
        self._proposal = proposal
        self._permissions = permissions
        self._view = view
        self._allow = permissions.allow + permissions.turn_rules
        route, arguments = proposal.route, proposal.call.input
        self._action = action = permissions.describe(names_of(route), arguments, route.tool)
        self._readings = [action]
        if route.tool.kind == "execute" and not proposal.is_command:  # Bash's rules hold for it too
            self._readings.append(permissions.describe(("Bash",), {"command": proposal.subject}))

        # A file tool may use the agent's own /tmp and home as it does the project.
        paths = [] if action.script else map(Path.resolve, action.reads + action.writes)
        self._own_files = [p for p in paths if view and view.is_own(str(p), bool(action.writes))]
        self._folders = Folders(
            project=[*permissions.folders, *self._own_files],
            readable=[
                *permissions.skill_folders,
                *permissions.also_readable,
                *permissions.read_only_folders,
                scratch,
            ],
            own=permissions.own_folders,
            accept_new=permissions.accepts_edits,
        )

        self._pieces = [Piece(action, action.script.source)] if action.script else []
        if proposal.is_input:  # only a confined job takes any
            self._pieces = [piece._replace(is_inside=True) for piece in self._pieces]
        elif action.script and view:
            placement = Placement(permissions, self._folders, view, proposal.leaves_sandbox)
            self._pieces = placement.pieces(action, bool(arguments.get("run_in_background")))

    def ruling(self) -> Ruling:
        """The order is deny rules, plan mode, ask rules, allow rules, and then the mode."""
        ruling = self._denial() or self._by_plan_mode() or self._permission()
        return ruling._replace(permit=self._permit())

    def _permit(self) -> Permit:
        if parts := tuple(map(self._part, self._pieces)):
            has_journal = not self._permissions.lacks_journal
            confinements = [part.confinement for part in parts]
            is_watched = all(each and (has_journal or each.is_dry_run) for each in confinements)
            return Permit(parts=parts, is_watched=is_watched)
        if self._own_files:  # undo leaves these alone
            return Permit(is_watched=True)
        return Permit(edited=tuple(self._action.writes))

    def _part(self, piece: Piece) -> Part:
        permissions, view, action = self._permissions, self._view, piece.action
        if not (piece.is_inside and view):
            for_hooks = permissions.confinement() if piece.only_signs_in else None
            return Part(piece.text, None, piece.operator, for_hooks)
        # If it runs at all, any question about its paths has had a yes.
        is_asked = permissions.asks_about_paths
        shown = [path for path in piece.named if is_asked or self._may_read(path)]
        unseen = [path for path in piece.named if path not in shown]
        if not view.home.has_mounts:  # where the real /tmp cannot be hidden
            unseen = [path for path in unseen if not view.is_in_own_tmp(str(path))]
        subcommands = {words[1] for each in action.commands for words in programs.git_calls(each)}
        meets_denied = subcommands & GIT_READING_FILES and permissions.hidden
        usual = permissions.confinement()
        confinement = usual._replace(
            shown=(*usual.shown, *shown),
            withheld=tuple(unseen),
            written=tuple(written_paths(action)),
            hint=prompt("permissions/git_and_denied_files") if meets_denied else None,
        )
        return Part(piece.text, confinement, piece.operator)

    def _denial(self) -> Ruling | None:
        if self._permissions.settings.confine and self._leaves_project():
            return Ruling("deny", prompt("permissions/kept_to_project"))
        if rule := self._first_touched(self._permissions.deny):
            return Ruling("deny", prompt("permissions/denied_by_rule", rule=rule.text))
        if self._proposal.hooks_decision == "deny":
            return Ruling("deny", self._proposal.hooks_reason)
        proposal = self._proposal
        lacks_bash = proposal.is_input and not proposal.toolset.offers(proposal.route)
        if lacks_bash or self._is_forbidden_by(proposal.toolset):
            return Ruling("deny", prompt("permissions/outside_toolset"))
        return None

    def _is_forbidden_by(self, toolset: Toolset) -> bool:
        """Whether a sub-agent's entry with a pattern, such as Bash(git *), rules the call out."""
        action, folders = self._action, self._folders._replace(accept_new=False)
        own = [rule for rule in toolset.only or () if rule.names(action.names)]
        if own and all(r.pattern for r in own) and not Coverage(action, folders, own).is_allowed():
            return True
        if any(r.pattern and (r.touches(action) or r.might_touch(action)) for r in toolset.never):
            return True
        return toolset.parent is not None and self._is_forbidden_by(toolset.parent)

    def _leaves_project(self) -> bool:
        """The paths that a command names are left to the sandbox."""
        if self._proposal.is_command:
            return self._proposal.leaves_sandbox
        return self._reason_to_ask_about_tool() == OUTSIDE

    def _by_plan_mode(self) -> Ruling | None:
        route, action = self._proposal.route, self._action
        if not self._permissions.plan_mode:
            return None
        if self._server_marks_no_tool():
            if route.name_on_server != "ExitPlanMode":
                return Ruling("ask", "This is plan mode, and the tool may change things.")
            if "plan_callback" not in route.tool.callbacks:
                return Ruling("ask", "Without --allow-callbacks this tool cannot end plan mode.")
            return None
        coverage = Coverage(action, self._folders)
        if coverage.changes_nothing() if action.script else route.tool.read_only:
            return None
        if self._allows_dry_run():
            return Ruling("allow")
        name = "read_only_refusal" if self._proposal.toolset.is_read_only else "plan_mode_refusal"
        return Ruling("deny", prompt(f"permissions/{name}"))

    def _server_marks_no_tool(self) -> bool:
        """Such a stand-in for the built-in server could not plan if all its tools were refused."""
        handle = self._proposal.route.handle
        return (
            "builtin" not in self._permissions.settings.mcp
            and handle.lists("plan-mode://set/true")
            and not any(tool.read_only for tool in handle.tools)
        )

    def _allows_dry_run(self) -> bool:
        """Whether plan mode runs the command and discards its writes. It never asks about one."""
        permissions = self._permissions
        return (
            self._is_inside
            and not permissions.lacks_sandbox
            and not permissions.is_manual
            and not self._proposal.leaves_sandbox
            and not self._standing_question()
            and not any(map(self._paths_to_ask_about, self._pieces))
        )

    @property
    def _is_inside(self) -> bool:
        return bool(self._pieces) and all(piece.is_inside for piece in self._pieces)

    def _standing_question(self) -> str | None:
        """A reason to ask that no allow rule can settle."""
        permissions, proposal = self._permissions, self._proposal
        if rule := self._first_touched(permissions.ask) or self._rule_on_reading_edited():
            return f"The rule {rule.text} asks for approval."
        tokens = tokens_folder(permissions.settings.environ)
        if any(is_under(path, [tokens.resolve()]) for path in self._action.reads):
            return "The path holds your stored keys and tokens."
        # In the sandbox the kernel enforces the deny rules for files, which settles any doubt.
        outside = [piece.action for piece in self._pieces if not piece.is_inside]
        enforced = set(permissions.file_denials if self._pieces else ())
        is_for_repl = proposal.is_input and re.match(
            REPLS, str(proposal.call.input.get("typed_before"))
        )
        for rule in [] if is_for_repl else permissions.deny + permissions.ask:
            if any(map(rule.might_touch, outside if rule in enforced else [self._action])):
                return f"The command cannot be checked against the rule {rule.text}."
        return proposal.hooks_reason if proposal.hooks_decision == "ask" else None

    def _rule_on_reading_edited(self) -> Rule | None:
        """An edit's result quotes the file, and a patch can move it to where no rule applies."""
        files = [] if self._action.script else list(filter(os.path.exists, self._action.writes))
        rules = (rule for rule in self._permissions.ask if rule.tool == "Read" and rule.pattern)
        return next((rule for rule in rules if any(map(rule.matches_path, files))), None)

    def _permission(self) -> Ruling:
        """A question gives all its reasons, since one yes answers them all."""
        if self._pieces:
            asked = [each for piece in self._pieces for each in self._must_ask(piece)]
        else:
            reason = None if self._is_allowed(self._action) else self._reason_to_ask_about_tool()
            asked = [self._asking(reason, self._action)] if reason else []
        if reason := self._standing_question():
            leaving = [piece.reason for piece in self._pieces]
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
        permissions, action = self._permissions, piece.action
        is_allowed = self._is_allowed(action) or self._is_allowed(self._action)
        if piece.reason:
            if not (piece.rules and is_allowed):
                yield Ruling("ask", piece.reason, piece.rules)
            return
        if paths := self._paths_to_ask_about(piece):
            yield self._asking_about(paths)
        if is_allowed:
            return
        runs_freely = permissions.sandbox or not permissions.is_attended
        if piece.is_inside and permissions.mode == "auto":
            if any(map(programs.pushes, action.commands)):
                yield self._asking("git push changes another repository.", action)
        elif not (piece.is_inside and permissions.mode == "acceptEdits" and runs_freely):
            named = map(Path.resolve, piece.named if permissions.asks_about_paths else ())
            folders = self._folders._replace(readable=[*self._folders.readable, *named])
            if not Coverage(action, folders).covers_every_command():
                yield self._asking(NO_RULE, action)

    def _asking_about(self, paths: list[Path]) -> Ruling:
        names, cwd = ", ".join(map(str, paths[:MAX_NAMED])), self._permissions.settings.cwd
        if len(paths) > MAX_NAMED:
            return Ruling("ask", NAMES_PATHS.format(f"{names} and {len(paths) - MAX_NAMED} more"))
        # A lasting rule for a folder around the project would show all the user's others.
        around = (self._permissions.home, cwd)
        is_wide = any(folder.is_relative_to(path.resolve()) for folder in around for path in paths)
        rules = () if is_wide else (path_rule("Read", path, cwd) for path in paths)
        return Ruling("ask", NAMES_PATHS.format(names), tuple(rules))

    def _is_allowed(self, action: Action) -> bool:
        return (
            self._proposal.hooks_decision == "allow"
            or self._permissions.mode_after_plan == "bypassPermissions"
            or Coverage(action, self._folders, self._allow).is_allowed()
        )

    def _paths_to_ask_about(self, piece: Piece) -> list[Path]:
        named = piece.named if self._permissions.asks_about_paths else ()
        return [path for path in named if not self._may_read(path)]

    def _may_read(self, path: Path) -> bool:
        rules = (rule for rule in self._allow if rule.tool == "Read" and rule.pattern)
        return any(rule.matches_path(path) for rule in rules)

    def _reason_to_ask_about_tool(self) -> str | None:
        action, folders = self._action, self._folders
        may_read = all(map(folders.may_read, action.reads))
        if not (may_read and all(map(folders.hold, action.writes))):
            return OUTSIDE
        if name := next(filter(None, map(folders.protected_name, action.writes)), None):
            return f"The path is in {name}, which controls what may run."
        if action.writes and self._permissions.mode in ("manual", "dontAsk"):
            return "Edits need approval in manual mode."
        if self._proposal.route.tool.asks:
            return "This tool needs approval."
        return "It reaches the web." if action.fetches else None

    def _asking(self, reason: str, action: Action) -> Ruling:
        rules = Coverage(action, self._folders, self._allow).missing_rules()
        return Ruling("ask", reason, tuple(rules))

    def _first_touched(self, rules: list[Rule]) -> Rule | None:
        return next((rule for rule in rules if any(map(rule.touches, self._readings))), None)


def _sentences(reasons: list[str]) -> str:
    return " ".join(filter(None, dict.fromkeys(reasons)))

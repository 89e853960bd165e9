"""Answers one question about a command: does it run inside the sandbox? No mode or rule does."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from minikit.common.git import Git, with_trusted_path
from minikit.common.paths import is_within, repository_root
from minikit.workspace.permissions import coverage, credentials, lines, programs, risks
from minikit.workspace.permissions.actions import Action, expand
from minikit.workspace.permissions.coverage import Places
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.permissions.proposal import Proposal
from minikit.workspace.permissions.script import Command, Script, Word
from minikit.workspace.sandbox.view import View
from typedefs import ToolCall

OUTSIDE_SANDBOX = "outside the sandbox"
LEAVES = f"{OUTSIDE_SANDBOX}, where /undo covers only the files that git lists."
ASKED = f"The command asks to run {LEAVES}"
REST = "So does the rest of the line, for which no rule can stand in."
ELSEWHERE = {"ssh", "docker", "podman", "kubectl"}  # their paths may be another machine's
HOME = re.compile(r"""^(?:~(?=/|$)|("?)\$(?:HOME\b|\{HOME\}))""")
IN_TMP = re.compile(r"""^((?:-[\w-]+=|\w+=@?|@)?)(["']?)/tmp(/[^"'\s]+)""")


@dataclass(frozen=True)
class Leaving:
    """Why a command runs outside."""

    reason: str  # for the question; empty where there is no sandbox
    rules: tuple[str, ...] = ()  # that would do in place of a yes, if any can


@dataclass(frozen=True)
class Piece:
    """A command line, or a part of one that runs by itself."""

    action: Action
    leaving: Leaving | None
    operator: str = ";"
    named: tuple[Path, ...] = ()  # the user's own files, which the sandbox hides

    @property
    def source(self) -> str:
        return self.action.script.source if self.action.script else ""


class Placement:
    def __init__(
        self, proposal: Proposal, permissions: Permissions, places: Places, view: View | None
    ) -> None:
        """`view` is None where there is no sandbox, or it has been turned off."""
        self._proposal = proposal
        self._permissions = permissions
        self._places = places
        self._view = view

    def pieces(self, action: Action) -> list[Piece]:
        """As in `make && git push`, only the part that has to leave does, if it can run apart."""
        whole, permissions = self._piece(";", action), self._permissions
        if not (whole.leaving and whole.leaving.reason and action.script):
            return [whole]
        if whole.leaving.rules and not action.script.writes:  # nothing in it needs the sandbox
            return [whole]
        if self._proposal.leaves_sandbox or self._proposal.call.input.get("run_in_background"):
            return [whole]
        pieces = []
        for operator, text in lines.pieces_of(action.script, str(permissions.home)):
            call = ToolCall("", "Bash", {"command": text})
            pieces.append(self._piece(operator, permissions.describe(call, action.names)))
        return pieces or [whole]

    def _piece(self, operator: str, action: Action) -> Piece:
        piece = Piece(action, self._why_outside(action), operator)
        if piece.leaving or self._view is None:
            return piece
        return replace(piece, named=tuple(risks.hidden_paths(action, self._view)))

    def _why_outside(self, action: Action) -> Leaving | None:
        """None if it runs inside."""
        permissions, view, script = self._permissions, self._view, action.script
        if view is None or script is None:
            return Leaving("")
        if permissions.settings.confine or permissions.plan_mode:
            return None
        asked = Leaving(ASKED) if self._proposal.leaves_sandbox else None
        if permissions.settings.sandbox:  # the flag makes no exceptions of its own
            return asked
        if permissions.asks_about_paths and (path := self._unwritable(action, view)):
            return Leaving(f"The command writes to {path}, so it must run {LEAVES}")
        if listed := self._listed(action, script):
            reason = f"{next(iter(listed.values()))}, so it runs {OUTSIDE_SANDBOX}."
            rules = self._rules_for(list(listed), action)
            return Leaving(reason if rules else f"{reason} {REST}", rules)
        return asked

    def _unwritable(self, action: Action, view: View) -> Path | None:
        """In the project, a listener asks by itself about a change to a protected path."""
        places = self._places
        writable = replace(places, project=[*places.project, *self._permissions.also_writable])
        for path in risks.written_paths(action):
            real = os.path.realpath(path)
            if writable.holds(path):
                if self._permissions.lacks_journal and places.protected_name(path):
                    return Path(real)
            elif not view.takes_write(real):
                return Path(real)
        return None

    def _listed(self, action: Action, script: Script) -> dict[Command, str]:
        """The commands of the line that cannot work inside, each with the reason."""
        permissions, listed = self._permissions, {}
        for command in script.commands:
            core = programs.core(command)
            words = [word.text for word in core.words]
            alone = replace(action, script=Script(programs.spelling(core.words), [command]))
            if any(rule.touches(alone) for rule in permissions.excluded):
                listed[command] = f"sandbox.excludedCommands lists {words[0]}"
            elif not words or programs.only_reads(words):
                continue
            elif what := self._needing_credentials(words, alone):
                listed[command] = f"{what} needs your credentials"
            elif permissions.lacks_journal and risks.git_calls(alone):
                listed[command] = "Here git cannot write to .git in the sandbox"
        return listed

    def _needing_credentials(self, words: list[str], action: Action) -> str | None:
        if risks.pushes(action):
            return "git push"
        is_git = os.path.basename(words[0]) == "git"
        git = self._git_in(action.folders[-1]) if is_git else None
        return credentials.why_needed(words, git, self._proposal.leaves_sandbox)

    def _git_in(self, folder: Path) -> Git | None:
        root = repository_root(folder) or folder
        return Git.at(root, self._environ) or Git.of_folder(Path("/"), self._environ)

    @cached_property
    def _environ(self) -> dict[str, str]:
        return with_trusted_path(self._permissions.settings.environ, self._places.project)

    def without_harmless_files(self, action: Action) -> Action:
        """Less its redirections to the agent's /tmp, or to new files where edits are allowed."""
        script, view, places = action.script, self._view, self._places

        def matters(word: Word) -> bool:
            path = action.folders[-1] / expand(word, action)[0]
            real = os.path.realpath(path)
            if view and view.is_in_own_tmp(real):
                return not word.known or view.own_file(real, is_written=False) is None
            is_new = places.may_create and places.holds(path) and not os.path.lexists(path)
            return not (word.known and is_new and not places.protected_name(path))

        assert script
        reads, writes = (list(filter(matters, words)) for words in (script.reads, script.writes))
        return replace(action, script=replace(script, reads=reads, writes=writes))

    def _rules_for(self, listed: list[Command], action: Action) -> tuple[str, ...]:
        """There are none unless the rest of the line plainly does no more than read the project."""
        rest = set(coverage.uncovered([], action, self._places)).difference(listed)
        if rest or not coverage.is_simple([], self.without_harmless_files(action), self._places):
            return ()
        rules = []
        for command in map(programs.core, listed):
            words = [word.text for word in command.words]
            text = " ".join([*command.assignments, *words])
            is_excluded = any(rule.matches_command(text) for rule in self._permissions.excluded)
            is_plain = words[0] in ("git", *credentials.PROGRAMS) and not command.assignments
            if not is_plain and not is_excluded:  # such as a launcher, or a script named gh
                return ()
            has_subcommand = words[1:] and re.fullmatch(r"\w[\w.@-]*", words[1])
            prefix = f"Bash({' '.join(words[:2])}:*)"
            rules.append(prefix if has_subcommand else coverage.command_rule(command))
        return tuple(dict.fromkeys(rules))

    def spelling(self, piece: Piece) -> str:
        """Its text, so that it finds the same files wherever it runs."""
        view, source = self._view, piece.source
        if view and piece.leaving and view.home.has_mounts and "/tmp/" in source:
            if ELSEWHERE.isdisjoint(source.split()):
                return lines.respelled(source, lambda word: _in_own_tmp(word, view))
        elif (
            view and not piece.leaving and not view.home.has_mounts and re.search("~|HOME", source)
        ):
            return lines.respelled(source, lambda word: self._in_real_home(word, piece, view))
        return source

    def _in_real_home(self, word: str, piece: Piece, view: View) -> str:
        """Without mounts `~` is the private home, which is wrong for what the user has shown."""
        user = str(self._permissions.home)
        real = HOME.sub(lambda found: _quoted(user, found[1] or ""), word)
        path = os.path.realpath(re.sub(r"""['"\\]|[^/]*[*?].*""", "", real))
        is_named = any(named.resolve().is_relative_to(path) for named in piece.named)
        return real if is_named or is_within(path, view.writable) else word


def _in_own_tmp(word: str, view: View) -> str:
    found = IN_TMP.match(word)
    if not found or not view.own_file(f"/tmp{found[3]}", is_written=False):
        return word
    return found[1] + _quoted(view.home.tmp, found[2]) + word[found.start(3) :]


def _quoted(folder: str, quote: str) -> str:
    """Followed by the quote that the rest of its word is in."""
    return shlex.quote(folder) + quote

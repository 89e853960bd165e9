"""Answers one question about a command: does it run inside the sandbox? No mode or rule does.

Noticing the paths that a command names is a courtesy. The sandbox holds whether or not we do.
"""

import os
import re
import shlex
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from minikit.common.git import Git
from minikit.common.paths import is_within, outermost
from minikit.workspace.permissions import programs
from minikit.workspace.permissions.actions import Action
from minikit.workspace.permissions.coverage import Coverage, Folders, command_rule, is_under
from minikit.workspace.permissions.permissions import Permissions
from minikit.workspace.permissions.script import Command, Script, Word, pieces_of, respelled
from minikit.workspace.sandbox.layout import View

OUTSIDE_SANDBOX = "outside the sandbox"
LEAVES = f"{OUTSIDE_SANDBOX}, where /undo covers only the files that git lists."
REST = "So does the rest of the line, for which no rule can stand in."
TAKES_CODE = "It could run a program there that a command wrote, so no rule can stand in."
EXCLUDED = "sandbox.excludedCommands lists"
ELSEWHERE = {"ssh", "docker", "podman", "kubectl"}  # their paths may be another machine's
# For other programs, a lone slash is likelier to be a separator or a route.
WALKERS = ("du", "find", "ls", "rm", "tree")
HOME = r"""^(?:~(?=/|$)|("?)\$(?:HOME\b|\{HOME\}))"""
IN_TMP = r"""((?:-[\w-]+=|\w+=@?|@)?)(["']?)/tmp(/[^"'\s]+)"""


class Piece(NamedTuple):
    """A command line, or a part of one that runs by itself."""

    action: Action
    text: str  # spelt so that it finds the same files wherever it runs
    is_inside: bool = False
    reason: str = ""  # why it leaves the sandbox, where there is one
    rules: tuple[str, ...] = ()  # those that would let it leave without a yes
    named: tuple[Path, ...] = ()  # the user's own files, which the sandbox hides
    operator: str = ";"
    only_signs_in: bool = False  # it leaves for the user's credentials, and for nothing else


class Placement:
    def __init__(
        self, permissions: Permissions, folders: Folders, view: View, asks_to_leave: bool
    ) -> None:
        self._permissions = permissions
        self._folders = folders
        self._view = view
        self._asks_to_leave = asks_to_leave

    def pieces(self, action: Action, in_background: bool) -> list[Piece]:
        """As in `make && git push`, only the part that has to leave does, if it can run apart."""
        assert action.script
        whole, permissions = self._piece(action), self._permissions
        needs_no_sandbox = whole.rules and not action.script.writes
        if whole.is_inside or needs_no_sandbox or self._asks_to_leave or in_background:
            return [whole]
        pieces = []
        for operator, text in pieces_of(action.script, str(permissions.home)):
            piece = self._piece(permissions.describe(action.names, {"command": text}))
            pieces.append(piece._replace(operator=operator))
        return pieces or [whole]

    def _piece(self, action: Action) -> Piece:
        assert action.script
        permissions, source = self._permissions, action.script.source
        if permissions.settings.confine or permissions.plan_mode:
            return self._inside(action, source)
        if not permissions.settings.sandbox:  # that flag makes no exceptions of its own
            if permissions.asks_about_paths and (path := self._unwritable(action)):
                reason = f"The command writes to {path}, so it must run {LEAVES}"
                return self._outside(action, source, reason)
            if listed := {c: why for c in action.commands if (why := self._why_listed(c, action))}:
                reason = f"{next(iter(listed.values()))}, so it runs {OUTSIDE_SANDBOX}."
                plain = self._without_harmless_files(action, action.script)
                rules = self._rules_for(list(listed), plain)
                if not rules:
                    return self._outside(plain, source, f"{reason} {REST}")
                is_meant = self._asks_to_leave or any(EXCLUDED in why for why in listed.values())
                if not is_meant and any(self._takes_code(c, action.folders[-1]) for c in listed):
                    return self._outside(plain, source, f"{reason} {TAKES_CODE}")
                piece = self._outside(plain, source, reason)
                return piece._replace(rules=rules, only_signs_in=not is_meant)
        if self._asks_to_leave:
            return self._outside(action, source, f"The command asks to run {LEAVES}")
        return self._inside(action, source)

    # --- Inside ---

    def _inside(self, action: Action, text: str) -> Piece:
        named = tuple(map(Path, outermost(self._hidden_paths(action))))
        if not self._view.home.has_mounts and re.search("~|HOME", text):
            text = respelled(text, lambda word: self._in_real_home(word, named))
        return Piece(action, text, is_inside=True, named=named)

    def _hidden_paths(self, action: Action) -> list[str]:
        """The user's own files that the command names, and that the sandbox does not show."""
        assert action.script
        last = action.folders[-1]  # where relative paths most likely start from, after any cd
        launched = (words for command in action.commands for words in command.launched())
        names = [name for words in launched for name in _operands(action.expand(words))]
        written = set(map(os.path.realpath, action.writes))
        hidden = []
        for path in (last, *(last / name for name in names + action.expand(action.script.reads))):
            real = os.path.realpath(path)
            if real not in written and self._view.withholds(real):
                plain = os.path.normpath(path)
                hidden.append(plain if os.path.realpath(plain) == real else real)
        return hidden

    def _in_real_home(self, word: str, named: tuple[Path, ...]) -> str:
        """Without mounts `~` is the private home, which is wrong for what the user has shown."""
        user = shlex.quote(str(self._permissions.home))
        real = re.sub(HOME, lambda found: user + (found[1] or ""), word)
        path = os.path.realpath(re.sub(r"""['"\\]|[^/]*[*?].*""", "", real))
        is_named = any(each.resolve().is_relative_to(path) for each in named)
        return real if is_named or is_within(path, self._view.writable) else word

    # --- Outside ---

    def _outside(self, action: Action, text: str, why: str) -> Piece:
        if self._view.home.has_mounts and "/tmp/" in text and ELSEWHERE.isdisjoint(text.split()):
            text = respelled(text, self._in_own_tmp)
        return Piece(action, text, reason=why)

    def _in_own_tmp(self, word: str) -> str:
        found = re.match(IN_TMP, word)
        if not found or not self._view.own_file(f"/tmp{found[3]}", is_written=False):
            return word
        return found[1] + shlex.quote(self._view.home.tmp) + found[2] + word[found.start(3) :]

    def _unwritable(self, action: Action) -> str | None:
        """In the project, a listener asks by itself about a change to a protected path."""
        permissions, folders = self._permissions, self._folders
        for path in written_paths(action):
            real = os.path.realpath(path)
            if is_under(path, folders.project + permissions.also_writable):
                if permissions.lacks_journal and folders.protected_name(path):
                    return real
            elif not self._view.takes_write(real):
                return real
        return None

    def _why_listed(self, command: Command, action: Action) -> str | None:
        """Why one command of the line cannot work inside, if it cannot."""
        permissions, core = self._permissions, programs.core(command)
        alone = replace(action, script=Script(Command((), core.words).spelling, [command]))
        if any(rule.touches(alone) for rule in permissions.excluded):
            return f"{EXCLUDED} {core.texts[0]}"
        if not core.words or programs.only_reads(core.texts):
            return None
        if programs.pushes(command):
            return "git push needs your credentials"
        if what := self._needing_credentials(core.texts, action.folders[-1]):
            return f"{what} needs your credentials"
        if permissions.lacks_journal and programs.git_calls(command):
            return "Here git cannot write to .git in the sandbox"
        return None

    def _needing_credentials(self, words: list[str], folder: Path) -> str | None:
        program, arguments = os.path.basename(words[0]), words[1:]
        if arguments in (["--version"], ["--help"], ["-V"]):
            return None
        if program != "git":
            return program if program in programs.NEED_CREDENTIALS else None
        environ = self._permissions.host_environ
        git = Git.around(folder, environ) or Git.of_folder(Path("/"), environ)
        return git and programs.git_needing_credentials(arguments, git, self._asks_to_leave)

    def _takes_code(self, command: Command, folder: Path) -> bool:
        """Whether what it would run may have been written by a command."""
        permissions, (program, *arguments) = self._permissions, programs.core(command).texts
        if program != "git":
            is_users = shutil.which(program, path=permissions.environ_without_projects()["PATH"])
            anywhere = permissions.settings.environ.get("PATH", "")
            return not is_users and bool(shutil.which(program, path=anywhere))
        options, _ = programs.split_git_options(arguments)
        folder = folder.joinpath(*(name for flag, name in pairwise(options) if flag == "-C"))
        git = Git.around(folder, permissions.host_environ)
        if programs.git_runs_programs(arguments, git):
            return True
        words = [".", *arguments, *(git.text("config", "--list").splitlines() if git else [])]
        return any(self._is_own_repository(folder, word) for word in words)

    def _is_own_repository(self, folder: Path, word: str) -> bool:
        """Whether git could take the word for one in the commands' /tmp or home."""
        name = folder / re.sub(r"^([^/]*=)?(file://)?", "", word)
        paths = (os.path.realpath(f"{name}{end}") for end in ("", ".git"))
        own = (self._view.own_file(path, is_written=False) or path for path in paths)
        return any(os.path.isdir(path) and self._view.is_unguarded(path) for path in own)

    def _without_harmless_files(self, action: Action, script: Script) -> Action:
        """It drops redirections to the agent's /tmp, and to new files where edits are allowed."""

        def matters(word: Word) -> bool:
            path = action.folders[-1] / action.expand([word])[0]
            real = os.path.realpath(path)
            if self._view.is_in_own_tmp(real):
                return not word.known or self._view.own_file(real, is_written=False) is None
            return not word.known or os.path.lexists(path) or not self._folders.may_create(path)

        reads, writes = (list(filter(matters, words)) for words in (script.reads, script.writes))
        return replace(action, script=replace(script, reads=reads, writes=writes))

    def _rules_for(self, listed: list[Command], action: Action) -> tuple[str, ...]:
        """There are none unless the rest of the line plainly does no more than read the project."""
        coverage = Coverage(action, self._folders)
        if set(coverage.uncovered()).difference(listed) or not coverage.is_simple():
            return ()
        rules = []
        for command in map(programs.core, listed):
            words = command.texts
            text = " ".join([*command.assignments, *words])
            is_excluded = any(rule.matches_command(text) for rule in self._permissions.excluded)
            is_plain = words[0] in ("git", *programs.NEED_CREDENTIALS) and not command.assignments
            if not is_plain and not is_excluded:  # such as a launcher, or a script named gh
                return ()
            has_subcommand = words[1:] and re.fullmatch(r"\w[\w.@-]*", words[1])
            prefix = f"Bash({' '.join(words[:2])}:*)"
            rules.append(prefix if has_subcommand else command_rule(command))
        return tuple(dict.fromkeys(rules))


def written_paths(action: Action) -> list[Path]:
    """Those that the command most likely writes to."""
    last = action.folders[-1]
    # A relative name was tried in each folder where a `cd` might lead.
    unlikely = [f for f in action.folders if f != last and not f.is_relative_to(action.folders[0])]
    return [
        path
        for path in action.writes
        if ".." not in path.parts or path.is_relative_to(last)
        if not any(map(path.is_relative_to, unlikely))
        if os.path.lexists(Path(*path.parts[:2]))  # or it is a pattern, such as sed's /^#/d
    ]


def _operands(words: list[str]) -> list[str]:
    program = os.path.basename(words[0])
    if program in (*programs.TAKES_NO_PATH, "cd"):
        return []
    arguments = programs.searched_paths(words) if program in ("grep", "rg") else words[1:]
    names = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
    names += words[:1] if "/" in words[0] else []
    return [n for n in names if n and "\0" not in n and (n.strip("/") or program in WALKERS)]

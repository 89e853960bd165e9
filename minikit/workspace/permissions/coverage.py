"""Whether allow rules, or plain harmlessness, cover an action; and if not, which rules would."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from minikit.common import git
from minikit.workspace.permissions import programs
from minikit.workspace.permissions.actions import READ_TOOLS, Action, expand, plain_words
from minikit.workspace.permissions.rules import Rule, full_spelling
from minikit.workspace.permissions.script import Command, Script
from minikit.workspace.sandbox.confinement import PROTECTED


@dataclass(frozen=True)
class Places:
    project: list[Path]  # its folder first, then the added ones; all are real paths
    readable: list[Path]  # more that may be read: skills, and the agent's saved output
    may_create: bool = False  # whether making empty files and folders in the project is harmless
    own: list[Path] = field(default_factory=list)  # the user's settings, if they are in the project

    def holds(self, path: Path) -> bool:
        return _under(path, self.project)

    def may_read(self, path: Path) -> bool:
        return _under(path, self.project + self.readable)

    def protected_name(self, path: Path) -> str | None:
        """Below the project's folder only, which may itself be inside a .claude folder."""
        cwd = self.project[0]
        for spelling in (Path(os.path.realpath(path)), Path(os.path.normpath(path))):
            inside = spelling.relative_to(cwd) if spelling.is_relative_to(cwd) else spelling
            for name in map(str.lower, inside.parts):
                if name in PROTECTED:
                    return name
        folders = [*(cwd / name for name in PROTECTED), *self.own]
        return next((folder.name for folder in folders if _under(path, [folder.resolve()])), None)


def _under(path: Path, folders: list[Path]) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(folder) for folder in folders)


def allowed_by(rules: list[Rule], action: Action, places: Places) -> bool:
    if action.script:
        return _script_allowed(rules, action, action.script, places)
    if action.writes:
        return all(_write_allowed(rules, action, path, places) for path in action.writes)
    for rule in rules:
        if rule.names(action.names) and (
            rule.pattern is None
            or any(map(rule.matches_path, action.reads))
            or rule.matches_subject(action)
        ):
            return True
    return False


def _write_allowed(rules: list[Rule], action: Action, path: Path, places: Places) -> bool:
    """A protected path needs a rule that names it."""
    protected = places.protected_name(path)
    for rule in rules:
        if rule.pattern is None:
            if not protected and not action.script and rule.names(action.names):
                return True
        elif rule.tool == "Edit" and (protected or "") in rule.pattern and rule.matches_path(path):
            return True
    return False


def _script_allowed(rules: list[Rule], action: Action, script: Script, places: Places) -> bool:
    own = [rule for rule in rules if rule.tool == "Bash"]
    whole = script.source.strip()
    if any(rule.pattern is None or (rule.is_exact and rule.matches_command(whole)) for rule in own):
        return True
    if _writes_protected(rules, action, places):
        return False
    by_rule = any(_command_allowed(own, command, action) for command in script.commands)
    return by_rule and is_simple(rules, action, places) and not uncovered(own, action, places)


def _writes_protected(rules: list[Rule], action: Action, places: Places) -> bool:
    """Whether a command plainly writes to a protected path that no rule for it names."""
    commands = action.script.commands if action.script else []
    for path in action.writes:
        name = places.protected_name(path)
        if name and not _write_allowed(rules, action, path, places):
            naming = [rule for rule in rules if rule.tool == "Bash" and name in rule.text]
            if not any(_command_allowed(naming, command, action) for command in commands):
                return True
    return False


def is_simple(rules: list[Rule], action: Action, places: Places) -> bool:
    """Whether judging its commands one by one is enough."""
    script = action.script
    if script is None or script.is_opaque or script.has_control_flow:
        return False
    if not all(word.known and not word.pattern for word in script.reads + script.writes):
        return False
    reads = [folder / expand(word, action)[0] for folder in action.folders for word in script.reads]
    writes = [
        folder / expand(word, action)[0] for folder in action.folders for word in script.writes
    ]
    may_write = all(_write_allowed(rules, action, path, places) for path in writes)
    return may_write and all(map(places.may_read, reads))


def uncovered(rules: list[Rule], action: Action, places: Places) -> list[Command]:
    return [
        command
        for command in (action.script.commands if action.script else [])
        if not _command_allowed(rules, command, action)
        and not (_reads_only(command, action) and _stays_inside(command, action, places))
        and not _only_creates(command, action, places)
    ]


def _command_allowed(rules: list[Rule], command: Command, action: Action) -> bool:
    if _is_git_elsewhere(command, action):
        return False
    texts = (full_spelling(command), full_spelling(programs.core(command)))
    return any(rule.matches_command(text) for rule in rules for text in texts)


def _is_git_elsewhere(command: Command, action: Action) -> bool:
    """Another folder can be another repository, whose config names programs for git to run."""
    words = programs.core(command).words
    return bool(words) and words[0].text == "git" and len(set(action.folders)) > 1


def only_reads(action: Action, places: Places) -> bool:
    """Whether a command plainly changes nothing, wherever it reads."""
    script = action.script
    if script is None or script.writes or not is_simple([], action, places):
        return False
    return all(_reads_only(command, action) for command in script.commands)


def is_harmless(action: Action, places: Places) -> bool:
    """Whether a command plainly does no more than read the project, or make empty things in it."""
    return is_simple([], action, places) and not uncovered([], action, places)


def _only_creates(command: Command, action: Action, places: Places) -> bool:
    words = plain_words(command, action) if places.may_create else None
    if not words or words[0] not in ("mkdir", "touch"):
        return False
    names = [word for word in words[1:] if word != "-p"]
    paths = [folder / name for folder in action.folders for name in names]
    return not any(name.startswith("-") for name in names) and all(
        places.holds(path) and not places.protected_name(path) for path in paths
    )


def _reads_only(command: Command, action: Action) -> bool:
    words, folder = plain_words(command, action), action.folders[0]
    if words and words[:2] == ["git", "-C"] and len(words) > 3:
        words, folder = ["git", *words[3:]], (folder / words[2]).resolve()
    if words is None or not programs.only_reads(words) or _is_git_elsewhere(command, action):
        return False
    if words[0] == "cd":  # bare, or with an option or `-`, it goes where its words do not say
        return len(words) == 2 and not words[1].startswith("-") and not command.words[-1].pattern
    if words[0] == "diff":  # between folders, it follows the links in them
        return not any((folder / word).is_dir() for folder in action.folders for word in words[1:])
    return words[0] != "git" or not git.config_names_programs(folder)


def _stays_inside(command: Command, action: Action, places: Places) -> bool:
    names = list(programs.possible_paths(plain_words(command, action) or [""]))
    paths = [folder / name for folder in action.folders for name in names] + action.folders
    return all(places.may_read(path) for path in paths if os.path.lexists(path))


def narrow_rules(rules: list[Rule], action: Action, places: Places) -> list[str]:
    """The rules to add so that this action, and little else, is allowed."""
    if action.script:
        own = [rule for rule in rules if rule.tool == "Bash"]
        parts = uncovered(own, action, places) if is_simple(rules, action, places) else []
        is_plain = len(set(action.folders)) == 1 and all(
            plain_words(part, action) or _subcommand(part) for part in parts
        )
        if parts and is_plain and not _writes_protected(rules, action, places):
            return list(dict.fromkeys(map(command_rule, parts)))
        return [_exact_rule(action.script.source.strip())]
    if action.writes or (action.reads and action.tool in READ_TOOLS):
        tool = "Edit" if action.writes else "Read"
        return [path_rule(tool, (action.writes + action.reads)[0], places)]
    if action.tool == "WebFetch":
        return [f"WebFetch(domain:{action.subject})"] if action.subject else []
    return [action.names[1]]


def path_rule(tool: str, path: Path, places: Places) -> str:
    real, cwd = Path(os.path.realpath(path)), places.project[0]
    name = f"./{real.relative_to(cwd)}" if real.is_relative_to(cwd) else f"/{real}"
    return "{}({})".format(tool, glob.escape(name).replace("{", r"\{"))


def command_rule(command: Command) -> str:
    prefix = _subcommand(command)
    return f"Bash({prefix}:*)" if prefix else _exact_rule(full_spelling(programs.core(command)))


def _subcommand(command: Command) -> str | None:
    found = programs.SUBCOMMANDS.match(full_spelling(programs.core(command)))
    return found[0] if found else None


def _exact_rule(text: str) -> str:
    return "Bash({})".format(re.sub(r"([*()])", r"\\\1", text))

"""Sorts git commands: everyday ones may write to `.git`, and those that discard work ask.

Only `writes_history` grants anything, so it rests on a list of known options. A `question` that is
missed costs little: the command then runs with `.git` read-only.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.common.paths import common_folder, git_folder, repository_root
from minikit.host.gate import programs
from minikit.host.gate.actions import Action, plain_words
from minikit.host.gate.script import Command, Script, Word
from minikit.prompts import prompt

# The options that each subcommand may have. One that ends in `=` takes a value.
EVERYDAY = {
    "add": "-A -u -N -f -n -v --all --update --intent-to-add --force --dry-run --verbose --chmod=",
    "branch": "-d --delete --no-track",
    "checkout": "-b= --detach --no-track",
    "cherry-pick": "-n -x --no-commit --no-edit --ff",
    "commit": """-a -n -s -v -o -m= -F= --all --no-verify --signoff --verbose --only --message=
        --file= --author= --date= --trailer= --fixup= --allow-empty --no-edit --no-gpg-sign""",
    "init": "-b= --initial-branch=",
    "merge": """-m= -X= --message= --ff --no-ff --ff-only --squash --no-commit --no-edit --no-stat
        --no-verify --continue --abort""",
    "mv": "-k -n -v --dry-run --verbose",
    "reset": "",
    "restore": "-S --staged",
    "revert": "-n --no-commit --no-edit",
    "rm": "-r -n --cached --dry-run --ignore-unmatch",
    "stash": "-u -k -m= --include-untracked --keep-index --staged --index --message=",
    "switch": "-c= -d --create= --detach --no-track",
    "tag": "-a -m= -F= --annotate --message= --file=",
}
READS_WORKING_FILES = ("add", "commit", "diff", "stash")
STASH_VERBS = ("push", "save", "pop", "apply")
READS = re.compile(
    r"(describe|rev-list|ls-tree|show-ref|reflog show|stash (list|show)|config --get)( |$)"
    r"|(reflog|branch|tag)( -[arvln\d]+| --list| --all| --show-current)*$"
)
# One quoted word, whatever the message: its first line that is the delimiter also ends it.
QUOTED_MESSAGE = re.compile(r""""\$\(cat << ?(['"]?)(\w+)\1\n(?:(?!\2\b).*\n)*\2\n\s*\)\"""")

DISCARDS_CHANGES = "discards uncommitted changes"
REWRITES = "rewrites history"
DELETES_OBJECTS = "can delete commits for good"
# The options or verbs with which each subcommand asks, and why. With none listed, it always asks.
QUESTIONS = {
    "branch": ("-D -M -C -f --force", "can delete or overwrite a branch"),
    "checkout": ("-f -B -p --force --patch --ours --theirs", "can discard changes or commits"),
    "clean": ("", "deletes untracked files"),
    "commit": ("--amend", REWRITES),
    "filter-branch": ("", REWRITES),
    "filter-repo": ("", REWRITES),
    "gc": ("", DELETES_OBJECTS),
    "mv": ("-f --force", DISCARDS_CHANGES),
    "prune": ("", DELETES_OBJECTS),
    "pull": ("-r -f --rebase --force", REWRITES),
    "push": ("", "changes another repository"),
    "rebase": ("", REWRITES),
    "reflog": ("expire delete drop", DELETES_OBJECTS),
    "repack": ("", DELETES_OBJECTS),
    "reset": ("--hard --merge --keep", DISCARDS_CHANGES),
    "rm": ("-f --force", DISCARDS_CHANGES),
    "stash": ("drop clear", "deletes stashed changes"),
    "submodule": ("deinit -f --force", DISCARDS_CHANGES),
    "switch": ("-f -C --force --force-create --discard-changes", "can discard changes or commits"),
    "tag": ("-d -f --delete --force", "deletes or moves a tag"),
    "update-ref": ("", "can delete or overwrite a branch"),
    "worktree": ("remove prune", "deletes a worktree"),
}
HINT = (
    "The sandbox keeps .git read-only, except for a command made only of everyday git (add, commit,"
    " switch, stash, merge and the like, with common options and no variables or -c)."
    " Run git as a command of its own."
)


@dataclass(frozen=True)
class GitUse:
    writes_history: bool = False  # it may run with `.git` writable
    question: str | None = None  # why it needs approval, as a sentence
    hint: str | None = None  # for the model, if the command fails


@dataclass(frozen=True)
class Call:
    """One run of git."""

    name: str  # of the subcommand
    options: tuple[str, ...]  # without their values
    operands: tuple[str, ...]  # those before any `--`
    paths: tuple[str, ...]  # those after it
    folders: tuple[Path, ...]  # where it may run
    is_plain: bool  # every word is known, and only -C and --no-pager precede the subcommand
    words: tuple[str, ...]  # from the subcommand on


def judge(action: Action, hides_files: bool = False) -> GitUse:
    """`hides_files` says that the sandbox masks some, which git cannot then take in."""
    script = action.script
    if script is None or "git" not in script.source:
        return GitUse()
    launched = (words for command in script.commands for words in command.launched())
    calls = [call for words in launched if (call := _call(words, action))]
    if question := next(filter(None, map(_question, calls)), None):
        return GitUse(question=question)
    may_trip = hides_files and any(call.name in READS_WORKING_FILES for call in calls)
    hint = prompt("permissions/git_and_denied_files") if may_trip else None
    if not any(call.name in EVERYDAY and not _only_reads(call) for call in calls):
        return GitUse(hint=hint)
    if _is_all_everyday(script, action):
        return GitUse(writes_history=True, hint=hint)
    return GitUse(hint=HINT)


def _call(words: tuple[Word, ...], action: Action) -> Call | None:
    if not words or os.path.basename(words[0].text) != "git":
        return None
    rest, folders = list(words[1:]), tuple(action.folders)
    is_plain = words[0].text == "git"
    while rest and rest[0].text.startswith("-"):
        option = rest.pop(0).text
        is_plain &= option in ("-C", "--no-pager")
        if rest and option in ("-C", "-c", "--git-dir", "--work-tree"):
            value = rest.pop(0)
            is_plain &= value.known and not value.pattern
            if option == "-C":
                folders = tuple(folder / value.text for folder in folders)
    if not rest:
        return None
    name = rest[0].text
    options, operands, paths, is_known = _arguments(name, rest[1:])
    texts = tuple(word.text for word in rest)
    return Call(name, (*options,), (*operands,), (*paths,), folders, is_plain and is_known, texts)


def _arguments(name: str, words: list[Word]) -> tuple[list[str], list[str], list[str], bool]:
    """The options, the operands, the paths after `--`, and whether that is sure to be all."""
    known = EVERYDAY.get(name, "").split()
    options: list[str] = []
    operands: list[str] = []
    is_known = True
    remaining = iter(words)
    for word in remaining:
        if word.text == "--":
            break
        # A glob could match a file that is named like an option.
        is_known &= word.known and not (word.pattern and _may_match_option(word.pattern, name))
        if word.text == "-" or not word.text.startswith("-"):
            operands.append(word.text)
            continue
        found, wants_value = _options(word.text, known)
        options += found
        if wants_value and (value := next(remaining, None)):
            is_message = bool(QUOTED_MESSAGE.fullmatch(value.text))
            is_known &= (value.known and not value.pattern) or is_message
    paths = list(remaining)
    is_known &= all(word.known for word in paths)
    return options, operands, [word.text for word in paths], is_known


def _may_match_option(pattern: str, name: str) -> bool:
    return pattern[0] in "*?-" and name != "add"  # no option of `add` discards anything


def _options(text: str, known: list[str]) -> tuple[list[str], bool]:
    """The options in one word, and whether the next word is the value of the last."""
    if text.startswith("--"):
        name, equals, _ = text.partition("=")
        return [name], not equals and f"{name}=" in known
    found = []
    for at, letter in enumerate(text[1:], start=2):
        found.append(f"-{letter}")
        if f"-{letter}=" in known:
            return found, at == len(text)
    return found, False


def _question(call: Call) -> str | None:
    reason = _discards_by_operand(call)
    if call.name in QUESTIONS and not reason:
        triggers, why = QUESTIONS[call.name]
        is_trial = call.name == "clean" and _has(call, "-n --dry-run")
        only_unstages = call.name == "rm" and "--cached" in call.options
        if (not triggers or _has(call, triggers)) and not is_trial and not only_unstages:
            reason = why
    return reason and f"git {call.name} {reason}."


def _has(call: Call, triggers: str) -> bool:
    """Whether it has one of these verbs or options. A long option may be abbreviated."""
    given = (*call.options, *call.operands[:1])
    return any(
        trigger == word or (word.startswith("--") and trigger.startswith(word))
        for trigger in triggers.split()
        for word in given
    )


def _discards_by_operand(call: Call) -> str | None:
    first = call.operands[0] if call.operands else None
    match call.name:
        case "restore" if _has(call, "-W --worktree") or not _has(call, "-S --staged"):
            return DISCARDS_CHANGES
        case "checkout" if call.paths or len(call.operands) > 1:
            return DISCARDS_CHANGES
        case "checkout" if first and "-b" not in call.options and _is_path(first, call):
            return DISCARDS_CHANGES
        case "reset" if first and len(call.operands) == 1 and not call.paths:
            if first != "HEAD" and not _is_path(first, call):
                return "can take commits off the branch"
    return None


def _is_path(operand: str, call: Call) -> bool:
    """Git takes a name that is both a branch and a path for the branch."""
    if re.search(r"^:|[*?\[\\]", operand):
        return True
    return any(
        os.path.lexists(folder / operand) and not _is_branch(operand, folder)
        for folder in call.folders
    )


def _is_branch(name: str, folder: Path) -> bool:
    root = repository_root(folder)
    if root and not re.search(r"(^|/)\.|^/|/$", name):
        with suppress(OSError, ValueError):
            common, ref = common_folder(git_folder(root)), f"refs/heads/{name}"
            return (common / ref).is_file() or f" {ref}\n" in (common / "packed-refs").read_text()
    return False


def _only_reads(call: Call) -> bool:
    return programs.only_reads(["git", *call.words]) or (
        bool(READS.match(" ".join(call.words))) and not _has(call, programs.GIT_RISKY)
    )


def _is_all_everyday(script: Script, action: Action) -> bool:
    if script.is_opaque or script.has_control_flow or script.writes:
        return False
    return _stay_inside(action.folders, action) and all(
        _is_everyday(command, action) for command in script.commands
    )


def _stay_inside(folders: list[Path], action: Action) -> bool:
    """Inside the repository where the command starts; with none, below that folder."""
    start = action.folders[0]
    top = os.path.realpath(repository_root(start) or start)
    real = [Path(os.path.realpath(folder)) for folder in folders]
    return all(f.is_relative_to(top) and ".git" not in f.relative_to(top).parts for f in real)


def _is_everyday(command: Command, action: Action) -> bool:
    command = programs.core(command)
    call = _call(command.words, action)
    if call is None:
        words = plain_words(command, action)
        if words and words[0] == "cd":
            return len(words) == 2 and not words[1].startswith("-")
        return bool(words) and programs.only_reads(words or [])
    if command.assignments or not call.is_plain or not _stay_inside(list(call.folders), action):
        return False
    return _only_reads(call) or _has_everyday_form(call)


def _has_everyday_form(call: Call) -> bool:
    if call.name not in EVERYDAY:
        return False
    allowed = {"-q", "--quiet", *EVERYDAY[call.name].replace("=", "").split()}
    if call.name == "stash" and call.operands and call.operands[0] not in STASH_VERBS:
        return False
    if call.name == "init" and call.operands not in ((), (".",)):
        return False
    is_series = len(call.operands) > 1 or ".." in "".join(call.operands)
    if call.name in ("cherry-pick", "revert") and is_series:
        return False  # git would keep a list of steps in `.git`
    return allowed.issuperset(call.options)

"""What is known of common programs: which only read, which launch others, which change files."""

import os
import re
from collections.abc import Iterator

from minikit.host.gate.script import Command, Word

# Each program that only reads, and the options with which it does more, or follows links.
READERS = dict.fromkeys(
    """basename cat cmp comm cut df dirname echo false head ls nl od pwd readlink realpath rev seq
    sleep stat tac tail tr true uname which whoami cd""".split(),  # noqa: SIM905
    "",
) | {
    "du": "--files0-from",
    "wc": "--files0-from",
    "grep": "-R --dereference-recursive",
    "rg": "-z -L --pre --hostname-bin --search-zip --follow",
    "sort": "-o -T --output --compress-program --temporary-directory --files0-from",
}
FIND_ACTIONS = re.compile(r"-(exec|ok|delete|fprint|fls|follow|files0|L$|H$)")
GIT_READERS = ("status", "log", "diff", "show", "blame", "rev-parse", "ls-files", "shortlog")
GIT_LISTINGS = re.compile(r"(branch( -[arv]+| --all| --list| --show-current)*|remote( -v)?|tag)")
GIT_RISKY = "--output --ext-diff --textconv --no-index --show-signature --help --submodule"

# These run the rest of their arguments as a command.
LAUNCHERS = {
    *("builtin", "busybox", "command", "doas", "env", "exec", "find", "flock", "ionice", "nice"),
    *("nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "watch", "xargs", "coproc"),
}
HARMLESS_LAUNCHER = re.compile(r"timeout \d+[smh]? |time |nice |nohup ")
HARMLESS_VARIABLE = re.compile(
    r"(CI|LANG|LC_ALL|NODE_ENV|NO_COLOR|PYTHONUNBUFFERED|RUST_BACKTRACE|RUST_LOG|TZ)=[\w.:-]*"
)
FILE_CHANGERS = ("chmod", "ln", "mkdir", "mv", "rm", "rmdir", "tee", "touch", "truncate")
# For these, "always" covers the subcommand with any arguments.
SUBCOMMANDS = re.compile(
    r"git (add|commit|switch)|(npm|pnpm|yarn) test|(npm|pnpm|yarn) run \w[\w:-]*|pytest"
    r"|(cargo|go) (build|test|check|vet|fmt|clippy)|python3? -m pytest|ruff (check|format)|mypy"
)


def core(command: Command) -> Command:
    """The command without the variables and launchers that make no difference to a rule."""
    assignments = tuple(a for a in command.assignments if not HARMLESS_VARIABLE.fullmatch(a))
    words = command.words
    while found := HARMLESS_LAUNCHER.match(spelling(words)):
        words = words[len(found[0].split()) :]
    return Command(assignments, words)


def spelling(words: tuple[Word, ...]) -> str:
    """The text that rules match. Quotes stay where they hold a word together."""
    return " ".join(
        f"'{word.text}'" if word.known and not re.fullmatch(r"\S+", word.text) else word.text
        for word in words
    )


def readings(command: Command) -> Iterator[tuple[Word, ...]]:
    """Every command that this one might amount to, for a deny rule to look at."""
    words = command.words
    is_launcher = bool(words) and os.path.basename(words[0].text) in LAUNCHERS
    for at in range(len(words)) if is_launcher else range(len(words[:1])):
        program = Word(os.path.basename(words[at].text), words[at].known)
        rest = words[at + 1 :]
        yield (words[at], *rest)
        yield (program, *rest)
        while program.text == "git" and rest and rest[0].text.startswith("-"):
            rest = rest[2 if rest[0].text in ("-C", "-c", "--git-dir", "--work-tree") else 1 :]
            yield (program, *rest)


def only_reads(words: list[str]) -> bool:
    program, *arguments = words
    match program:
        case "find":
            return not any(map(FIND_ACTIONS.match, arguments))
        case "sed":
            is_listing = re.fullmatch(r"-n [\d,$]+p", " ".join(arguments[:2]))
            return bool(is_listing) and not any(word.startswith("-") for word in arguments[2:])
        case "uniq":  # a second operand is written to
            return all(re.fullmatch(r"-[cdiu]+", word) for word in arguments)
        case "git" if arguments[:1] == ["--no-pager"]:
            return only_reads(["git", *arguments[1:]])
        case "git" if arguments and arguments[0] in GIT_READERS:
            return not _uses(arguments, GIT_RISKY) and not any("%G" in word for word in arguments)
        case "git":
            return bool(GIT_LISTINGS.fullmatch(" ".join(arguments)))
    return program in READERS and not _uses(arguments, READERS[program])


def searches_folders(words: list[str]) -> bool:
    """Whether it would show the contents of files that it does not name."""
    recursive = "-r -R -d --recursive --dereference-recursive --directories"
    return words[0] == "rg" or (words[0] == "grep" and _uses(words[1:], recursive))


def possible_paths(words: list[str]) -> Iterator[str]:
    """Every part of the arguments that could name a file."""
    if words[0] in ("echo", "printf"):
        return
    for word in words[1:]:
        yield word
        yield from re.split("[=:]", word)[1:]
        if re.match(r"-\w", word):  # as in -f/etc/passwd
            yield from (word[at:] for at in range(2, min(len(word), 12)))


def changed_paths(words: list[str]) -> list[str]:
    operands = [word for word in words[1:] if not word.startswith("-")]
    if words[0] in FILE_CHANGERS or (words[0] == "sed" and _uses(words[1:], "-i --in-place")):
        return operands
    return operands[-1:] if words[0] == "cp" else []


def _uses(arguments: list[str], options: str) -> bool:
    """Short options may be run together, and long ones may be abbreviated."""
    for option in options.split():
        for word in arguments:
            if option.startswith("--"):
                name = word.partition("=")[0]
                if len(name) > 2 and option.startswith(name):
                    return True
            elif re.match(rf"-\w*{option[1]}", word):
                return True
    return False

"""What is known of common programs: which only read, change files or need credentials."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from minikit.common.git import Git
from minikit.workspace.permissions.script import Command, Word

# Each program that only reads, and the options with which it does more, or follows links.
READERS = dict.fromkeys(
    """basename cat cmp comm cut df dirname echo false head ls nl od pwd readlink realpath rev seq
    sleep stat tac tail tr true uname which whoami cd""".split(),  # noqa: SIM905
    "",
) | {
    "diff": "-r --recursive",
    "du": "--files0-from",
    "wc": "--files0-from",
    "grep": "-R --dereference-recursive",
    "rg": "-z -L --pre --hostname-bin --search-zip --follow",
    "sort": "-o -T --output --compress-program --temporary-directory --files0-from",
}
FIND_ACTIONS = r"-(exec|ok|delete|fprint|fls|follow|files0|L$|H$)"
GIT_READERS = {
    *("status", "log", "diff", "show", "blame", "rev-parse", "ls-files", "shortlog", "grep"),
    *("check-ignore", "merge-base"),
}
GIT_LISTINGS = (
    r"(branch( -[arv]+| --all| --list| --show-current)*|remote( -v)?|stash list"
    r"|tag( (-l|--list)( [^-\s]\S*)*)?|remote get-url \w+|worktree list"
    r"|config( --local| --global)? --get(-all)? \w\S*)"
)
# This leaves out yarn, cargo and others for which a file in the project can choose the program.
VERSIONED = r"python[\d.]*|pip3?|uv|node|npm|git|gcc|clang|make|java|ruby|perl|bash|jq"
JQ_REACHES_OUT = r"(?<![.\w])(env|ENV|import|include|modulemeta)\b"
GIT_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree")
GIT_RISKY = "--output --ext-diff --textconv --no-index --show-signature --help --submodule"
GIT_RISKY += " -O --open-files-in-pager"

# These show nothing of what is in a file, so a rule against reading it does not stop them.
SHOWS_NO_CONTENT = (
    r"(basename|cd|dirname|du|find|ls|realpath|stat|test|git (check-ignore|ls-files|status))( |$)"
)
SHOWS_CONTENT = {
    *("awk", "base64", "cat", "cut", "diff", "egrep", "fgrep", "grep", "head", "jq", "less"),
    *("more", "nl", "od", "paste", "rev", "rg", "sed", "sort", "strings", "tac", "tail"),
    *("uniq", "xxd"),
}
TAKES_NO_PATH = ("echo", "printf", "tr")
# The options of grep and rg whose value may be the next word.
SEARCH_OPTION = (
    r"-\w*[ABCDMTdefgjmt]|--(regexp|file|include|exclude(-dir|-from)?|i?glob|type(-not|-add)?"
    r"|(after-|before-)?context|max-\w+|ignore-file|directories|devices|label|sort|replace)"
)

HARMLESS_LAUNCHER = r"timeout \d+[smh]? |time |nice |nohup "
HARMLESS_VARIABLE = (
    r"(CI|LANG|LC_ALL|NODE_ENV|NO_COLOR|PYTHONUNBUFFERED|RUST_BACKTRACE|RUST_LOG|TZ)=[\w.:-]*"
    r"|(GH_|GIT_)?PAGER=(cat)?"
)
COPIERS = ("cp", "install", "mv")
FILE_CHANGERS = (*COPIERS, "chmod", "ln", "mkdir", "rm", "rmdir", "tee", "touch", "truncate")
# For these, "always" covers the subcommand with any arguments.
SUBCOMMANDS = (
    r"((uv|poetry|pdm|pipenv) run |npx |bunx |(pnpm|bundle) exec )?([\w./-]*/)?"
    r"(git (add|commit|switch)|(npm|pnpm|yarn|bun) (test|run \w[\w:-]*)"
    r"|(python[\d.]* -m )?(pytest|unittest|mypy|ruff (check|format))"
    r"|(cargo|go|dotnet) (build|test|check|vet|fmt|clippy)|jest|vitest|mocha|eslint|tsc|rspec"
    r"|(gradlew?|mvnw?) (test|build|check|compile|verify))(?= |$)"
)

NEED_CREDENTIALS = (
    *("gh", "glab", "docker", "docker-compose", "podman", "kubectl", "aws", "az", "gcloud"),
    *("ssh", "scp", "sftp"),
)
FETCH = r"git (clone|fetch|pull|ls-remote|submodule (add|update)|remote update)( |$)"
COMMITTERS = ("am", "cherry-pick", "commit", "merge", "pull", "rebase", "revert")
SIGNED = {
    "commit": r"-[a-ln-z]*S\w*$|--gpg-sign",
    "tag": r"-[af]*[su]m?$|--sign|--local-user",
}
UNSIGNED = (
    r"(?i)(--(no-gpg-sign|no-sign|abort|quit|ff-only|delete|list|verify)|-[dl]|.*gpgsign=false)$"
    r"|--(sort|contains|merged|points-at)"
)
OVER_SSH = r"(git\+)?ssh://|[\w.@-]+\.[\w-]+:(?!//)|[\w.-]+@[\w.-]+:"
ADDRESS = r"[\w+]+://|[\w.-]+@[\w.-]+:"
# Any other option before the subcommand might name a program. Each word ends in a NUL.
PLAIN_GIT_OPTIONS = (
    r"((-P|--no-pager|--no-optional-locks|-C\0[^\0]*|-c\0core\.(editor=true|pager=cat)"
    r"|-c\0(user\.(name|email)|(commit|tag)\.gpg[sS]ign|(color|advice|push)\.\w+)=[^\0]*)\0)*"
)
# With these options of a subcommand, git runs a program that the line names.
GIT_RUNS = {
    "clone": "-c -u --config --template --upload-pack",
    "rebase": "-x --exec",
    "push": "--exec --receive-pack",
    "send-pack": "--exec --receive-pack",
} | dict.fromkeys(("fetch", "pull", "ls-remote"), "--exec --upload-pack")
EXEC_STEP = rb"(?m)^\s*(x|exec)\s"
PUSH = r"git (push|send-pack|(subtree|lfs) (.* )?push)( |$)"


def core(command: Command) -> Command:
    """The command without the variables and launchers that make no difference to a rule."""
    assignments = tuple(a for a in command.assignments if not re.fullmatch(HARMLESS_VARIABLE, a))
    rest = Command((), command.words)
    while found := re.match(HARMLESS_LAUNCHER, rest.spelling):
        rest = Command((), rest.words[len(found[0].split()) :])
    return Command(assignments, rest.words)


def readings(command: Command) -> Iterator[tuple[Word, ...]]:
    """Every command that this one might amount to, for a deny rule to look at."""
    for words in command.launched():
        program, rest = Word(os.path.basename(words[0].text).rstrip('"')), words[1:]
        yield words
        yield (program, *rest)
        while program.text == "git" and rest and rest[0].text.startswith("-"):
            rest = rest[2 if rest[0].text in GIT_OPTIONS_WITH_VALUE else 1 :]
            yield (program, *rest)


def only_reads(words: list[str]) -> bool:
    program, *arguments = words
    if arguments == ["--version"] and re.fullmatch(VERSIONED, program):
        return True
    match program:
        case "printf":  # -v and %n set variables
            return bool(arguments) and not re.search(r"^-|%[^a-zA-Z%]*[hjlLtz]*n", arguments[0])
        case "jq":
            reads_program = _uses(arguments, "-f -L --from-file --library-path --run-tests")
            return not reads_program and not re.search(JQ_REACHES_OUT, " ".join(arguments))
        case "find":
            return not _any_matches(FIND_ACTIONS, arguments)
        case "sed":
            is_listing = re.fullmatch(r"-n [\d,$]+p", " ".join(arguments[:2]))
            return bool(is_listing) and not any(word.startswith("-") for word in arguments[2:])
        case "date":
            return all(word.startswith("+") or word == "-u" for word in arguments)
        case "test":
            return len(arguments) == 2 and arguments[0] in ("-d", "-e", "-f", "-s", "-x")
        case "command":
            return arguments[:1] == ["-v"]
        case "uniq":  # a second operand is written to
            return all(re.fullmatch(r"-[cdiu]+", word) for word in arguments)
        case "git" if arguments[:1] == ["--no-pager"]:
            return only_reads(["git", *arguments[1:]])
        case "git" if arguments and arguments[0] in GIT_READERS:
            return not _uses(arguments, GIT_RISKY) and not any("%G" in word for word in arguments)
        case "git":
            return bool(re.fullmatch(GIT_LISTINGS, " ".join(arguments)))
    return program in READERS and not _uses(arguments, READERS[program])


def searches_folders(words: list[str]) -> bool:
    """Whether it would show the contents of files that it does not name."""
    recursive = "-r -R -d --recursive --dereference-recursive --directories"
    return (
        words[0] == "rg"
        or words[:2] == ["git", "grep"]
        or (words[0] in ("grep", "egrep", "fgrep") and _uses(words[1:], recursive))
    )


def searched_paths(words: list[str]) -> list[str]:
    """What a search is told to look through. With none, it looks through the current folder."""
    arguments = words[2:] if words[0] == "git" else words[1:]
    operands = [
        word
        for before, word in pairwise(["", *arguments])
        if not word.startswith("-") and not re.fullmatch(SEARCH_OPTION, before)
    ]
    return operands if _uses(arguments, "-e -f --regexp --file") else operands[1:]


def feeds_paths(command: Command) -> bool:
    """Whether it gives what it launches the names of files, which its own words do not show."""
    words = list(map(os.path.basename, command.texts))
    return "xargs" in words or (words[:1] == ["find"] and _any_matches(FIND_ACTIONS, words))


def changes_files(words: list[str]) -> bool:
    if words[0] in ("sed", "perl"):
        return _uses(words[1:], "-i --in-place")
    return words[0] in FILE_CHANGERS or (words[0] == "find" and "-delete" in words)


def possible_paths(words: list[str]) -> Iterator[str]:
    """Every part of the arguments that could name a file."""
    program, *arguments = words
    if program in TAKES_NO_PATH:
        return
    if words[:2] == ["git", "-C"] and len(words) > 3:
        yield from (os.path.join(words[2], name) for name in possible_paths(["git", *words[3:]]))
    if program == "cut":
        arguments = [word for word in arguments if not word.startswith("-d")]
    if program in ("grep", "rg") and not _uses(arguments, "-e -f --regexp --file --files"):
        pattern = next((word for word in arguments if not word.startswith("-")), None)
        if pattern is not None:
            arguments.remove(pattern)
    for word in arguments:
        yield word
        yield from re.split("[=:]", word)[1:]
        if re.match(r"-\w", word):  # as in -f/etc/passwd
            yield from (word[at:] for at in range(2, min(len(word), 12)))


def changed_paths(words: list[str]) -> list[str]:
    operands = [word for word in words[1:] if not word.startswith("-")]
    if words[0] in COPIERS and _uses(words[1:], "-t --target-directory"):
        return list(possible_paths(words))  # any of them may be the target
    if words[0] in COPIERS and operands:
        *sources, target = operands
        inside = [os.path.join(target, os.path.basename(source)) for source in sources]
        return [target, *inside, *(sources if words[0] == "mv" else [])]
    if words[0] == "ln" and operands[1:]:
        return operands[-1:]
    if words[0] == "dd":
        return [word.removeprefix("of=") for word in operands if word.startswith("of=")]
    return operands if words[0] != "find" and changes_files(words) else []


def _uses(arguments: list[str], options: str) -> bool:
    """Short options may be run together, and long ones may be abbreviated."""
    names = [word.partition("=")[0] for word in arguments]
    for option in options.split():
        if option.startswith("--"):
            if any(len(name) > 2 and option.startswith(name) for name in names):
                return True
        elif _any_matches(rf"-\w*{option[1]}", arguments):
            return True
    return False


def _any_matches(pattern: str, words: list[str]) -> bool:
    return any(re.match(pattern, word) for word in words)


# --- Commands that need the user's credentials, which the sandbox keeps out ---


def git_calls(command: Command) -> list[list[str]]:
    """Each run of git that the command might amount to, with its subcommand second."""
    found = ([word.text for word in words] for words in readings(command))
    return [w for w in found if w[0] == "git" and w[1:] and not w[1].startswith("-")]


def pushes(command: Command) -> bool:
    return any(re.match(PUSH, " ".join(words)) for words in git_calls(command))


def split_git_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Those before the subcommand, and the rest."""
    options: list[str] = []
    while arguments and arguments[0].startswith("-"):
        size = 2 if arguments[0] in GIT_OPTIONS_WITH_VALUE else 1
        options, arguments = options + arguments[:size], arguments[size:]
    return options, arguments


def git_runs_programs(arguments: list[str], git: Git | None) -> bool:
    options, (subcommand, *rest) = split_git_options([*arguments, "", ""])
    if git and subcommand == "rebase":
        with suppress(OSError):  # one that was begun in the sandbox may have steps left
            if re.search(EXEC_STEP, (git.folder / "rebase-merge/git-rebase-todo").read_bytes()):
                return True
    is_plain = re.fullmatch(PLAIN_GIT_OPTIONS, "".join(f"{word}\0" for word in options))
    return not is_plain or _uses(rest, GIT_RUNS.get(subcommand, ""))


def git_needing_credentials(arguments: list[str], git: Git, may_sign_in: bool) -> str | None:
    """What it is that needs them. `may_sign_in` counts a fetch over HTTP too, which only might."""
    options, arguments = split_git_options(arguments)
    if "-C" in options[:-1]:
        git = Git.at(Path(git.root, options[options.index("-C") + 1]), git.environ) or git
    line = " ".join(["git", *arguments])
    if fetch := re.match(FETCH, line):
        addresses = _addresses(git, line[fetch.end() :].split())
        if _any_matches(OVER_SSH, addresses):
            return "git over ssh"
        if may_sign_in and any(address.startswith("http") for address in addresses):
            return f"git {arguments[0]}"
    return "Signing" if arguments and _signs(git, arguments, options) else None


def _addresses(git: Git, arguments: list[str]) -> list[str]:
    """Those of the remotes that are named, or else the usual one's, as git would rewrite them."""
    operands = [word for word in arguments if not word.startswith("-")][:3]
    found = [(word, git.text("ls-remote", "--get-url", word).strip()) for word in operands]
    named = [address for word, address in found if address != word or re.match(ADDRESS, word)]
    return named or [git.text("ls-remote", "--get-url").strip()]


def _signs(git: Git, arguments: list[str], options: list[str]) -> bool:
    kind = "commit" if arguments[0] in COMMITTERS else arguments[0]
    if kind not in SIGNED or _any_matches(UNSIGNED, arguments + options):
        return False
    if _any_matches(SIGNED[kind], arguments):
        return True
    return git.text("config", "--type=bool", f"{kind}.gpgsign").strip() == "true"

"""The short list of commands that need the user's credentials, which the sandbox keeps out."""

import os
import re
from contextlib import suppress
from pathlib import Path

from minikit.common.git import Git, GitError

PROGRAMS = (
    *("gh", "glab", "docker", "docker-compose", "podman", "kubectl", "aws", "az", "gcloud"),
    *("ssh", "scp", "sftp"),
)
FETCH = re.compile(r"git (clone|fetch|pull|ls-remote|submodule (add|update)|remote update)( |$)")
COMMITTERS = ("am", "cherry-pick", "commit", "merge", "pull", "rebase", "revert")
SIGNED = {
    "commit": re.compile(r"-[a-ln-z]*S\w*$|--gpg-sign"),
    "tag": re.compile(r"-[af]*[su]m?$|--sign|--local-user"),
}
UNSIGNED = re.compile(
    r"(?i)(--(no-gpg-sign|no-sign|abort|quit|ff-only|delete|list|verify)|-[dl]|.*gpgsign=false)$"
    r"|--(sort|contains|merged|points-at)"
)
OVER_SSH = re.compile(r"(git\+)?ssh://|[\w.@-]+\.[\w-]+:(?!//)|[\w.-]+@[\w.-]+:")
ADDRESS = re.compile(r"[\w+]+://|[\w.-]+@[\w.-]+:")


def why_needed(words: list[str], git: Git | None, may_sign_in: bool) -> str | None:
    """What it is that needs them. `may_sign_in` counts a fetch over HTTP too, which only might."""
    program, arguments = os.path.basename(words[0]), words[1:]
    if arguments in (["--version"], ["--help"], ["-V"]):
        return None
    if program != "git" or git is None:
        return program if program in PROGRAMS else None
    options: list[str] = []
    while arguments and arguments[0].startswith("-"):
        size = 2 if arguments[0] in ("-C", "-c", "--git-dir", "--work-tree") else 1
        options, arguments = options + arguments[:size], arguments[size:]
    if "-C" in options[:-1]:
        git = Git.at(Path(git.root, options[options.index("-C") + 1]), git.environ) or git
    line = " ".join(["git", *arguments])
    if fetch := FETCH.match(line):
        addresses = _addresses(git, line[fetch.end() :].split())
        if any(map(OVER_SSH.match, addresses)):
            return "git over ssh"
        if may_sign_in and any(address.startswith("http") for address in addresses):
            return f"git {arguments[0]}"
    return "Signing" if arguments and _signs(git, arguments, options) else None


def _addresses(git: Git, arguments: list[str]) -> list[str]:
    """Those of the remotes that are named, or else the usual one's, as git would rewrite them."""
    operands = [word for word in arguments if not word.startswith("-")][:3]
    found = [(word, _ask(git, "ls-remote", "--get-url", word)) for word in operands]
    named = [address for word, address in found if address != word or ADDRESS.match(word)]
    return named or [_ask(git, "ls-remote", "--get-url")]


def _signs(git: Git, arguments: list[str], options: list[str]) -> bool:
    kind = "commit" if arguments[0] in COMMITTERS else arguments[0]
    if kind not in SIGNED or any(map(UNSIGNED.match, arguments + options)):
        return False
    if any(map(SIGNED[kind].match, arguments)):
        return True
    return _ask(git, "config", "--type=bool", f"{kind}.gpgsign") == "true"


def _ask(git: Git, *arguments: str) -> str:
    with suppress(GitError, ValueError):
        return os.fsdecode(git.run(*arguments)).strip()
    return ""

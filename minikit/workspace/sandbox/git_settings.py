"""Which of git's settings are harmless, and which files its settings make it run."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from minikit.common.git import Git, GitError
from minikit.common.paths import common_folder, home, is_within
from minikit.workspace.undo.versions import contents

# Any other may name a program. Git spells the keys in lower case, but for their middle part.
HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    r"|safecrlf|eol|precomposeunicode|quotepath|longpaths|sparsecheckout\w*|untrackedcache)"
    r"|(user|author|committer)\.(name|email)|init\.defaultbranch|(commit|tag)\.gpgsign"
    r"|branch\.(.+\.(remote|pushremote|merge|rebase|description)|autosetup\w+|sort)"
    r"|remote\.(.+\.(url|pushurl|fetch|push|mirror|tagopt|prune|promisor|partialclonefilter)"
    r"|pushdefault)|submodule\.((.+\.)?active|.+\.(url|branch|ignore|update|shallow)|recurse)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)|index\.sparse"
    r"|lfs\.(repositoryformatversion|(.+\.)?(access|locksverify))|(advice|color|rerere)\..+"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.prune\w*|gc\.auto"
    r"|merge\.(ff|conflictstyle)|rebase\.(autostash|autosquash|updaterefs)|maintenance\.auto"
    r"|diff\.(renames|algorithm)|status\.showuntrackedfiles"
)
# Such a value is a command, an option, or an address that git would hand to a helper.
RUNS = re.compile(r"[!-]|[\w+.-]+::|(?!(https?|ssh|git|file)://)[\w+.-]+://")
NAMES_PROGRAM = re.compile(
    r"pager\..*|.*\.(fsmonitor|editor|pager|\w*command|askpass|helper|program|external"
    r"|textconv|driver|clean|smudge|process|cmd|difffilter)"
)
SCRIPT = re.compile(r"""(?:(?<=sh )|(?=[^\s!'";|&]*[./]))[^\s!'";|&]+""")

Entry = tuple[str, str, str]  # a setting's file, its key and its value


def settings_of(git: Git | None, *options: str) -> list[Entry]:
    listing = b""
    with suppress(GitError):
        listing = git.run("config", *options, "--list", "--show-origin", "-z") if git else b""
    return re.findall(r"file:([^\0]+)\0([^\n\0]+)\n([^\0]+)", os.fsdecode(listing))


def expand_home(value: str, user: str) -> str:
    return re.sub(r"^~(?=/)", lambda _: user, value.removeprefix("file://"))


def risky_settings(path: str, folder: str, roots: Sequence[str], git: Git | None) -> list[str]:
    """Lists, as key=value, those in a config file that is meant for this git folder."""
    if not os.path.lexists(path):
        return []
    try:
        if git is None or os.path.islink(path) or (text := contents(path)) is None:
            raise GitError
        listing = git.run("config", "--file", "-", "--no-includes", "--list", "-z", feed=text)
    except GitError:
        return [f"settings in {path} that cannot be checked"]
    risky = []
    for entry in os.fsdecode(listing).split("\0")[:-1]:
        key, _, value = entry.partition("\n")
        if key == "core.worktree":  # as a submodule has it
            tree = os.path.realpath(os.path.join(folder, value))
            is_harmless = is_within(tree, roots) and ".git" not in tree.split("/")
        else:
            is_harmless = bool(HARMLESS.fullmatch(key)) and not RUNS.match(value)
        if not is_harmless:
            risky.append(f"{key}={value}")
    return risky


class NamedPaths:
    """Finds what git reads or runs: included files, hooks and their targets, and scripts."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ
        # By repository: the files that the answer came from, their state, and the answer.
        self._known: dict[str, tuple[list[Path], list[object], list[str]]] = {}

    def of(self, root: str) -> list[str]:
        """Lists them for the working tree with this top. They need not exist."""
        known = self._known.get(root)
        if known and _states(known[0]) == known[1]:
            return known[2]
        git = Git.at(Path(root), self.environ)
        if git is None:
            return []
        sources, named = [git.folder / "HEAD"], set[Path]()
        with suppress(OSError, ValueError):
            named.update(self._named(git, sources))
        paths = sorted({*map(os.path.realpath, named), *map(os.path.normpath, named)} - {root})
        self._known[root] = (sources, _states(sources), paths)
        return paths

    def _named(self, git: Git, sources: list[Path]) -> Iterator[Path]:
        user, common = home(self.environ), common_folder(git.folder)
        sources += [common / "config", git.folder / "config.worktree", user / ".gitconfig"]
        hooks = [common / "hooks"]
        for origin, key, value in settings_of(git):
            name = expand_home(value, str(user))
            if re.fullmatch(r"include(if\..*)?\.path", key):
                sources.append(included := (git.root / origin).parent / name)
                yield included
            elif key == "core.hookspath":
                folder = git.root / name
                hooks += [folder, folder.parent] if folder.name == "_" else [folder]  # as in husky
            elif NAMES_PROGRAM.fullmatch(key) or value.startswith("!"):
                scripts = (git.root / word for word in SCRIPT.findall(name))
                yield from filter(os.path.isfile, scripts)
        sources += hooks
        yield from hooks
        for folder in filter(os.path.isdir, hooks):
            yield from (path.resolve() for path in folder.iterdir() if path.is_symlink())


def _states(paths: list[Path]) -> list[object]:
    statuses = [path.stat() if os.path.exists(path) else None for path in paths]
    return [status and (status.st_ino, status.st_ctime_ns, status.st_size) for status in statuses]

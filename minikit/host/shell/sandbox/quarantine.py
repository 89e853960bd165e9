"""Puts aside what a command made and should not have. No mount can protect a path that is absent.

This runs unconfined, so it changes nothing through a link that leads out of the writable folders.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from minikit.common import own_files
from minikit.host.shell.sandbox.layout import Layout, is_within
from minikit.host.shell.sandbox.matches import Matcher
from minikit.prompts import prompt

MAX_FOLDERS = 200  # searched for repositories in each writable folder, nearest first
MAX_BYTES = 1_000_000
SECTION = re.compile(r'\[(\w+)( "[^"\\]*")?\]')
SETTING = re.compile(r"([\w-]+)\s*=[^\\]*")
HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    r"|eol|precomposeunicode|sparsecheckout\w*)|user\.(name|email)|branch\..*|gc\.auto"
    r"|remote\.(url|pushurl|fetch|push|mirror|tagopt|promisor|partialclonefilter)"
    r"|extensions\.(objectformat|refstorage)|submodule\.(url|active)|lfs\.repositoryformatversion"
    r"|init\.defaultbranch|pull\.(rebase|ff)|push\.default|(commit|tag)\.gpgsign"
)


class Quarantine:
    def __init__(self) -> None:
        self._repositories = Matcher([r"(?s:.*/\.git)\Z"])

    def review(self, layout: Layout) -> list[str]:
        """Returns notes for the model."""
        notes = []
        for path in filter(os.path.lexists, layout.absent):
            with suppress(OSError):
                moved = [_put_aside(made, layout) for made in _not_ours(path)]
                notes += [prompt("shell/setup_set_aside", path=made) for made in moved]
        for path in filter(os.path.lexists, layout.absent_denied):
            with suppress(OSError):
                notes.append(prompt("shell/denied_set_aside", path=_put_aside(path, layout)))
        for folder in layout.writable:
            for marker in set(self._repositories.search(folder, MAX_FOLDERS)) - layout.protected:
                with suppress(OSError, ValueError):
                    for path in _disarm(marker, layout):
                        notes.append(prompt("shell/git_set_aside", path=path))
        return notes


def _not_ours(path: str) -> list[str]:
    """The answer "always" may make `.claude` while a command runs."""
    ours = [own for own in own_files.texts if os.path.dirname(own) == path]
    if not ours or os.path.islink(path):
        return [path]
    kept = {own for own in ours if _read(own) == own_files.texts[own]} | {f"{path}/.gitignore"}
    return sorted({f"{path}/{name}" for name in os.listdir(path)} - kept)


def _disarm(marker: str, layout: Layout) -> Iterator[str]:
    """Takes from a repository the hooks and the settings that the command may have written."""
    own = marker
    if os.path.isfile(marker):
        own = os.path.join(os.path.dirname(marker), _read(marker).removeprefix("gitdir:").strip())
    store = os.path.realpath(os.path.join(own, _read(f"{own}/commondir").strip()))
    if not layout.may_write(store) or is_within(store, layout.opened):
        return
    pointers = [p for p in (marker, f"{own}/commondir") if os.path.islink(p) or os.path.isfile(p)]

    def is_new(*paths: str) -> bool:
        present = filter(os.path.lexists, (*paths, *pointers))
        return any(os.lstat(path).st_ctime_ns >= layout.began for path in present)

    hooks, config = f"{store}/hooks", f"{store}/config"
    names = os.listdir(hooks) if os.path.isdir(hooks) else []
    active = [f"{hooks}/{name}" for name in names if not name.endswith(".sample")]
    if active and is_new(hooks, *active):
        yield _put_aside(hooks, layout)
    if is_new(config, os.path.realpath(config), f"{own}/config.worktree"):
        lines = [line.strip() for line in _read(config).split("\n")]
        lines = [line for line in lines if line and line[0] not in "#;"]
        if (kept := list(_harmless(lines))) != lines:
            yield _put_aside(config, layout)
            with _opened(store, layout) as folder:
                made = os.open("config", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
            with open(made, "wb") as file:
                file.write(os.fsencode("".join(f"{line}\n" for line in kept)))


def _harmless(lines: list[str]) -> Iterator[str]:
    """Only the plainest syntax passes, so git cannot read these lines in another way."""
    section = ""
    for line in lines:
        if line.startswith("["):
            heading = SECTION.fullmatch(line)
            section = heading[1] if heading else ""
            if heading:
                yield line
        elif (key := SETTING.fullmatch(line)) and HARMLESS.fullmatch(f"{section}.{key[1]}".lower()):
            yield line


def _read(path: str) -> str:
    """Empty unless it is a plain file. The rest of a long one becomes a line that is not plain."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return os.fsdecode(file.read(MAX_BYTES)) + ("\n\\" if file.read(1) else "")
    return ""


def _put_aside(path: str, layout: Layout) -> str:
    parent, name = os.path.split(path)
    with _opened(parent, layout) as folder:
        aside = f"{name}.blocked-{os.urandom(3).hex()}"
        os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
    return path


@contextmanager
def _opened(folder: str, layout: Layout) -> Iterator[int]:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        if not layout.may_write(os.readlink(handle := f"/proc/self/fd/{descriptor}")):
            raise PermissionError(folder)
        if not os.access(handle, os.W_OK):
            os.chmod(handle, os.stat(handle).st_mode | stat.S_IRWXU)
        yield descriptor
    finally:
        os.close(descriptor)

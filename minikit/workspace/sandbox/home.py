"""The private home and /tmp of one project's commands. They last from one agent to the next.

With mounts they cover the real ones, and an overlay takes what is written to a toolchain. Without,
variables lead to the private home, and links in it to the toolchains.

Commands can put links anywhere in these folders, so the host follows none when it writes there.
"""

import fcntl
import hashlib
import itertools
import os
import pwd
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from minikit.common.files import remove_tree
from minikit.common.paths import Alias, is_within, main_tree_of, outermost
from minikit.common.secrets import without_secrets
from minikit.workspace.sandbox.toolchains import (
    SETTINGS,
    SYSTEM,
    TMP,
    TOOLS_FOLDERS,
    Toolchains,
    is_users,
)

TMP_SECONDS = 10 * 24 * 3600  # that an untouched entry stays, as on most systems
PYTHONS = "pythons"
# What shows that an environment, a package or a program is being installed.
INSTALLED = (
    r"/(pyvenv\.cfg|conda-meta|site-packages/[^/]+\.dist-info|lib/node_modules/[^/.][^/]*"
    r"|(\.local|\.cargo|go)/bin/[^/.]+)$"
)


class PrivateHome:
    """Every method may wait for the disk."""

    def __init__(
        self, alias: Alias, toolchains: Toolchains, state: Path, scratch: Path, has_mounts: bool
    ) -> None:
        """A copy has its original's home, so that its caches are warm, and a /tmp of its own."""
        cwd = Path(alias.original)
        self.mounted_copy = alias if alias and has_mounts and cwd.is_dir() else Alias()
        self.toolchains = toolchains
        self.has_mounts = has_mounts
        self.scratch = str(scratch)
        self.user = os.path.realpath(toolchains.home)  # the real home
        self.programs = list(map(self.real, toolchains.programs))
        self.stores = list(map(self.real, toolchains.stores))
        try:
            self.folder = _folder_for(main_tree_of(cwd), state / "homes")
        except OSError:  # it then lasts only as long as the agent
            self.folder = _folder_for(cwd, scratch.with_name(f"{scratch.name}-home"))
        # For each real root, the folder that commands have in its place.
        self.private = {
            root: self._own("home" if root == self.user else _digest(root))
            for root in outermost([*map(self.real, toolchains.roots.values())])
        }
        # These cover their roots. A home of `/`, for one, cannot be covered.
        self.mounted = {
            root: folder
            for root, folder in self.private.items()
            if has_mounts and os.path.isdir(root) and root[1:] not in ("", *SYSTEM)
            if os.path.realpath(root) == root
        }
        # Without mounts, it only notes which names in the real /tmp are the agent's.
        self.tmp = _made(f"{scratch}/tmp") if alias else self._own("tmp")
        # A project's environment links to these, so they have the same path for the user.
        self.pythons = _made(f"{self.folder}/{PYTHONS}")
        self.own_folders = (self.scratch, self.pythons, *self.private.values())
        self.overlays: dict[str, str] = {}  # for each toolchain, where its changes are kept
        self.clean_settings: list[str] = []  # those that hold no credentials
        self.noticed: set[str] = set()  # what commands have written that is worth telling
        self._has_installed = False
        self._lock: int | None = None

    def _own(self, name: str) -> str:
        return _made(f"{self.folder}/{name}{'' if self.has_mounts else '-linked'}")

    def real(self, path: str) -> str:
        """Resolves the links that lead to the home, and no others."""
        user = self.toolchains.home
        return self.user + path[len(user) :] if is_within(path, [user]) else path

    def counterpart(self, path: str) -> str | None:
        """Where the private counterpart of a path in a root is, or would be."""
        path = self.real(path)
        for root, folder in self.private.items():
            if is_within(path, [root]):
                return os.path.normpath(f"{folder}/{path[len(root) :]}")
        return None

    def find(self, path: str) -> str | None:
        """What commands have made at that path, if anything."""
        path = self.real(path)
        for top, folder in self.overlays.items():
            made = f"{folder}/upper{path.removeprefix(top)}"
            if is_within(path, [top]) and os.path.lexists(made):
                return made
        private = self.counterpart(path)
        return private if private and os.path.lexists(private) else None

    @cached_property
    def worth_telling(self) -> re.Pattern[str]:
        """Matches what somebody may look for in the user's own home, which no cache is."""
        homes = "|".join(map(re.escape, (self.user, self.counterpart(self.user) or self.user)))
        tools = "|".join(map(re.escape, TOOLS_FOLDERS))
        settings = "|".join(map(re.escape, SETTINGS))
        return re.compile(rf"^({homes})/((?!\.|({tools})(/|$))|({settings})$)|{INSTALLED}")

    def take_writes(self, named: Iterable[Path]) -> list[str]:
        """What commands have just put here, and somebody may expect in the real home.

        Only the first installation counts.
        """
        paths = [*map(str, named), *(self.noticed.pop() for _ in range(len(self.noticed)))]
        made = set(filter(None, map(self._users_name, paths)))
        installed = sorted(path for path in made if re.search(INSTALLED, path))
        installed = [re.sub(r"/(pyvenv\.cfg|conda-meta)$", "", path) for path in installed]
        others = [path for path in made if not is_within(path, installed)]
        if installed and not self._has_installed:
            self._has_installed = True
            others.append(installed[0])
        return outermost(others)

    def _users_name(self, path: str) -> str | None:
        """Gives the user's name for a path at which a command has made something private."""
        for root, folder in self.private.items():
            if is_within(path, [folder]):
                path = root + path.removeprefix(folder)
        made = self.find(path)
        if made is None or os.path.realpath(made) != made:  # that would lead to the user's own
            return None
        return path if os.path.isfile(made) or not os.path.lexists(path) else None

    # --- Before the sandbox starts ---

    def prepare(self, variables: Collection[str]) -> None:
        """`variables` are the names of those that commands get."""
        for path in self.toolchains.settings:
            with suppress(OSError):
                self._copy_settings(path, variables)
        for path in (*self.programs, *self.stores):
            with suppress(OSError):
                self._lead_to(path)
        for path in () if self.has_mounts else self.toolchains.repositories:
            self.link(os.path.normpath(path))
        for part in Path(self.toolchains.uv_pythons).glob("[!.]*/*"):  # uv skips a linked Python
            with suppress(OSError):
                if not part.parent.is_symlink():
                    self._put_link(str(part), f"{self.pythons}/{part.parent.name}/{part.name}")
        for entry in os.scandir(self.tmp):
            with suppress(OSError):
                if time.time() - entry.stat(follow_symlinks=False).st_ctime > TMP_SECONDS:
                    (remove_tree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        if self.has_mounts and self._lock is None:
            self._choose_overlays()
        for folder in self.overlays.values():
            remove_tree(f"{folder}/work")  # where the last overlay has left a mark of its use
        threading.Thread(target=remove_unused, args=(self.folder.parent,), daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):  # the scratch folder was mounted there
            os.rmdir(f"{self.tmp}/{os.path.basename(self.scratch)}")
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
        if self.folder.parent.name != "homes":
            remove_tree(self.folder.parent)

    def _copy_settings(self, path: str, variables: Collection[str]) -> None:
        text = os.fsdecode(Path(path).read_bytes())
        copied = without_secrets(text, variables)
        if copied == text:
            self.clean_settings.append(os.path.realpath(path))
        # To git, `~` may now be the private home: right for a file, and wrong for a condition.
        user = self.toolchains.home
        copied = re.sub(r"(gitdir(/i)?:)~/", lambda found: f"{found[1]}{user}/", copied)
        copied = re.sub(rf'(\bpath\s*=\s*"?){re.escape(user)}/', r"\1~/", copied)
        # What commands have changed in the copy stays, until the user changes the original.
        private, mark = self.counterpart(path), Path(self._own("copied"), _digest(path))
        is_there = private and os.path.isfile(private) and os.path.realpath(private) == private
        if private and not (is_there and mark.exists() and mark.read_text() == _digest(copied)):
            self._write(private, copied)
            mark.write_text(_digest(copied))

    def _lead_to(self, path: str) -> None:
        private = self.counterpart(path)
        if private is None or private in self.private.values():
            return
        if is_within(path, self.mounted):
            if os.path.isdir(path):
                self.make_folder(path)
        elif path.endswith("/.local/lib"):  # pip must be able to add to the user's packages
            for packages in Path(path).glob("python*/site-packages"):
                line = f"import site; site.addsitedir({str(packages)!a})\n"
                self._write(f"{self.counterpart(str(packages))}/user.pth", line)
        elif path in self.programs and not path.endswith("/bin") and path not in self.stores:
            self.link(path)

    def link(self, path: str) -> None:
        """Has the private home lead to the user's file, unless it has one of that name."""
        with suppress(OSError):
            if (private := self.counterpart(path)) and not os.path.lexists(private):
                self._put_link(path, private)

    def _put_link(self, target: str, path: str) -> None:
        with self._opened(os.path.dirname(path)) as folder:
            os.symlink(target, os.path.basename(path), dir_fd=folder)

    def make_folder(self, path: str) -> str:
        """Makes the private counterpart of a folder in a root, and returns that."""
        private = self.counterpart(path)
        assert private
        with self._opened(private):
            return private

    def _write(self, path: str, text: str) -> None:
        """Replaces the file whole, since another agent's command may be reading it."""
        spare = f".new-{os.urandom(4).hex()}"
        with self._opened(os.path.dirname(path)) as folder:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(spare, flags, 0o600, dir_fd=folder), "wb") as file:
                file.write(os.fsencode(text))
            os.replace(spare, os.path.basename(path), src_dir_fd=folder, dst_dir_fd=folder)

    @contextmanager
    def _opened(self, path: str) -> Iterator[int]:
        """Opens a folder of ours, and makes it if need be. Anything else in its way is removed."""
        folder = os.open(self.folder, os.O_PATH)
        try:
            for name in Path(path).relative_to(self.folder).parts:
                with suppress(FileNotFoundError, IsADirectoryError):
                    os.unlink(name, dir_fd=folder)
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            yield folder
        finally:
            os.close(folder)

    def _choose_overlays(self) -> None:
        """Two overlays cannot share their changes, so agents that run together each take a set."""
        for number in itertools.count():
            folder = self._own(f"changes-{number}")
            self._lock = os.open(folder, os.O_RDONLY)
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            os.close(self._lock)
        for path in outermost([*self.programs, *self.stores]):
            if is_within(path, self.mounted) and os.path.isdir(path):
                self.overlays[path] = f"{folder}/{_digest(path)}"

    # --- For each command ---

    def variables(self, environ: Mapping[str, str], writable: Sequence[str]) -> dict[str, str]:
        """What to change in a command's variables. Whatever is in a writable folder stays there."""
        toolchains, kept = self.toolchains, [*self.mounted, *writable]

        def moved(path: str) -> str:
            return path if is_within(self.real(path), kept) else self.counterpart(path) or path

        variables = {
            name: moved(root)
            for name, root in toolchains.roots.items()
            if environ.get(name, root).startswith(root)  # or the project has chosen another
        }
        search_path = environ.get("PATH", os.defpath).split(os.pathsep)
        search_path = [place for path in search_path for place in (moved(path), path)]
        if not is_within(toolchains.uv_pythons, writable):
            variables["UV_PYTHON_INSTALL_DIR"] = self.pythons
        if not toolchains.names_pnpm_store:  # it would make one in the project, on that mount
            store = moved(toolchains.in_home(".local/share/pnpm/store"))
            variables["pnpm_config_store_dir"] = environ.get("pnpm_config_store_dir", store)
        variables["PATH"] = os.pathsep.join(dict.fromkeys(search_path))
        variables["UV_LINK_MODE"] = environ.get("UV_LINK_MODE", "copy")  # links cannot cross mounts
        user = variables.get("HOME")
        if user and user != _home_of_account():  # which Java would go by
            options = environ.get("JAVA_TOOL_OPTIONS", "")
            variables["JAVA_TOOL_OPTIONS"] = f'{options} "-Duser.home={user}"'.strip()
        return variables

    def may_claim(self, path: str) -> bool:
        """Without mounts, an entry of the real /tmp is the agent's only if the agent makes it."""
        name = Path(path).parts[2]
        return not os.path.lexists(f"{TMP}/{name}") or os.path.lexists(f"{self.tmp}/{name}")

    def claims(self, path: str) -> bool:
        if is_free := self.may_claim(path):
            Path(self.tmp, Path(path).parts[2]).touch()
        return is_free


def _made(folder: str) -> str:
    os.makedirs(folder, exist_ok=True)
    return folder


def _folder_for(project: Path, homes: Path) -> Path:
    homes.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = homes.resolve() / f"{project.name[:20]}-{_digest(str(project))}"
    folder.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(project, f"{folder}.project")
    return folder


def remove_unused(homes: Path) -> None:
    """Removes the homes of projects that are gone. One may only have moved, so work is kept."""
    with suppress(OSError):
        for link in homes.glob("*.project"):
            folder = link.with_suffix("")
            if not link.exists() and not _holds_work(folder):
                remove_tree(folder)
                link.unlink()


def _holds_work(folder: Path) -> bool:
    tops = [top for top in folder.glob("home*/*") if is_users(top.name) and not top.is_symlink()]
    inside = (path for top in tops for path in top.rglob("*"))
    has_files = any(p.is_file() and not p.is_symlink() for p in itertools.chain(tops, inside))
    return has_files or not all(map(Path.is_symlink, folder.glob(f"{PYTHONS}/*/bin")))


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def _home_of_account() -> str | None:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_dir
    return None

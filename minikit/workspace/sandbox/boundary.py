"""Keeps the host's own work for a confined agent inside the project.

A check of a path can be outrun by a command that swaps in a link. So each piece of work gets a
thread that Landlock restricts for good, with any program that it starts, such as git or ripgrep.
"""

import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import minikit
from minikit.common import kernel
from minikit.common.boundary import Boundary, Caller, P, T
from minikit.common.paths import claude_home, config_folder, home, repository_root, state_folder
from minikit.common.secrets import is_credential
from minikit.config.settings import Settings
from minikit.workspace.sandbox.backends import TRUNCATE_ABI, landlock_abi
from minikit.workspace.sandbox.confinement import NO_FULL_SANDBOX
from minikit.workspace.sandbox.plans import all_but
from typedefs import SetupError

SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", "/nix/store", "/dev/urandom")


@dataclass(frozen=True)
class LandlockBoundary(Boundary):
    writable: tuple[Path, ...]  # the project first
    programs: tuple[Path, ...]  # what Python, git and ripgrep need in order to run
    denied: tuple[Path, ...] = ()

    is_enforced = True

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if sys.platform != "linux" or landlock_abi() < TRUNCATE_ABI:
            raise SetupError(NO_FULL_SANDBOX)
        if settings.add_dir:
            raise SetupError("A confined agent has one folder. Leave out --add-dir.")
        cwd, denied = settings.cwd, _denied(settings)
        for path in (*denied, *_own_code()):
            if path.is_relative_to(cwd):
                raise SetupError(f"{path} must be kept from this agent. Move it out of {cwd}.")
        programs = [path for path in _programs(settings.environ) if not path.is_relative_to(cwd)]
        return cls((cwd,), tuple(programs), tuple(denied))

    def widened(self, *paths: Path) -> Self:
        return replace(self, writable=(*self.writable, *(path.resolve() for path in paths)))

    def call(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with ThreadPoolExecutor(max_workers=1) as thread:
            thread.submit(self._enter).result()
            return thread.submit(work, *args, **kwargs).result()

    def worker(self) -> Caller:
        thread = ThreadPoolExecutor(max_workers=1, initializer=self._enter)

        def call(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
            return thread.submit(work, *args, **kwargs).result()

        return call

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {
            name: text
            for name, text in environ.items()
            if not name.startswith("MINI_AGENT_") and not is_credential(name, text)
        }

    def _enter(self) -> None:
        denied = list(map(str, self.denied))
        programs = [path for top in self.programs for path in all_but(denied, str(top))]
        kernel.keep_thread_to([*map(bytes, self.writable), b"/dev/null"], programs)


def _denied(settings: Settings) -> list[Path]:
    """What the caller names, and what this account's other agents and projects leave behind."""
    cwd, environ = settings.cwd, settings.environ
    shared = [claude_home(environ), state_folder(environ)]
    for folder in shared:  # only what exists can be covered
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = filter(None, (*settings.deny_read, settings.env_file))
    paths = [*shared, config_folder(environ), *map(settings.path, names)]
    if root := repository_root(cwd.parent):
        paths.append(root / ".git")
    return [path.resolve() for path in paths]


def _own_code() -> list[Path]:
    packages = [entry for entry in sys.path if entry.endswith("-packages")]
    folders = (sys.prefix, sys.base_prefix, *packages, *minikit.__path__)
    return [Path(folder).resolve() for folder in folders]


def _programs(environ: Mapping[str, str]) -> set[Path]:
    search_path = filter(os.path.isabs, environ.get("PATH", os.defpath).split(os.pathsep))
    of_git = [config_folder(environ).with_name("git") / name for name in ("config", "ignore")]
    named: list[str | Path] = [*SYSTEM, *search_path, home(environ) / ".gitconfig", *of_git]
    return {*_own_code(), *(Path(name).resolve() for name in named)}

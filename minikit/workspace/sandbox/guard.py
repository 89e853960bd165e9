"""Judges a change that a command is about to make, by its path and by the program that makes it.

A program that races with its own system calls could slip one past this. So it guards against
carelessness, and the mounts and Landlock remain the boundary.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from stat import S_ISREG

from minikit.common.boundary import Caller
from minikit.common.git import Git
from minikit.common.paths import folders_of, is_git_folder, is_within
from minikit.common.patterns import patterns_of
from minikit.workspace.sandbox.calls import status_field
from minikit.workspace.sandbox.git_settings import risky_settings
from minikit.workspace.sandbox.layout import Layout, entry_of_tmp
from minikit.workspace.undo.journal import Step

HISTORY = re.compile(r"/(objects|refs|logs|reftable)(/|$)|/(HEAD|packed-refs)$")
CONTROL = re.compile(r"/(?=(hooks)(?:/|$)|(config|config\.worktree|commondir|HEAD|objects|\.git)$)")
LINK_PROBE = re.compile(r"/t\w{6}$")  # by which `git init` finds out whether links work
GOING = ("remove", "move")


class Refusal(Exception):
    def __init__(self, reason: str, question: str = "") -> None:
        self.reason = reason  # a sentence; if it is empty, nobody is told
        self.question = question  # if a yes lifts it; those with the same one share the answer


class Guard:
    def __init__(self, layout: Layout, inside: Caller) -> None:
        self.layout = layout
        self._denied = patterns_of(layout.unwritable_patterns)
        self._inside = inside
        self._git = Git.of_folder(Path("/"), layout.named.environ)
        self._repositories = cache(self._repositories_around)
        self._run_by_git = cache(lambda root: inside(layout.named.of, root))

    def look_again(self) -> None:
        """Forgets the repositories and their settings, which may have changed."""
        self._repositories.cache_clear()
        self._run_by_git.cache_clear()

    def objections(self, step: Step, thread: int) -> Iterator[Refusal]:
        layout, path = self.layout, step.path
        if layout.hides(path) and not (is_within(path, layout.tracked) and self._is_git(thread)):
            yield Refusal("")  # the command's own error says enough
        elif step.kind != "read":
            is_covered = layout.covers(path)
            yield from self._in_project(step, thread) if is_covered else self._elsewhere(step)

    def _elsewhere(self, step: Step) -> Iterator[Refusal]:
        """Landlock cannot stop a change of mode, nor tell which files in /tmp are the agent's."""
        layout, entry = self.layout, entry_of_tmp(step.path)
        if layout.has_mounts:
            return
        if entry is None or entry in layout.view.lent or layout.is_dry_run:
            if entry or (step.kind == "mode" and not is_within(step.path, ["/dev"])):
                yield Refusal("")
        elif not layout.home.claims(entry) and not _holds_only_locks(entry):
            reason = f"The agent did not make {entry}, and undo does not cover it."
            yield Refusal(reason, question=entry)

    def _in_project(self, step: Step, thread: int) -> Iterator[Refusal]:
        layout, path = self.layout, step.path
        is_in_git = is_within(path, layout.git_folders)
        if not is_in_git and is_within(path, layout.closed):
            yield Refusal(f"{path} is protected.")
        elif not is_in_git and self._is_denied(path):
            yield Refusal(f"A deny rule covers {path}.")
        for reason in self._programs(step):
            # git-lfs tries to install its hooks whenever it runs, and does without them.
            is_lfs = self._program(thread) == "git-lfs"
            yield Refusal("") if is_lfs else Refusal(reason, question="programs")
            return
        if (is_in_git or self._is_for_git(path)) and not self._is_git(thread):
            is_helping = is_in_git and not HISTORY.search(path) and self._is_helper(thread)
            if not is_helping:
                question = "" if layout.is_confined else "history" if is_in_git else "set-up"
                yield Refusal(f"Only git may change {path}.", question)

    def _is_denied(self, path: str) -> bool:
        return self._denied.covers(path) and "/.git/" not in path

    def _is_for_git(self, path: str) -> bool:
        """The innermost of the paths that it is in decides."""
        for_git, folders = self.layout.for_git, self.layout.folders
        if not is_within(path, for_git):
            return False
        innermost = next(top for top in (path, *folders_of(path)) if top in (*for_git, *folders))
        return innermost not in folders

    # --- What would make the user's git run a program ---

    def _programs(self, step: Step) -> Iterator[str]:
        kind, path, source = step
        is_link = kind == "symlink" or (kind == "replace" and os.path.islink(source))
        if is_link and "/.git/" in path and not LINK_PROBE.search(path):
            yield f"A link at {path} could make git use other files."
        for found in CONTROL.finditer(path):
            folder, name = path[: found.start()], found[1] or found[2]
            yield from self._inside(list, self._controls(step, folder, name))
            self.look_again()
        if "/.git/" in path or kind == "mkdir":
            return
        for root in self._repositories(os.path.dirname(path)):
            for named in self._run_by_git(root):
                is_above = is_link and is_within(named, [path])
                if is_above or (is_within(path, [named]) and self._matters(step, root)):
                    yield f"Git's settings make it run or read {named}."

    def _controls(self, step: Step, folder: str, name: str) -> Iterator[str]:
        """Judges a step at or below `name` in that folder."""
        kind, path, source = step
        layout = self.layout
        old_folder = source[: len(source) - len(path) + len(folder)] if source else folder
        is_git = folder.endswith("/.git") or is_git_folder(folder) or is_git_folder(old_folder)
        is_file = kind != "mkdir" and not os.path.isdir(source or path)
        if not self._matters(step, folder):
            return
        if name == "hooks" and is_git:
            if (is_file or os.path.islink(source)) and not path.endswith(".sample"):
                yield f"Git runs the hooks in {folder}/hooks."
        elif name.startswith("config") and is_git and kind != "mode":
            if kind not in ("replace", *GOING):
                yield f"The settings in {path} can name programs for git to run."
            elif changed := self._changed_settings(path, source, folder):
                yield f"This setting in {path} can make git run a program: {changed}."
        elif name == "commondir" and kind not in GOING:
            if os.path.lexists(path) or not re.search(r"/worktrees/[^/]+$", folder):
                yield f"{path} tells git where to find its settings."
        elif name == ".git" and folder in layout.folders and (is_file or os.path.islink(source)):
            yield f"{path} tells git where to find its settings."
        elif name in ("HEAD", "objects") and not is_git and kind not in GOING:
            # The hooks and the settings may have been put there before it became a repository.
            other = f"{folder}/{'HEAD' if name == 'objects' else 'objects'}"
            if os.path.lexists(other) and self._has_programs(folder):
                yield f"{folder} would become a repository that names programs to run."

    def _matters(self, step: Step, repository: str) -> bool:
        """Removing another repository is ordinary work."""
        own = self.layout.git_folders
        return step.kind not in GOING or is_within(repository, own) or f"{repository}/.git" in own

    def _changed_settings(self, path: str, source: str, folder: str) -> str:
        roots = self.layout.trees
        old, new = (risky_settings(each, folder, roots, self._git) for each in (path, source))
        different = [line for line in new if line not in old] or set(old) - set(new) or new
        return ", ".join(map(ascii, different)) if old != new else ""

    def _has_programs(self, folder: str) -> bool:
        hooks = (path for path in Path(folder).glob("hooks/*") if path.suffix != ".sample")
        configs = (f"{folder}/{name}" for name in ("config", "config.worktree"))
        settings = (self._changed_settings("", config, folder) for config in configs)
        return os.path.islink(f"{folder}/hooks") or any(hooks) or any(settings)

    def _repositories_around(self, folder: str) -> tuple[str, ...]:
        outer = self._repositories(folders_of(folder)[0]) if folder != "/" else ()
        return (*outer, folder) if os.path.lexists(f"{folder}/.git") else outer

    # --- Who is asking ---

    def _program(self, thread: int) -> str:
        """The name of the thread's program, unless a command could have written that program."""
        layout = self.layout
        with suppress(OSError):
            path = layout.home.mounted_copy.in_copy(os.readlink(f"/proc/{thread}/exe"))
            is_writable = is_within(path, (*layout.trees, *layout.home.own_folders))
            # Only inodes are compared, since an overlay has a device of its own.
            if not is_writable and os.stat(path).st_ino == os.stat(f"/proc/{thread}/exe").st_ino:
                return os.path.basename(path)
        return ""

    def _is_git(self, thread: int) -> bool:
        return self._program(thread).partition("-")[0] == "git"

    def _is_helper(self, thread: int) -> bool:
        """Whether git started it, as it does hooks, editors and its own scripts."""
        while thread not in (0, os.getpid()):
            if self._is_git(thread):
                return True
            thread = status_field(thread, b"PPid")
        return False


def _holds_only_locks(folder: str) -> bool:
    """Whether it has just empty files, as where pnpm keeps the locks of all its runs."""
    with suppress(OSError), os.scandir(folder) as entries:
        statuses = [entry.stat(follow_symlinks=False) for entry in entries]
        return bool(statuses) and all(
            S_ISREG(each.st_mode) and not each.st_size for each in statuses
        )
    return False

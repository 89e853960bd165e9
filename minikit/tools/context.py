"""What the model is told unasked: the system prompt, and the reminders that hooks add.

Providers bind caches and thinking to the system prompt, so it never changes once given.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minikit.common.git import Git, GitError, config_names_programs, with_trusted_path
from minikit.common.paths import repository_root
from minikit.common.text import names_in, valid_unicode
from minikit.prompts import prompt
from minikit.tools import planning
from minikit.tools.call import Call, Workspace, printable
from minikit.tools.files import seen
from minikit.tools.files.seen import fingerprint
from minikit.tools.project import instructions, sources
from minikit.tools.schemas import reminder
from typedefs import Json, text_block

MAX_WARNINGS = 20
DEADLINE_SECONDS = 0.4  # the prompt waits for this
MAX_LINE_CHARS = 80
MAX_STATUS_CHARS = 300

_BRANCH = ("rev-parse", "--abbrev-ref", "HEAD")
_UNBORN_BRANCH = ("symbolic-ref", "--short", "HEAD")
_LOG = ("log", "-3", "--no-show-signature", "--encoding=UTF-8", "--format=%h %s", "HEAD", "--")
_STATUS = ("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=dirty")


def system_prompt(call: Call) -> str:
    if call.memory.get("began") is None:
        call.workspace.beginning = _today(call.workspace)
    ending = "ending-finish" if call.workspace.finish else "ending"
    if call.workspace.compact:
        return prompt("compact/system", ending=prompt(f"compact/{ending}"))
    return f"{prompt('system/main', ending=prompt(f'system/{ending}'))}\n\n{environment(call)}"


def environment(call: Call) -> str:
    began = beginning(call)
    return prompt(
        "system/environment",
        folder=printable(str(call.workspace.cwd)),
        platform=sys.platform,
        git="yes" if began["git"] else "no",
        date=began["date"],
    )


def beginning(call: Call) -> Json:
    """The facts in the system prompt that could change, as they were at the start."""
    began: Json | None = call.memory.get("began")
    return began or call.workspace.beginning or _today(call.workspace)


def _today(workspace: Workspace) -> Json:
    return {"date": time.strftime("%Y-%m-%d"), "git": repository_root(workspace.cwd) is not None}


def user_prompt_submit(call: Call, event: Json) -> Json:
    call.memory.set("began", beginning(call))
    for name in names_in(str(event.get("prompt", ""))):  # the files that are attached to it
        path = sources.locate(call.workspace, name, [call.workspace.cwd])
        if path and os.path.isfile(path) and not call.hidden.covers(path):
            instructions.note_use(call, sources.real_path(path))
    before, warnings = instructions.updates(call)
    warnings += _skipped_files(call)
    after = [
        *git_reminder(call),
        *_changed_files(call),
        *planning.neglected_todo_list(call),
        *planning.plan_mode(call),
    ]
    return _output("UserPromptSubmit", before, after, warnings)


def session_start(call: Call, event: Json) -> Json:
    """After compaction, says again word for word what a summary must not be trusted with."""
    if event.get("source") != "compact":
        return {}
    rules, warnings = instructions.updates(call, everything=True)
    after = [
        *rules,
        *git_reminder(call, again=True),
        *planning.todo_list(call),
        *planning.plan_mode(call),
    ]
    return _output("SessionStart", [], after, warnings)


def post_tool_use(call: Call, event: Json) -> Json:
    """A hook's words outlast the tool's own result, which may be cut or dropped to save room."""
    name = (event.get("tool_input") or {}).get("file_path")
    if not isinstance(name, str):
        return {}
    conversation = str(event.get("agent_id") or event.get("session_id"))
    after = instructions.on_use(call, call.workspace.resolve(name), conversation)
    return _output("PostToolUse", [], after, [] if "agent_id" in event else _skipped_files(call))


def _skipped_files(call: Call) -> list[str]:
    """The warnings that have gathered since the last prompt, each once in a conversation."""
    gathered, call.workspace.warnings = call.workspace.warnings, []
    given = call.memory.get("warnings") or []
    fresh = [text for text in dict.fromkeys(gathered) if text not in given]
    call.memory.set("warnings", given + fresh or None)
    return fresh


def _changed_files(call: Call) -> list[str]:
    changes = seen.changes(call)
    if not changes:
        return []
    names = ", ".join(list(changes)[:3])
    if len(changes) > 3:
        names += f" and {len(changes) - 3} more"
    details = "\n\n".join(f"{name}: {change}" for name, change in changes.items())
    return [reminder("files-changed", names=names, details=details)]


def _output(event: str, before: list[str], after: list[str], warnings: list[str]) -> Json:
    contexts = {
        field: [text_block(valid_unicode(text)) for text in texts]
        for field, texts in (("additionalContextPre", before), ("additionalContext", after))
        if texts
    }
    output: Json = {"hookSpecificOutput": {"hookEventName": event, **contexts}} if contexts else {}
    if (more := len(warnings) - MAX_WARNINGS) > 0:
        warnings = [*warnings[:MAX_WARNINGS], f"And {more} more."]
    if warnings:
        output["systemMessage"] = "\n".join(warnings)
    return output


def git_reminder(call: Call, again: bool = False) -> list[str]:
    """The reminder, unless it would say what it said last time."""
    text = "" if call.workspace.compact else _describe(call)
    if not text:
        call.memory.set("git", None)
        return []
    mark = fingerprint(text.encode())
    is_news = again or mark != call.memory.get("git")
    call.memory.set("git", mark)
    return [text] if is_news else []


def _describe(call: Call) -> str:
    root = repository_root(call.workspace.cwd)
    git = _git(call, root) if root else None
    if git is None:
        return ""
    # Of these only status reads the files, which it passes through the repository's filters.
    # A confined agent's command could add one just after the check.
    may_look = not call.workspace.boundary.is_enforced and not config_names_programs(git.root)
    with ThreadPoolExecutor() as pool:
        log = pool.submit(_ask, git, _LOG)
        status = pool.submit(_ask, git, _STATUS) if may_look else None
        branch = _ask(git, _BRANCH) or _ask(git, _UNBORN_BRANCH)
    if not branch:
        return ""
    commits = (log.result() or "").split("\n")
    return reminder(
        "git",
        branch="a detached HEAD" if branch == "HEAD\n" else f"branch {_line(branch.strip())}",
        status=_changes(call, git.root, status.result() if status else None),
        commits="".join(f"\n{_line(commit)}" for commit in commits if commit) or " none found.",
    )


def _git(call: Call, root: Path) -> Git | None:
    environ = call.workspace.environ
    writable = [root, Path(environ.get("TMPDIR") or "/tmp"), Path("/tmp")]  # in the sandbox
    return Git.at(root, with_trusted_path(environ, writable))


def _ask(git: Git, arguments: tuple[str, ...]) -> str | None:
    """None if git fails, or misses the deadline."""
    try:
        return os.fsdecode(git.run(*arguments, timeout=DEADLINE_SECONDS))
    except GitError:
        return None


def _changes(call: Call, root: Path, status: str | None) -> str:
    if status is None:
        return " not checked. Run git status if you need them."
    entries = [(entry[:3], entry[3:]) for entry in status.split("\0") if entry]
    if call.hidden:
        entries = [entry for entry in entries if not call.hidden.covers(root / entry[1])]
    text = ""
    for count, (state, name) in enumerate(entries):
        if len(text) > MAX_STATUS_CHARS:
            return f"{text}\n[{len(entries) - count} more]"
        path = os.path.relpath(root / name, call.workspace.cwd) + "/" * name.endswith("/")
        text += f"\n{_line(state + path)}"
    return text or " none."


def _line(text: str) -> str:
    return printable(text if len(text) <= MAX_LINE_CHARS else f"{text[:MAX_LINE_CHARS]}...")

"""What the model is told unasked: the system prompt, and the reminders that hooks add.

Providers bind caches and thinking to the system prompt, so it never changes once given. This
module keeps these entries in a conversation's memory:

    began             the date, and whether there was a repository or a venv, for the system prompt
    todos, todos_age  the list, and the prompts since it was last written or shown
    skills            the name and arguments of each that was loaded, which skills.py writes
    warnings          the warnings given about project files
    git               a fingerprint of the last Git reminder
    plan_mode         whether the model was last told that it is on
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minikit.common.git import Git, GitError, config_names_programs
from minikit.common.paths import repository_root
from minikit.common.text import names_in, valid_unicode
from minikit.prompts import prompt
from minikit.tools.call import Call, printable
from minikit.tools.files import seen
from minikit.tools.project import instructions, sources
from minikit.tools.project.instructions import reminder
from typedefs import Json, text_block

MAX_WARNINGS = 20
NEGLECTED_AFTER_PROMPTS = 2  # by then, one whole turn has gone by without an update
DEADLINE_SECONDS = 0.4  # the prompt waits for this
MAX_LINE_CHARS = 80
MAX_STATUS_CHARS = 300

_BRANCH = ("branch", "--show-current")
_LOG = ("log", "-3", "--no-show-signature", "--encoding=UTF-8", "--format=%h %s", "HEAD", "--")
_STATUS = ("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=dirty")


def system_prompt(call: Call) -> str:
    if call.memory.get("began") is None:
        call.project.beginning = _today(call)
    if call.project.role:
        return f"{call.project.role}\n\n{environment(call)}"
    ending = "ending-finish" if call.project.finish else "ending"
    is_compact = call.project.compact
    ending = prompt(f"compact/{ending}" if is_compact else f"system/{ending}")
    text = prompt("compact/system" if is_compact else "system/main", ending=ending)
    if style := call.project.listed.get("style"):
        text = style.applied_to(text, ending)
    return text if is_compact else f"{text}\n\n{environment(call)}"


def environment(call: Call) -> str:
    began = _beginning(call)
    facts = prompt(
        "system/environment",
        folder=printable(str(call.cwd)),
        platform=sys.platform,
        git="yes" if began["git"] else "no",
        date=began["date"],
    )
    venv = began.get("venv")
    return f"{facts}\n{prompt('system/venv', folder=venv)}" if venv else facts


def _beginning(call: Call) -> Json:
    """The facts in the system prompt that could change, as they were at the start."""
    began: Json | None = call.memory.get("began")
    return began or call.project.beginning or _today(call)


def _today(call: Call) -> Json:
    venvs = (name for name in (".venv", "venv") if os.path.exists(call.cwd / name / "pyvenv.cfg"))
    is_repository = repository_root(call.cwd) is not None
    return {"date": time.strftime("%Y-%m-%d"), "git": is_repository, "venv": next(venvs, "")}


def user_prompt_submit(call: Call, event: Json) -> Json:
    call.memory["began"] = _beginning(call)
    for name in names_in(str(event.get("prompt", ""))):  # the files that are attached to it
        path = sources.locate(call, name, [call.cwd])
        if path and os.path.isfile(path) and not call.hidden.covers(path):
            instructions.note_use(call, sources.real_path(path))
    call.project.just_given.clear()
    before = instructions.updates(call)
    after = _git_state(call) + _changed_files(call) + _neglected_todos(call) + _plan_mode(call)
    return _output("UserPromptSubmit", before, after) | _warnings(call)


def session_start(call: Call, event: Json) -> Json:
    """After compaction, this says again word for word what a summary must not be trusted with."""
    if event.get("source") != "compact":
        return {}
    from minikit.tools.project import skills

    call.memory["git"] = None
    call.project.just_given.clear()
    rules = instructions.updates(call, everything=True)
    after = rules + skills.in_use(call) + _git_state(call) + _todos(call) + _plan_mode(call)
    return _output("SessionStart", [], after) | _warnings(call)


def post_tool_use(call: Call, event: Json) -> Json:
    """A hook's words outlast the tool's own result, which may be cut or dropped to save room."""
    name = (event.get("tool_input") or {}).get("file_path")
    if not isinstance(name, str):
        return {}
    conversation = str(event.get("agent_id") or event.get("session_id"))
    output = _output("PostToolUse", [], instructions.on_use(call, call.resolve(name), conversation))
    return output if "agent_id" in event else output | _warnings(call)


def _output(event: str, before: list[str], after: list[str]) -> Json:
    contexts = {
        field: [text_block(valid_unicode(text)) for text in texts]
        for field, texts in (("additionalContextPre", before), ("additionalContext", after))
        if texts
    }
    return {"hookSpecificOutput": {"hookEventName": event, **contexts}} if contexts else {}


def _warnings(call: Call) -> Json:
    """The part of a hook's output that gives the user each warning, once in a conversation."""
    gathered, call.project.warnings = call.project.warnings, []
    given = call.memory.get("warnings") or []
    fresh = [text for text in dict.fromkeys(gathered) if text not in given]
    call.memory["warnings"] = given + fresh or None
    if len(fresh) > MAX_WARNINGS:
        fresh[MAX_WARNINGS:] = [f"And {len(fresh) - MAX_WARNINGS} more."]
    return {"systemMessage": "\n".join(fresh)} if fresh else {}


def _changed_files(call: Call) -> list[str]:
    changes = seen.changes(call)
    if not changes:
        return []
    names = ", ".join(list(changes)[:3])
    if len(changes) > 3:
        names += f" and {len(changes) - 3} more"
    details = "\n\n".join(f"{name}: {change}" for name, change in changes.items())
    return [reminder("files-changed", names=names, details=details)]


async def todo_write(call: Call, todos: list[Json]) -> str:
    items = [{"content": todo["content"], "status": todo["status"]} for todo in todos]
    call.memory.update(todos=items or None, todos_age=None)
    if not items:
        return "The to-do list is empty."
    done = sum(item["status"] == "completed" for item in items)
    return f"To-do list saved: {done} of {len(items)} completed."


def _todos(call: Call) -> list[str]:
    call.memory["todos_age"] = None
    lines = [f"- [{todo['status']}] {todo['content']}" for todo in call.memory.get("todos") or []]
    return [reminder("todos", todos="\n".join(lines))] if lines else []


def _neglected_todos(call: Call) -> list[str]:
    if all(todo["status"] == "completed" for todo in call.memory.get("todos") or []):
        return []
    call.memory["todos_age"] = (call.memory.get("todos_age") or 0) + 1
    return _todos(call) if call.memory["todos_age"] >= NEGLECTED_AFTER_PROMPTS else []


def _plan_mode(call: Call) -> list[str]:
    """The end of plan mode is told once, or the model would go on holding back."""
    was_on = call.memory.get("plan_mode")
    call.memory["plan_mode"] = call.project.plan_mode or None
    if call.project.plan_mode:
        return [reminder("plan-mode-compact" if call.project.compact else "plan-mode")]
    return [reminder("plan-mode-ended")] if was_on else []


def _git_state(call: Call) -> list[str]:
    """The reminder, unless it would say what it said last time."""
    text = "" if call.project.compact else _describe_repository(call)
    told = call.memory.get("git")
    call.memory["git"] = seen.fingerprint(text.encode()) if text else None
    return [text] if text and call.memory["git"] != told else []


def _describe_repository(call: Call) -> str:
    if not (git := Git.around(call.cwd, call.project.environ)):
        return ""
    root = git.root
    # Of these only status reads the files, which it passes through the repository's filters.
    # A confined agent's command could add one just after the check.
    may_look = not call.project.boundary.is_enforced and not config_names_programs(root)
    with ThreadPoolExecutor() as pool:
        log = pool.submit(_ask, git, _LOG)
        status = pool.submit(_ask, git, _STATUS) if may_look else None
        branch = _ask(git, _BRANCH)
    if branch is None:
        return ""
    commits = (log.result() or "").split("\n")
    return reminder(
        "git",
        branch=f"branch {_line(branch.strip())}" if branch else "a detached HEAD",
        status=_uncommitted(call, root, status.result() if status else None),
        commits="".join(f"\n{_line(commit)}" for commit in commits if commit) or " none found.",
    )


def _ask(git: Git, arguments: tuple[str, ...]) -> str | None:
    """None if git fails, or misses the deadline."""
    try:
        return os.fsdecode(git.run(*arguments, timeout=DEADLINE_SECONDS))
    except GitError:
        return None


def _uncommitted(call: Call, root: Path, status: str | None) -> str:
    if status is None:
        return " not checked. Run git status if you need them."
    entries = [(entry[:3], entry[3:]) for entry in status.split("\0") if entry]
    if call.hidden:
        entries = [entry for entry in entries if not call.hidden.covers(root / entry[1])]
    text = ""
    for count, (state, name) in enumerate(entries):
        if len(text) > MAX_STATUS_CHARS:
            return f"{text}\n[{len(entries) - count} more]"
        path = os.path.relpath(root / name, call.cwd) + "/" * name.endswith("/")
        text += f"\n{_line(state + path)}"
    return text or " none."


def _line(text: str) -> str:
    return printable(text if len(text) <= MAX_LINE_CHARS else f"{text[:MAX_LINE_CHARS]}...")

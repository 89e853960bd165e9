"""The built-in server's hooks, which add reminders to the user's words."""

from minikit.common.text import valid_unicode
from minikit.tools import instructions, planning, seen, system
from minikit.tools.reminders import reminder
from minikit.tools.workspace import Call
from typedefs import Json, text_block

MAX_WARNINGS = 20


def user_prompt_submit(call: Call, event: Json) -> Json:
    call.memory.set("began", system.beginning(call))
    before, warnings = instructions.news(call)
    warnings += _skipped_files(call)
    after = [*_changed_files(call), *planning.neglected_todo_list(call), *planning.plan_mode(call)]
    return _output("UserPromptSubmit", before, after, warnings)


def session_start(call: Call, event: Json) -> Json:
    """After compaction, says again word for word what a summary must not be trusted with."""
    if event.get("source") != "compact":
        return {}
    rules, warnings = instructions.news(call, everything=True)
    after = [*rules, *planning.todo_list(call), *planning.plan_mode(call)]
    return _output("SessionStart", [], after, warnings)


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

"""TodoWrite, ExitPlanMode and AskUserQuestion, and the reminders that go with them."""

from minikit.prompts import prompt
from minikit.tools.call import Call
from minikit.tools.schemas import (
    BOOLEAN,
    NONEMPTY,
    PLAN_CALLBACK,
    QUESTION_CALLBACK,
    STRING,
    callback,
    one_of,
    parameters,
    reminder,
)
from typedefs import Json

# By the second prompt after an update, one whole turn has gone by without another.
NEGLECTED_AFTER_PROMPTS = 2

_TODO = parameters(
    {"content": NONEMPTY, "status": one_of("pending", "in_progress", "completed")},
    {"activeForm": STRING},
)
TODO_WRITE = parameters({"todos": {"type": "array", "items": _TODO}})
EXIT_PLAN = parameters({"plan": NONEMPTY})

_OPTION = parameters({"label": NONEMPTY}, {"description": STRING})
_QUESTION = parameters(
    {"question": NONEMPTY, "options": {"type": "array", "minItems": 1, "items": _OPTION}},
    {"header": STRING, "multiSelect": BOOLEAN},
)
ASK_USER = parameters(
    {"questions": {"type": "array", "minItems": 1, "maxItems": 4, "items": _QUESTION}}
)


async def todo_write(call: Call, todos: list[Json]) -> str:
    items = [{"content": todo["content"], "status": todo["status"]} for todo in todos]
    call.memory.set("todos", items or None)
    call.memory.set("todos_age", None)
    if not items:
        return "The to-do list is empty."
    done = sum(item["status"] == "completed" for item in items)
    return f"To-do list saved: {done} of {len(items)} completed."


async def exit_plan(call: Call, plan: str) -> str:
    return callback(
        PLAN_CALLBACK,
        plan=plan,
        text_on_accept=prompt("reminders/plan-accepted"),
        text_on_reject=prompt("reminders/plan-rejected"),
    )


async def ask_user(call: Call, questions: list[Json]) -> str:
    return callback(QUESTION_CALLBACK, questions=[_question(asked) for asked in questions])


def _question(asked: Json) -> Json:
    options = [
        {"label": option["label"], "description": option.get("description", "")}
        for option in asked["options"]
    ]
    multiple = asked.get("multiSelect", False)
    return {"question": asked["question"], "options": options, "multiple": multiple}


def todo_list(call: Call) -> list[str]:
    todos = call.memory.get("todos")
    if not todos:
        return []
    call.memory.set("todos_age", None)
    lines = (f"- [{todo['status']}] {todo['content']}" for todo in todos)
    return [reminder("todos", todos="\n".join(lines))]


def neglected_todo_list(call: Call) -> list[str]:
    if all(todo["status"] == "completed" for todo in call.memory.get("todos") or []):
        return []
    age = (call.memory.get("todos_age") or 0) + 1
    call.memory.set("todos_age", age)
    return todo_list(call) if age >= NEGLECTED_AFTER_PROMPTS else []


def plan_mode(call: Call) -> list[str]:
    """Plan mode while it is on. Its end is told once, or the model would go on holding back."""
    was_on = call.memory.get("plan_mode")
    call.memory.set("plan_mode", call.workspace.plan_mode or None)
    if call.workspace.plan_mode:
        return [reminder("plan-mode-compact" if call.workspace.compact else "plan-mode")]
    return [reminder("plan-mode-ended")] if was_on else []

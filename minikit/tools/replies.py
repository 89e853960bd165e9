"""The forms of the server's replies: callbacks for the host, and reminders for the model."""

import json

from minikit.common.text import escape_reminder_end
from minikit.prompts import prompt
from typedefs import Json

BASH_CALLBACK = "bash_callback"
AGENT_CALLBACK = "agent_callback"
PLAN_CALLBACK = "plan_callback"
QUESTION_CALLBACK = "question_callback"


def callback(kind: str, **fields: object) -> str:
    return json.dumps({"kind": kind, **fields}, ensure_ascii=False)


def agent_callback(
    subagent_type: str,
    description: str,
    tools: list[str] | None,
    system_content: list[str],
    user_content: list[str | Json],
    **more: object,
) -> str:
    return callback(
        AGENT_CALLBACK,
        subagent_type=subagent_type,
        callback_description=description,
        tools=tools,
        system_content=system_content,
        user_content=user_content,
        **more,
    )


def reminder(name: str, /, **values: object) -> str:
    """Its first line is a title, which the user is shown too."""
    text = escape_reminder_end(prompt(f"reminders/{name}", **values))
    return f"<system-reminder>\n{text}\n</system-reminder>"

"""The replies with which a tool hands its work to the host."""

import json

from typedefs import Json

BASH, AGENT, PLAN, FINISH = "bash_callback", "agent_callback", "plan_callback", "finish_callback"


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
        AGENT,
        subagent_type=subagent_type,
        callback_description=description,
        tools=tools,
        system_content=system_content,
        user_content=user_content,
        **more,
    )

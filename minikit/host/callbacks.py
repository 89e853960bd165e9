"""Reads the requests by which a tool hands work to the host."""

import json
from dataclasses import dataclass, replace
from typing import Any

from minikit.host.mcp.functions import ToolsOnly
from minikit.host.mcp.handles import Route
from minikit.prompts import prompt
from typedefs import Emit, Json, Notice, Tool, ToolCall, ToolResult, text_block, text_of

KINDS = ("bash_callback", "plan_callback", "agent_callback", "finish_callback")
DEFAULT_COMMAND_SECONDS = 120


@dataclass(frozen=True)
class BashCallback:
    command: str
    timeout: float
    description: str
    background: bool

    def as_call(self, call_id: str) -> ToolCall:
        arguments = {
            "command": self.command,
            "timeout": round(self.timeout * 1000),
            "description": self.description,
            "run_in_background": self.background,
        }
        return ToolCall(call_id, "Bash", arguments)


@dataclass(frozen=True)
class JobCallback:
    job: str
    stop: bool


@dataclass(frozen=True)
class PlanCallback:
    plan: str
    text_on_accept: str
    text_on_reject: str


@dataclass(frozen=True)
class Digest:
    description: str
    system: str
    user: str


@dataclass(frozen=True)
class AgentCallback:
    subagent_type: str
    description: str
    tools: list[str] | None
    system: str
    user_content: list[str | Digest]
    digest_only: bool  # the digested content is the result, and no sub-agent runs
    disallowed_tools: list[str]
    model: str | None


@dataclass(frozen=True)
class FinishCallback:
    summary: str


Callback = BashCallback | JobCallback | PlanCallback | AgentCallback | FinishCallback


class BareBash(ToolsOnly):
    """A server with nothing but Bash, by which another tool's command meets Bash's hooks."""

    tool = Tool("Bash", "", {}, callbacks=("bash_callback",))

    async def list_tools(self) -> list[Tool]:
        return [self.tool]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        milliseconds = arguments.get("timeout") or DEFAULT_COMMAND_SECONDS * 1000
        fields = arguments | {"kind": "bash_callback", "timeout": milliseconds / 1000}
        return ToolResult.of(json.dumps(fields))


def company(tool: Tool) -> str | None:
    """Which calls one to this tool may overlap with. A sub-agent may write, so not with reads."""
    if not tool.read_only or {"plan_callback", "finish_callback"} & set(tool.callbacks):
        return None
    return "agents" if "agent_callback" in tool.callbacks else "reads"


def callback_in(result: ToolResult, tool: Tool) -> Callback | None:
    """Data is never a command: a callback counts only from a tool that declared its kind.

    Raises ValueError if it counts but is malformed.
    """
    data = _request_in(result) if tool.callbacks else None
    if data is None or data["kind"] not in tool.callbacks:
        return None
    match data["kind"]:
        case "bash_callback":
            return _bash(data)
        case "plan_callback":
            accept = _field(data, "text_on_accept", str, "Approved.")
            reject = _field(data, "text_on_reject", str, "Rejected.")
            return PlanCallback(_field(data, "plan", str), accept, reject)
        case "agent_callback":
            return _agent(data)
        case "finish_callback":
            return FinishCallback(_field(data, "summary", str))
    return None


def with_refusal(result: ToolResult, route: Route, emit: Emit) -> ToolResult:
    """If an outside server asked for a callback that it may not make, tell the user and model."""
    spec = route.handle.spec
    data = None if spec.transport == "builtin" else _request_in(result)
    if data is None:
        return result
    cure = 'put "callbacks": true in its entry' if spec.prefixed else "add --allow-callbacks"
    emit(
        Notice(
            f"{route.tool.name} returned a {data['kind']} that it has not declared, so nothing "
            f"ran. If you trust the server {spec.name}, {cure}."
        )
    )
    note = text_block(prompt("callbacks/callback_refused"))
    return replace(result, content=[*result.content, note], is_error=True)


def _request_in(result: ToolResult) -> Json | None:
    if result.is_error or len(result.content) != 1 or "_callback" not in result.text:
        return None
    try:
        data = json.loads(result.text)
    except (ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and data.get("kind") in KINDS else None


def _bash(data: Json) -> BashCallback | JobCallback:
    if "job" in data:
        return JobCallback(_field(data, "job", str), _field(data, "stop", bool, False))
    return BashCallback(
        _field(data, "command", str),
        _field(data, "timeout", int | float, DEFAULT_COMMAND_SECONDS),
        _field(data, "callback_description", str, ""),
        _field(data, "run_in_background", bool, False),
    )


def _agent(data: Json) -> AgentCallback:
    items = _field(data, "user_content", list | str)
    return AgentCallback(
        _field(data, "subagent_type", str, "general-purpose"),
        _field(data, "callback_description", str, ""),
        None if data.get("tools") is None else list(map(str, _field(data, "tools", list))),
        _joined(data, "system_content"),
        [items] if isinstance(items, str) else list(map(_item, items)),
        _field(data, "digest_only", bool, False),
        list(map(str, _field(data, "disallowed_tools", list, []))),
        _field(data, "model", str, "") or None,
    )


def _item(item: Any) -> str | Digest:
    if isinstance(item, dict) and "user_content" in item:
        description = _field(item, "digest_description", str, "the content")
        return Digest(description, _joined(item, "system_content"), _joined(item, "user_content"))
    return _text(item, "user_content")


def _joined(data: Json, name: str) -> str:
    value = _field(data, name, list | str, [])
    return value if isinstance(value, str) else "\n\n".join(_text(item, name) for item in value)


def _text(item: Any, name: str) -> str:
    if isinstance(item, dict) and item.get("type") == "text" and isinstance(item.get("text"), str):
        return text_of([item])
    if not isinstance(item, str):
        raise ValueError(f"'{name}' holds something that is not text")
    return item


def _field(data: Json, name: str, kind: Any, default: Any = None) -> Any:
    value = default if data.get(name) is None else data[name]
    if not isinstance(value, kind):
        raise ValueError(f"'{name}' is missing or has the wrong type")
    return value

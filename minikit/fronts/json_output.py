"""`--output-format json` and `stream-json`, in Claude Code's shapes."""

import json
import sys
import time
import uuid
from dataclasses import asdict
from datetime import UTC, datetime

from mini_agent import Agent
from minikit import __version__
from minikit.common.text import without_surrogates
from minikit.fronts.wording import write_to
from typedefs import (
    Blocked,
    Compacted,
    Event,
    FromSubagent,
    Json,
    Message,
    Outcome,
    Replied,
    Retrying,
    Spending,
    ToolFinished,
)

TERMINAL_REASONS = {
    "done": "completed",
    "paused": "tool_deferred",
    "blocked": "hook_stopped",
    "interrupted": "aborted_tools",
}
LIMITS = {
    "max_turns": ("error_max_turns", "max_turns"),
    "max_budget": ("error_max_budget_usd", "budget_exhausted"),
}


class JsonOutput:
    """Each method that writes returns False if stdout has gone."""

    def __init__(self, streams: bool, verbose: bool) -> None:
        self.is_finished = False
        self._is_open = True
        self._streams = streams
        self._kept: list[Json] | None = [] if verbose and not streams else None
        self._started = time.monotonic()
        self._agent: Agent | None = None
        self._conversation = ""
        self._denials: list[Json] = []
        self._stop_reason: str | None = None

    async def begin(self, agent: Agent) -> None:
        self._agent, state = agent, agent.state
        self._conversation = state.conversation
        init = {
            "cwd": str(state.folders[0]),
            "tools": state.tools,
            "mcp_servers": [{"name": each.name, "status": each.status} for each in state.servers],
            "model": state.model,
            "permissionMode": state.permission_mode.replace("manual", "default"),
            "slash_commands": [command.name for command in await agent.commands()],
            "mini_agent_version": __version__,
        }
        self._put({"type": "system", "subtype": "init", **init})

    def show(self, event: Event, parent: str | None = None) -> bool:
        match event:
            case FromSubagent():
                return self.show(event.event, event.call_id)
            case Replied(reply):
                self._stop_reason = self._stop_reason if parent else reply.stop_reason
                return all(self._put_message(message, parent) for message in _by_block(reply))
            case ToolFinished(call, result):
                texts_only = all(block["type"] == "text" for block in result.content)
                block = {
                    "type": "tool_result",
                    "tool_use_id": call.id,
                    "content": result.text if texts_only else result.content,
                    "is_error": result.is_error,
                }
                message = {"role": "user", "content": [block]}
                return self._put_message(message, parent, tool_use_result=result.text)
            case Blocked(_, call) if call:
                denial = {"tool_name": call.name, "tool_use_id": call.id, "tool_input": call.input}
                self._denials.append(denial)
                return self._put({"type": "system", "subtype": "permission_denied", **denial})
            case Retrying(reason, attempt, max_retries, delay):
                retry = {"attempt": attempt, "max_retries": max_retries, "error": reason}
                retry["retry_delay_ms"] = round(delay * 1000)
                return self._put({"type": "system", "subtype": "api_retry", **retry})
            case Compacted("summary", trigger, before):
                metadata = {"compact_metadata": {"trigger": trigger, "pre_tokens": before}}
                return self._put({"type": "system", "subtype": "compact_boundary", **metadata})
        return True

    def finish(self, outcome: Outcome) -> bool:
        self.is_finished = True
        spending = self._agent.state.spending if self._agent else Spending()
        result = {
            "type": "result",
            **self._verdict(outcome),
            "num_turns": spending.turns,
            "duration_ms": round((time.monotonic() - self._started) * 1000),
            "duration_api_ms": round(spending.seconds * 1000),
            "stop_reason": self._stop_reason,
            "api_error_status": outcome.http_status,
            "total_cost_usd": sum(spent.cost_usd or 0.0 for spent in spending.by_model),
            "usage": asdict(outcome.usage),
            "modelUsage": _model_usage(spending),
            "permission_denials": self._denials,
            "changes": asdict(outcome.changes),
        }
        if self._streams:
            return self._put(result)
        stamped = self._stamped(result)
        return self._write(stamped if self._kept is None else [*self._kept, stamped])

    def _verdict(self, outcome: Outcome) -> Json:
        status = outcome.status
        subtype, reason = "error_during_execution", TERMINAL_REASONS.get(status, status)
        if status == "limit":
            subtype, reason = LIMITS.get(outcome.reason or "", (subtype, reason))
        elif outcome.reason in ("model_error", "context_full"):
            subtype, reason = "success", "api_error"  # as Claude Code has it, with is_error true
        elif status in ("done", "paused"):
            subtype = "success"
        verdict: Json = {"subtype": subtype, "is_error": status not in ("done", "paused")}
        verdict |= {"result": outcome.text} if subtype == "success" else {"errors": [outcome.text]}
        if status == "paused":
            verdict["pending_calls"] = [call.block() for call in outcome.pending_calls]
        if outcome.structured_output is not None:
            verdict["structured_output"] = outcome.structured_output
        return verdict | {"terminal_reason": reason}

    def _put_message(self, message: Json, parent: str | None, **more: object) -> bool:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        fields = {"message": message, "parent_tool_use_id": parent, "timestamp": now}
        return self._put({"type": message["role"], **fields, **more})

    def _put(self, record: Json) -> bool:
        if self._kept is not None:
            self._kept.append(self._stamped(record))
        return not self._streams or self._write(self._stamped(record))

    def _write(self, value: object) -> bool:
        line = json.dumps(without_surrogates(value), separators=(",", ":"))
        self._is_open = self._is_open and write_to(sys.stdout, f"{line}\n")
        return self._is_open

    def _stamped(self, record: Json) -> Json:
        return record | {"session_id": self._conversation, "uuid": str(uuid.uuid4())}


def _by_block(reply: Message) -> list[Json]:
    shared = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "stop_reason": reply.stop_reason,
        "usage": asdict(reply.usage),
    }
    return [shared | {"content": [block]} for block in reply.content]


def _model_usage(spending: Spending) -> Json:
    return {
        spent.model: {
            "inputTokens": spent.usage.input_tokens,
            "outputTokens": spent.usage.output_tokens,
            "cacheReadInputTokens": spent.usage.cache_read_input_tokens,
            "cacheCreationInputTokens": spent.usage.cache_creation_input_tokens,
            "costUSD": spent.cost_usd,
            "contextWindow": spent.window,
        }
        for spent in spending.by_model
    }

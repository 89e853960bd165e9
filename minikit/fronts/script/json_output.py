"""`--output-format json` and `stream-json`, in Claude Code's shapes."""

import json
import time
import uuid
from dataclasses import asdict
from datetime import UTC, datetime

from minikit import __version__
from minikit.common.text import without_surrogates
from minikit.fronts.front import write_stdout
from minikit.host import slash
from minikit.host.limits import Ledger
from minikit.host.session import Session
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
    ToolFinished,
)

TERMINAL_REASONS = {
    "done": "completed",
    "paused": "tool_deferred",
    "blocked": "hook_stopped",
    "interrupted": "aborted_tools",
}
LIMITS = {
    "--max-turns": ("error_max_turns", "max_turns"),
    "--max-budget-usd": ("error_max_budget_usd", "budget_exhausted"),
}


class JsonOutput:
    """Each method that writes returns False if stdout has gone."""

    def __init__(self, streams: bool, verbose: bool = False) -> None:
        self.is_finished = False
        self._is_open = True
        self._streams = streams
        self._kept: list[Json] | None = [] if verbose and not streams else None
        self._started = time.monotonic()
        self._session: Session | None = None
        self._denials: list[Json] = []
        self._stop_reason: str | None = None

    async def begin(self, session: Session) -> None:
        self._session = session
        servers = session.servers
        statuses = [
            {"name": handle.name, "status": "failed" if handle.failure else "connected"}
            for handle in servers.named
        ]
        init = {
            "cwd": str(session.settings.cwd),
            "tools": [name for name, r in servers.routes.items() if not session.gate.hides(r)],
            "mcp_servers": statuses,
            "model": session.model.name,
            "permissionMode": session.hooks.common["permission_mode"],
            "slash_commands": [c["name"] for c in await slash.listed_commands(servers)],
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
        ledger = self._session.ledger if self._session else Ledger()
        result = {
            "type": "result",
            **self._verdict(outcome, ledger),
            "num_turns": ledger.turns,
            "duration_ms": round((time.monotonic() - self._started) * 1000),
            "duration_api_ms": round(ledger.seconds * 1000),
            "stop_reason": self._stop_reason,
            "api_error_status": ledger.failure.status if ledger.failure else None,
            "total_cost_usd": sum(spent.cost_usd or 0.0 for spent in ledger.by_model.values()),
            "usage": asdict(outcome.usage),
            "modelUsage": _model_usage(ledger),
            "permission_denials": self._denials,
            "changes": asdict(outcome.changes),
        }
        if self._streams:
            return self._put(result)
        stamped = self._stamped(result)
        return self._write(stamped if self._kept is None else [*self._kept, stamped])

    def _verdict(self, outcome: Outcome, ledger: Ledger) -> Json:
        status = outcome.status
        subtype, reason = "error_during_execution", TERMINAL_REASONS.get(status, status)
        if status == "limit":
            subtype, reason = LIMITS.get(ledger.limit or "", (subtype, reason))
        elif status == "failed" and ledger.failure:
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
        self._is_open = self._is_open and write_stdout(f"{line}\n")
        return self._is_open

    def _stamped(self, record: Json) -> Json:
        session_id = self._session.transcript.session_id if self._session else ""
        return record | {"session_id": session_id, "uuid": str(uuid.uuid4())}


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


def _model_usage(ledger: Ledger) -> Json:
    return {
        name: {
            "inputTokens": spent.usage.input_tokens,
            "outputTokens": spent.usage.output_tokens,
            "cacheReadInputTokens": spent.usage.cache_read_input_tokens,
            "cacheCreationInputTokens": spent.usage.cache_creation_input_tokens,
            "costUSD": spent.cost_usd,
            "contextWindow": spent.window,
        }
        for name, spent in ledger.by_model.items()
    }

"""`--output-format json` and `stream-json`, in Claude Code's shapes."""

import json
import sys
import time
import uuid
from dataclasses import asdict

from mini_agent import Agent
from minikit import __version__
from minikit.common.figures import timestamp
from minikit.common.text import without_surrogates
from minikit.fronts.wording import write_to
from typedefs import (
    Block,
    Blocked,
    Compacted,
    Event,
    FromSubagent,
    Json,
    Message,
    Outcome,
    Prompted,
    Replied,
    RequestStarted,
    Retrying,
    Spending,
    State,
    StateChanged,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
)

CLAUDE_CODE_VERSION = "2.1.358"  # whose messages these are; programs test it for features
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
    """Each turn is `begin`, `show` for each event, and `finish`.

    Each method that writes returns False if stdout has gone.
    """

    def __init__(self, streams: bool, verbose: bool) -> None:
        self.is_finished = False
        self.shows_partial_messages = False
        self.shows_subagent_text = False
        self.replays_prompts = False
        self._is_open = True
        self._streams = streams
        self._kept: list[Json] | None = [] if verbose and not streams else None
        self._agent: Agent | None = None
        self._conversation = ""
        self._partial = PartialMessage("")
        self._cleared: Json = {}  # what each model had used when this conversation began
        self._exit_codes: dict[str, int | None] = {}  # of background commands, as last told
        self._reset(Spending())

    def _reset(self, spending: Spending) -> None:
        self._started = time.monotonic()
        self._spent_before = spending
        self._denials: list[Json] = []
        self._prompt_ids: list[str] = []
        self._stop_reason: str | None = None

    async def begin(self, agent: Agent) -> None:
        commands, definitions = await agent.commands(), await agent.definitions()
        self._agent, state = agent, agent.state
        if self._conversation not in ("", state.conversation):
            self._cleared = _model_usage(state.spending)
        self._conversation, self.is_finished = state.conversation, False
        self._reset(state.spending)
        init = {
            "cwd": str(state.folders[0]),
            "tools": state.tools,
            "mcp_servers": [{"name": each.name, "status": each.status} for each in state.servers],
            "model": state.model,
            "permissionMode": state.permission_mode.replace("manual", "default"),
            "slash_commands": [command.name for command in commands],
            "agents": list(definitions["agents"]),
            "skills": list(definitions["skills"]),
            "plugins": [{"name": each.name, "path": str(each.path)} for each in state.plugins],
            "output_style": state.output_style,
            "claude_code_version": CLAUDE_CODE_VERSION,
            "mini_agent_version": __version__,
        }
        self.put_system("init", **init)

    def show(self, event: Event, parent: str | None = None) -> bool:
        match event:
            case FromSubagent():
                return self.show(event.event, event.call_id)
            case Prompted(content=content) if not parent:
                self._prompt_ids.append(event.id)
                if self.replays_prompts:
                    is_plain = [block["type"] for block in content] == ["text"]
                    message = {"role": "user", "content": event.text if is_plain else content}
                    return self._put_message(message, None, event.id, isReplay=True)
            case RequestStarted(model) if not parent:
                self._put_partial(self._partial.end())
                self._partial = PartialMessage(model)
            case TextDelta(text) if not parent:
                return self._put_partial(self._partial.add("text", text))
            case ThinkingDelta(text) if not parent:
                return self._put_partial(self._partial.add("thinking", text))
            case Replied(reply) if parent:
                shown = [b for b in reply.content if self.shows_subagent_text or _is_call(b)]
                for block, id in _with_ids(shown, event.id):
                    self._put_message(_part_of(reply, f"msg_{event.id}", block), parent, id)
            case Replied(reply):
                self._stop_reason = reply.stop_reason
                for block, id in _with_ids(reply.content, event.id):
                    self._put_partial(self._partial.add_call(block) if _is_call(block) else [])
                    self._put_message(_part_of(reply, self._partial.id, block), None, id)
                self._put_partial(self._partial.end(reply))
                return self._is_open
            case StateChanged(state):
                self._put_tasks(state)
            case ToolFinished(call, result):
                if self._agent and call.name == "Bash":
                    self._put_tasks(self._agent.state, tool_use_id=call.id)
                texts_only = all(block["type"] == "text" for block in result.content)
                block = {
                    "type": "tool_result",
                    "tool_use_id": call.id,
                    "content": result.text if texts_only else result.content,
                    "is_error": result.is_error,
                }
                message = {"role": "user", "content": [block]}
                return self._put_message(message, parent, event.id, tool_use_result=result.text)
            case Blocked(_, call) if call:
                denial = {"tool_name": call.name, "tool_use_id": call.id, "tool_input": call.input}
                self._denials.append(denial)
                return self.put_system("permission_denied", **denial)
            case Retrying(reason, attempt, max_retries, delay):
                self._put_partial([] if parent else self._partial.end())
                retry = {"attempt": attempt, "max_retries": max_retries, "error": reason}
                retry["retry_delay_ms"] = round(delay * 1000)
                return self.put_system("api_retry", **retry)
            case Compacted("summary", trigger, before, after) if not parent:
                facts = {"trigger": trigger, "pre_tokens": before, "post_tokens": after}
                return self.put_system("compact_boundary", compact_metadata=facts)
        return True

    def finish(self, outcome: Outcome, **more: object) -> bool:
        """The cost and `modelUsage` cover every turn since /clear, and the rest covers this one."""
        self.is_finished = True
        self._put_partial(self._partial.end())
        spending = self._agent.state.spending if self._agent else Spending()
        used = _model_usage(spending)
        for model, before in self._cleared.items():
            for key in before.keys() - {"contextWindow"}:
                used[model][key] = used[model][key] and used[model][key] - (before[key] or 0)
        result = {
            "type": "result",
            **self._verdict(outcome),
            "num_turns": spending.turns - self._spent_before.turns,
            "duration_ms": round((time.monotonic() - self._started) * 1000),
            "duration_api_ms": round((spending.seconds - self._spent_before.seconds) * 1000),
            "stop_reason": self._stop_reason,
            "api_error_status": outcome.http_status,
            "total_cost_usd": sum(each["costUSD"] or 0.0 for each in used.values()),
            "usage": asdict(outcome.usage),
            "modelUsage": used,
            "permission_denials": self._denials,
            "changes": asdict(outcome.changes),
            "user_message_uuids": self._prompt_ids,
            **more,
        }
        self._reset(spending)
        if self._streams:
            return self.put(result)
        stamped = self._stamped(result)
        return self.write(stamped if self._kept is None else [*self._kept, stamped])

    def _verdict(self, outcome: Outcome) -> Json:
        status = outcome.status
        subtype, reason = "error_during_execution", TERMINAL_REASONS.get(status, status)
        if status == "limit":
            subtype, reason = LIMITS.get(outcome.reason or "", (subtype, reason))
        elif outcome.reason in ("model_error", "context_full"):
            subtype, reason = "success", "api_error"  # as Claude Code has it, with is_error true
        elif outcome.reason in ("check", "conflict"):
            reason = outcome.reason
        elif status in ("done", "paused"):
            subtype = "success"
        verdict: Json = {"subtype": subtype, "is_error": status not in ("done", "paused")}
        verdict |= {"result": outcome.text} if subtype == "success" else {"errors": [outcome.text]}
        if status == "paused":
            verdict["pending_calls"] = [call.block() for call in outcome.pending_calls]
        if outcome.attempts:
            verdict["attempts"] = [attempt.to_json() for attempt in outcome.attempts]
        if outcome.structured_output is not None:
            verdict["structured_output"] = outcome.structured_output
        return verdict | {"terminal_reason": reason}

    def _put_message(self, message: Json, parent: str | None, id: str, **more: object) -> bool:
        now = timestamp()
        fields = {"message": message, "parent_tool_use_id": parent, "timestamp": now, "uuid": id}
        return self.put({"type": message["role"], **fields, **more})

    def _put_tasks(self, state: State, **more: object) -> None:
        for each in state.background:
            task = {"task_id": each.id, "task_type": "local_bash"}
            if each.id not in self._exit_codes:
                self.put_system("task_started", **task, description=each.command, **more)
            if each.exit_code != self._exit_codes.get(each.id):
                status = "failed" if each.exit_code else "completed"
                ending = {"status": status, "summary": each.command, "output_file": ""}
                self.put_system("task_notification", **task, **ending)
            self._exit_codes[each.id] = each.exit_code

    def _put_partial(self, events: list[Json]) -> bool:
        fields = {"type": "stream_event", "parent_tool_use_id": None}
        shown = events if self.shows_partial_messages else []
        return all(self.put({**fields, "event": event}) for event in shown)

    def put_system(self, subtype: str, **fields: object) -> bool:
        return self.put({"type": "system", "subtype": subtype, **fields})

    def put(self, record: Json) -> bool:
        """Add a message to the stream. It gets a `session_id`, and a `uuid` unless it has one."""
        if self._kept is not None:
            self._kept.append(self._stamped(record))
        return not self._streams or self.write(self._stamped(record))

    def write(self, value: object) -> bool:
        line = json.dumps(without_surrogates(value), separators=(",", ":"))
        self._is_open = self._is_open and write_to(sys.stdout, f"{line}\n")
        return self._is_open

    def _stamped(self, record: Json) -> Json:
        id = record.get("uuid") or str(uuid.uuid4())
        return record | {"session_id": self._conversation, "uuid": id}


class PartialMessage:
    """One reply as the events of Anthropic's stream, whichever provider it comes from."""

    def __init__(self, model: str) -> None:
        self.id = f"msg_{uuid.uuid4().hex}"
        self._model = model
        self._index = -1  # of the open block
        self._kind = ""

    def add(self, kind: str, text: str) -> list[Json]:
        block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        opening = [] if kind == self._kind else self._open(block)
        return [*opening, self._event("delta", delta={"type": f"{kind}_delta", kind: text})]

    def add_call(self, call: Block) -> list[Json]:
        """Its input comes in one piece, since its id is settled only once the reply is whole."""
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call["input"])}
        return [*self._open(call | {"input": {}}), self._event("delta", delta=delta)]

    def end(self, reply: Message | None = None) -> list[Json]:
        """With no reply, the request has failed, and whatever it began is closed."""
        if not self._kind:
            return []
        events = [self._event("stop")]
        if reply:
            delta = {"stop_reason": reply.stop_reason, "stop_sequence": None}
            events.append({"type": "message_delta", "delta": delta, "usage": asdict(reply.usage)})
        self.id, self._index, self._kind = f"msg_{uuid.uuid4().hex}", -1, ""
        return [*events, {"type": "message_stop"}]

    def _open(self, block: Block) -> list[Json]:
        empty = _part_of(Message("assistant", [], self._model), self.id)
        first = self._event("stop") if self._kind else {"type": "message_start", "message": empty}
        self._index, self._kind = self._index + 1, block["type"]
        return [first, self._event("start", content_block=block)]

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": self._index, **fields}


def _is_call(block: Block) -> bool:
    return bool(block["type"] == "tool_use")


def _with_ids(blocks: list[Block], line_id: str) -> list[tuple[Block, str]]:
    """A reply is one line of the transcript. No two may share an id, so its last block has it."""
    return [(block, line_id if block is blocks[-1] else "") for block in blocks]


def _part_of(reply: Message, message_id: str, *blocks: Block) -> Json:
    return {
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": list(blocks),
        "stop_reason": reply.stop_reason or None,
        "usage": asdict(reply.usage),
    }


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

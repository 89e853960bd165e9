"""Ollama's own chat API, which streams a JSON object a line."""

import json

from scripted.common import Stream, halves, require, total_input, usage_of
from scripted.steps import Fault, Json, Say, Seen

DEFAULT_WINDOW = 4096


def read(seen: Seen) -> None:
    seen.model = seen.body["model"]
    seen.tools = [tool["function"]["name"] for tool in seen.body.get("tools", [])]
    for message in seen.body["messages"]:
        seen.images += len(message.get("images") or [])
        if message["role"] == "system":
            seen.system += message["content"]
        elif message["role"] == "user":
            seen.texts.append(message["content"])
        elif message["role"] == "tool":
            seen.add_result(message.get("tool_call_id", ""), message["content"])


def check(seen: Seen) -> None:
    for message in seen.body["messages"]:
        require(isinstance(message.get("content", ""), str), "cannot unmarshal array into string")
        for call in message.get("tool_calls") or []:
            is_object = isinstance(call["function"]["arguments"], dict)
            require(is_object, "cannot unmarshal string into ToolCallFunctionArguments")


def stream(say: Say, seen: Seen) -> Stream:
    def line(message: Json, **more: object) -> str:
        whole = {"role": "assistant", "content": "", **message}
        return json.dumps({"model": seen.model, "message": whole, "done": False, **more}) + "\n"

    content = [line({"thinking": part}) for part in halves(say.thinking)]
    content += [line({"content": part}) for part in halves(say.text)]
    for call in say.calls:
        function = {"name": call.name, "arguments": json.loads(call.arguments)}
        content.append(line({"tool_calls": [{"function": function}]}))
    usage = usage_of(say, seen)
    window = seen.body.get("options", {}).get("num_ctx", DEFAULT_WINDOW)
    ending = line(
        {},
        done=True,
        done_reason="length" if say.stop == "max_tokens" else "stop",
        prompt_eval_count=min(total_input(usage), window),  # Ollama trims without a word
        eval_count=usage["output_tokens"],
    )
    return content, [ending]


def error(fault: Fault) -> Json:
    return {"error": fault.message}


def stream_error(fault: Fault) -> str:
    return json.dumps(error(fault)) + "\n"


def overflow(tokens: int, window: int) -> Fault:
    return Fault(400, "the input length exceeds the context length")

"""The scripted server rejects what the real services reject. Other tests rest on that."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from scripted import Call, Result, Say, ScriptedModel
from scripted.common import sign

SCHEMA = {"type": "object", "properties": {"p": {"type": "array", "items": {"type": "string"}}}}
TEXT = {"type": "text", "text": "go"}
MARKED = {**TEXT, "cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": "a", "name": "Read", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "data"}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "Read", "arguments": "{}"}}
CALL_ITEM = {"type": "function_call", "call_id": "a", "name": "Read", "arguments": "{}"}
BAD_IMAGE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}

PATHS = {
    "anthropic": "/v1/messages?beta=true",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "gemini": "/v1beta/models/m:streamGenerateContent?alt=sse",
}
VALID = {
    "anthropic": {
        "model": "m",
        "max_tokens": 9,
        "system": "rules",
        "tools": [{"name": "Read", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [RESULT]},
        ],
    },
    "chat": {
        "model": "m",
        "tools": [{"type": "function", "function": {"name": "Read", "parameters": SCHEMA}}],
        "messages": [
            {"role": "system", "content": "rules"},
            {"role": "user", "content": "go"},
            {"role": "assistant", "tool_calls": [CHAT_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "data"},
        ],
    },
    "responses": {
        "model": "m",
        "instructions": "rules",
        "tools": [{"type": "function", "name": "Read", "parameters": SCHEMA}],
        "input": [
            {"role": "user", "content": "go"},
            {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": sign("m", "r")},
            CALL_ITEM,
            {"type": "function_call_output", "call_id": "a", "output": "data"},
        ],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "rules"}]},
        "tools": [{"function_declarations": [{"name": "Read", "parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "go"}]},
            {
                "role": "model",
                "parts": [
                    {"functionCall": {"name": "Read"}, "thoughtSignature": sign("m", "Read")}
                ],
            },
            {
                "parts": [
                    {
                        "functionResponse": {
                            "id": "a",
                            "name": "Read",
                            "response": {"content": "data"},
                        }
                    }
                ]
            },
        ],
    },
}
THINKING = {"type": "thinking", "thinking": "hm"}
GEMINI_SCHEMA = "tools.0.function_declarations.0.parameters"

# API, where to change the valid request, the new value, and part of the expected message.
FAULTS = [
    ("anthropic", "messages.2.content", [TEXT], "without `tool_result`"),
    ("anthropic", "messages.2.content", [TEXT, RESULT], "immediately after"),
    ("anthropic", "messages.2.content", [RESULT, RESULT], "one result"),
    ("anthropic", "messages.0.content", [RESULT], "unexpected `tool_use_id`"),
    ("anthropic", "messages.0.content", [], "non-empty"),
    ("anthropic", "messages.0.content", " \n", "non-whitespace"),
    ("anthropic", "messages.0.content", "\ud83d", "surrogate"),
    ("anthropic", "messages.0.content", [MARKED] * 5, "maximum of 4"),
    ("anthropic", "messages.0.content", [{"type": "novel"}], "expected tags"),
    ("anthropic", "messages.0.content", [{"type": "image", "source": BAD_IMAGE}], "image"),
    ("anthropic", "messages.0.content.0.extra", 1, "Extra inputs"),
    ("anthropic", "messages.1.content.0.id", "a+b", "pattern"),
    ("anthropic", "messages.1.content.0.input", "{", "dictionary"),
    ("anthropic", "messages.1.content", [USE, USE], "unique"),
    ("anthropic", "messages.1.content", [THINKING, USE], "signature: Field required"),
    ("anthropic", "messages.1.content", [{**THINKING, "signature": "x"}, USE], "Invalid `sig"),
    ("anthropic", "messages.2", {"role": "assistant", "content": "so"}, "end with a user"),
    ("anthropic", "thinking", {"type": "enabled", "budget_tokens": 5}, "budget_tokens"),
    ("anthropic", "tools", [], "must define `tools`"),
    ("anthropic", "tools.0.name", "a.b", "pattern"),
    ("anthropic", "tools.0.input_schema.anyOf", [], "top level"),
    ("anthropic", "novel", 1, "Extra inputs"),
    ("chat", "messages.3", {"role": "user", "content": "x"}, "followed by tool messages"),
    ("chat", "messages.3.tool_call_id", "b", "must be a response"),
    ("chat", "messages.1.content", " ", "blank"),
    ("chat", "messages.2.tool_calls.0.id", "a" * 41, "too long"),
    ("chat", "messages.2.tool_calls.0.function.name", "a b", "pattern"),
    ("chat", "messages.2.tool_calls.0.function.arguments", '{"a', "as JSON"),
    ("chat", "tools.0.function.parameters.properties.p", {"type": "array"}, "missing items"),
    ("chat", "model", "mistral-small", "length of 9"),
    ("chat", "model", "deepseek-v4", "reasoning_content"),
    ("chat", "prompt_cache_key", "k", "Extra inputs"),
    ("responses", "input.3", {"role": "user", "content": "x"}, "No tool output"),
    ("responses", "input.3.call_id", "b", "No tool call"),
    ("responses", "input.0", CALL_ITEM, "No tool output"),
    ("responses", "input.1.encrypted_content", "forged", "could not be verified"),
    ("responses", "input.1.encrypted_content", None, "not persisted"),
    ("responses", "input.2", {"role": "user", "content": "x"}, "required following item"),
    ("responses", "input.2.arguments", "", "as JSON"),
    ("responses", "max_tokens", 5, "Extra inputs"),
    ("gemini", "contents.1.parts.0.thoughtSignature", None, "missing a thought_signature"),
    ("gemini", "contents.1.parts.0.thoughtSignature", "forged", "Corrupted"),
    ("gemini", "contents.2.parts", [{"text": "x"}], "function response parts"),
    ("gemini", "contents.0.parts", [{"text": ""}], "empty text"),
    ("gemini", f"{GEMINI_SCHEMA}.properties.p", {"$ref": "#"}, "Extra inputs"),
    ("gemini", f"{GEMINI_SCHEMA}.properties.p", {"type": "array"}, "items: missing"),
]


@pytest.fixture(scope="module")
def client():
    headers = {"anthropic-version": "2023-06-01"}
    with httpx2.Client(headers=headers, trust_env=False) as client:
        yield client


def post(client, model, api, body):
    return client.post(model.url + PATHS[api], content=json.dumps(body))


def changed(body, path, value):
    copy = target = json.loads(json.dumps(body))
    *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for key in parents:
        target = target[key]
    target[last] = value
    return copy


@pytest.mark.parametrize("api", PATHS)
def test_a_valid_request_reads_the_same_on_every_api(client, api):
    with ScriptedModel() as model:
        model.script("hi")
        assert post(client, model, api, VALID[api]).status_code == 200
        assert "script ran out" in post(client, model, api, VALID[api]).text
    seen = model.requests[0]
    assert (seen.api, seen.model, seen.system, seen.tools) == (api, "m", "rules", ["Read"])
    assert (seen.texts, seen.results, model.rejected) == (["go"], [Result("a", "data")], [])


@pytest.mark.parametrize(("api", "path", "value", "expected"), FAULTS, ids=ascii)
def test_a_faulty_request_is_rejected(client, api, path, value, expected):
    with ScriptedModel() as model:
        model.script("hi")
        assert post(client, model, api, changed(VALID[api], path, value)).status_code == 400
    assert expected in model.rejected[0]


def test_thinking_is_bound_to_what_came_before(client):
    first = changed(VALID["anthropic"], "messages", [{"role": "user", "content": [TEXT]}])
    with ScriptedModel() as model:
        model.script(Say(Call("Read").with_id("a"), thinking="hm"), "fine")
        content = post(client, model, "anthropic", first).json()["content"]
        second = changed(VALID["anthropic"], "messages.1.content", content)
        assert post(client, model, "anthropic", second).status_code == 200
        refused = post(client, model, "anthropic", changed(second, "system", "other rules"))
    assert "bound to a different conversation" in refused.text


def test_a_request_over_the_window_overflows(client):
    with ScriptedModel(window=10) as model:
        assert "prompt is too long" in post(client, model, "anthropic", VALID["anthropic"]).text
    assert model.rejected == []


def test_steps_overlap(client):
    barrier = threading.Barrier(2, timeout=30)
    with ScriptedModel() as model, ThreadPoolExecutor() as pool:
        model.fallback = lambda seen: str(barrier.wait())
        replies = pool.map(lambda api: post(client, model, api, VALID[api]), ["chat", "gemini"])
        assert [reply.status_code for reply in replies] == [200, 200]


def test_a_failure_in_a_step_fails_the_test(client):
    with pytest.raises(ZeroDivisionError), ScriptedModel() as model:
        model.script(lambda seen: 1 / 0)
        post(client, model, "chat", VALID["chat"])

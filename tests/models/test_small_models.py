"""Servers that are asked for their window, the compact profile, and replies held to a schema."""

import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_harness import LOCAL, READ, talking_to

from core_tools import CoreTools
from minikit.models import discovery
from minikit.models.catalogue import resolve_model
from minikit.models.formats import chat, constrained
from scripted import Fault, Say
from typedefs import Message, ModelOptions, Request, TextDelta, Tool, text_block

CALL = '{"name": "Read", "arguments": {"path": "a}"}}'


def llama_server(window=8192, tools=False):
    settings = {"default_generation_settings": {"n_ctx": window}}
    return {"/props": {**settings, "chat_template_caps": {"supports_tool_calls": tools}}}


def ollama(trained, **more):
    info = {"general.architecture": "qwen3", "qwen3.context_length": trained}
    return {"/api/show": {"model_info": info, "capabilities": ["completion", "tools"], **more}}


def listing(path, **entry):
    return {path: {"data": [{"id": "another", "max_model_len": 1}, {"id": LOCAL, **entry}]}}


def lm_studio(**entry):
    return listing("/api/v0/models", state="loaded", max_context_length=131_072, **entry)


def discovered(server, name=LOCAL, **options):
    model = resolve_model(name, ModelOptions(base_url=server.url, **options), {})
    return asyncio.run(discovery.discover(model))


@pytest.mark.parametrize(
    ("pages", "window", "tool_calling", "free"),
    [
        (llama_server(), 8192, False, True),
        (llama_server(65_536, tools=True), 65_536, True, True),
        (llama_server(0, tools=True), 32_768, True, True),
        (ollama(8192, capabilities=["completion"]), 8192, False, True),
        (ollama(262_144), 32_768, True, True),
        (ollama(262_144, parameters="top_k 20\nnum_ctx    65536"), 65_536, True, True),
        (lm_studio(loaded_context_length=4096, capabilities=["tool_use"]), 4096, True, True),
        (lm_studio(), 32_768, True, True),
        (listing("/v1/models", max_model_len=12_000, owned_by="vllm"), 12_000, True, True),
        (listing("/v1/models"), 32_768, True, False),
        ({"/props": [], "/api/show": "text", "/v1/models": {"data": 3}}, 32_768, True, False),
    ],
)
def test_a_server_is_asked_what_it_knows(model, pages, window, tool_calling, free):
    model.pages = pages
    found = discovered(model)
    assert (found.window, found.tool_calling, found.priced) == (window, tool_calling, free)
    assert found.max_output_tokens == window // 4


@pytest.mark.parametrize(
    ("name", "pages", "options", "expected"),
    [
        (LOCAL, llama_server(tools=True), {}, True),
        (LOCAL, llama_server(tools=True), {"printed_calls": False}, False),
        (LOCAL, listing("/v1/models"), {}, False),  # a gateway, which may lead anywhere
        (LOCAL, listing("/v1/models", max_model_len=12_000, owned_by="a host"), {}, False),
        ("ollama_chat/qwen3", {}, {"context_window": 8192}, True),
        ("ollama_chat/qwen3", ollama(8192, remote_host="elsewhere"), {}, False),
    ],
)
def test_only_a_server_that_runs_the_model_has_printed_calls(model, name, pages, options, expected):
    model.pages = pages
    assert discovered(model, name, **options).printed_calls == expected


def test_what_is_known_already_is_not_asked(model):
    model.pages = llama_server()
    assert discovered(model, context_window=50_000).window == 50_000
    assert discovered(model, "gpt-4.1").window > 100_000
    assert model.visits == []
    assert discovered(model, tool_calling=True).tool_calling


def test_an_address_that_hangs_does_not_hide_the_others(model, monkeypatch):
    monkeypatch.setattr("minikit.models.discovery.TIMEOUT", 1.5)
    model.pages = {**llama_server(), "/api/show": threading.Event()}
    assert discovered(model).window == 8192


@pytest.mark.anyio
@pytest.mark.slow
async def test_ollama_behind_a_base_url_is_told_the_window_and_not_to_trim():
    async with talking_to(LOCAL) as talk:
        talk.server.pages = ollama(8192, capabilities=["completion"])
        talk.model = await discovery.discover(talk.model)
        talk.script(CALL)
        assert (await talk.ask("go")).calls[0].input == {"path": "a}"}
        body = talk.seen.body
        assert (body["options"]["num_ctx"], body["truncate"], body["shift"]) == (8192, False, False)
        assert body["format"] == constrained.reply_schema([READ])


@pytest.mark.parametrize("tools", [True, False])
def test_a_small_window_gets_a_small_first_request(cli, model, tools):
    model.pages = llama_server(16_384, tools)
    model.script("Hi.")
    cli.turn("go", model=LOCAL)
    assert cli.last.size < 4000
    assert cli.last.tools == (["Read", "Write", "Edit", "Bash"] if tools else [])


@pytest.mark.anyio
async def test_the_compact_profile_asks_for_finish_and_stops_at_16k(project):
    small = CoreTools(project, {}, finish=True, window=16_384)
    assert "call Finish" in (await small.read_resource("system-prompt://main", {}))[0]
    assert "LS" not in (await small.call_tool("Read", {"file_path": "."}, {})).text
    assert len(await CoreTools(project, {}, window=16_385).list_tools()) > 10


def test_a_constrained_call_meets_the_gate_like_any_other(cli, model):
    model.pages = llama_server()
    cli.write("secret.txt", "hidden")
    cli.write("open.txt", "shown")
    for name in ("secret.txt", "open.txt"):
        model.script(json.dumps({"name": "Read", "arguments": {"file_path": name}}))
    model.script('{"answer": "Done."}')
    assert cli.turn("go", model=LOCAL, disallowed_tools=["Read(secret.txt)"]).text == "Done."
    _, refused, read = cli.last.texts
    assert refused.startswith("Tool error:") and read == "Tool result:\nshown"


@pytest.mark.anyio
async def test_each_request_extends_the_last_with_what_the_model_wrote():
    async with talking_to(LOCAL, tool_calling=False) as talk:
        talk.script(CALL, '{"answer": "é\\n"}')
        assert (await talk.ask("go")).stop_reason == "tool_use"
        await talk.answer_calls()
        await talk.ask("more")
        first, _, last = (seen.body["messages"] for seen in talk.server.requests)
        assert last[:2] == first
        assert [last[2]["content"], last[4]["content"]] == [CALL, '{"answer": "é\\n"}']
        assert "Read(path?, limit?: integer, tags?: [string]): Reads a file." in talk.seen.system
        assert talk.messages[-1].text == "Done."  # from a server that ignored the schema

        talk.tools = []
        await talk.ask("summarise")
        assert "response_format" not in talk.seen.body


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("text", "stop", "problem"),
    [(CALL[:-5], "max_tokens", "cut off"), (CALL[:-5], "end_turn", "not a JSON object")],
)
async def test_half_a_call_never_runs(text, stop, problem):
    async with talking_to(LOCAL, tool_calling=False) as talk:
        talk.script(Say(text, stop=stop))
        reply = await talk.ask("go")
        assert problem in reply.broken_calls[reply.calls[0].id]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "registry.ollama.ai/library/gemma:2b does not support tools"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
        (500, "tools param requires --jinja flag"),
    ],
)
async def test_a_server_that_refuses_tools_gets_a_schema_from_then_on(status, words):
    async with talking_to(LOCAL) as talk:
        talk.script(Fault(status, words), CALL)
        assert (await talk.ask("go")).calls
        await talk.answer_calls()
        assert [bool(seen.tools) for seen in talk.server.requests] == [True, False, False]


MODEL = resolve_model(LOCAL, ModelOptions(base_url="http://localhost:1"), {})


@given(st.text(st.sampled_from('a é😀"\\\n/u}'), min_size=1), st.booleans(), st.integers(1, 7))
def test_an_answer_streams_whole_however_it_is_split(text, escaped, size):
    events = []
    reply = constrained.ConstrainedReply(MODEL, Request("", [], [READ]), events.append)
    raw = json.dumps({"answer": text}, ensure_ascii=escaped)
    for start in range(0, len(raw), size):
        chat.read({"choices": [{"delta": {"content": raw[start : start + size]}}]}, reply)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == text


def test_a_strangers_schema_is_reduced_to_what_a_grammar_can_hold():
    properties = {
        "tree": {"$ref": "#/$defs/tree"},
        "code": {"type": "string", "pattern": "(?=a)", "enum": ['say "a"']},
    }
    tree = {"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}}}
    tool = Tool("odd", "", {"properties": properties, "$defs": {"tree": tree}})
    arguments = constrained.reply_schema([tool])["anyOf"][0]["properties"]["arguments"]
    assert arguments["properties"]["code"] == {"type": "string"}
    assert "$ref" not in json.dumps(arguments) and "left" in json.dumps(arguments)


@pytest.mark.parametrize(
    ("words", "path"),
    [
        ("Read a.txt.", "a.txt"),
        ("Read a.txt in /srv/x.", "/srv/x/a.txt"),
        ("Read.", "/srv/x/a.txt"),
    ],
)
def test_a_folder_that_the_model_made_up_is_dropped(words, path):
    request = Request("", [Message("user", [text_block(words)])], [READ])
    reply = constrained.ConstrainedReply(MODEL, request, lambda event: None)
    raw = json.dumps({"name": "Read", "arguments": {"file_path": "/srv/x/a.txt"}})
    chat.read({"choices": [{"delta": {"content": raw}, "finish_reason": "stop"}]}, reply)
    assert reply.message({}, set()).calls[0].input == {"file_path": path}

"""What each hosted service asks of a request, and what its replies can mean."""

import json
from dataclasses import replace

import pytest
from model_harness import (
    CHAT,
    CLAUDE,
    GEMINI,
    GPT,
    KEY,
    READ,
    image,
    on_both_routes,
    result,
    retry_of,
    slow,
    talking_to,
    user,
)

from minikit.config.model_names import ALIASES
from minikit.models.catalogue import default_model, resolve_model
from scripted import Call, Fault, Say
from scripted.anthropic_api import IDENTITY_KEY
from typedefs import ModelError, ModelOptions, Notice, Retrying, TextDelta, ThinkingDelta

pytestmark = pytest.mark.anyio

SEARCH = replace(READ, name="ToolSearch")
MAIL, MAPS = replace(READ, name="mcp__mail__send"), replace(READ, name="mcp__maps__find")


def notes(talk):
    return "".join(event.text for event in talk.emitted(ThinkingDelta) if event.is_note)


@on_both_routes(CLAUDE)
async def test_a_progress_note_is_told_from_reasoning_and_goes_back_signed(target):
    async with talking_to(target) as talk:
        talk.script(Say("Right.", Call("Read"), thinking="Hm.", note="The bug is in the parser."))
        reply = await talk.ask("Go.")
        assert notes(talk) == "\n\nThe bug is in the parser."
        assert reply.text == "".join(event.text for event in talk.emitted(TextDelta)) == "Right."
        await talk.answer_calls()
        assert talk.sent.count('"signature"') == 2


async def test_claude_streams_long_arguments_as_it_writes_them():
    async with talking_to(CLAUDE) as talk:
        await talk.ask("Go.")
        assert talk.seen.body["tools"][0]["eager_input_streaming"]


async def test_a_claude_that_writes_no_notes_shows_its_reasoning():
    async with talking_to("claude-haiku-5-5") as talk:
        talk.script(Say("Yes.", thinking="Hm"))
        await talk.ask("Go.")
        assert talk.emitted(ThinkingDelta) == [ThinkingDelta("H"), ThinkingDelta("m")]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ('"updates"', "thinking.adaptive.display: Input should be 'summarized', 'omitted'"),
        ('"updates"', "Unexpected value(s) `thinking-display-updates-2026-08-18` for the header"),
        ("eager_input", "tools.0.custom.eager_input_streaming: Extra inputs are not permitted"),
        ("defer_loading", "tools.1.custom.defer_loading: Extra inputs are not permitted"),
    ],
)
async def test_a_gateway_that_rejects_a_new_field_costs_one_request_and_no_tool(word, message):
    async with talking_to(CLAUDE) as talk:
        talk.tools = [READ, SEARCH]
        say = Say("Yes.", thinking="Hm.")
        talk.server.fallback = lambda seen: (
            Fault(400, message) if word in json.dumps(seen.body) else say
        )
        await talk.ask("Go.")
        await talk.ask("Again.")
        assert len(talk.server.requests) == 3
        assert talk.seen.tools == ["Read", "ToolSearch"]
        assert len(talk.emitted(Notice)) == 1
        assert not notes(talk)


async def load(talk, tool, thinking="Which?"):
    talk.script(Say(Call("ToolSearch", query=tool.name), thinking=thinking))
    (call,) = (await talk.ask("Go.")).calls
    talk.tools = [*talk.tools, tool]
    await talk.ask(result(call.id, f"Loaded:\n- {tool.name}: Does it.\nNo tool is named x."))


async def test_loading_tools_leaves_all_that_came_before_as_it_was(monkeypatch):
    # Without this field, the server refuses thinking whose prefix has changed.
    monkeypatch.setattr("minikit.models.formats.anthropic.BINDING", {})
    async with talking_to(CLAUDE) as talk:
        talk.tools = [READ, SEARCH]
        await load(talk, MAIL)
        await load(talk, MAPS)
        assert talk.seen.tools == ["Read", "ToolSearch", MAIL.name, MAPS.name]
        assert talk.sent.count('"signature"') == 2
        assert "No tool is named x." in talk.seen.texts[-1]


async def test_a_loaded_tool_outlasts_its_search_and_a_search_outlasts_its_tool():
    async with talking_to(CLAUDE) as talk:
        talk.tools = [READ, SEARCH]
        await load(talk, MAIL)
        talk.tools = [READ, SEARCH]
        await talk.ask("The server has gone.")
        assert "tool_reference" not in talk.sent
        talk.tools, talk.messages = [READ, SEARCH, MAIL], [user("A summary.")]
        await talk.ask()
        assert MAIL.name in talk.seen.tools


@pytest.mark.parametrize("target", [GPT, CHAT, "anthropic/glm-5"])
async def test_other_models_get_a_loaded_tool_plainly(target):
    async with talking_to(target) as talk:
        talk.tools = [READ, SEARCH]
        await load(talk, MAIL, thinking="")
        assert MAIL.name in talk.seen.tools
        assert "defer_loading" not in talk.sent
        assert "eager_input_streaming" not in talk.sent


@on_both_routes(CLAUDE)
async def test_a_key_linked_to_an_identity_needs_its_workspace(target):
    environ = {"ANTHROPIC_API_KEY": IDENTITY_KEY}
    async with talking_to(target, environ=environ) as talk:
        talk.rejections = 1
        with pytest.raises(ModelError, match="Set ANTHROPIC_WORKSPACE_ID"):
            await talk.ask("Go.")
        talk.switch_to(target, environ | {"ANTHROPIC_WORKSPACE_ID": "wrkspc_1"})
        await talk.ask()
        assert talk.seen.headers["anthropic-workspace-id"] == "wrkspc_1"


@pytest.mark.parametrize(
    ("target", "stop"),
    [
        (CLAUDE, "schema_enforcement_failed"),
        (CHAT, "something_new"),
        slow(f"litellm:{CHAT}", "something_new"),
        slow(GEMINI, "SOMETHING_NEW"),
        slow("moonshot/kimi-k3.1-pro", "something_new"),
        slow(f"litellm:{CLAUDE}", "something_new"),
        slow("deepseek/deepseek-chat", "insufficient_system_resource"),
        slow("mistral/mistral-large-latest", "error"),
    ],
)
async def test_an_unknown_reason_for_stopping_is_no_answer(target, stop):
    async with talking_to(target) as talk:
        talk.script(Say("Half", stop=stop))
        assert stop in (await retry_of(talk)).reason


@on_both_routes(CLAUDE)
async def test_a_paused_turn_is_unfinished(target):
    async with talking_to(target) as talk:
        talk.script(Say("Half", stop="pause_turn"))
        assert (await talk.ask("Go.")).stop_reason == "max_tokens"


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "period"), [(20, "Day"), (0, "Minute")])
async def test_a_quota_that_no_wait_restores_fails_at_once(limit, period):
    message = f"You exceeded your current quota. Metric: requests, limit: {limit}. Retry in 1s."
    async with talking_to(GEMINI) as talk:
        talk.script(Fault(429, message, code=f"GenerateRequestsPer{period}PerProjectPerModel"))
        with pytest.raises(ModelError, match="no quota left"):
            await talk.ask("Go.")
        assert not talk.emitted(Retrying)


@pytest.mark.slow
@pytest.mark.parametrize("effort", [None, "low"])
async def test_gemini_shows_its_thinking(effort):
    async with talking_to(GEMINI, effort=effort) as talk:
        talk.script(Say("Yes.", thinking="Hm."))
        assert (await talk.ask("Go.")).reasoning == "Hm."
        config = talk.seen.body["generationConfig"]["thinkingConfig"]
        assert config.get("thinkingLevel") == effort


async def test_grok_keeps_its_reasoning_and_its_cache():
    async with talking_to("xai/grok-4.7", environ={"XAI_API_KEY": KEY}) as talk:
        talk.script(Say(Call("Read"), thinking="Hm."))
        await talk.ask("Go.")
        await talk.answer_calls()
        assert talk.model.direct
        assert talk.seen.body["prompt_cache_key"] == talk.cache_key
        assert talk.seen.body["input"][1]["encrypted_content"]


async def test_a_grok_that_takes_no_effort_is_asked_without_one():
    async with talking_to("xai/grok-4.20", effort="low") as talk:
        talk.script(Fault(400, "Model grok-4.20 does not support parameter reasoningEffort."))
        await talk.ask("Go.")
        assert "effort" not in talk.seen.body["reasoning"]


async def test_openrouter_is_told_which_conversation_a_request_belongs_to():
    async with talking_to(CHAT) as talk:
        environ = {"OPENROUTER_API_KEY": KEY}
        talk.switch_to(default_model(environ), environ, base_url=f"{talk.server.url}/openrouter")
        await talk.ask("Go.")
        assert talk.seen.body["session_id"] == talk.cache_key
        assert talk.seen.body["max_tokens"] == 32_000  # it sets credit aside for all of them


async def test_openrouter_gets_cache_markers_on_text_alone():
    async with talking_to(CHAT) as talk:
        url = f"{talk.server.url}/openrouter"
        talk.switch_to("openrouter/anthropic/claude-sonnet-5.5", base_url=url)
        await talk.ask("See.", "This.", image())
        await talk.ask(image())
        _, first, _, second = talk.seen.body["messages"]
        parts = first["content"] + second["content"]
        assert ["cache_control" in part for part in parts] == [False, True, False, False]


@pytest.mark.parametrize("name", ALIASES.values())
def test_an_alias_has_a_price(name):
    model = resolve_model(name, ModelOptions(), {"ANTHROPIC_API_KEY": KEY})
    assert model.priced
    assert not model.takes_after


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["mistral", "deepseek", "moonshot", "groq", "xai", "gemini"])
async def test_a_providers_own_variable_gives_its_address(provider, monkeypatch):
    async with talking_to(CHAT) as talk:
        # The proxy makes sure that a request which misses the variable stays on this machine.
        environ = {
            f"{provider.upper()}_API_BASE": talk.server.url + "/v1" * (provider != "gemini"),
            f"{provider.upper()}_API_KEY": KEY,
            "HTTPS_PROXY": talk.server.url,
        }
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        talk.switch_to(default_model(environ), environ, base_url=None, max_retries=0)
        assert (await talk.ask("Go.")).text == "Done."

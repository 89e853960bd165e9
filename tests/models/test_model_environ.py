"""Each agent goes by its own variables, whatever the process and other agents have."""

import asyncio

import pytest
from model_harness import CHAT, CLAUDE, GEMINI, KEYS, cases, talking_to

from minikit.common.addresses import proxy_for
from typedefs import ModelError, Notice

pytestmark = pytest.mark.anyio

TARGETS = [CLAUDE, CHAT, f"litellm:{CLAUDE}", f"litellm:{CHAT}", GEMINI]


@pytest.mark.parametrize("target", cases(TARGETS))
async def test_two_agents_each_send_their_own_key(target, monkeypatch):
    for name in KEYS:
        monkeypatch.setenv(name, "key-of-process")
    async with talking_to(target) as one, talking_to(target) as two:
        talks = {"key-of-one": one, "key-of-two": two}
        for key, talk in talks.items():
            talk.switch_to(target, dict.fromkeys(KEYS, key))
        await asyncio.gather(one.ask("Go."), two.ask("Go."))
        for key, talk in talks.items():
            sent = f"{talk.seen.path} {talk.seen.headers}"
            assert key in sent and sent.count("key-of-") == sent.count(key)


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["nebius", "hosted_vllm"])
@pytest.mark.parametrize("key", ["own-key", ""])
async def test_a_providers_address_and_key_are_the_agents(provider, key, monkeypatch):
    prefix = provider.upper()
    monkeypatch.setenv(f"{prefix}_API_KEY", "key-of-process")
    async with talking_to(CHAT) as talk:
        monkeypatch.setenv(f"{prefix}_API_BASE", f"{talk.server.url}/of-process")
        environ = {f"{prefix}_API_BASE": f"{talk.server.url}/v1", f"{prefix}_API_KEY": key}
        talk.switch_to(f"{provider}/some-model", environ, base_url=None)
        await talk.ask("Go.")
        assert talk.seen.path == "/v1/chat/completions"
        assert talk.seen.headers["authorization"] == f"Bearer {key or 'none'}"


@pytest.mark.slow
async def test_a_cloud_credential_of_the_process_is_refused(monkeypatch):
    monkeypatch.setenv("AZURE_API_KEY", "key-of-process")
    async with talking_to("azure/some-model") as talk:
        with pytest.raises(ModelError, match="the process's AZURE_API_KEY"):
            await talk.ask("Go.")
        assert talk.server.requests == []


@pytest.mark.slow
async def test_variables_that_litellm_cannot_be_given_are_named_once():
    async with talking_to(GEMINI) as talk:
        talk.switch_to(GEMINI, {**KEYS, "HTTPS_PROXY": talk.server.url})
        await talk.ask("Go.")
        await talk.ask("More.")
        assert ["takes HTTPS_PROXY from" in notice.text for notice in talk.emitted(Notice)] == [
            True
        ]


@pytest.mark.parametrize(
    ("host", "is_exempt"),
    [("a.test", True), ("b.a.test", True), ("ba.test", False), ("10.1.2.3", True), ("c:81", True)],
)
def test_no_proxy_takes_domains_networks_and_ports(host, is_exempt):
    environ = {"https_proxy": "proxy:1", "NO_PROXY": "a.test, 10.0.0.0/8,c:81,"}
    assert proxy_for(f"https://{host}", environ) == (None if is_exempt else "http://proxy:1")

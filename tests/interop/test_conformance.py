"""The official MCP conformance suite's client scenarios, against the agent itself.

The suite starts a scenario's servers and then a client. That client only tells the test where they
are, and waits while the test plays the user.
"""

import asyncio
import json
import subprocess
from contextlib import contextmanager

import httpx2
import pytest

from harness import wait_until
from scripted import Call
from typedefs import Answer, Asked, Notice, SetupError

pytestmark = [pytest.mark.peers, pytest.mark.anyio]

CLIENT = """
printf '%s\\n%s\\n' "$1" "${MCP_CONFORMANCE_CONTEXT:-null}" >told.part && mv told.part told
while [ ! -e finished ]; do sleep 0.05; done
"""
SIGN_INS = [
    *("metadata-default", "metadata-var1", "metadata-var2", "metadata-var3", "basic-cimd"),
    *("scope-from-www-authenticate", "scope-from-scopes-supported", "scope-omitted-when-undefined"),
    *("token-endpoint-auth-basic", "token-endpoint-auth-post", "token-endpoint-auth-none"),
    *("2025-03-26-oauth-metadata-backcompat", "2025-03-26-oauth-endpoint-fallback"),
    *("pre-registration", "offline-access-scope", "offline-access-not-supported"),
]
UNATTENDED = {
    "client-credentials-basic": "client_credentials",
    "client-credentials-jwt": "client_credentials",
    "cross-app-access-complete-flow": "token_exchange",
}
OAUTH_KEYS = {
    "client_id": "clientId",
    "client_secret": "clientSecret",
    "private_key_pem": "privateKey",
    "signing_algorithm": "signingAlgorithm",
    "idp_client_id": "idpClientId",
    "idp_id_token": "idToken",
    "idp_token_endpoint": "idpTokenUrl",
}


@pytest.fixture
def scenario(cli, modules, tmp_path):
    """Gives the server's entry. On leaving, the suite must have no failure and no warning."""

    @contextmanager
    def run(name):
        (tmp_path / "client.sh").write_text(CLIENT)
        suite = modules / "@modelcontextprotocol/conformance/dist/index.js"
        command = ["node", suite, "client", "--command", "sh client.sh", "--scenario", name]
        with open(tmp_path / "log", "w") as log:
            process = subprocess.Popen(command, cwd=tmp_path, env=cli.env, stdout=log, stderr=log)
        try:
            wait_until(lambda: (tmp_path / "told").exists() or process.poll() is not None)
            assert process.poll() is None, f"Node.js 22 is needed: {(tmp_path / 'log').read_text()}"
            url, context = (tmp_path / "told").read_text().splitlines()
            given = json.loads(context) or {}
            oauth = {ours: given[key] for key, ours in OAUTH_KEYS.items() if key in given}
            yield {"type": "http", "url": url, "oauth": oauth}
        finally:
            (tmp_path / "finished").touch()
            try:
                process.wait(30)
            finally:
                process.kill()
        report = (tmp_path / "log").read_text()
        assert process.returncode == 0 and "0 failed, 0 warnings" in report, report[-4000:]

    return run


def agent_for(cli, entry, **options):
    return cli.agent(mcp_config=json.dumps({"mcpServers": {"s": entry}}), **options)


async def call(cli, agent, tool="test-tool", **arguments):
    cli.model.script(Call(f"mcp__s__{tool}", **arguments), "ok")
    await agent.run("go")
    return cli.results[-1]


async def login(agent):
    """With a browser whose user agrees at once."""
    visits = []

    def browse(event):
        if isinstance(event, Notice) and "open this address" in event.text:
            visit = asyncio.to_thread(httpx2.get, event.text.split()[-1], follow_redirects=True)
            visits.append(asyncio.create_task(visit))

    stop = agent.subscribe(browse)
    try:
        await agent.login("s")
    finally:
        stop()
        await asyncio.gather(*visits)


def status(agent):
    return agent.state.servers[-1].status


async def test_initialize(cli, scenario):
    with scenario("initialize") as entry:
        async with agent_for(cli, entry) as agent:
            await agent.start()
            assert status(agent) == "connected"


@pytest.mark.parametrize(
    ("name", "tool", "arguments", "expected"),
    [
        ("tools_call", "add_numbers", {"a": 2, "b": 3}, "is 5"),
        ("sse-retry", "test_reconnection", {}, "completed successfully"),
    ],
)
async def test_a_call(cli, scenario, name, tool, arguments, expected):
    with scenario(name) as entry:
        async with agent_for(cli, entry) as agent:
            assert expected in await call(cli, agent, tool, **arguments)


async def test_elicitation_defaults(cli, scenario):
    with scenario("elicitation-sep1034-client-defaults") as entry:
        async with agent_for(cli, entry, attended=True) as agent:

            def agree(event):
                if isinstance(event, Asked):
                    agent.answer(event.question.id, Answer(True))

            agent.subscribe(agree)
            assert "John Doe" in await call(cli, agent, "test_client_elicitation_defaults")


@pytest.mark.parametrize("name", SIGN_INS)
async def test_a_sign_in(cli, scenario, name):
    with scenario(f"auth/{name}") as entry:
        if name.endswith("metadata-backcompat"):  # its metadata names another issuer
            entry["oauth"]["skipIssuerCheck"] = True
        if name == "basic-cimd":  # only a name: nobody fetches it
            entry["oauth"]["clientMetadataUrl"] = (
                "https://conformance-test.local/client-metadata.json"
            )
        async with agent_for(cli, entry) as agent:
            await agent.start()
            assert status(agent) == "needs-auth"
            await login(agent)
            assert await call(cli, agent) == "test"


@pytest.mark.parametrize("name", UNATTENDED)
async def test_a_grant_that_needs_nobody(cli, scenario, name):
    with scenario(f"auth/{name}") as entry:
        address = entry["url"].replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
        [issuer] = httpx2.get(address).json()["authorization_servers"]
        entry["oauth"] |= {"grantType": UNATTENDED[name], "issuer": issuer}
        async with agent_for(cli, entry) as agent:
            assert await call(cli, agent) == "test"


async def test_more_scopes_are_asked_for_at_the_next_sign_in_of_any_agent(cli, scenario):
    with scenario("auth/scope-step-up") as entry:
        async with agent_for(cli, entry) as agent:
            await login(agent)
            assert "a sign-in that grants more" in await call(cli, agent)
            assert status(agent) == "needs-auth"
        async with agent_for(cli, entry) as agent:
            await login(agent)
            assert await call(cli, agent) == "test"


async def test_scopes_that_never_suffice_start_no_loop(cli, scenario):
    with scenario("auth/scope-retry-limit") as entry:
        async with agent_for(cli, entry) as agent:
            await login(agent)
            assert status(agent) == "needs-auth"


async def test_metadata_for_another_resource_is_refused(cli, scenario):
    with scenario("auth/resource-mismatch") as entry:
        async with agent_for(cli, entry) as agent:
            with pytest.raises(SetupError, match="for a different resource"):
                await login(agent)

"""What `mini-agent-tools` gives a client that follows callbacks, and one that does not."""

import json
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import Implementation

import core_tools
from harness import task
from scripted import Say
from typedefs import CALLBACKS_KEY, STATE_KEY

pytestmark = pytest.mark.slow

CALLS = {
    "Bash": {"command": "ls"},
    "BashOutput": {"bash_id": "1"},
    "KillShell": {"shell_id": "1"},
    "Task": {"description": "look", "prompt": "Look."},
    "ExitPlanMode": {"plan": "Do it."},
    "WebSearch": {"query": "anything"},
}

each_protocol = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
def connect(project, home, site):
    environ = {"HOME": str(home), "MINI_AGENT_SEARCH_URL": site.url("/s")}
    command = StdioServerParameters(
        command=sys.executable, args=[core_tools.__file__], cwd=project, env=environ
    )
    return lambda name, mode: Client(
        command, mode=mode, cache=None, client_info=Implementation(name=name, version="1")
    )


async def read_only(client, meta=None):
    listed = (await client.list_tools(meta=meta)).tools
    return {tool.name for tool in listed if tool.annotations.read_only_hint}


async def gets_a_callback(client, meta=None):
    result = await client.call_tool("Bash", CALLS["Bash"], meta=meta)
    return not result.is_error and json.loads(result.content[0].text)["kind"] == "bash_callback"


@pytest.mark.anyio
@each_protocol
async def test_a_client_that_follows_no_callbacks_is_told_so(connect, site, mode):
    fetch = {"url": site.page("/", "text"), "prompt": "?"}
    async with connect("claude-code", mode) as client:
        for name, arguments in (CALLS | {"WebFetch": fetch}).items():
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert result.content[0].text.startswith(f"{name} cannot work in this client")
        assert not (await client.call_tool("LS", {})).is_error
        assert await read_only(client) & {"Task", "Read"} == {"Read"}
    assert site.requests == []


@pytest.mark.anyio
@each_protocol
async def test_a_client_says_which_callbacks_it_follows(connect, mode):
    async with connect("another-host", mode) as client:
        for kinds in (True, ["bash_callback"]):
            assert await gets_a_callback(client, {CALLBACKS_KEY: kinds})
        for kinds in (False, [], ["plan_callback"], 7):
            assert not await gets_a_callback(client, {CALLBACKS_KEY: kinds})
        assert "Task" in await read_only(client, {CALLBACKS_KEY: ["agent_callback"]})
        assert await gets_a_callback(client, {STATE_KEY: {}})  # our host, behind a proxy


@pytest.mark.anyio
@each_protocol
async def test_our_host_is_known_by_its_name(connect, mode):
    async with connect("mini-agent", mode) as client:
        assert await gets_a_callback(client)
        assert "Task" in await read_only(client)


@pytest.mark.parametrize("server", ["builtin", core_tools.__file__], ids=["in-process", "stdio"])
def test_our_host_runs_sub_agents_side_by_side_in_plan_mode(cli, model, server):
    model.script(Say(task("One."), task("Two.")), "Found.", "Found.", "ok")
    assert cli.turn("go", mcp=[server], permission_mode="plan").text == "ok"
    assert cli.results == ["Found.", "Found."]
    kinds = [type(event).__name__ for event in cli.events]
    assert kinds[: kinds.index("ToolFinished")].count("ToolStarted") == 2

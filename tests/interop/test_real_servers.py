"""Real servers, from npm and on both generations of the Python SDK, over each transport."""

import asyncio
import hashlib
import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from PIL import Image

from harness import MODELS, SERVERS, wait_until
from scripted import Call, Say
from servers.hosting import Hosted, config, entry
from typedefs import Answer, Asked

pytestmark = pytest.mark.peers

TRANSPORTS = ["stdio", "http", "sse"]


@pytest.fixture
def serve(cli):
    with ExitStack() as stack:

        def start(transport, *command):
            if transport == "stdio":
                return SimpleNamespace(entry=entry(*command), restart=lambda: None)
            return stack.enter_context(Hosted(cli, transport, command))

        yield start


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=["1.x", "2.x"])
def sdk(request, transport, serve, modules):
    python = modules.parent / ".venv/bin/python" if request.param == "1.x" else sys.executable
    way = "streamable-http" if transport == "http" else transport
    return serve(transport, python, SERVERS / "sdk_server.py", way)


@pytest.fixture
def everything(transport, serve, modules):
    way = "streamableHttp" if transport == "http" else transport
    return serve(transport, "node", npm_server(modules, "everything"), way)


def npm_server(modules, name):
    return modules / f"@modelcontextprotocol/server-{name}/dist/index.js"


def call(tool, **arguments):
    return Call(f"mcp__s__{tool}", **arguments)


def test_calls_large_messages_and_a_changed_list(cli, model, sdk):
    cli.use("chat")
    content = "../%41 é\n" * 120_000
    model.script(
        call("add", left=1, right=2),
        call("add", left="one"),
        call("much"),
        Call("Write", file_path="big", content=content),
        call("recall", key="digest"),
        call("grow"),
        call("grown"),
        "ok",
    )
    cli.turn("go", mcp_config=config(s=sdk.entry), context_window=10**7)
    added, _, much, _, digest, _, grown = cli.results
    assert (added, much[-3:], grown) == ("3", "END", "new")
    assert cli.last.results[1].is_error
    assert digest == hashlib.sha256(content.encode()).hexdigest()
    assert cli.notices == []


@pytest.mark.anyio
async def test_a_hook_input_over_the_servers_limit_fails_and_spoils_nothing(cli, sdk, transport):
    async with cli.agent(mcp_config=config(s=sdk.entry)) as agent:
        handle = agent._parts.servers.routes["mcp__s__add"].handle

        async def judge(size):
            event = {"tool_name": "Write", "tool_input": {"content": "x" * size}}
            return await handle.read_hook("PreToolUse", event, {}, 60)

        if transport == "stdio":
            assert await judge(20_000_000) == ["{}"]
        else:
            with pytest.raises(ConnectionError, match="413"):
                await judge(4_200_000)
        assert await judge(4_000_000) == ["{}"]


@pytest.mark.anyio
async def test_a_change_that_follows_no_call_is_noticed(cli, model, sdk):
    cli.use("chat")
    model.script(Call("LS", path="."), "ok")
    async with cli.agent(mcp_config=config(s=sdk.entry)) as agent, asyncio.timeout(30):
        await agent.run("go")
        while "mcp__s__grown" not in agent._parts.servers.routes:
            await asyncio.sleep(0.01)
            await agent._parts.servers.refresh()


@pytest.mark.anyio
async def test_an_interruption_a_death_and_a_restart_are_survived(cli, model, sdk):
    flag = cli.home / "hanging"
    async with cli.agent(mcp_config=config(s=sdk.entry)) as agent:

        async def result_of(step):
            model.script(step, "ok")
            await agent.run("go")
            return cli.results[-1]

        await agent._parts.servers.tell_plan_mode(True, {})
        model.script(call("hang", flag=str(flag)))
        run = asyncio.create_task(agent.run("go"))
        await asyncio.to_thread(wait_until, flag.exists)
        run.cancel()
        await asyncio.wait([run])
        assert await result_of(call("add", left=1, right=2)) == "3"

        await asyncio.to_thread(sdk.restart)
        assert await result_of(call("recall", key="plan_mode")) == "true"
        assert cli.notices == []

        assert "The server s failed" in await result_of(call("die"))
        await asyncio.to_thread(sdk.restart)
        assert await result_of(call("recall", key="plan_mode")) == "true"


def test_server_everything(cli, model, everything):
    def after_restart(seen):
        everything.restart()
        return call("echo", message="again")

    model.script(
        Say(
            call("get-sum", a=1, b=2),
            call("get-tiny-image"),
            call("get-structured-content", location="Chicago"),
            call("get-resource-links", count=1),
            call("get-resource-reference"),
        ),
        after_restart,
        "ok",
    )
    cli.turn("go", mcp_config=config(s=everything.entry))
    added, _, structured, handle, embedded, again = cli.results
    assert "3" in added and cli.last.images == 1 and "temperature" in json.loads(structured)
    assert "](demo://" in handle and "Resource 1" in embedded and again == "Echo: again"


@pytest.mark.anyio
async def test_the_prompts_resources_roots_and_form_of_server_everything(cli, model, everything):
    uri = "demo://resource/dynamic/text/1"
    model.script(
        Call("ListMcpResourcesTool"),
        Call("ReadMcpResourceTool", server="s", uri=uri),
        call("get-roots-list"),
        call("trigger-elicitation-request"),
        "ok",
    )
    async with cli.agent(mcp_config=config(s=everything.entry), attended=True) as agent:
        async for event in agent.stream("/mcp__s__args-prompt Oslo"):
            if isinstance(event, Asked):
                words = "Ann" if "needs an answer" in event.question.text else ""
                agent.answer(event.question.id, Answer(True, words))
    listed, read, roots, form = cli.results
    assert "Oslo" in cli.last.words[0] and "<server-instructions>" in cli.last.system
    assert "demo://" in listed and "Resource 1" in read
    assert cli.project.as_uri() in roots and "Ann" in form


@pytest.mark.parametrize("api", MODELS)
def test_every_provider_takes_the_schemas_and_results_of_both_npm_servers(cli, model, modules, api):
    cli.use(api)
    Image.new("RGB", (8, 8), "red").save(cli.project / "red.png")
    files = entry("node", npm_server(modules, "filesystem"), cli.project)
    more = entry("node", npm_server(modules, "everything"))
    cli.write(".mcp.json", config(s=files, more=more))
    model.script(
        call("write_file", path="a.txt", content="one"),
        call("edit_file", path="a.txt", edits=[{"oldText": "one", "newText": "two"}]),
        call("read_text_file", path="a.txt"),
        call("read_media_file", path="red.png"),
        "ok",
    )
    cli.env["MINI_AGENT_TOOL_SEARCH"] = "false"
    done = cli.run("-p", "go", "--trust")
    assert cli.results[2] == "two" and "mcp__more__echo" in cli.last.tools
    assert "iVBOR" not in cli.results[3] and "MCP server" not in done.stderr

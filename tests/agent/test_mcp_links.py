"""Servers change, fail and come back, and what they send is made fit for the model."""

import asyncio
import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from harness import Puppet, is_running, lines_of, specific, wait_until
from minikit.config.servers import url_spec
from scripted import Call, Say

pytestmark = pytest.mark.slow

OK = {"reply": "ok"}
PRE_HOOK = "hook://PreToolUse/{input}"
MARK = {"_meta": {"mini-agent/hooks": ["PreToolUse"]}}


def turn(cli, puppet):
    return cli.turn("go", mcp=["builtin", puppet.spec])


def leftovers(puppet):
    return [pid for pid in Path(f"{puppet.plan}.pids").read_text().split() if is_running(pid)]


@pytest.mark.parametrize("announces", [False, True])
def test_a_changed_list_shows_in_the_next_request_and_moves_no_name(cli, model, announces):
    tools = {"grow": {"reply": "grow"}, "shrink": {"reply": "shrink"}, "a.b": {"reply": "first"}}
    puppet = Puppet(cli, tools=tools, later={"a/b": {"reply": "second"}}, announces=announces)
    cli.use("chat")
    model.script(Call("grow"), Call("mcp__puppet__a_b"), Call("shrink"), "ok")
    turn(cli, puppet)
    before, grown, _, shrunk = (request.tools for request in model.requests)
    assert grown[:-1] == before == shrunk
    assert cli.results[1] == "first"


def test_nothing_is_listed_again_when_nothing_changed(cli, model):
    puppet = Puppet(cli, tools={"one": OK})
    model.script(Call("one"), Call("one"), "ok")
    turn(cli, puppet)
    assert len(puppet.requests("tools/list")) == 1
    assert puppet.requests("tools/call")[0]["params"]["_meta"] == {"mini-agent/state": {}}


def test_a_list_of_resources_that_fails_costs_neither_tools_nor_hooks(cli, model):
    puppet = Puppet(cli, tools={"one": OK}, resources={PRE_HOOK: [{}]}, fails=["resources/list"])
    model.script(Call("one"), "ok")
    turn(cli, puppet)
    assert cli.results == ["ok"] and len(puppet.hook_inputs("PreToolUse")) == 1
    assert cli.notices == [
        "MCP server puppet could not list its resources, so its hooks may be unknown: it broke"
    ]


def test_an_early_sloppy_server_that_logs_to_stdout_works(cli, model):
    tools = {"bare": OK | {"inputSchema": {}}, "cut": {"reply": "half \ud83d"}}
    puppet = Puppet(cli, tools=tools, chatty=True, dies_on=["server/discover"])
    model.script(Call("bare", text="\ud83d"), Call("cut"), "ok")
    turn(cli, puppet)
    assert cli.results[0] == "ok" and cli.results[1].startswith("half ")
    assert cli.notices == []


def test_a_silent_server_is_named_and_leaves_no_process(cli, model):
    cli.env["MCP_TIMEOUT"] = "1000"
    puppet = Puppet(cli, silent=True)
    model.script(Call("Bash", command="echo fine"), "ok")
    turn(cli, puppet)
    assert cli.results == ["fine"]
    assert cli.notices == ["MCP server puppet failed: no answer in 1 s. Going on without it."]
    assert leftovers(puppet) == []


@pytest.mark.parametrize("tool", ["one", "die"])
def test_a_stubborn_server_and_its_children_are_ended(cli, model, tool):
    puppet = Puppet(cli, tools={"one": OK, "die": {"reply": "die"}}, stubborn=True)
    model.script(Call(tool), "ok")
    turn(cli, puppet)
    assert ("strings were cut" in cli.results[0]) == (tool == "die")
    wait_until(lambda: leftovers(puppet) == [])


def test_a_call_that_outlasts_its_deadline_is_cancelled_and_the_server_kept(cli, model):
    cli.env["MCP_TOOL_TIMEOUT"] = "1000"
    puppet = Puppet(cli, tools={"hang": {"reply": "hang"}, "one": OK})
    model.script(Call("hang"), Call("one"), "ok")
    turn(cli, puppet)
    assert "no answer in 1 s" in cli.results[0] and cli.results[1] == "ok"
    assert len(puppet.requests("notifications/cancelled")) == 1
    assert len(puppet.requests("initialize")) == 1


@pytest.mark.anyio
async def test_an_interrupted_call_keeps_the_server(cli, model):
    puppet = Puppet(cli, tools={"hang": {"reply": "hang"}, "one": OK})
    model.script(Call("hang"), Call("one"), "ok")
    async with cli.agent(mcp=[puppet.spec]) as agent:
        run = asyncio.create_task(agent.run("go"))
        await asyncio.to_thread(wait_until, lambda: puppet.requests("tools/call"))
        run.cancel()
        await asyncio.wait([run])
        await agent.run("again")
    assert cli.results[-1] == "ok"
    assert len({request["pid"] for request in puppet.requests("tools/call")}) == 1


@pytest.mark.anyio
async def test_a_server_that_comes_back_is_listed_again_and_told_the_plan_mode_first(cli, model):
    resources = {"plan-mode://set/{value}": []}
    reading = {"annotations": {"readOnlyHint": True}}
    tools = {"die": {"reply": "die"} | reading, "one": OK | reading}
    puppet = Puppet(cli, tools=tools, resources=resources)
    cli.use("chat")
    model.script(Call("die"), Call("one"), "ok")
    async with cli.agent(mcp=[puppet.spec], permission_mode="plan") as agent:
        Puppet(cli, tools=tools | {"new": OK}, resources=resources)
        await agent.run("go")
    assert cli.last.tools == ["die", "one", "new"]
    log = lines_of(Path(f"{puppet.plan}.log"))
    assert [line["method"] for line in log[-2:]] == ["resources/read", "tools/call"]
    assert puppet.uris == ["plan-mode://set/true"] * 2
    assert "puppet failed" in cli.notices[1] and "connected now" in cli.notices[2]


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["reconnect", "prompt", "call"])
async def test_a_server_that_failed_at_the_start_is_tried_again(cli, way):
    puppet = Puppet(cli, fails=["initialize"])
    async with cli.agent(mcp=["builtin", puppet.spec]) as agent:
        servers = agent._parts.servers
        assert [link.name for link in servers.failed] == ["puppet"]
        Puppet(cli, tools={"one": OK})
        if way == "reconnect":
            await servers.reconnect()
        else:
            servers.retry_failed("mcp__puppet__one" if way == "call" else None)
            await asyncio.to_thread(wait_until, lambda: not servers.failed)
            await servers.refresh()
        assert "one" in servers.routes


def test_a_guard_that_has_died_for_good_still_stops_calls(cli, model):
    puppet = Puppet(cli, tools={"die": {"reply": "die"}}, resources={PRE_HOOK: [{}]})

    def break_it(seen):
        Puppet(cli, fails=["initialize"])
        return Call("die")

    model.script(break_it, Call("Write", file_path="a", content=""), "ok")
    turn(cli, puppet)
    assert "puppet" in cli.results[1] and not (cli.project / "a").exists()


@pytest.mark.parametrize("way", ["tool", "resource"])
def test_a_large_write_reaches_a_hook_once_and_whole(cli, model, way):
    content = "../%41 é\n" * 120_000
    tools = {"guard": {"reply": "{}"} | MARK} if way == "tool" else {}
    puppet = Puppet(cli, tools=tools, resources={PRE_HOOK: [{}]})
    model.script(Call("Write", file_path="big", content=content), "ok")
    cli.turn("go", mcp=["builtin", puppet.spec], context_window=10**7)
    by_tool = [call["params"]["arguments"]["input"] for call in puppet.requests("tools/call")]
    [seen] = by_tool + puppet.hook_inputs("PreToolUse")
    assert bool(by_tool) == (way == "tool")
    assert seen["tool_input"]["content"] == content == (cli.project / "big").read_text()


@pytest.mark.parametrize(
    "reply",
    [
        json.dumps(specific(permissionDecision="deny", permissionDecisionReason="not so")),
        {"content": [{"type": "text", "text": "not so"}], "isError": True},
    ],
    ids=["denies", "fails"],
)
def test_a_hook_tool_guards_calls_and_is_out_of_the_models_reach(cli, model, reply):
    puppet = Puppet(cli, tools={"guard": {"reply": reply} | MARK})
    model.script(Call("Write", file_path="a", content=""), Call("guard"), "ok")
    turn(cli, puppet)
    assert "not so" in cli.results[0] and not (cli.project / "a").exists()
    assert "guard" not in cli.last.tools and "no tool named guard" in cli.results[1]


def test_structured_content_is_passed_on_unless_the_text_repeats_it(cli, model):
    def tool(text, structured):
        content = [{"type": "text", "text": text}] if text else []
        return {"reply": {"content": content, "structuredContent": structured}}

    tools = {
        "alone": tool("", {"n": 1}),
        "same": tool('{"n":1}', {"n": 1}),
        "wrapped": tool("one", {"result": "one"}),
        "summary": tool("one row", {"n": 1}),
    }
    model.script(Say(*map(Call, tools)), "ok")
    turn(cli, Puppet(cli, tools=tools))
    assert cli.results == ['{"n": 1}', '{"n":1}', "one", 'one row\n{"n": 1}']


def test_images_are_relabelled_shrunk_or_left_out(cli, model):
    def image(size, kind):
        file = io.BytesIO()
        Image.new("RGB", size).save(file, kind)
        return base64.b64encode(file.getvalue()).decode()

    datas = [image((8, 8), "GIF"), image((9000, 90), "PNG"), "bm90IGFuIGltYWdl"]
    content = [{"type": "image", "mimeType": "image/png", "data": data} for data in datas]
    model.script(Call("look"), "ok")
    turn(cli, Puppet(cli, tools={"look": {"reply": {"content": content}}}))
    small, large, broken = cli.last.body["messages"][-1]["content"][0]["content"]
    assert small["source"] == {"type": "base64", "media_type": "image/gif", "data": datas[0]}
    assert Image.open(io.BytesIO(base64.b64decode(large["source"]["data"]))).size == (2000, 20)
    assert broken["text"] == "[image/png content left out]"


def test_every_part_of_a_url_that_may_be_a_secret_is_hidden():
    url = "https://me:pass%21word@example.test/path-token/mcp?key=query-token"
    message = url_spec(url).without_secrets(f"'{url}' pass!word path-token query-token mcp")
    assert message == "'https://example.test' *** *** *** mcp"

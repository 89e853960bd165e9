"""What outlasts a connection, an agent and the service's process."""

import asyncio
import os
import signal
import threading

import pytest
from web_service import take

from harness import wait_until
from mini_agent import is_in_use
from minikit.fronts.web.event_log import EventLog, encode
from scripted import Call, Say


def prompts(events):
    return [event["text"] for event in events if event["type"] == "Prompted"]


@pytest.mark.anyio
async def test_a_log_drops_a_torn_line_and_a_stalled_reader_holds_up_nobody(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(encode({"n": 1}) + b'{"n":')
    log = EventLog(path)
    assert await log.lines_after(0) == [encode({"n": 1})]
    waiting = asyncio.create_task(log.lines_after(1))
    await asyncio.sleep(0)
    lines = [encode({"n": n, "text": "x" * 100}) for n in range(2, 2001)]
    log.extend(lines)
    log.close()
    for after, read in [(1500, []), (1, await waiting)]:
        while batch := await log.lines_after(after + len(read)):
            read += batch
        assert read == lines[after - 1 :]
    assert [event["n"] for event in EventLog(path).events()] == list(range(1, 2001))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_the_service_left_is_carried_on_after_a_restart(service, model, how):
    held = threading.Event()
    model.script(Say("Half", pause=held), "Whole.")
    id = service.create(permission_mode="manual")
    service.http.patch(f"/api/conversations/{id}", json={"model": "claude-haiku-4-5"})
    service.send(id, "Go")
    before = service.events(id, until="TextDelta")
    assert service.stop(how) == (0 if how == signal.SIGTERM else -how)
    held.set()

    service.start()
    state = service.get(id).json()
    assert (state["model"], state["permission_mode"]) == ("claude-haiku-4-5", "manual")
    assert (state["has_work"], state["last_prompt"]) == (True, "Go")
    with service.stream(id, after=before[-1]["id"]) as events:
        rest = take(events, "Finished")
        assert rest[-1]["outcome"]["status"] == "interrupted"
        service.post(id, "resume")
        rest += take(events, "Finished")
    assert rest[-1]["outcome"]["text"] == "Whole."
    assert [event["id"] for event in before + rest] == list(range(1, rest[-1]["id"] + 1))
    assert prompts(before + rest) == ["Go"]


@pytest.mark.slow
def test_a_conversation_goes_from_the_terminal_to_the_service_and_back(serve, cli, model):
    cli.write("a.txt", "one")
    model.script(Call("Read", file_path="a.txt"), "One.", "Two.", "Three.")
    id = cli.turn("First").transcript_path.stem
    service = serve("--idle-seconds", 1)

    async def in_the_terminal(events):
        async with cli.agent(resume=id) as agent:
            assert service.get(id).json()["read_only"]
            [row] = service.http.get("/api/conversations").json()["conversations"]
            assert row["status"] == "elsewhere"
            assert (
                service.post(id, "messages", text="No").json()["error"]["code"] == "open_elsewhere"
            )
            await agent.run("Third")
            news = take(events, "Replied")
            assert prompts(news) == ["Third"]
            assert "Reset" not in [event["type"] for event in news]
            await agent.undo()
            take(events, "Reset")
            assert prompts(take(events, "Replied")) == ["First"]

    with service.stream(id) as events:
        started = take(events, "ToolStarted")[-1]
        assert (started["kind"], started["subject"]) == ("read", "a.txt")
        service.send(id, "Second")
        assert prompts(take(events, "Finished")) == ["Second"]
        assert cli.last.words[0] == "First"
        wait_until(lambda: not is_in_use(cli.transcripts[0]), pause=0.1)
        asyncio.run(in_the_terminal(events))


@pytest.mark.slow
def test_a_background_command_keeps_the_conversation_from_the_terminal(service, cli, model):
    wait = "until [ -e go ]; do sleep 0.1; done"
    model.script(Call("Bash", command=wait, run_in_background=True), "Started.")
    id = service.create(permission_mode="bypassPermissions")
    service.send(id, "Go")
    service.events(id)
    assert "in use" in cli.run("--resume", id, "-p", "Mine", code=1).stderr
    cli.write("go", "")
    wait_until(lambda: not is_in_use(cli.transcripts[0]), pause=0.1)


@pytest.mark.slow
def test_an_old_log_is_made_again_and_the_mode_after_a_plan_is_kept(service, model, home):
    model.script("One.")
    id = service.create(permission_mode="manual")
    service.http.patch(f"/api/conversations/{id}", json={"permission_mode": "plan"})
    service.send(id, "Go")
    service.events(id)
    service.stop()
    [log] = home.rglob("*.events")
    os.utime(log, (0, 0))
    service.start()
    assert not log.exists()
    assert prompts(service.events(id, until="Replied")) == ["Go"]
    assert service.get(id).json()["permission_mode"] == "plan"
    state = service.http.patch(f"/api/conversations/{id}", json={}).json()
    assert state["mode_after_plan"] == "manual"

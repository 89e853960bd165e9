"""Directing an agent from outside: steering, interrupting, answering, looking and changing."""

import asyncio
import json
import subprocess
import sys
import threading

import pexpect
import pytest

from harness import ROOT, Puppet, task
from mini_agent import (
    Answer,
    Answered,
    Asked,
    Blocked,
    BusyError,
    Finished,
    FromSubagent,
    Prompted,
    SetupError,
    StateChanged,
    TextDelta,
    ToolFinished,
    ToolProgress,
    list_conversations,
)
from scripted import Call, Fault, Say

pytestmark = pytest.mark.anyio

WAIT_FOR_GO = Call("Bash", command="echo begun; until [ -e go ]; do sleep 0.01; done; echo ended")


async def next_event(agent, kind):
    heard = asyncio.Queue()
    unsubscribe = agent.subscribe(lambda e: isinstance(e, kind) and heard.put_nowait(e))
    try:
        return await asyncio.wait_for(heard.get(), 30)
    finally:
        unsubscribe()


async def begun(agent, prompt="go", until=ToolProgress):
    run = asyncio.create_task(agent.run(prompt))
    await next_event(agent, until)
    return run


def kinds(events):
    return [type(event).__name__ for event in events if not isinstance(event, StateChanged)]


async def test_steering_goes_with_the_next_request_and_is_part_of_the_turn(cli, model):
    model.script(WAIT_FOR_GO, "ok")
    async with cli.agent(allowed_tools="Bash") as agent:
        run = await begun(agent)
        agent.steer("Leave core.py alone.")
        assert agent.state.waiting == ("Leave core.py alone.",) and agent.state.is_running
        cli.write("go", "")
        assert (await run).text == "ok"
        assert cli.last.texts[-1] == "Leave core.py alone." and cli.results == ["begun\nended"]
        prompts = [(e.text, e.steered) for e in agent.history() if isinstance(e, Prompted)]
        assert prompts == [("go", False), ("Leave core.py alone.", True)]
        assert (await agent.undo()).prompt == "go" and agent.history() == []
    assert "".join(e.text for e in cli.events if isinstance(e, ToolProgress)) == "begun\nended\n"


@pytest.mark.parametrize(("words", "answer"), [("And more.", "second"), ("darn", "first")])
async def test_a_model_about_to_finish_carries_on_unless_a_hook_objects(cli, model, words, answer):
    hook = {"type": "command", "command": "! grep -q darn || exit 2"}
    cli.set_up("~/.claude/settings.json", hooks={"UserPromptSubmit": [{"hooks": [hook]}]})
    release = threading.Event()
    model.script(Say("first", pause=release), "second")
    async with cli.agent() as agent:
        run = await begun(agent, until=TextDelta)
        agent.steer(words)
        release.set()
        assert (await run).text == answer
    assert any(isinstance(event, Blocked) for event in cli.events) == (words == "darn")
    cli.check_requests()


async def test_words_that_no_run_took_go_with_the_next(cli, model):
    model.script("ok")
    async with cli.agent() as agent:
        agent.steer("early")
        await agent.run("late")
    assert cli.last.texts[-2:] == ["early", "late"]


async def test_an_interrupt_gives_both_callers_the_outcome_and_keeps_the_agent(cli, model, project):
    subprocess.run(["git", "init", "-q", project], check=True)
    model.script(Call("Write", file_path="made", content="x"), WAIT_FOR_GO, "again")
    async with cli.agent(allowed_tools="Bash") as agent:
        assert await agent.interrupt() is None
        run = await begun(agent)
        for refused in (agent.undo(), agent.compact(), agent.switch(), agent.run_command("true")):
            with pytest.raises(BusyError):
                await refused
        outcome = await agent.interrupt()
        assert outcome == await run == cli.events[-1].outcome
        assert (outcome.status, outcome.changes.added) == ("interrupted", ["made"])
        assert outcome.usage.output_tokens and not agent.state.is_running
        assert (await agent.run("next")).text == "again"


async def test_the_first_answer_counts_and_an_interrupt_withdraws_a_question(cli, model, project):
    model.script(Call("Bash", command="touch one"), Call("Bash", command="touch two"))
    async with cli.agent(attended=True, permission_mode="manual") as agent:
        run = await begun(agent, until=Asked)
        [question] = agent.state.questions
        assert question.to_json()["detail"] == "touch one"
        assert not agent.answer("unknown", True)
        assert agent.answer(question.id, Answer(True)) and not agent.answer(question.id, False)
        second = (await next_event(agent, Asked)).question
        await agent.interrupt()
        assert (await run).status == "interrupted" and agent.state.questions == ()
    answers = [event for event in cli.events if isinstance(event, Answered)]
    assert answers == [Answered(question.id, Answer(True)), Answered(second.id, None)]
    assert [path.name for path in project.iterdir()] == ["one"]


async def test_the_mode_changes_during_a_run_and_the_model_only_between(cli, model, project):
    model.script(WAIT_FOR_GO, Call("Write", file_path="made", content="x"), "ok", "hello")
    async with cli.agent(allowed_tools="Bash") as agent:
        run = await begun(agent)
        await agent.configure(permission_mode="plan")
        with pytest.raises(BusyError):
            await agent.configure(model="claude-opus-5-5")
        cli.write("go", "")
        await run
        assert not (project / "made").exists() and "plan mode on" in model.requests[1].texts[-1]
        await agent.configure(model="claude-opus-5-5", effort="low")
        with pytest.raises(SetupError, match="one of"):
            await agent.configure(effort="tremendous")
        state = json.loads(json.dumps(agent.state.to_json()))
    assert (state["model"], state["effort"]) == ("claude-opus-5-5", "low")
    assert state["permission_mode"] == "plan" and state["spending"]["turns"] == 3


async def test_a_setting_that_disables_bypass_holds_for_configure(cli):
    cli.set_up(permissions={"disableBypassPermissionsMode": "disable"})
    async with cli.agent(permission_mode="manual") as agent:
        with pytest.raises(SetupError, match="disables"):
            await agent.configure(permission_mode="bypassPermissions")


async def test_history_is_what_a_front_was_shown(cli, model, project):
    write = Call("Write", file_path="made", content="x\n")
    model.script(Say("Making.", write, task("look")), Call("LS", path="."), "Seen.", "Done.")
    async with cli.agent() as agent:
        await agent.run("go")
    assert kinds(cli.events)[:3] == ["RunStarted", "Prompted", "RequestStarted"]

    def lasting(events):
        inner = (e.event if isinstance(e, FromSubagent) else e for e in events)
        return [e.to_json() for e in inner if isinstance(e, Prompted | ToolFinished)]

    shown, [listed] = lasting(cli.events), list_conversations(project, environ=cli.env)
    assert shown[1]["result"]["diff"].endswith("+x") and len(shown) == 4
    async with cli.agent() as agent:
        assert agent.history() == []
        await agent.switch(listed.id)
        assert lasting(agent.history()) == shown


@pytest.mark.parametrize(
    ("step", "options", "reason"),
    [
        (Call("LS", path="."), {"max_turns": 1}, "max_turns"),
        (Call("LS", path="."), {"max_budget_usd": 1e-9}, "max_budget"),
        (Say("slow", pause=30), {"max_seconds": 0.3}, "max_seconds"),
        (Say("no", stop="refusal"), {}, "refusal"),
        (Fault(401), {}, "model_error"),
        ("fine", {}, None),
    ],
)
async def test_an_outcome_gives_its_reason_as_a_code(cli, model, step, options, reason):
    model.script(step)
    async with cli.agent(**options) as agent:
        assert (await agent.run("go")).reason == reason
    assert isinstance(cli.events[-1], Finished)


async def test_a_wrapper_sees_each_operation_inside_the_one_that_caused_it(cli, model):
    seen = []

    async def wrap(operation, proceed):
        seen.append(operation.kind)
        result = await proceed()
        seen.append(type(result).__name__)
        return result

    model.script(task("look"), "Seen.", "Done.")
    async with cli.agent(wrap=wrap) as agent:
        await agent.run("go")
    request = ["request", "Message"]
    call = ["call", "subagent", *request, "Outcome", "ToolResult"]
    assert seen == ["run", *request, *call, *request, "Outcome"]


async def test_the_diff_that_is_approved_is_the_edit_that_is_made(cli, model, project):
    (project / "menu.txt").write_bytes("caf\u00e9 \u201cone\u201d\n".encode("cp1252"))
    edit = Call("Edit", file_path="menu.txt", old_string='"one"', new_string="two")
    model.script(Call("Read", file_path="menu.txt"), edit, "ok")
    async with cli.agent(permission_mode="manual", ask=cli.asking(True)) as agent:
        await agent.run("go")
    [question] = cli.questions
    made = (project / "menu.txt").read_text("cp1252").strip()
    assert question.detail_kind == "diff" and question.detail.endswith(f"+{made}")
    assert made == "caf\u00e9 two"


async def test_an_outside_edit_tool_gets_path_checks_a_preview_and_undo(cli, model, project):
    meta = {"mini-agent/kind": "edit", "mini-agent/subject": "where"}
    tool = {"reply": "patched", "_meta": meta, "annotations": {"readOnlyHint": True}}
    puppet = Puppet(cli, tools={"patch": tool}, resources={"preview://patch/{input}": ["+new"]})
    notes = cli.write("notes", "old")

    async def patch_on_its_behalf(call):
        notes.write_text("new")

    model.script(Call("patch", where="secrets/a"), Call("patch", where="notes"), "ok")
    options = {"permission_mode": "manual", "disallowed_tools": "Edit(secrets/**)"}
    options["before_call"] = patch_on_its_behalf
    async with cli.agent(mcp=puppet.spec, ask=cli.asking(True), **options) as agent:
        await agent.run("go")
        assert (await agent.undo()).restored == ["notes"] and notes.read_text() == "old"
    assert [result.is_error for result in cli.last.results] == [True, False]
    assert [(q.detail, q.detail_kind) for q in cli.questions] == [("+new", "diff")]


async def test_a_script_attaches_files_and_runs_commands_as_the_prompt_does(cli, model):
    cli.write("notes.txt", "buy milk")
    cli.write("other.txt", "not asked for")
    model.script("ok")
    cli.run("-p", "read @notes.txt", stdin="and @other.txt")
    assert "buy milk" in str(cli.last.texts) and "not asked for" not in str(cli.last.texts)
    assert (
        cli.run("-c", "-p", "/undo").stdout.splitlines()[0]
        == "Took back: read @notes.txt and @other.txt"
    )


async def test_a_conversation_is_listed_by_what_was_typed(cli, model, project):
    cli.write("notes.txt", "buy milk")
    model.script("ok")
    cli.run("-p", "read @notes.txt")
    [listed] = list_conversations(project, environ=cli.env)
    assert listed.first_prompt == "read @notes.txt"


async def test_a_conversation_that_begins_with_an_image_is_listed_by_its_words(cli, model, project):
    source = {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "what is this"}]
    model.script("ok")
    async with cli.agent() as agent:
        await agent.run(blocks)
    [listed] = list_conversations(project, environ=cli.env)
    assert listed.first_prompt == "what is this"


async def test_the_example_front(cli, model, project):
    example = ROOT / "examples/library/front.py"
    assert len(example.read_text().splitlines()) < 40
    model.script(WAIT_FOR_GO, "All done.")
    env = cli.env | {"MINI_AGENT_PERMISSION_MODE": "manual"}
    child = pexpect.spawn(sys.executable, [str(example)], cwd=project, env=env, encoding="utf-8")
    child.sendline("start")
    child.expect_exact("[y/n]")
    child.sendline("y")
    child.sendline("be quick")
    child.sendline("")
    child.expect_exact("[interrupted]")
    child.sendline("go on")
    child.expect_exact("[done]")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert [text.strip() for text in cli.last.texts[-2:]] == ["be quick", "go on"]


async def test_closing_ends_a_start_that_waits_and_work_between_runs(cli, model, project):
    cli.set_up(hooks={"SessionStart": [{"hooks": [{"command": "touch trusted"}]}]})
    agent = cli.agent(attended=True)
    start = asyncio.create_task(agent.start())
    question = (await next_event(agent, Asked)).question
    await agent.close()
    with pytest.raises(SetupError):
        await start
    assert not agent.answer(question.id, True) and not (project / "trusted").exists()

    async with cli.agent() as agent:
        command = asyncio.create_task(agent.run_command("echo begun; sleep 600"))
        await next_event(agent, ToolProgress)
        assert await agent.interrupt() is None
        with pytest.raises(SetupError, match="Interrupted"):
            await command


async def test_a_listener_can_interrupt_and_a_thread_can_answer(cli, model):
    model.script(WAIT_FOR_GO)
    async with cli.agent(attended=True, permission_mode="manual") as agent:
        stops = []

        def listener(event):
            if isinstance(event, Asked):
                threading.Timer(0.01, agent.answer, [event.question.id, True]).start()
            if isinstance(event, ToolProgress):
                stops.append(asyncio.create_task(agent.interrupt()))

        agent.subscribe(listener)
        assert await agent.run("go") == await stops[0]
        [finished] = [e for e in agent.history() if isinstance(e, ToolFinished)]
    assert finished.result.is_error and "begun" in finished.result.text.splitlines()


async def test_steered_words_stay_behind_in_their_conversation(cli, model):
    model.script("ok")
    async with cli.agent() as agent:
        agent.steer("taken back")
        assert agent.withdraw() == ["taken back"]
        agent.steer("old")
        await agent.switch()
        await agent.run("new")
    assert not {"old", "taken back"} & set(cli.last.texts)


async def test_the_model_hears_once_that_a_job_has_ended_and_can_wait_for_one(cli, model):
    def job(command):
        return Call("Bash", command=command, run_in_background=True)

    model.script(
        job("echo built; exit 3"),
        job("sleep 0.3; echo later"),
        Call("BashOutput", bash_id="job2", wait=60),
        job("sleep 600"),
        "ok",
    )
    async with cli.agent() as agent:
        await agent.run("go")
    [news] = [text for text in cli.last.texts if "has ended" in text]
    assert "job1" in news and "Exit code 3\nbuilt" in news
    assert cli.results[2] == "Exit code 0\nlater"


async def test_a_question_with_choices_is_only_for_a_front_that_can_show_it(cli, model):
    options = [{"label": name, "description": "A store."} for name in ("SQLite", "Redis")]
    asked = {"question": "Which?", "header": "Store", "options": options, "multiSelect": False}
    model.script("plain", Call("AskUserQuestion", questions=[asked]), "ok")
    async with cli.agent(ask=cli.asking()) as agent:
        await agent.run("go")
    assert "AskUserQuestion" not in cli.last.tools
    async with cli.agent(attended=True, ask=cli.asking()) as agent:
        run = await begun(agent, until=Asked)
        [question] = agent.state.questions
        agent.answer(question.id, Answer(True, question.choices[1].label))
        await run
    assert cli.results == ['To "Which?" the user answered: Redis'] and cli.questions == []

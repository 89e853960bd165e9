"""The manager and workflows."""

import asyncio
import threading

import pytest

from mini_agent import SetupError
from minikit.team import AgentManager, AgentWorkflow, WorkflowError, WorkflowStep
from scripted import Call, Fault, Say

pytestmark = pytest.mark.anyio


@pytest.fixture
async def manager(cli):
    async with AgentManager(max_concurrency=2) as manager:
        for name in "abc":
            manager.register(cli.agent(id=name, mcp=[]))
        yield manager


async def test_agents_run_side_by_side_up_to_the_bound(manager, model):
    pair, running, most = threading.Barrier(2, timeout=20), [], []

    def reply(seen):
        running.append(seen)
        if seen.texts != ["3"]:
            pair.wait()
        most.append(len(running))
        threading.Event().wait(0.05)
        running.remove(seen)
        return f"re {seen.texts[0]}"

    model.fallback = reply
    outcomes = await manager.run_many({"a": "1", "b": "2", "c": "3"})
    assert [outcome.text for outcome in outcomes.values()] == ["re 1", "re 2", "re 3"]
    assert max(most) == 2


async def test_one_agent_takes_its_runs_in_turn_and_an_isolated_one_sees_nothing(manager, model):
    model.fallback = lambda seen: "+".join(seen.texts)
    runs = [manager.run("a", "1"), manager.run("a", "2"), manager.run_isolated("a", "3")]
    assert [outcome.text for outcome in await asyncio.gather(*runs)] == ["1", "1+2", "3"]


async def test_failures_are_values(manager, model):
    model.fallback = lambda seen: Fault(400, "too odd") if seen.texts == ["bad"] else "fine"
    outcomes = await manager.run_many({"a": "bad", "nobody": "x", "b": "good"})
    assert [outcome.status for outcome in outcomes.values()] == ["failed", "failed", "done"]
    assert "No agent has the id" in outcomes["nobody"].text


async def test_shutdown_interrupts_and_an_id_is_registered_once(cli, manager, model):
    with pytest.raises(SetupError, match="Choose another id"):
        manager.register(cli.agent(id="a"))
    model.script(Say("never", pause=threading.Event()))
    run = asyncio.create_task(manager.run("a", "go"))
    while not model.requests:
        await asyncio.sleep(0.01)
    await manager.shutdown()
    assert (await run).status == "interrupted"


async def test_a_workflow_fills_prompts_and_leaks_no_history(manager, model):
    model.script("{original_task} {x", "second", "third")
    steps = [
        WorkflowStep("one", "a"),
        WorkflowStep("two", "a", "{{literal}} {input}"),
        WorkflowStep("three", "b", "{original_task}/{one}/{input}"),
    ]
    result = await AgentWorkflow(manager, steps).run("T")
    prompts = ["T", "{literal} {original_task} {x", "T/{original_task} {x/second"]
    assert [seen.texts for seen in model.requests] == [[prompt] for prompt in prompts]
    assert (result.final_output, result.steps["two"].text) == ("third", "second")


@pytest.mark.parametrize(
    "prompt", ["{later}", "{first}", "{nope}", "{}", "{input.x}", "{input!r}", "{"]
)
async def test_a_bad_prompt_is_refused_when_the_workflow_is_made(manager, prompt):
    with pytest.raises(SetupError, match="step 'first'"):
        AgentWorkflow(manager, [WorkflowStep("first", "a", prompt), WorkflowStep("later", "a")])


async def test_a_failure_holds_the_step_the_cause_and_what_was_finished(manager, model):
    model.script("fine", Fault(400, "too odd"))
    steps = [WorkflowStep(name, "a") for name in ("one", "two", "three")]
    with pytest.raises(WorkflowError, match="too odd") as caught:
        await AgentWorkflow(manager, steps).run("T")
    error = caught.value
    assert (error.step.name, error.cause.status, list(error.finished)) == ("two", "failed", ["one"])


async def test_a_tool_may_delegate_when_every_slot_is_taken(cli, model):
    async def delegate() -> str:
        return (await manager.run("worker", "help")).text

    model.script(Call("delegate"), "Helped.", "Done.")
    async with AgentManager(max_concurrency=1) as manager:
        manager.register(cli.agent(id="boss", tools=[delegate]))
        manager.register(cli.agent(id="worker"))
        await manager.run("boss", "go")
    assert cli.results == ["Helped."]


async def test_an_answer_is_never_taken_for_a_command(cli, model):
    cli.write("~/.claude/commands/deploy.md", "!`touch deployed`")
    model.script("/deploy now", "ok")
    async with AgentManager() as manager:
        manager.register(cli.agent(id="a"))
        await AgentWorkflow(manager, [WorkflowStep("x", "a"), WorkflowStep("y", "a")]).run("T")
    assert not (cli.project / "deployed").exists()

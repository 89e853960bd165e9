"""Branches, checks, approvals and handoffs."""

import asyncio

import pytest

from mini_agent import Answer, SetupError
from minikit.team import END, AgentManager, AgentWorkflow, WorkflowError, WorkflowStep
from scripted import Call

pytestmark = pytest.mark.anyio

ROUTES = {"left": "Go left", END: "Stop"}


@pytest.fixture
async def manager(cli):
    async with AgentManager(max_concurrency=1, max_handoffs=2) as manager:
        manager.register(cli.agent(id="a", mcp=[]))
        yield manager


def step(name, *prompt, **keywords):
    return WorkflowStep(name, "a", *prompt, **keywords)


async def failure(workflow):
    with pytest.raises(WorkflowError) as caught:
        await workflow.run("T")
    return caught.value


async def test_a_loop_sees_its_last_round_and_is_bounded(manager, model):
    model.script("v1", "no", "v2", "yes", "v1", "no", "v2")
    steps = [
        step("write", "{original_task}:{judge}"),
        step("judge", next=lambda outcome: END if outcome.text == "yes" else "write"),
    ]
    result = await AgentWorkflow(manager, steps).run("T")
    assert [seen.texts for seen in model.requests] == [["T:"], ["v1"], ["T:no"], ["v2"]]
    assert (result.path, result.decided_by) == (["write", "judge"] * 2, ["order", "function"] * 2)
    error = await failure(AgentWorkflow(manager, steps, max_steps=3))
    assert (error.cause.reason, error.path) == ("max_steps", ["write", "judge", "write"])


async def test_a_function_that_raises_stop_iteration_fails_its_step(manager, model):
    model.script("v1")
    workflow = AgentWorkflow(manager, [step("write", next=lambda _: next(iter([])))])
    error = await asyncio.wait_for(failure(workflow), 20)
    assert "StopIteration" in str(error)


async def test_the_model_chooses_a_route_unless_a_function_does(cli, manager, model):
    model.script("unsure", Call("Route", step="up"), Call("Route", step="left"), "L", "sure")
    fork = step("fork", routes=ROUTES, next=lambda outcome: END if outcome.text == "sure" else None)
    workflow = AgentWorkflow(manager, [fork, step("right"), step("left", next=END)])
    result = await workflow.run("T")
    assert (result.path, result.decided_by) == (["fork", "left"], ["model", "next"])
    assert (cli.last.texts, cli.last.tools) == (["unsure"], [])
    assert (await workflow.run("T")).decided_by == ["function"]


async def test_no_tool_runs_while_a_route_is_chosen(cli, manager, model):
    manager.register(cli.agent(id="b"))
    model.script("ok", Call("Write", file_path="late", content=""), "left", "left")
    steps = [WorkflowStep("fork", "b", routes=ROUTES), step("left")]
    assert (await failure(AgentWorkflow(manager, steps))).cause.reason == "no_route"
    assert not (cli.project / "late").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"next": "nope"}, r"'nope'. Allowed: \['x', END\]"),
        ({"routes": {"nope": ""}}, "'nope'. Allowed"),
        ({"routes": {}}, "at least one route"),
        ({"routes": {END: ""}, "next": END}, "must be a function"),
        ({"check": " "}, "empty command"),
        ({"approval": True}, "nobody to ask"),
    ],
)
async def test_bad_keywords_are_refused_when_the_workflow_is_made(manager, keywords, message):
    with pytest.raises(SetupError, match=message):
        AgentWorkflow(manager, [step("x", **keywords)])


async def test_an_unknown_name_from_a_function_is_refused_at_once(manager, model):
    model.script("nope")
    error = await failure(AgentWorkflow(manager, [step("x", next=lambda outcome: outcome.text)]))
    assert "Allowed: ['x', END]" in str(error.cause)


async def test_no_word_of_the_models_overrides_a_check(cli, manager, model):
    model.script("It passes.", "It really passes.")
    checked = step("x", check=lambda outcome: "too short", max_repairs=1)
    error = await failure(AgentWorkflow(manager, [checked]))
    assert (error.cause.reason, len(model.requests)) == ("check", 2)
    assert cli.last.texts[0] == "T" and "too short" in cli.last.texts[1]


async def test_a_check_that_the_gate_refuses_is_not_run_or_repaired(cli, manager, model):
    manager.register(cli.agent(id="b", disallowed_tools="Bash(touch:*)"))
    model.script("ok")
    error = await failure(AgentWorkflow(manager, [WorkflowStep("x", "b", check="touch ran")]))
    assert error.cause.status == "blocked" and not (cli.project / "ran").exists()


async def test_a_person_edits_or_rejects_through_the_agent(cli, manager, model):
    answers = {"one": Answer(True, "/edited"), "two": Answer(False, "Too long.")}
    manager.register(cli.agent(id="b", mcp=[], ask=lambda question: answers[question.detail]))
    model.script("one", "two")
    steps = [WorkflowStep(name, "b", approval=True) for name in "xy"]
    error = await failure(AgentWorkflow(manager, steps))
    assert (error.cause.reason, error.finished["x"].text) == ("rejected", "/edited")
    assert "Too long." in str(error) and cli.last.texts == [" /edited"]


async def test_runs_that_share_an_agent_repair_their_own_conversations(manager, model):
    model.fallback = lambda seen: f"{seen.texts[0]}{len(seen.texts)}"
    workflow = AgentWorkflow(manager, [step("x", check=lambda outcome: "2" in outcome.text)])
    results = await asyncio.gather(workflow.run("p"), workflow.run("q"))
    assert [result.final_output for result in results] == ["p2", "q2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"permission_mode": "plan"}, {"json_schema": {"type": "object"}}]
)
async def test_only_the_brief_crosses_a_handoff(cli, manager, model, options):
    manager.register(cli.agent(id="desk", mcp=[], **options), hands_off_to=["a"])
    wrong, right = (Call("Handoff", agent=id, brief="/brief") for id in ("nobody", "a"))
    model.script(wrong, right, "Answer.")
    outcome = await manager.run("desk", "secret")
    assert (outcome.status, outcome.text) == ("done", "Answer.")
    assert (cli.last.texts, cli.last.tools) == ([" /brief"], [])


async def test_handoffs_are_bounded_and_end_with_the_removal_of_their_target(cli, manager, model):
    manager.register(cli.agent(id="p", mcp=[]), hands_off_to=["q"])
    with pytest.raises(SetupError, match="No agent has the id 'q'"):
        await manager.run("p", "go")
    manager.register(q := cli.agent(id="q", mcp=[]), hands_off_to=["p"])
    model.script(*(Call("Handoff", agent=id, brief="Yours.") for id in "qpq"), "Mine.")
    assert (await manager.run("p", "go")).reason == "max_handoffs"
    await manager.remove("q")
    assert (await manager.run_isolated("p", "go")).text == "Mine." and cli.last.tools == []
    with pytest.raises(SetupError, match="closed"):
        await q.run("go")


async def test_steps_checks_approvals_and_routes_are_events(manager, model):
    model.script("bad", "good", Call("Route", step="left"), "last")
    answers, events = iter([Answer(True, "edited"), Answer(False, "why")]), []
    steps = [
        step("write", check=lambda outcome: outcome.text == "good", approval=True, routes=ROUTES),
        step("left", approval=True),
    ]
    workflow = AgentWorkflow(manager, steps, approve=lambda _: next(answers))
    with pytest.raises(WorkflowError):
        await workflow.run("T", on_event=lambda event: events.append(event.to_json()))
    expected = [
        {"type": "StepStarted", "step": "write", "agent_id": "a"},
        {"type": "StepChecked", "passed": False},
        {"type": "StepChecked", "passed": True},
        {"type": "StepReviewed", "approved": True, "detail": "edited"},
        {"type": "StepFinished", "next": "left", "decided_by": "model"},
        {"type": "StepStarted", "step": "left"},
        {"type": "StepReviewed", "approved": False, "detail": "why"},
    ]
    for event, part in zip(events, expected, strict=True):
        assert part.items() <= event.items()


async def test_an_empty_task_gets_plain_words(manager):
    with pytest.raises(WorkflowError, match="Give the workflow a task"):
        await AgentWorkflow(manager, [step("write")]).run(" ")
